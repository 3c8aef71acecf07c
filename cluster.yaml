# A Ray cluster on AWS: a CPU head, and spot GPU workers that come and go with the work.
# It passes Ray's schema, and has NOT been launched. Replace the lines marked EDIT, then:
#   ray up cluster.yaml
# docs/cluster.md has the next steps.
cluster_name: unbroken
max_workers: 8
upscaling_speed: 8.0
idle_timeout_minutes: 10

# `ray up` ships ~/.ray/auth_token to the nodes, and creates the token if you have none.
auth_mode: token

provider:
  type: aws
  region: us-west-2
  # One zone: gradients that cross zones are slower, and are billed.
  availability_zone: us-west-2a
  cache_stopped_nodes: false

# Ray's security group lets in SSH and the cluster's own traffic, and nothing else.
auth:
  ssh_user: ubuntu

docker:
  image: rayproject/ray:2.61.0-py311-cpu  # torch brings its own CUDA libraries
  worker_image: rayproject/ray:2.61.0-py311-gpu
  container_name: ray
  pull_before_run: false
  run_options: [--ulimit nofile=65536:65536, --ulimit memlock=-1]

head_node_type: head
available_node_types:
  head:
    # An on-demand instance, as it runs the driver. CPU: 0 keeps workers and trials off it.
    resources: {CPU: 0}
    node_config:
      InstanceType: m6i.2xlarge
      # The image needs NVIDIA driver 580 or newer, because torch 2.13.0 is built for CUDA 13.
      ImageId: &image ami-00000000000000000  # EDIT: your region's Deep Learning Base GPU AMI (Ubuntu)
      IamInstanceProfile:
        Name: unbroken-head  # EDIT: may use the bucket, launch instances and pass the workers' role
      BlockDeviceMappings:
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 200, VolumeType: gp3}
  # One kind of GPU, because the same bits need the same hardware.
  # Ray ignores EC2's spot notices, so losing a node loses the steps since the last checkpoint.
  gpu_spot:
    min_workers: 0
    max_workers: 8
    resources: {CPU: 8, GPU: 1, "accelerator_type:A10G": 1}
    node_config:
      InstanceType: g5.2xlarge
      ImageId: *image
      InstanceMarketOptions: {MarketType: spot}
      IamInstanceProfile:
        Name: unbroken-worker  # EDIT: may use the bucket
      BlockDeviceMappings:
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 200, VolumeType: gp3}

# Our dependencies, at the versions in constraints.txt. The code itself comes with each job.
setup_commands:
  - >-
    pip install "ray[train,tune,default]==2.61.0" torch==2.13.0 numpy==2.4.6 pyarrow==27.0.0
    pydantic==2.14.4 typer==0.29.5 tensorboardX==2.6.5 matplotlib==3.11.2 optuna==5.1.0
    cloudpickle jinja2 msgpack pillow protobuf psutil pyyaml rich safetensors==0.8.0 threadpoolctl wcmatch==13.0.2 xxhash
head_setup_commands:
  - pip install boto3
worker_setup_commands: []

# The dashboard listens on the head's loopback only. `ray dashboard cluster.yaml` tunnels to it.
head_start_ray_commands:
  - ray stop
  - >-
    ray start --head --port=6379 --object-manager-port=8076 --dashboard-host=127.0.0.1
    --autoscaling-config=~/ray_bootstrap_config.yaml --disable-usage-stats
worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379 --object-manager-port=8076 --disable-usage-stats

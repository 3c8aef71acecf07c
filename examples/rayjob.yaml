# A KubeRay RayJob: `kubectl apply -f examples/rayjob.yaml`. It has NOT been launched.
# IMAGE is yours to build: rayproject/ray:2.61.0-py311-gpu, then `pip install` of this clone.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: unbroken-edm
spec:
  entrypoint: >-
    python -m unbroken train edm --workers 2:8 --gpus-per-worker 1 --max-failures -1
    --run-dir s3://BUCKET/runs/edm
  runtimeEnvYAML: |
    env_vars: {RAY_JOB_STOP_WAIT_TIME_S: "120"}
  backoffLimit: 3  # each retry is the same command, so it resumes
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: "2.61.0"
    enableInTreeAutoscaling: true
    authOptions: {mode: token}
    headGroupSpec:
      rayStartParams: {num-cpus: "0"}
      template:
        spec:
          serviceAccountName: unbroken  # may use the bucket
          containers:
            - name: ray-head
              image: IMAGE
              resources:
                limits: {cpu: "4", memory: 16Gi}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 2
        minReplicas: 0
        maxReplicas: 8
        rayStartParams: {}
        template:
          spec:
            serviceAccountName: unbroken
            containers:
              - name: ray-worker
                image: IMAGE
                resources:
                  limits: {cpu: "6", memory: 24Gi, nvidia.com/gpu: "1"}

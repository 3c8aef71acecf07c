# A KubeRay RayJob: `kubectl apply -f examples/rayjob.yaml`. It has NOT been launched.
# It needs:
# - the KubeRay operator, 1.6 or newer, for `authOptions`;
# - GPU nodes of one kind, with NVIDIA driver 580 or newer and NVIDIA's device plugin;
# - a service account called `unbroken` that may use BUCKET;
# - an IMAGE of yours: rayproject/ray:2.61.0-py311-gpu, then `pip install` of this clone.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: unbroken-edm
spec:
  entrypoint: >-
    python -m unbroken train edm --workers 2:8 --gpus-per-worker 1 --max-failures -1
    --run-dir s3://BUCKET/runs/edm
  runtimeEnvYAML: |  # Ray lists this and the command, so put secrets in the head's `env`
    env_vars: {RAY_JOB_STOP_WAIT_TIME_S: "120"}
  backoffLimit: 3  # each retry is the same command, so it resumes
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: "2.61.0"
    enableInTreeAutoscaling: true
    authOptions: {mode: token}
    headGroupSpec:
      rayStartParams: {num-cpus: "0", disable-usage-stats: "true"}
      template:
        spec:
          serviceAccountName: unbroken
          terminationGracePeriodSeconds: 150
          containers:
            - name: ray-head
              image: IMAGE
              env: &drain
                # Seconds for an evicted pod to save. Kubernetes and Ray each default to 30.
                - {name: RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S, value: "140"}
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
            terminationGracePeriodSeconds: 150
            containers:
              - name: ray-worker
                image: IMAGE
                env: *drain
                resources:
                  limits: {cpu: "6", memory: 24Gi, nvidia.com/gpu: "1"}

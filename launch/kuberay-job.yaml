# kubectl apply -f launch/kuberay-job.yaml
# Push the image of launch/Dockerfile to your registry, and name it twice below.
# It also needs a ReadWriteMany claim named inflight.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: inflight
spec:
  entrypoint: rl train gpu-gsm8k
  backoffLimit: 3  # Each new try resumes from the last checkpoint.
  shutdownAfterJobFinishes: true
  runtimeEnvYAML: |
    env_vars:
      RAY_JOB_STOP_WAIT_TIME_S: "600"
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions:
      mode: token
    headGroupSpec:
      rayStartParams: {}
      template:
        spec:
          securityContext: {fsGroup: 1000}
          containers:
            - name: head
              image: inflight:0.1.0
              env: &env
                - {name: RL_HOME, value: /shared}
                - {name: HF_HOME, value: /shared/huggingface}
                - name: HF_TOKEN
                  valueFrom:
                    secretKeyRef: {name: inflight, key: HF_TOKEN, optional: true}
              resources:
                limits: {cpu: "4", memory: 32Gi}
              volumeMounts: &mounts
                - {name: shared, mountPath: /shared}
          volumes: &volumes
            - name: shared
              persistentVolumeClaim: {claimName: inflight}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 1
        minReplicas: 1
        maxReplicas: 1
        rayStartParams: {}
        template:
          spec:
            securityContext: {fsGroup: 1000}
            containers:
              - name: worker
                image: inflight:0.1.0
                env: *env
                resources:
                  limits: {cpu: "16", memory: 128Gi, nvidia.com/gpu: "2"}
                volumeMounts: *mounts
            volumes: *volumes

# Serves one model from two nodes. It needs LeaderWorkerSet. See docs/tasks/serving.md.
apiVersion: leaderworkerset.x-k8s.io/v1
kind: LeaderWorkerSet
metadata:
  name: vllm
spec:
  # Each replica is a gang of its own.
  replicas: 1
  leaderWorkerTemplate:
    size: 2
    # With no leaderTemplate, the leader is made from this one too.
    workerTemplate:
      metadata:
        annotations:
          gpuslice.io/gpus: "8"
          gpuslice.io/links: required
          gpuslice.io/gang-size: "2"
          gpuslice.io/gang-within: nvidia.com/gpu.clique
      spec:
        containers:
          - name: vllm
            image: vllm/vllm-openai:latest
            command: [sh, -c]
            args:
              - >-
                exec vllm serve Qwen/Qwen3-235B-A22B
                --tensor-parallel-size=8 --pipeline-parallel-size="$LWS_GROUP_SIZE"
                --nnodes="$LWS_GROUP_SIZE" --node-rank="$LWS_WORKER_INDEX"
                --master-addr="$LWS_LEADER_ADDRESS"
                $([ "$LWS_WORKER_INDEX" = 0 ] || echo --headless)
            ports: [{containerPort: 8000}]
            resources:
              requests: {cpu: "32", memory: 256Gi}
            volumeMounts: [{name: shm, mountPath: /dev/shm}]
        volumes: [{name: shm, emptyDir: {medium: Memory}}]

# Trains on two nodes of one NVLink domain. It needs JobSet. See docs/tasks/training.md.
apiVersion: jobset.x-k8s.io/v1alpha2
kind: JobSet
metadata:
  name: train
spec:
  # When a worker fails, all of them start again from the last checkpoint.
  failurePolicy: {maxRestarts: 10}
  replicatedJobs:
    - name: worker
      template:
        spec:
          parallelism: 2
          completions: 2
          backoffLimit: 0
          template:
            metadata:
              annotations:
                gpuslice.io/gpus: "8"
                gpuslice.io/links: required
                gpuslice.io/gang-size: "2"
                gpuslice.io/gang-within: nvidia.com/gpu.clique
                gpuslice.io/gang-timeout: 15m
            spec:
              restartPolicy: Never
              containers:
                - name: train
                  image: registry.example.com/team/train:1
                  command:
                    - torchrun
                    - --nnodes=2
                    - --nproc-per-node=8
                    - --node-rank=$(RANK)
                    - --master-addr=train-worker-0-0.train
                    - train.py
                  env:
                    - name: RANK
                      valueFrom:
                        fieldRef: {fieldPath: "metadata.annotations['batch.kubernetes.io/job-completion-index']"}
                  resources:
                    requests: {cpu: "32", memory: 256Gi}
                  volumeMounts: [{name: shm, mountPath: /dev/shm}]
              volumes: [{name: shm, emptyDir: {medium: Memory}}]

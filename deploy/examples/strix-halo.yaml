# An inference server and an image generator on one Strix Halo.
apiVersion: apps/v1
kind: Deployment
metadata: {name: llm-server}
spec:
  # The GPU has no room for the old and the new pod at once.
  strategy: {type: Recreate}
  selector:
    matchLabels: {app: llm-server}
  template:
    metadata:
      labels: {app: llm-server}
      annotations:
        gpuslice.io/gpumem: 60Gi
        gpuslice.io/gpucores: "60"
        gpuslice.io/model: 8060S
    spec:
      containers:
        - name: server
          image: ollama/ollama:rocm
          resources:
            requests: {cpu: "2", memory: 4Gi}
          volumeMounts: [{name: models, mountPath: /root/.ollama}]
      volumes:
        - {name: models, hostPath: {path: /var/lib/ollama, type: DirectoryOrCreate}}
---
apiVersion: v1
kind: Service
metadata: {name: llm-server}
spec:
  selector: {app: llm-server}
  ports: [{port: 11434}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: image-generator}
spec:
  strategy: {type: Recreate}
  selector:
    matchLabels: {app: image-generator}
  template:
    metadata:
      labels: {app: image-generator}
      annotations:
        gpuslice.io/gpumem: 28Gi
        gpuslice.io/gpucores: "40"
        gpuslice.io/model: 8060S
    spec:
      containers:
        # Put your own image and command here.
        - name: generator
          image: rocm/pytorch:latest
          command: [sleep, infinity]
          # With the tag latest, each start would otherwise need the registry.
          imagePullPolicy: IfNotPresent
          resources:
            requests: {cpu: "2", memory: 4Gi}

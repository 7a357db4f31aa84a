# An inference server and an image generator on one Strix Halo.
apiVersion: v1
kind: Pod
metadata:
  name: llm-server
  annotations:
    gpuslice.io/gpumem: 60Gi
    gpuslice.io/gpucores: "60"
    gpuslice.io/model: 8060S
spec:
  containers:
    - name: server
      image: rocm/pytorch:latest
      command: [sleep, infinity]
---
apiVersion: v1
kind: Pod
metadata:
  name: image-generator
  annotations:
    gpuslice.io/gpumem: 28Gi
    gpuslice.io/gpucores: "40"
    gpuslice.io/model: 8060S
spec:
  containers:
    - name: generator
      image: rocm/pytorch:latest
      command: [sleep, infinity]

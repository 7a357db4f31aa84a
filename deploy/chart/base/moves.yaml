# gpuslice defrag asks for moves here, and the extender records those that are under way.
apiVersion: v1
kind: ConfigMap
metadata: {name: gpuslice-moves, namespace: gpuslice-system}
---
# The extender records here what each namespace has had in the past.
apiVersion: v1
kind: ConfigMap
metadata: {name: gpuslice-history, namespace: gpuslice-system}

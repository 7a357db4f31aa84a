# The replica that places pods writes its name here.
apiVersion: coordination.k8s.io/v1
kind: Lease
metadata: {name: gpuslice-extender, namespace: gpuslice-system}

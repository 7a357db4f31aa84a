# k3s beside NVIDIA GPU Operator: docs/tasks/platforms/k3s.md
manageWholeGpuPods: true
ignoredNamespaces: {gpu-operator: true}
agent:
  # The operator sets it from Node Feature Discovery's label for PCI vendor 10de, in any spelling.
  nodeSelector: {nvidia.com/gpu.present: "true"}
  settings:
    runtimeSocket: /run/k3s/containerd/containerd.sock

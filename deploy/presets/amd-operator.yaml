# AMD Instinct beside AMD GPU Operator: docs/tasks/platforms/amd-operator.md
manageWholeGpuPods: true
ignoredNamespaces: {kube-amd-gpu: true}
gpuPods:
  tolerations: {amd.com/gpu: true}
agent:
  nodeSelector: {feature.node.kubernetes.io/amd-gpu: "true"}

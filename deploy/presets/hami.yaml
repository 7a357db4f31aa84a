# Taking over from HAMi, a node at a time: docs/tasks/hami.md
manageWholeGpuPods: true
agent:
  nodeSelector: {gpuslice.io/agent: "true"}
monitoring:
  hamiMetrics: true

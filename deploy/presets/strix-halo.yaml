# Strix Halo on k3s: docs/tasks/platforms/strix-halo.md
manageWholeGpuPods: true
scheduler:
  # On one box a second replica adds nothing, and its disruption budget would stall a drain.
  replicas: 1
agent:
  settings:
    runtimeSocket: /run/k3s/containerd/containerd.sock
# AMD's own rules miss this device.
nodeFeatureRule:
  devices:
    strix-halo: {vendor: "1002", device: "1586", label: amd-gpu}

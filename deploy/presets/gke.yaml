# GKE with Container-Optimized OS: docs/tasks/platforms/gke.md
manageWholeGpuPods: true
ignoredNamespaces: {gpu-operator: true}
priorityQuota: true
gpuPods:
  runtimeClassName: nvidia-cdi
  tolerations: {nvidia.com/gpu: true}
scheduler:
  # A private cluster's firewall lets the control plane reach only 443 and this.
  webhookPort: 10250
agent:
  # The pools on which GKE's own device plugin is off.
  nodeSelector: {gke-no-default-nvidia-gpu-device-plugin: "true"}
  settings:
    # /usr is read-only, and /var does not let programs run.
    stateDir: /home/kubernetes/bin/gpuslice
    nvidiaDriverRoot: /home/kubernetes/bin/nvidia
    deviceRoot: /

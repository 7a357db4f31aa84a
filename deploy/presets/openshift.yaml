# OpenShift beside a vendor's GPU operator: docs/tasks/platforms/openshift.md
openshift: true
manageWholeGpuPods: true
ignoredNamespaces: {nvidia-gpu-operator: true, openshift-amd-gpu: true}
gpuPods:
  tolerations: {nvidia.com/gpu: true, amd.com/gpu: true}

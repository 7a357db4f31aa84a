apiVersion: v2
name: gpuslice
description: Share NVIDIA and AMD GPUs between Kubernetes pods
type: application
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.29.0-0"
keywords: [gpu, nvidia, amd, scheduler]

# Add the section resources to Kueue's own configuration. docs/tasks/kueue.md says how.
# It turns each spelling of a share into two totals: gpuslice.io/gpumem in bytes, and
# gpuslice.io/gpucores. gpuslice's webhook counts on exactly this arithmetic.
apiVersion: config.kueue.x-k8s.io/v1beta2
kind: Configuration
resources:
  # Never all of gpuslice.io/, because Kueue excludes before it transforms.
  excludeResourcePrefixes: [gpuslice.io/share, gpuslice.io/steered, nvidia.com/priority]
  transformations:
    - input: gpuslice.io/gpus
      strategy: Replace
    - input: gpuslice.io/gpumem
      strategy: Replace
      multiplyBy: gpuslice.io/gpus
      outputs: {gpuslice.io/gpumem: 1}
    - input: gpuslice.io/gpucores
      strategy: Replace
      multiplyBy: gpuslice.io/gpus
      outputs: {gpuslice.io/gpucores: 1}
    # HAMi's memory is in MiB.
    - input: nvidia.com/gpumem
      strategy: Replace
      multiplyBy: nvidia.com/gpu
      outputs: {gpuslice.io/gpumem: 1Mi}
    - input: nvidia.com/gpucores
      strategy: Replace
      multiplyBy: nvidia.com/gpu
      outputs: {gpuslice.io/gpucores: 1}
    - input: amd.com/gpumem
      strategy: Replace
      multiplyBy: amd.com/gpu
      outputs: {gpuslice.io/gpumem: 1Mi}
    - input: amd.com/gpucores
      strategy: Replace
      multiplyBy: amd.com/gpu
      outputs: {gpuslice.io/gpucores: 1}

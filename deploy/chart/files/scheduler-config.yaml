# kube-scheduler's --config. docs/scheduler.md says why each line is there.
apiVersion: kubescheduler.config.k8s.io/v1
kind: KubeSchedulerConfiguration
leaderElection: {leaderElect: true, retryPeriod: 250ms}
profiles:
  - schedulerName: default-scheduler
  - schedulerName: gpuslice
    percentageOfNodesToScore: 100
    plugins:
      score:
        disabled:
          - name: NodeResourcesFit
          - name: NodeResourcesBalancedAllocation
          - name: ImageLocality
    pluginConfig:
      - name: PodTopologySpread
        args: {defaultingType: List}
  - schedulerName: gpuslice-tickets
    percentageOfNodesToScore: 100
    plugins:
      multiPoint:
        disabled: [{name: DynamicResources}]
      score:
        disabled:
          - name: NodeResourcesFit
          - name: NodeResourcesBalancedAllocation
          - name: ImageLocality
    pluginConfig:
      - name: PodTopologySpread
        args: {defaultingType: List}
extenders:
  - urlPrefix: http://127.0.0.1:8888
    filterVerb: filter
    prioritizeVerb: prioritize
    bindVerb: bind
    preemptVerb: preempt
    weight: 1
    nodeCacheCapable: true
    ignorable: false
    httpTimeout: 30s
    managedResources:
      - {name: gpuslice.io/share}
      - {name: gpuslice.io/steered, ignoredByScheduler: true}
      - {name: gpuslice.io/gpus, ignoredByScheduler: true}
      - {name: gpuslice.io/gpumem, ignoredByScheduler: true}
      - {name: gpuslice.io/gpucores, ignoredByScheduler: true}
      - {name: nvidia.com/gpumem, ignoredByScheduler: true}
      - {name: nvidia.com/gpumem-percentage, ignoredByScheduler: true}
      - {name: nvidia.com/gpucores, ignoredByScheduler: true}
      - {name: amd.com/gpumem, ignoredByScheduler: true}
      - {name: amd.com/gpucores, ignoredByScheduler: true}

# kube-scheduler's --config. docs/tasks/scheduler.md says how to use it without the chart.
apiVersion: kubescheduler.config.k8s.io/v1
kind: KubeSchedulerConfiguration
# By default a standby takes up to 4.4 s to see a free Lease. A scheduler whose extender hangs could
# meanwhile restart, and win it back.
leaderElection: {leaderElect: true, retryPeriod: 250ms}
profiles:
  - schedulerName: default-scheduler
  # A profile of its own, so that other pods do not pay for looking at all nodes.
  - schedulerName: gpuslice
    # With a sample of the nodes, a pod could stay pending although a GPU is free.
    percentageOfNodesToScore: 100
    plugins:
      # These scores, and the default spread below, would outweigh the GPU policy.
      score:
        disabled:
          - name: NodeResourcesFit
          - name: NodeResourcesBalancedAllocation
          - name: ImageLocality
    pluginConfig:
      - name: PodTopologySpread
        args: {defaultingType: List}
  # Without DynamicResources, which would wait for a ticket that is made only at the bind.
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
    # The bind writes the allocation.
    bindVerb: bind
    # Without it, pods would be evicted for CPU on nodes where the GPU request does not fit.
    preemptVerb: preempt
    # With more, the GPU policy would override a pod's preferred affinity.
    weight: 1
    # The extender refuses calls with whole Node objects.
    nodeCacheCapable: true
    # While the extender is down, GPU pods would otherwise be bound with no GPU.
    ignorable: false
    # A gang's binds wait for up to 25 s.
    httpTimeout: 30s
    # Only pods with these depend on the extender. A pod can still have the ignored ones because of
    # Kueue or a LimitRange.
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

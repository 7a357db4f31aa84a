# Collections are maps, so that layers of values add up. Take an entry out with false or null.

image:
  registry: ""
  repository: gpuslice
  # Default: the chart's appVersion. A digest may follow: 0.2.0@sha256:...
  tag: ""
  pullPolicy: IfNotPresent
# Secrets in the release's namespace: {my-registry: true}
imagePullSecrets: {}
# gpuslice calls nothing but the API server, and that directly.
proxy:
  http: ""
  https: ""
  noProxy: ""

# For pods that name none: packed, binpack or spread.
policy: packed
# Which pods with only nvidia.com/gpu or amd.com/gpu to take: all (true), none (false), or those
# that no vendor's device plugin could serve (auto).
manageWholeGpuPods: auto
# On Kubernetes 1.34 and later, let a pod with no controller wait for the agent after a reboot.
tickets: true
# Evict for pods of higher priority.
preemption: true
# Within a priority, free room goes to the team that is furthest below its fair share (fair), or to
# the oldest pod (oldest).
order: fair
# How fast a team's past use fades. 0: the past does not count.
usageHalfLife: 7d
# How long a pod runs before it may be evicted for another team's fair share.
minRunSeconds: 1800
# How long a borrower's disruption budget delays the reclaim of a guarantee. 0: for ever.
reclaimPastBudgetsAfterSeconds: 600
# How long a share is measured before spare pods may use what it leaves. 0: no spare pods.
spareWindowSeconds: 600
# The node labels of the domains that keep a gang close together, from the widest to the narrowest.
topology: [topology.kubernetes.io/zone, nvidia.com/gpu.clique]
# Once a pod has been pending this long, the GPUs nearest to fitting it are reserved. 0: never.
reserveAfterSeconds: 600
# With a long backlog, the extender itself binds the next pending pod to a node that the scheduler
# has offered that pod.
directBind: true
# How many pods with gpuslice.io/movable may be evicted in a minute. 0: none.
movesPerMinute: 30
# The node pools that Karpenter or the cluster autoscaler can grow, as in docs/autoscaling.md.
autoscaling:
  # {t4: {nodeSelector: {pool: t4}, gpus: [{vendor: nvidia, model: Tesla T4, memoryMiB: 15360}]}}
  pools: {}
  # Of the placeholder pods. Default: pause, from the registry of scheduler.image.
  image: ""
# How long a GPU is held for a pod between filter and bind.
holdSeconds: 30
# The lifetime of the webhook's certificate, which renews itself.
certificateSeconds: 31536000
# How long the webhook still answers after SIGTERM, while its Service forgets the pod. At most 20.
lingerSeconds: 5
# Their pods never reach the webhook: {gpu-operator: true}
ignoredNamespaces: {}
# These two take a list or a map of names, in which * matches any text.
# Further containers that are never a pod's main one: [my-proxy] or {my-proxy: true}
sidecarContainers:
# Their GPU pods are sent to gpuslice instead: ["*-user-scheduler"]
takeOverSchedulers:
# Other names for GPU resources, as HAMi can be given: {nvidia.com/vgpu: nvidia.com/gpu}
resourceAliases: {}
# Makes a count of GPUs mean a part of each, as NVIDIA's time-slicing does. Give the number of
# replicas, or a size: {nvidia.com/gpu: 4} or {nvidia.com/gpu.shared: 6Gi}
timeSlicing: {}
# Warn at kubectl apply about what looks like a GPU request and is not honoured, about a gang
# that can never be complete, and about a Job that evictions would fail.
warnings: true
# Given to each GPU pod at admission.
gpuPods:
  # Unless the pod names its own. The class must exist.
  runtimeClassName: ""
  # Keys of NoSchedule taints: {nvidia.com/gpu: true}
  tolerations: {}
# Adds the ResourceQuota without which GKE refuses the system priority classes.
priorityQuota: false
# Lets the agent use the privileged SCC, and leaves the scheduler pods' user id to OpenShift.
openshift: false
# The read-only page of gpuslice ui.
page: true
# Serve the metrics, the page and the measured use to anyone. They name every GPU pod and quota.
openMetrics: false
logLevel: info

# Each pod holds a stock kube-scheduler and the extender.
scheduler:
  replicas: 2
  image:
    registry: registry.k8s.io
    repository: kube-scheduler
    # Default: the cluster's version.
    tag: ""
  # The API server must be able to reach the pods on it.
  webhookPort: 8443
  priorityClassName: system-cluster-critical
  nodeSelector: {}
  # By any name: {infra: {key: infra, operator: Exists}}
  tolerations: {}
  resources:
    requests: {cpu: 100m, memory: 128Mi}
  extenderResources:
    requests: {cpu: 100m, memory: 256Mi}

agent:
  priorityClassName: system-node-critical
  # On a node with no GPU the agent waits.
  nodeSelector: {}
  tolerations:
    every-taint: {operator: Exists, effect: NoSchedule}
  resources:
    requests: {cpu: 20m, memory: 160Mi}
  # As in docs/agent.md. stateDir moves the files that the agent puts on the host.
  settings: {}

monitoring:
  # auto: where the cluster has the Prometheus Operator's types.
  serviceMonitors: auto
  # With the recording rules that make `gpuslice report` fast.
  alerts: auto
  # On those objects, for a Prometheus that selects by label: {release: kube-prometheus-stack}
  labels: {}
  interval: 30s
  # A ConfigMap that Grafana's sidecar picks up.
  dashboard: true
  # By name or pattern: {"gpuslice_gpu_power_*": false}
  metrics: {}
  # A label of the containers' metrics, and the pod's label that fills it: {team: example.com/team}
  podLabels: {}
  hamiMetrics: false

# Has Node Feature Discovery label nodes by their PCI devices.
nodeFeatureRule:
  # auto: where the cluster has its type.
  enabled: auto
  # By any name: {strix-halo: {vendor: "1002", device: "1586", label: amd-gpu}}
  devices: {}

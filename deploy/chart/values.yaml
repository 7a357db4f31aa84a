# Collections are maps, so that your values add to a preset's. Take an entry out with false or null.
# Quote label values such as "on" and "true". The chart's schema refuses any other value than these.

image:
  # The registry to which you have pushed gpuslice's image.
  registry: ""
  # The image's name there.
  repository: gpuslice
  # The default is the chart's appVersion. A digest may follow, as in `0.2.0@sha256:...`.
  tag: ""
  # When the kubelet pulls the image.
  pullPolicy: IfNotPresent
# Secrets in the release's namespace, such as `{my-registry: true}`.
imagePullSecrets: {}
proxy:
  # The proxy for HTTP. gpuslice calls nothing but the API server, and that directly.
  http: ""
  # The proxy for HTTPS.
  https: ""
  # More hosts to call directly.
  noProxy: ""

# The policy for pods that name none: packed, binpack or spread.
policy: packed
# Which pods with only nvidia.com/gpu or amd.com/gpu to take: all (true), none (false), or those
# that no vendor's device plugin could serve (auto).
manageWholeGpuPods: auto
# On Kubernetes 1.34 and later, let a pod with no controller wait for the agent after a reboot.
tickets: true
# Evict pods of lower priority to make room. With false, nobody is evicted for a guarantee or a fair
# share either.
preemption: true
# Within a priority, free room goes to the team that is furthest below its fair share (fair), or to
# the oldest pod (oldest).
order: fair
# The time after which a team's past use counts half. With 0, the past does not count.
usageHalfLife: 7d
# How long a pod runs before it may be evicted for another team's fair share.
minRunSeconds: 1800
# How long a borrower's disruption budget delays the reclaim of a guarantee. 0 means for ever, and
# the extender then gets no right to delete tenants' pods.
reclaimPastBudgetsAfterSeconds: 600
# How long a share is measured before spare pods may use what it leaves. 0 turns spare pods off.
spareWindowSeconds: 600
# The node labels of the domains that keep a gang close together, from the widest to the narrowest.
topology: [topology.kubernetes.io/zone, nvidia.com/gpu.clique]
# How long a pod is pending before GPUs are reserved for it. 0 turns reservations off.
reserveAfterSeconds: 600
# When 200 pods or more are pending, the extender itself binds the next one to a node that the
# scheduler has offered that pod.
directBind: true
# In a cluster of at least this many nodes, the extender nominates nodes for the pods that
# arrive faster than the scheduler takes them. 0 turns that off.
nominateFromNodes: 1000
# How many pods may be moved in a minute, at most 120. 0 turns moves off.
movesPerMinute: 30
autoscaling:
  # The pools that Karpenter or the cluster autoscaler can grow, by name, as in
  # docs/tasks/autoscaling.md. There can be 64, and they need Kubernetes 1.30 or later.
  pools: {}
  # The image of the placeholders. The default is pause, from `scheduler.image.registry`.
  image: ""
# How long a chosen GPU is kept for a pod until the scheduler binds it.
holdSeconds: 30
# The lifetime of the webhook's certificate, which renews itself.
certificateSeconds: 31536000
# How long the webhook still answers after SIGTERM, while its Service forgets the pod. It can be at
# most 20, because binds then get another 10 s of the pod's 30.
lingerSeconds: 5
# Namespaces whose pods never reach the webhook, such as `{gpu-operator: true}`.
ignoredNamespaces: {}
# More containers that never get a pod's share by default. Give a list or a map of names, in which *
# matches any text, such as `[my-proxy]` or `{my-proxy: true}`.
sidecarContainers:
# Schedulers whose GPU pods are sent to gpuslice instead, such as `["*-user-scheduler"]`.
takeOverSchedulers:
# Other names for GPU resources, as HAMi can be given: {nvidia.com/vgpu: nvidia.com/gpu}
resourceAliases: {}
# Makes a count of GPUs mean a part of each, as NVIDIA's time-slicing does. Give the number of
# replicas, or a size: `{nvidia.com/gpu: 4}` or `{nvidia.com/gpu.shared: 6Gi}`.
timeSlicing: {}
# Warn at kubectl apply about what looks like a GPU request and is not honoured, about a gang that
# can never be complete, and about a Job that evictions would fail. It needs Kubernetes 1.30.
warnings: true
gpuPods:
  # A RuntimeClass for each GPU pod that names none. The class must exist. The pod's containers
  # without a share get `NVIDIA_VISIBLE_DEVICES=void`.
  runtimeClassName: ""
  # The keys of NoSchedule taints that each GPU pod tolerates, such as `{nvidia.com/gpu: true}`.
  tolerations: {}
# Adds the ResourceQuota without which GKE refuses the system priority classes.
priorityQuota: false
# Lets the agent use the privileged SCC, and leaves the scheduler pods' user id to OpenShift.
openshift: false
# Serve the page of `gpuslice ui`. With false, the commands behave as if the extender were down.
page: true
# Serve the metrics, the page and the measured use to anyone. They name every GPU pod and quota.
openMetrics: false
# How much the extender and the agents log.
logLevel: info

scheduler:
  # The number of pods, each with an unmodified kube-scheduler and the extender.
  replicas: 2
  image:
    # The registry of kube-scheduler's image.
    registry: registry.k8s.io
    # The image's name there.
    repository: kube-scheduler
    # The default is the cluster's version.
    tag: ""
  # The port on which the API server must be able to reach these pods.
  webhookPort: 8443
  # Their PriorityClass.
  priorityClassName: system-cluster-critical
  # The labels of the nodes on which they run.
  nodeSelector: {}
  # Their tolerations by any name, such as `{infra: {key: infra, operator: Exists}}`.
  tolerations: {}
  # The resources of kube-scheduler's container.
  resources:
    requests: {cpu: 100m, memory: 128Mi}
  # The resources of the extender's container.
  extenderResources:
    requests: {cpu: 100m, memory: 256Mi}

agent:
  # The PriorityClass of the agents.
  priorityClassName: system-node-critical
  # The labels of the nodes that get an agent. On a node with no GPU, the agent waits.
  nodeSelector: {}
  # The agents' tolerations, by any name.
  tolerations:
    every-taint: {operator: Exists, effect: NoSchedule}
  # The resources of each agent.
  resources:
    requests: {cpu: 20m, memory: 160Mi}
  # The settings in docs/reference/settings.md. A change takes effect within about a minute.
  settings: {}

monitoring:
  # Add ServiceMonitors. With auto, that happens if the cluster has the Prometheus Operator.
  serviceMonitors: auto
  # The same for the alerts, and for the recording rules that make `gpuslice report` fast.
  alerts: auto
  # Labels for those objects, if Prometheus selects by label: `{release: kube-prometheus-stack}`.
  labels: {}
  # The time between two scrapes.
  interval: 30s
  # Add the ConfigMap `gpuslice-dashboard`, which Grafana's sidecar picks up.
  dashboard: true
  # Turns metrics on or off by name or pattern, as in `{"gpuslice_gpu_power_*": false}`. The longest
  # pattern that matches decides.
  metrics: {}
  # More labels for the containers' metrics, each with the pod's label that fills it, as in `{team:
  # example.com/team}`.
  podLabels: {}
  # Also export the ten metrics of HAMi's dashboard.
  hamiMetrics: false

nodeFeatureRule:
  # Have Node Feature Discovery label nodes by PCI device. With auto, do so if it is installed.
  enabled: auto
  # The devices by any name, as in `{strix-halo: {vendor: "1002", device: "1586", label: amd-gpu}}`.
  devices: {}

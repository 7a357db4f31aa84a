"""Every name that users, manifests and stored objects depend on.

`make docs` makes a table of each section that begins with `==`, from the comments that begin with
a colon.
"""

from gpuslice.objects import vendors

PREFIX = "gpuslice.io/"
SCHEDULER = "gpuslice"

# == Resource limits that the webhook adds

#: Each GPU container takes one of these slots, which the agent offers to the kubelet.
SLOT = PREFIX + "share"
#: A pod with no GPU gets 0 of this, which makes the scheduler consult the extender.
STEERED = PREFIX + "steered"

# == Annotations of a pod

#: The memory to allocate on each GPU, such as `4Gi` or `25%`. The default is the whole GPU. This
#: and the next three are the amounts, and each also takes the suffix `.CONTAINER`.
GPUMEM = PREFIX + "gpumem"
#: The most memory that the container may use, capped at the GPU's size. Above `gpumem` it bursts,
#: and can be evicted. The default is `gpumem`.
GPUMEM_LIMIT = PREFIX + "gpumem-limit"
#: The percentage of each GPU's compute to allocate, as `"30"` or `30%`. With the default of 0, the
#: container uses the compute that others leave.
GPUCORES = PREFIX + "gpucores"
#: The number of different GPUs, all on one node. The default is 1.
GPUS = PREFIX + "gpus"
AMOUNTS = (GPUMEM, GPUMEM_LIMIT, GPUCORES, GPUS)

AMOUNT_ALIASES = {
    "gpumem": GPUMEM,
    "gpucores": GPUCORES,
    vendors.NVIDIA.memory: GPUMEM,
    vendors.NVIDIA.cores: GPUCORES,
}
#: The container that gets the amounts with no suffix. The default is the first app container.
CONTAINER = PREFIX + "container"

#: `nvidia` or `amd`. This and the next three take lists with commas, ignore case, and apply to
#: every GPU container of the pod.
VENDOR = PREFIX + "vendor"
#: The GPU models to use. A model matches if its name has every word that you give, so `A100 80GB`
#: matches `NVIDIA A100-SXM4-80GB`, and `A10` does not.
MODEL = PREFIX + "model"
#: The GPU models to avoid.
EXCLUDE_MODEL = PREFIX + "exclude-model"
#: The ids of the GPUs to use, as `gpuslice nodes NODE` lists them.
GPU_ID = PREFIX + "gpu-id"
SELECTORS = (VENDOR, MODEL, EXCLUDE_MODEL, GPU_ID)

#: How to choose among the GPUs that have room: `packed`, `binpack` or `spread`.
POLICY = PREFIX + "policy"
#: `required` asks for a MIG instance or an AMD partition, and `excluded` rules those out.
ISOLATION = PREFIX + "isolation"
#: `"off"` keeps the limiter out of the pod, unless the node has the setting `limiter: required`.
LIMITER = PREFIX + "limiter"
#: With `required`, each container's GPUs must be joined by NVLink or XGMI. The default is
#: `preferred`.
LINKS = PREFIX + "links"
#: `"true"` makes a spare pod, which runs in memory that nobody uses.
SPARE = PREFIX + "spare"
#: `high`, `normal` or `low` decides whose launches go first on an NVIDIA GPU. It is read when a
#: container first starts. The default is `normal`.
COMPUTE_PRIORITY = PREFIX + "compute-priority"

# == Annotations of a gang's member

#: The gang's name within its namespace. Without it, the webhook names the gang after the pod's
#: controller. All versions of a Deployment are one gang, and so is each group of a LeaderWorkerSet.
GANG = PREFIX + "gang"
#: How many members must be bound together, from 1 to 1024. If the members disagree, the largest
#: number counts.
GANG_SIZE = PREFIX + "gang-size"
#: A node label. All members must be on nodes with one value of it, also those with no GPU.
GANG_WITHIN = PREFIX + "gang-within"
#: A node label whose domains the gang tries first.
GANG_NEAR = PREFIX + "gang-near"
#: How long the gang may lack members before the rest are evicted, such as `15m`. The time starts
#: again when the leading extender changes. The default is for ever.
GANG_TIMEOUT = PREFIX + "gang-timeout"
GANG_OPTIONS = (GANG_WITHIN, GANG_NEAR, GANG_TIMEOUT)
# The node labels whose values are domains, from the widest to the narrowest.
TOPOLOGY = ("topology.kubernetes.io/zone", "nvidia.com/gpu.clique")

# == Annotations or labels of a pod or its namespace

#: `"true"` lets gpuslice move the pod. The pod's own value counts before its namespace's.
MOVABLE_POD = PREFIX + "movable"
#: A time such as `30m`, `2h` or `1d`, after which an idle pod is evicted. The shortest applies.
IDLE_TIMEOUT = PREFIX + "idle-timeout"
#: `when-needed` evicts an idle pod only to make room for another. The default is `evict`, which
#: also applies if either the pod or its namespace says so.
IDLE_ACTION = PREFIX + "idle-action"
FOR_NAMESPACES_TOO = (MOVABLE_POD, IDLE_TIMEOUT, IDLE_ACTION)

# == Annotations of a ResourceQuota

#: The memory that the namespace can always get. A suffix such as `.h100` ties it to one model. If
#: several quotas state a guarantee, the smallest counts. A value such as `2M` is unclear, so write
#: `2000000` for that many MiB.
GUARANTEED_GPUMEM = PREFIX + "guaranteed-gpumem"
#: The same for cores, of which each GPU has 100.
GUARANTEED_GPUCORES = PREFIX + "guaranteed-gpucores"
#: The namespace's part of what the guarantees leave, compared with its siblings'. It is a number
#: from 0 to a million, and the default is 1.
WEIGHT = PREFIX + "weight"
#: The namespace of its department, whose weight, guarantees and quotas cover all beneath it. The
#: tree can be 16 levels deep. A department's own pods count as one more team of weight 1.
PARENT = PREFIX + "parent"

# == Names that gpuslice writes

#: On a pod, its shares as JSON. It is dropped from a pod that is created with it, as from a backup.
ALLOCATION = PREFIX + "allocation"
#: On a pod, the GPU limits that the webhook took out of its containers. A kubelet that once had the
#: vendor's plugin would fail a pod that names them, and kube-scheduler would take five minutes to
#: retry it on a new node.
MOVED_LIMITS = PREFIX + "moved-limits"
#: On a pending pod, a value that the extender changes to make the scheduler try it again.
WOKEN = PREFIX + "woken"
WRITTEN = (ALLOCATION, MOVED_LIMITS, WOKEN)
#: On a pod, the node that the extender has nominated. It tells that nomination from one of the
#: scheduler's own.
NOMINATED = "scheduling.gpuslice.io/nominated"
#: On a pod, what the webhook has decided. It is not under `gpuslice.io/`, where an unknown key
#: counts as a misspelt request.
ADMISSION = "admission.gpuslice.io/record"
#: On a pod, API_GROUP/NAME of the PodGroup that another tool's mark names.
POD_GROUP = "admission.gpuslice.io/pod-group"
#: On a bound pod, a token for the latest edit of its amounts.
RESIZE = "admission.gpuslice.io/resize"
#: On a bound pod, the token of the last resize that is done.
RESIZED = "admission.gpuslice.io/resized"

#: On a Node, the GPUs that are closed to new pods.
CORDON = PREFIX + "cordon"
#: On a Node, a token that asks its agent to let go of the driver.
DRAIN = PREFIX + "drain"

#: A label of the pods that the extender makes for an autoscaler or a scheduler to see.
PLACEHOLDER = PREFIX + "placeholder"
# Its value on those that hold RAM. On the others it is "true".
RAM_HOLDER = "ram"
#: A label that names a placeholder's pool.
POOL = PREFIX + "pool"
#: A condition of a pending pod, which says whether a node has been asked for.
NODE_REQUESTED = PREFIX + "NodeRequested"
#: The ConfigMap that owns the placeholders, so that Kubernetes deletes them with the last pool.
AUTOSCALING_CONFIG_MAP = "gpuslice-autoscaling"
# More ConfigMaps in the extender's namespace.
MOVES_CONFIG_MAP = "gpuslice-moves"
HISTORY_CONFIG_MAP = "gpuslice-history"
#: The PriorityClass of every spare pod. Its value is -1,000,000,000, so such a pod asks for no
#: node.
SPARE_CLASS = "gpuslice-spare"
# How the name of a self-test's PriorityClass begins.
SELFTEST = "gpuslice-selftest-"

AGENT_LABEL = ("app.kubernetes.io/name", "gpuslice-agent")

# The webhook for new pods.
WEBHOOK = "pods.gpuslice.io"
#: On the webhook's configuration of a local cluster, where the extender serves its page.
LOCAL_PAGE = PREFIX + "local-page"
#: On the webhook's configuration of a local cluster, where its Prometheus listens or will listen.
LOCAL_PROMETHEUS = PREFIX + "local-prometheus"
#: On the webhook's configuration, the extender's `--resource-aliases` as JSON, for the commands.
RESOURCE_ALIASES = PREFIX + "resource-aliases"
#: On the webhook's configuration, the extender's `--take-over-schedulers`, joined by commas.
TAKEN_OVER_SCHEDULERS = PREFIX + "take-over-schedulers"

# The DRA driver and its DeviceClass.
DRIVER = "gpu.gpuslice.io"
# Before the name of a DeviceClass, a limit that asks for its devices.
CLASS_RESOURCE = "deviceclass.resource.kubernetes.io/"
# A pod's own name for its ticket. The claim's name begins with it too.
TICKET = "gpuslice-ticket"
TICKET_DRIVER = "ticket.gpuslice.io"
# After the scheduler's name, that of its profile for pods with a ticket.
TICKET_PROFILE = "-tickets"

VENDORS = tuple(vendors.VENDORS)
POLICIES = ("binpack", "spread", "packed")

# The amounts that also work as resource limits.
OWN_LIMITS = (GPUS, GPUMEM, GPUCORES)
# HAMi's resource limits. The counts are also the vendors' own.
COUNT_LIMITS = tuple(each.count for each in vendors.VENDORS.values())
SHARE_LIMITS = tuple(key for each in vendors.VENDORS.values() for key in each.shares)
PERCENTAGES = tuple(filter(None, (each.percentage for each in vendors.VENDORS.values())))
# What NVIDIA's device plugin can call the replicas of a time-sliced GPU.
SHARED_GPU = vendors.NVIDIA.count + ".shared"
HAMI_PRIORITY = "nvidia.com/priority"

# By resource, the amount that it states.
LIMIT_AMOUNTS = {key: key for key in OWN_LIMITS} | {
    key: {vendor.count: GPUS, vendor.cores: GPUCORES}.get(key, GPUMEM)
    for key, vendor in vendors.BY_RESOURCE.items()
}
# The resources that admission takes out of a container.
MOVABLE = frozenset((*LIMIT_AMOUNTS, HAMI_PRIORITY))

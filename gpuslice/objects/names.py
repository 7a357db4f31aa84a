"""Every name that users, manifests and stored objects depend on."""

from gpuslice.objects import vendors

PREFIX = "gpuslice.io/"
SCHEDULER = "gpuslice"

# The extended resource of which every GPU container takes one.
SLOT = PREFIX + "share"
# A pod with no GPU asks for none of this, which makes the scheduler consult the extender.
STEERED = PREFIX + "steered"

# Amounts. Each also takes the suffix .CONTAINER.
GPUMEM = PREFIX + "gpumem"
GPUMEM_LIMIT = PREFIX + "gpumem-limit"
GPUCORES = PREFIX + "gpucores"
GPUS = PREFIX + "gpus"
AMOUNTS = (GPUMEM, GPUMEM_LIMIT, GPUCORES, GPUS)

AMOUNT_ALIASES = {
    "gpumem": GPUMEM,
    "gpucores": GPUCORES,
    vendors.NVIDIA.memory: GPUMEM,
    vendors.NVIDIA.cores: GPUCORES,
}
# The container that amounts with no suffix apply to.
CONTAINER = PREFIX + "container"

VENDOR = PREFIX + "vendor"
MODEL = PREFIX + "model"
EXCLUDE_MODEL = PREFIX + "exclude-model"
GPU_ID = PREFIX + "gpu-id"
SELECTORS = (VENDOR, MODEL, EXCLUDE_MODEL, GPU_ID)

POLICY = PREFIX + "policy"
ISOLATION = PREFIX + "isolation"
LIMITER = PREFIX + "limiter"
LINKS = PREFIX + "links"
SPARE = PREFIX + "spare"
COMPUTE_PRIORITY = PREFIX + "compute-priority"

GANG = PREFIX + "gang"
GANG_SIZE = PREFIX + "gang-size"
GANG_WITHIN = PREFIX + "gang-within"
GANG_NEAR = PREFIX + "gang-near"
GANG_TIMEOUT = PREFIX + "gang-timeout"
GANG_OPTIONS = (GANG_WITHIN, GANG_NEAR, GANG_TIMEOUT)
# The node labels whose values are domains, from the widest to the narrowest.
TOPOLOGY = ("topology.kubernetes.io/zone", "nvidia.com/gpu.clique")

# Of a pod or its namespace, as an annotation or a label.
MOVABLE_POD = PREFIX + "movable"
IDLE_TIMEOUT = PREFIX + "idle-timeout"
IDLE_ACTION = PREFIX + "idle-action"
FOR_NAMESPACES_TOO = (MOVABLE_POD, IDLE_TIMEOUT, IDLE_ACTION)

# Annotations of a ResourceQuota.
GUARANTEED_GPUMEM = PREFIX + "guaranteed-gpumem"
GUARANTEED_GPUCORES = PREFIX + "guaranteed-gpucores"
WEIGHT = PREFIX + "weight"
PARENT = PREFIX + "parent"

# Annotations that gpuslice writes.
ALLOCATION = PREFIX + "allocation"
MOVED_LIMITS = PREFIX + "moved-limits"
WOKEN = PREFIX + "woken"
WRITTEN = (ALLOCATION, MOVED_LIMITS, WOKEN)
# Not under PREFIX, where an unknown key counts as a misspelt request.
ADMISSION = "admission.gpuslice.io/record"
# API_GROUP/NAME of the PodGroup that another tool's mark names.
POD_GROUP = "admission.gpuslice.io/pod-group"
# Admission gives each edit of a bound pod's amounts a token. The second has the last that is done.
RESIZE = "admission.gpuslice.io/resize"
RESIZED = "admission.gpuslice.io/resized"

# Annotations of a Node: the GPUs that are closed to new pods, and a token that asks its agent
# to let go of the driver.
CORDON = PREFIX + "cordon"
DRAIN = PREFIX + "drain"

# Labels of the pods that the extender makes for an autoscaler or a scheduler to see.
PLACEHOLDER = PREFIX + "placeholder"
# Its value on those that hold RAM. On the others it is "true".
RAM_HOLDER = "ram"
POOL = PREFIX + "pool"
# A condition of a pending pod, which says whether a node has been asked for.
NODE_REQUESTED = PREFIX + "NodeRequested"
# ConfigMaps in the extender's namespace.
AUTOSCALING_CONFIG_MAP = "gpuslice-autoscaling"
MOVES_CONFIG_MAP = "gpuslice-moves"
HISTORY_CONFIG_MAP = "gpuslice-history"
# The PriorityClass that admission gives every spare pod.
SPARE_CLASS = "gpuslice-spare"
# How the name of a self-test's PriorityClass begins.
SELFTEST = "gpuslice-selftest-"

AGENT_LABEL = ("app.kubernetes.io/name", "gpuslice-agent")

# The webhook for new pods.
WEBHOOK = "pods.gpuslice.io"
# On the webhook's configuration of a local cluster: where the extender serves its page.
LOCAL_PAGE = PREFIX + "local-page"
# There too: where its Prometheus listens, or will once it has started.
LOCAL_PROMETHEUS = PREFIX + "local-prometheus"
# On the webhook's configuration, for the commands: the extender's --resource-aliases, as JSON.
RESOURCE_ALIASES = PREFIX + "resource-aliases"
# There too: its --take-over-schedulers, with commas between them.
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

"""API paths."""

from urllib.parse import quote

PODS = "/api/v1/pods"
NODES = "/api/v1/nodes"
NAMESPACES = "/api/v1/namespaces"
QUOTAS = "/api/v1/resourcequotas"
LIMIT_RANGES = "/api/v1/limitranges"
VOLUMES = "/api/v1/persistentvolumes"
VOLUME_CLAIMS = "/api/v1/persistentvolumeclaims"
STORAGE_CLASSES = "/apis/storage.k8s.io/v1/storageclasses"
PRIORITY_CLASSES = "/apis/scheduling.k8s.io/v1/priorityclasses"
DISRUPTION_BUDGETS = "/apis/policy/v1/poddisruptionbudgets"
GPU_NODES = "/apis/gpuslice.io/v1alpha1/gpunodes"
ACCESS_KEY = "/apis/gpuslice.io/v1alpha1/gpuaccesskeys/gpuslice"
DRA = "/apis/resource.k8s.io/v1"
CLAIMS = f"{DRA}/resourceclaims"
DEVICE_CLASSES = f"{DRA}/deviceclasses"
SLICES = f"{DRA}/resourceslices"
WEBHOOKS = "/apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations/gpuslice"
# The API server calls webhooks in the order of their configurations' names.
LAST_WEBHOOKS = f"{WEBHOOKS.rpartition('/')[0]}/zzzzzz-gpuslice"

# Finished pods hold no share. To a watch, a pod that finishes looks deleted.
UNFINISHED = "status.phase!=Succeeded,status.phase!=Failed"


def named(collection: str, name: str) -> str:
    return f"{collection}/{quote(name, safe='')}"


def namespaced(namespace: str, resource: str, group: str = "/api/v1") -> str:
    return f"{named(f'{group}/namespaces', namespace)}/{resource}"


def within(namespace: str, collection: str) -> str:
    """Returns a namespace's part of a collection, or all of it for no namespace."""
    group, _, resource = collection.rpartition("/")
    return namespaced(namespace, resource, group) if namespace else collection


def lease(namespace: str, name: str) -> str:
    return named(namespaced(namespace, "leases", "/apis/coordination.k8s.io/v1"), name)


def claims(namespace: str) -> str:
    return namespaced(namespace, "resourceclaims", DRA)


def claim(namespace: str, name: str) -> str:
    return named(claims(namespace), name)


def pod(namespace: str, name: str) -> str:
    return named(namespaced(namespace, "pods"), name)


def config_map(namespace: str, name: str) -> str:
    return named(namespaced(namespace, "configmaps"), name)

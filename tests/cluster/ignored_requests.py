"""Objects that look as if they ask for a GPU, with words that the warning must have."""

from gpuslice.requests.gangs import MAX_GANG_SIZE
from tests.builders import container, manifest

LABELS = {"app": "a"}
ASKS = {"annotations": {"gpuslice.io/gpumem": "4000"}}
CUSTOM_KINDS = ("PyTorchJob", "RayCluster", "RayJob", "JobSet", "Workflow", "Widget")


def template(annotations=None, limits=None, labels=None, restart="Always", scheduler=""):
    spec = {"restartPolicy": restart} | ({"schedulerName": scheduler} if scheduler else {})
    pod = manifest("", annotations, limits=limits, spec=spec)
    about = {"annotations": pod["metadata"]["annotations"], "labels": LABELS | (labels or {})}
    return {"metadata": about, "spec": pod["spec"]}


def made(version, kind, spec, about=None):
    about = {"name": "x", **(about or {})}
    return {"apiVersion": version, "kind": kind, "metadata": about, "spec": spec}


def pod(*args, **kwargs):
    inner = template(*args, **kwargs)
    return made("v1", "Pod", inner["spec"], inner["metadata"])


def deployment(*args, about=None, kind="Deployment", replicas=None, **kwargs):
    spec = {"selector": {"matchLabels": LABELS}, "template": template(*args, **kwargs)}
    return made("apps/v1", kind, spec | ({"replicas": replicas} if replicas else {}), about)


def cron_job(*args, job=None, **kwargs):
    inner = {
        "metadata": job or {},
        "spec": {"template": template(*args, restart="Never", **kwargs)},
    }
    return made("batch/v1", "CronJob", {"schedule": "@daily", "jobTemplate": inner})


def group_of(kind):
    return "argoproj.io" if kind == "Workflow" else "example.com"


def custom(kind, inner, about=None):
    holder = {"template": inner}
    ray = {"headGroupSpec": {"template": template()}, "workerGroupSpecs": [holder]}
    step = {"name": "train", "metadata": inner["metadata"]}
    spec = {
        "PyTorchJob": {"pytorchReplicaSpecs": {"Worker": holder}},
        "RayCluster": ray,
        "RayJob": {"rayClusterSpec": ray},
        "JobSet": {"replicatedJobs": [{"template": {"spec": holder}}]},
        "Workflow": {"templates": [step | {"container": inner["spec"]["containers"][0]}]},
        "Widget": {"size": 3, "tags": ["a"], "worker": {"podTemplate": inner}},
    }[kind]
    return made(f"{group_of(kind)}/v1", kind, spec, about)


def quota(*keys, about=None):
    return made("v1", "ResourceQuota", {"hard": dict.fromkeys(keys, "1")}, about)


def limit_range(key):
    return made("v1", "LimitRange", {"limits": [{"type": "Container", "max": {key: "9000"}}]})


SIZE, PART = 'gpuslice.io/gpumem: "3000"', 'gpuslice.io/gpumem: "10%"'
CORES, COUNT = 'gpuslice.io/gpucores: "40"', 'gpuslice.io/gpus: "3"'
GANG, GUARANTEE = {"gpuslice.io/gang-size": "6"}, {"gpuslice.io/guaranteed-gpumem": "160Gi"}
QUEUED = {"labels": {"kueue.x-k8s.io/queue-name": "gpus"}}
# A key, its value, and what the user is told to write.
ANNOTATIONS = [
    ("gpuslice.com/gang-size", "5", 'gpuslice.io/gang-size: "5"'),
    ("gpu_fraction", "0.1", PART),
    ("gpu_fraction", ".07", 'gpuslice.io/gpumem: "7%"'),
    ("run.ai/gpu-fraction", "0,125", 'gpuslice.io/gpumem: "12.5%"'),
    ("run.ai/gpu-fraction", "0,25", 'gpuslice.io/gpumem: "25%"'),
    ("run.ai/gpu-fraction", "1", 'gpuslice.io/gpumem: "100%"'),
    ("gpu_memory", "30000", 'gpuslice.io/gpumem: "30000"'),
    ("gpu_memory", "lots", 'gpuslice.io/gpumem, with a value such as "4Gi"'),
    ("gpu_fraction_num-devices", "3", COUNT),
    ("GPUMEM", " 3000 ", SIZE),
    ("gpu_cores", "40", CORES),
    ("gpu_cores", "400", 'gpuslice.io/gpucores, with a value such as "30"'),
    ("gpuslice.com/gpumem", "1.5 GiB", 'gpuslice.io/gpumem: "1.5 GiB"'),
    ("gpu-slice.io/model", "A10,T4", 'gpuslice.io/model: "A10,T4"'),
    ("gpusplice.io/gpumem-limit", "12Gi", 'gpuslice.io/gpumem-limit: "12Gi"'),
    ("gpuslice.io.gpucores", "40", CORES),
    ("amd.com/gpumem", "3,000", SIZE),
    ("nvidia.com/gpu", "3", COUNT),
    ("nvidia.com/gpu-memory", "3000", SIZE),
]
RESOURCES = [
    ("nvidia.com/gpumemory", 3000, SIZE),
    ("nvidia.com/gpucore", 40, CORES),
    ("nvidia.com/vgpu", 3, COUNT),
    ("gpuslice.io/memory", "6Gi", 'gpuslice.io/gpumem: "6Gi"'),
    ("volcano.sh/vgpu-number", 3, COUNT),
    ("volcano.sh/vgpu-memory", 3000, SIZE),
    ("aliyun.com/gpu-mem", 3, 'gpuslice.io/gpumem: "3Gi"'),
    ("aliyun.com/gpu-mem", 3000, SIZE),
    ("aliyun.com/gpu-core.percentage", 40, 'gpuslice.io/gpucores: "40%"'),
    ("tencent.com/vcuda-core", 40, CORES),
    ("tencent.com/vcuda-memory", 10, 'gpuslice.io/gpumem: "2560"'),
    ("koordinator.sh/gpu-memory-ratio", 10, PART),
    ("koordinator.sh/gpu", 10, PART),
]
UNCLEAR = [
    ("gpumem", "3000m", SIZE),
    ("gpumem", "1,5Gi", 'gpuslice.io/gpumem: "1.5Gi"'),
    ("gpumem", "0.1", PART),
    *(("gpumem", text, 'gpuslice.io/gpumem, with a value such as "4Gi"') for text in ("0", "")),
    ("gpuslice.io/gpucores.app", "0.4", 'gpuslice.io/gpucores.app: "40%"'),
    ("gpuslice.io/gpumem.container", "0.1", 'gpuslice.io/gpumem.container: "10%"'),
    ("gpuslice.io/gpus", "0", 'gpuslice.io/gpus, with a value such as "2"'),
    ("gpu-fraction", "0,1", PART),
    ("gpu-fraction", "10", PART),
    ("gpu-fraction", "1.0", 'gpuslice.io/gpumem: "100%"'),
    ("gpu-memory", "3,000", SIZE),
]
KAI = {"gpu-fraction": "0.1"}
QUOTA_KEYS = {
    "limits.gpuslice.io/gpumemory": "limits.gpuslice.io/gpumem",
    "limit.gpuslice.io/gpucores": "limits.gpuslice.io/gpucores",
    "requests.gpuslice.com/gpus": "limits.gpuslice.io/gpus",
    "limits.nvidia.com/gpumem-percentage": "limits.gpuslice.io/gpumem",
    "limits.nvidia.com/gpu-mem": "limits.gpuslice.io/gpumem",
    "limits.gpuslice.io/gpumem-h100": "limits.gpuslice.io/gpumem.h100",
    "limits.gpuslice.io/gpus-h100": "limits.gpuslice.io/gpus.h100",
    "limits.gpuslice.io/gpucore.l4": "limits.gpuslice.io/gpucores.l4",
    "limits.nvidia.com/gpumem.h100": "limits.gpuslice.io/gpumem.h100",
}

WARNED = [
    *(
        (deployment(about=ASKS, kind=kind), f"gpuslice.io/gpumem has no effect on a {kind}")
        for kind in ("Deployment", "StatefulSet", "DaemonSet")
    ),
    (deployment(about={"annotations": {"nvidia.com/gpucores": "30"}}), "no effect on a Deployment"),
    (deployment(ASKS["annotations"], about={"annotations": {"gpuslice.io/model": "T4"}}), "/model"),
    (cron_job(job=ASKS), "no effect on a CronJob"),
    (made("v1", "Namespace", {}, ASKS), "no effect on a Namespace"),
    *((custom(kind, template(), ASKS), f"no effect on a {kind}") for kind in CUSTOM_KINDS),
    *((custom(kind, template({"gpu_fraction": "0.1"})), PART) for kind in CUSTOM_KINDS),
    (
        pod(labels={"gpuslice.io/gpumem": "3000"}),
        f"asks for no GPU. Write the pod annotation {SIZE}",
    ),
    (deployment(labels={"gpucores": "40"}), CORES),
    (deployment(labels=KAI), PART),
    (pod(ASKS["annotations"], labels={"gpucores": "40"}), CORES),
    (pod(ASKS["annotations"] | {"gpu-cores": "40"}), CORES),
    (deployment(about={"labels": {"gpuslice.io/gpus": "3"}}), COUNT),
    *((pod({key: v}), f"annotation {key}. Write {right}") for key, v, right in ANNOTATIONS),
    *((cron_job(limits={key: value}), right) for key, value, right in RESOURCES),
    (pod(limits={"volcano.sh/vgpu-cores": 40}), CORES),
    (deployment({"gpuslice.io/gpumemory": "3000"}), SIZE),
    (deployment({"gpuslice.io/modle": "T4"}), "/model"),
    *((deployment({key: v}), f"is refused. Write {right}") for key, v, right in UNCLEAR),
    *(
        (make(*arguments, **more), words)
        for make in (pod, deployment)
        for arguments, more, words in (
            ([KAI], {"scheduler": "kai-scheduler"}, "takeOverSchedulers lists kai-scheduler"),
            ([KAI | ASKS["annotations"]], {}, "gpu-fraction is ignored"),
            ([KAI], {"labels": {"kai.scheduler/queue": "vision"}}, "a namespace for vision"),
            ([{}, {"nvidia.com/gpu.shared": 1}], {}, "the value timeSlicing"),
        )
    ),
    (deployment(KAI, about={"labels": {"runai/queue": "vision"}}), "a namespace for vision"),
    (deployment(about={"annotations": KAI}), "gpu-fraction has no effect on a Deployment"),
    (deployment(KAI | {"gpu-memory": "3000"}), "needs one of"),
    (deployment(KAI, {"nvidia.com/gpu": 1}), "needs one of"),
    (deployment({"gpu-fraction-num-devices": "2"}), "needs one of"),
    (pod(KAI, labels={"hami.io/webhook": "ignore"}), "did not admit the pod"),
    (cron_job({"gpu-memory": "3000"}, job=QUEUED), f"Write the resource limit {SIZE}"),
    (cron_job({"gpumem": "6Gi"}, job=QUEUED), 'the resource limit gpuslice.io/gpumem: "6Gi"'),
    (
        cron_job(KAI, job=QUEUED),
        'the resource limit gpuslice.io/gpumem, with a value such as "4Gi"',
    ),
    *(
        (make(ASKS["annotations"], {key: 1}), f"does not manage {key}")
        for make in (pod, deployment)
        for key in ("nvidia.com/mig-1g.10gb", "nvidia.com/gpu.shared", "gpu.intel.com/i915")
    ),
    (pod(ASKS["annotations"], labels={"hami.io/webhook": "ignore"}), "did not admit the pod"),
    *((quota(key), f"enforce {key}. Write {right}") for key, right in QUOTA_KEYS.items()),
    (limit_range("nvidia.com/gpumemory"), "Write gpuslice.io/gpumem"),
    (cron_job(ASKS["annotations"], job=QUEUED), "Kueue does not charge a CronJob"),
    (deployment(ASKS["annotations"], about=QUEUED, kind="StatefulSet"), "the resource limit"),
    (deployment(about={"annotations": GANG}), "gang-size has no effect on a Deployment"),
    (deployment(labels=GANG), "Write the pod annotation gpuslice.io/gang-size"),
    (deployment({"gpuslice.io/gang-count": "5"}), 'Write gpuslice.io/gang-size: "5"'),
    (deployment({"gpuslice.io/gang-name": "a"}), 'Write gpuslice.io/gang: "a"'),
    (deployment({"gpuslice.io/gang": "a"}), "the gang has no size"),
    *((deployment(dict.fromkeys(GANG, size)), "unclear") for size in (0, MAX_GANG_SIZE + 1)),
    (deployment(GANG, replicas=5), "spec.replicas is 5"),
    (pod(GANG, labels={"hami.io/webhook": "ignore"}), "did not admit the pod"),
    *(
        (misplaced, "A guarantee belongs on a ResourceQuota")
        for misplaced in (
            made("v1", "Namespace", {}, {"annotations": GUARANTEE}),
            deployment(about={"annotations": GUARANTEE}),
            deployment(GUARANTEE),
            pod(GUARANTEE),
            pod(GUARANTEE | ASKS["annotations"]),
        )
    ),
    *(
        (make({f"gpuslice.io/{key}": "1"}), f"A {key} belongs on a ResourceQuota")
        for key in ("weight", "parent")
        for make in (lambda keys: made("v1", "Namespace", {}, {"annotations": keys}), deployment)
    ),
    *(
        (quota("pods", about={"annotations": {key: "1"}}), f"Write gpuslice.io/{right}")
        for key, right in {
            "gpuslice.io/guarenteed-gpumem": "guaranteed-gpumem",
            "gpuslice.io/gpumem": "guaranteed-gpumem",
            "guaranteed-gpucores": "guaranteed-gpucores",
            "gpuslice.io/guaranteed-gpumem-h100": "guaranteed-gpumem.h100",
            "guaranteed-gpucores.l4": "guaranteed-gpucores.l4",
            "gpuslice.io/wieght": "weight",
            "gpuslice.com/weight": "weight",
            "gpuslice.io/weight.h100": "weight",
            "gpuslice.io/department": "parent",
        }.items()
    ),
]

_RIGHT = {"gpuslice.io/gpumem.app": " 1.5 GiB", "gpucores": "30%", "gpuslice.io/model": "A10"}
_OF_A_TEAM = {
    "gpuslice.io/weight": "2",
    "gpuslice.io/parent": "research",
    "gpuslice.io/guaranteed-gpumem.h100": "80Gi",
    "gpuslice.io/guaranteed-gpucores.a100-sxm4": "100",
}
QUIET = [
    pod(),
    *(
        make(annotations)
        for make in (pod, deployment)
        for annotations in (
            KAI | {"gpu-fraction-num-devices": "2", "gpu-fraction-container-name": "app"},
            {"gpu-memory": "30000"},
        )
    ),
    deployment(KAI, {"nvidia.com/gpu": 0}),
    deployment(
        None, {"nvidia.com/gpu": 1}, {"kai.scheduler/queue": "a"}, scheduler="kai-scheduler"
    ),
    *(
        deployment(ASKS["annotations"] | {f"gpuslice.io/{key}": text})
        for key, text in (("spare", "true"), ("compute-priority", "low"), ("idle-action", "evict"))
    ),
    pod(_RIGHT, {"nvidia.com/hostdev": 1}),
    deployment(_RIGHT, about={"annotations": _RIGHT}),
    *(deployment({"gpuslice.io/gpumem": text}) for text in ("4k", "25%", "4G", "500M", "512Mi")),
    deployment({"nvidia.com/use-gputype": "A10"}, {"nvidia.com/gpu": 1, "nvidia.com/gpumem": 900}),
    deployment(labels={"gpu": "true", "gpus": "2", "gpu-memory-utilization": "high"}),
    deployment(limits={"nvidia.com/mig-1g.10gb": 1}),
    pod(limits={"gpu.intel.com/i915": 1}),
    *(custom(kind, template(ASKS["annotations"])) for kind in CUSTOM_KINDS),
    # Its controller may copy the annotation, as those of Tekton and KServe do.
    made("example.com/v1", "Widget", {"steps": [container()]}, ASKS),
    made("v1", "Service", {"ports": [{"port": 80}]}, ASKS),
    quota(
        "limits.gpuslice.io/gpumem",
        "requests.nvidia.com/gpu",
        "requests.gpuslice.io/share",
        "gpu.gpuslice.io.deviceclass.resource.k8s.io/devices",
    ),
    limit_range("nvidia.com/gpumem-percentage"),
    quota("pods", about={"annotations": GUARANTEE | {"gpuslice.io/guaranteed-gpucores": "200"}}),
    quota(
        *(f"limits.gpuslice.io/{amount}.a100-sxm4" for amount in ("gpumem", "gpucores", "gpus")),
        "requests.nvidia.com/gpu.shared",
        about={"annotations": _OF_A_TEAM},
    ),
    made("v1", "Namespace", {}, {"annotations": {"hnc.x-k8s.io/parent": "a", "weight": "2"}}),
    deployment({"gpuslice.io/gpumem.weights": "4Gi"}),
    deployment(dict.fromkeys(GANG, MAX_GANG_SIZE), replicas=MAX_GANG_SIZE),
    deployment({"gpuslice.io/gang": "a"}, labels={"scheduling.x-k8s.io/pod-group": "a"}),
    pod(GANG | {"gpuslice.io/gang": "a"}),
    pod(ASKS["annotations"], labels=QUEUED["labels"]),
    deployment(ASKS["annotations"], about=QUEUED),
    cron_job(limits={"gpuslice.io/gpumem": "4Gi"}, job=QUEUED),
]

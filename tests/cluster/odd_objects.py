"""Objects of every watched kind, with values at and past every edge. Some are refused."""

import json

from gpuslice.hami import options as hami_options
from gpuslice.hami.allocation import RECORDS
from gpuslice.objects import names
from tests.builders import container

QUANTITIES = [
    *("0", "1", "100", "4k", "1n", "1500m", "1e-400", "1e400", "12e99", "8Ei", "9E", "-1"),
    *(str(2**bits - less) for bits in (31, 32, 63, 64) for less in (0, 1)),
    *("9" * 310, "9" * 5000),
]
INTEGERS = [0, 1, 2, 100, 24000, -1, 2**24, 2**30, 2**31 - 1, 2**31, 2**63 - 1, -(2**63)]
TEXTS = [
    *("", " ", "1", "4000", "25%", "0.0000001%", "1e99", "inf", "nan", "-1", "²", "٣", "\x00"),
    *("\ud800", "9" * 5000, "[" * 5000, "null", "{}", "a10", "amd", "x," * 9000, "_", "ß"),
    '{"app":{"nvidia.com/gpu":"\\ud800"}}',
    '{"app":{"nvidia.com/gpumem":"' + "9" * 5000 + '"}}',
]
RECORD_TEXTS = [
    *("gpu-0,NVIDIA,24000,100:;", "gpu-0,NVIDIA,9999999999,9999999999:;", ",,0,0:;", ";;;", "::"),
    *("gpu-0,NVIDIA,1,0:" * 3000, "x,AMD,0,1:;y,AMD,0,1:;", "nonsense", "gpu-0,NVIDIA,٣,²:;"),
]
ANNOTATIONS = [
    *names.AMOUNTS,
    *names.SELECTORS,
    *(names.POLICY, names.ISOLATION, names.LIMITER, names.MOVED_LIMITS, names.WOKEN),
    *hami_options.SELECTOR_KEYS,
    *("hami.io/gpu-scheduler-policy", "nvidia.com/numa-bind", "simulation.gpuslice.io/holds-mib"),
]
GPU_LIMITS = [names.SLOT, *names.COUNT_LIMITS, *names.SHARE_LIMITS]
QUOTA_KEYS = [
    f"{prefix}{domain}/{amount}"
    for prefix in ("limits.", "requests.")
    for domain in ("gpuslice.io", "nvidia.com")
    for amount in ("gpumem", "gpucores", "gpu")
]
# The API server keeps these as they are written. No JSON library would write them.
VERBATIM = {
    "@deep": '{"f:a":' * 3000 + "{}" + "}" * 3000,
    "@deep-list": '{"a":' + "[" * 3000 + "]" * 3000 + "}",
    "@surrogate": '{"f:\\ud800":{}}',
    "@huge": '{"a":1e308,"b":' + "9" * 300 + "}",
}


def encoded(content):
    text = json.dumps(content)
    for marker, verbatim in VERBATIM.items():
        text = text.replace(f'"{marker}"', verbatim)
    return text.encode()


def managed(version, fields):
    entry = {"manager": "odd", "operation": "Apply", "apiVersion": version}
    return [entry | {"fieldsType": "FieldsV1", "fieldsV1": fields}]


class OddObjects:
    def __init__(self, random):
        self._random = random
        self._pick = random.choice

    def _some(self, keys, values, most=3):
        chosen = self._random.sample(keys, self._random.randint(0, min(most, len(keys))))
        return {key: self._pick(values) for key in chosen}

    def _metadata(self, name, version):
        about = {"name": name, "labels": {"n": self._pick(["1", "9" * 63, "x"])}}
        if fields := self._pick([None, None, "@deep", "@surrogate"]):
            about["managedFields"] = managed(version, fields)
        return about

    def _container(self, name, gpu_limits):
        amounts = self._some(["cpu", "memory"], QUANTITIES)
        limits = amounts | self._some(gpu_limits, ["1", "1", "1", *QUANTITIES], 2)
        return container(name, limits, **self._some(["env"], [None, [{"name": "A"}]]))

    def pod(self, name, own_nodes, other_nodes):
        """It may take a GPU of its own nodes. On the others it has no claim to one."""
        node = self._pick(own_nodes + other_nodes)
        limits = GPU_LIMITS if node in own_nodes else []
        about = self._metadata(name, "v1")
        about["annotations"] = self._some(list(RECORDS.values()), RECORD_TEXTS)
        spec = {
            "containers": [self._container(each, limits) for each in ("app", "second")],
            "initContainers": self._pick([None, [self._container("init", limits)]]),
            "schedulerName": self._pick(["gpuslice", "hami-scheduler", "default-scheduler"]),
            **self._some(["terminationGracePeriodSeconds", "activeDeadlineSeconds"], INTEGERS, 1),
        }
        if node in own_nodes and self._random.random() < 0.5:
            about["annotations"] |= {names.GPUMEM: "1000"} | self._some(ANNOTATIONS, TEXTS, 1)
            spec["nodeSelector"] = {"kubernetes.io/hostname": node}
            if self._random.random() < 0.7:
                spec["containers"] = [self._container(each, []) for each in ("app", "second")]
        else:
            about["labels"] |= dict([hami_options.OPT_OUT])
            about["annotations"] |= self._some(ANNOTATIONS, TEXTS)
            spec["nodeName"] = node
        term = {"key": "n", "operator": self._pick(["Gt", "Lt"]), "values": [self._pick(TEXTS)]}
        preferred = [{"weight": 1, "preference": {"matchExpressions": [term]}}]
        spec["affinity"] = self._pick(
            [
                None,
                {"podAffinity": {}, "nodeAffinity": None},
                {"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": preferred}},
            ]
        )
        return {"metadata": about, "spec": spec}

    def pod_change(self):
        """Admission does not see these."""
        changed = self._some(ANNOTATIONS, TEXTS) | self._some(list(RECORDS.values()), RECORD_TEXTS)
        return {"metadata": {"annotations": changed}}

    def quota(self, name):
        scope = {"scopeName": "PriorityClass", "operator": "NotIn", "values": [self._pick(TEXTS)]}
        spec = {"hard": self._some(QUOTA_KEYS, QUANTITIES)}
        spec |= self._some(["scopeSelector"], [{}, None, {"matchExpressions": [scope]}])
        return {"metadata": self._metadata(name, "v1"), "spec": spec}

    def budget(self, name):
        term = {"key": "n", "operator": self._pick(["In", "Exists", "Gt"])}
        term |= self._some(["values"], [None, [], ["9" * 63]])
        spec = {
            "selector": self._pick([None, {}, {"matchLabels": None, "matchExpressions": [term]}]),
            **self._some(["minAvailable", "maxUnavailable"], [0, 2**31 - 1, "100%"], 1),
        }
        return {"metadata": self._metadata(name, "policy/v1"), "spec": spec}

    def claim(self, name):
        exactly = {"deviceClassName": names.DRIVER}
        exactly["capacity"] = {"requests": self._some(["memory", "cores"], QUANTITIES)}
        opaque = {"driver": names.DRIVER, "parameters": self._pick([{}, *list(VERBATIM)[1:]])}
        devices = {
            "requests": [{"name": "gpu", "exactly": exactly}],
            "config": [{"opaque": opaque}],
        }
        return {
            "metadata": self._metadata(name, "resource.k8s.io/v1"),
            "spec": {"devices": devices},
        }

    def claim_status(self, own_nodes):
        result = {
            "request": "gpu",
            "driver": names.DRIVER,
            "pool": self._pick(own_nodes),
            "device": self._pick(["gpu-0", "gpu-1", "none"]),
            "consumedCapacity": self._some(["memory", "cores", "other"], QUANTITIES),
        }
        return {"status": {"allocation": {"devices": {"results": [result]}}}}

    def node(self, name):
        about = self._metadata(name, "v1")
        about["annotations"] = self._some([names.CORDON, names.DRAIN, hami_options.CORDON], TEXTS)
        amounts = self._some(["cpu", "memory", names.SLOT], QUANTITIES)
        return {"metadata": about, "status": {"capacity": amounts, "allocatable": amounts}}

    def gpu_node(self, name):
        def gpu(number):
            sizes = ["memoryMiB", "maxContainers", "outsideMiB", "numaNode", "computePercent"]
            return (
                {"id": f"gpu-{number}", "vendor": self._pick(names.VENDORS), "model": "Odd"}
                | {"memoryMiB": self._pick([0, 1, 24000, 2**24])}
                | self._some(sizes, INTEGERS, 1)
                | self._some(["model", "fabric", "pcieRoot", "problem"], TEXTS, 1)
                | self._some(["isolation"], ["", "mig", "partition"], 1)
            )

        spec = {"cards": [gpu(number) for number in range(self._pick([0, 1, 1, 1, 2, 300]))]}
        spec |= self._some(["cpuMilli", "ramMiB"], INTEGERS, 1)
        version = "gpuslice.io/v1alpha1"
        content = {
            "apiVersion": version,
            "kind": "GPUNode",
            "metadata": self._metadata(name, version),
        }
        return content | {"spec": self._pick([None, *[spec] * 9])}

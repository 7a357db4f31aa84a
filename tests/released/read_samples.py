"""Opens the samples of stored formats with today's code, and lists what does not come out."""

import json

import msgspec
import yaml

from gpuslice.allocations.moves import MovesConfigMap
from gpuslice.gpus.allocation import read_allocation
from gpuslice.gpus.inventory import GPUNode
from gpuslice.objects.pod import Pod
from gpuslice.requests.admission_record import admission_record
from gpuslice.requests.parsing import read_request
from nodeagent.core.cdi import Spec
from nodeagent.core.device_health import Incident
from nodeagent.host.files import Host
from nodeagent.host.limiter_files import LimiterFiles
from nodeagent.host.mig_records import MigRecord
from nodeagent.host.specs import Specs
from nodeagent.host.state_files import ClaimRecords, IdleFile

from . import samples as given
from .facts import ROOT
from .samples import CDI_DIR, CLAIMANT, SHARE, STATE_DIR

# In a file of limits, where the agent puts a random number.
_CONTAINER_ID = "96"


def breaks(samples, folder):
    files = {name: file for name, file in samples.items() if name.startswith("/")}
    return [
        *_allocation(samples["allocation"]),
        *_gpu_node(samples["GPUNode"]),
        *_admission(samples),
        *_moves(samples.get("gpuslice-moves", {})),
        *_files_read(files, Host(folder / "old")),
        *_files_written(files, folder / "new"),
    ]


def _allocation(text):
    stored = json.loads(text)
    pod = {
        "metadata": {"annotations": {"gpuslice.io/allocation": text}},
        "spec": {"containers": [{"name": name} for name in stored["containers"]]},
    }
    return _opened("allocation", stored, lambda: read_allocation(msgspec.convert(pod, Pod)))


def _admission(samples):
    if text := samples.get("admission record"):
        annotations = {"admission.gpuslice.io/record": text}
        pod = msgspec.convert({"metadata": {"annotations": annotations}}, Pod)
        yield from _opened("admission record", json.loads(text), lambda: admission_record(pod))
    if sample := samples.get("admitted pod"):
        admitted = msgspec.convert(sample["pod"], Pod)
        yield from _opened("asks", sample["asks"], lambda: given.amounts_of(read_request(admitted)))


def _moves(data):
    config_map = msgspec.convert({"data": data}, MovesConfigMap)
    for key, text in data.items():
        yield from _opened(key, json.loads(text), lambda key=key: getattr(config_map, key))


def _gpu_node(stored):
    gpu_node = msgspec.convert(stored, GPUNode)
    yield from _opened("GPUNode.spec", stored["spec"], lambda: gpu_node.inventory().spec())
    definition = yaml.safe_load((ROOT / "deploy/chart/base/crd.yaml").read_bytes())["spec"]
    served = {
        f"{definition['group']}/{version['name']}": version["schema"]["openAPIV3Schema"]
        for version in definition["versions"]
        if version["served"]
    }
    if schema := served.get(stored["apiVersion"]):
        yield from _pruned("GPUNode", {key: stored[key] for key in ("spec", "status")}, schema)
    else:
        yield f"{stored['apiVersion']} is not served"


def _pruned(path, value, schema):
    """The API server drops a field that the CRD lacks."""
    if isinstance(value, list):
        for each in value:
            yield from _pruned(path, each, schema["items"])
    elif isinstance(value, dict):
        for key in set(schema.get("required", ())) - value.keys():
            yield f"{path}.{key} is now required by the CRD"
        for key, each in value.items():
            if key in schema["properties"]:
                yield from _pruned(f"{path}.{key}", each, schema["properties"][key])
            else:
                yield f"{path}.{key} is not in the CRD"


def _files_read(files, host):
    given.unpack(files, host.root)
    limiter, claims = LimiterFiles(host, STATE_DIR), ClaimRecords(host.path(STATE_DIR, "claims"))
    readers = {
        "gpuslice": lambda path: msgspec.json.decode(path.read_bytes(), type=Spec),
        "incidents": lambda path: msgspec.json.decode(path.read_bytes(), type=dict[str, Incident]),
        "claim": lambda path: claims.read().get(path.stem),
        "units": lambda path: limiter.masks().get((SHARE.pod.uid, SHARE.container)),
        "idle": lambda path: IdleFile(path).read(),
        "GPU-": lambda path: {
            "boot": "one-boot",
            "instances": MigRecord(path, given.proc_in(host.root)).instances,
        },
    }
    for name, file in files.items():
        if "json" in file:
            path = host.path(name)
            (read,) = [each for start, each in readers.items() if path.name.startswith(start)]
            yield from _opened(name, file["json"], lambda read=read, path=path: read(path))
    if Specs(host.path(CDI_DIR)).pods != {SHARE.pod.uid}:
        yield "the CDI spec no longer shows that its pod has started"
    # A claim's container has its ledger in a mount, which the agent reaches through a process.
    (process := host.path("proc/1")).joinpath("root").mkdir(parents=True)
    (process / "cgroup").write_text("0::/claimant")
    (process / "root/.gpuslice").symlink_to(host.path(STATE_DIR, "claimants/team"))
    for share in (SHARE, CLAIMANT._replace(container_id="claimant")):
        account = limiter.account(share)
        if share.pod.uid not in limiter.pods or not account or account.bytes != given.COUNTED:
            yield f"the ledger of {share.pod.uid} is not read as it was written"


def _files_written(files, root):
    """A running container keeps its old limiter, and has these files mapped."""
    given.prepare_containers(root)
    written = given.pack(root)
    for name, file in files.items():
        # The limiter of a claim's container makes its own ledger.
        is_the_agents = "json" not in file and "/ledgers/" not in name
        if is_the_agents and _layout(name, file) != _layout(name, written.get(name, {})):
            yield f"{name} is now written otherwise"


def _layout(name, file):
    words = file.get("bytes", {}) if name.endswith("/limits") else {}
    return file.get("link"), file.get("size"), words | {_CONTAINER_ID: ""}


def _opened(name, stored, read):
    try:
        return list(_lost(name, stored, _fields(read())))
    except ValueError as error:
        return [f"{name} cannot be read: {error}"]


def _fields(value):
    """As JSON would have it, but with the fields that are at their default too."""
    if isinstance(value, msgspec.Struct):
        value = {f.encode_name: getattr(value, f.name) for f in msgspec.structs.fields(value)}
    if isinstance(value, dict):
        return {key: _fields(each) for key, each in value.items()}
    return [_fields(each) for each in value] if isinstance(value, list | tuple) else value


def _lost(path, stored, read):
    if isinstance(stored, dict) and isinstance(read, dict):
        for key, each in stored.items():
            yield from _lost(f"{path}.{key}", each, read.get(key, "nothing"))
    elif isinstance(stored, list) and isinstance(read, list) and len(stored) == len(read):
        for index, pair in enumerate(zip(stored, read, strict=True)):
            yield from _lost(f"{path}[{index}]", *pair)
    elif stored != read:
        yield f"{path} is read as {read}"

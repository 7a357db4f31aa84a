"""Has the code write one sample of each stored format, with every field in use."""

import json
import shutil
import time

import msgspec

from gpuslice.allocations.claims import Claimed
from gpuslice.allocations.moves import (
    PROGRESS,
    REQUEST,
    MoveRequest,
    Progress,
    StoredMove,
    WantedMove,
)
from gpuslice.gpus.allocation import Allocation, Grant, Load
from gpuslice.gpus.inventory import Finding, Gpu, Inventory
from gpuslice.objects.pod import Pod
from gpuslice.objects.resources import Footprint
from gpuslice.objects.units import MIB
from gpuslice.requests.admission_record import AdmissionRecord
from gpuslice.requests.parsing import read_request
from gpuslice.teams.accounts import Account
from nodeagent.core.cdi import DeviceNode, Edits, Hook, Mount
from nodeagent.core.claimed import Prepared
from nodeagent.core.device_health import Incident
from nodeagent.host.files import Host
from nodeagent.host.limiter_files import LimiterFiles
from nodeagent.host.mig_records import Created, MigRecord
from nodeagent.host.specs import Specs
from nodeagent.host.state_files import ClaimRecords, IdleFile, SavedClock
from nodeagent.loops.publisher import _gpu_node
from tests.builders import container, manifest
from tests.limiter.environment import LimiterEnv
from tests.unit.extender.admitting import admitted

from .samples import (
    CDI_DIR,
    COUNTED,
    DEVICE,
    MASK,
    SHARE,
    STATE_DIR,
    amounts_of,
    pack,
    prepare_containers,
    proc_in,
)

_ADMISSION = AdmissionRecord(
    container="app",
    slots=["app"],
    defaults={"app": ["gpuslice.io/gpucores"]},
    placeholders={"logs": {"gpuslice.io/gpumem": "1Gi"}},
    aliases={"nvidia.com/gpu": "nvidia.com/vgpu"},
    gang="train",
    charged=(4000, 30),
)


def write_samples(folder):
    containers = {
        "app": [Grant(DEVICE.id, 4000, 30, 6000), Grant("GPU-2", 4000, 30, 6000)],
        "init": [Grant("GPU-3", 24000, 100)],
    }
    return {
        "allocation": Allocation(1, containers).encode(),
        "GPUNode": json.loads(msgspec.json.encode(_gpu_node("node", "node-uid", _inventory()))),
        "admission record": _encoded(_ADMISSION),
        "admitted pod": _admitted_pod(),
        "gpuslice-moves": _moves(),
        **_node_files(folder),
    }


def _encoded(value):
    return msgspec.json.encode(value).decode()


def _admitted_pod():
    """Returns what the webhook stores of a manifest, and what that asks for."""
    app = container("app", {"nvidia.com/gpu": 2, "nvidia.com/gpumem": 3000})
    spec = {"containers": [container("istio-proxy"), app, container("helper")]}
    asks = {"gpuslice.io/gpucores": 30, "gpuslice.io/gpumem.helper": "1Gi"}
    stored, _ = admitted(manifest("pod", asks, spec=spec, model="A10"))
    request = read_request(msgspec.convert(stored, Pod))
    return {"pod": stored, "asks": amounts_of(request)}


def _moves():
    move = StoredMove(
        uid="moved-pod",
        namespace="team",
        name="serve-0",
        controller="controller-uid",
        keeps_name=True,
        grace_seconds=45,
        node="node",
        loads={DEVICE.id: Load(4000, 100, 1, exclusive=True)},
        footprint=Footprint(500, 2048),
        account=Account("team", True, True, "high", True),
        siblings=["sibling-pod"],
        is_requested=True,
    )
    outcomes = {"first-pod": "", "second-pod": "it is in a gang"}
    progress = Progress(1, [move], {"new-pod": 1_700_003_600}, [1_700_000_000], "id", outcomes)
    request = MoveRequest("id", [WantedMove("moved-pod", "node", [DEVICE.id], group=2)])
    return {REQUEST: _encoded(request), PROGRESS: _encoded(progress)}


def _inventory():
    gpu = Gpu(
        id="MIG-1",
        vendor="nvidia",
        model="NVIDIA A100 3g.40gb",
        memory_mib=40192,
        max_containers=8,
        healthy=False,
        problem="Xid 79",
        numa_node=1,
        pci_address="0000:3b:00.0",
        pcie_root="pci0000:3a",
        fabric="nvswitch",
        unified=True,
        outside_mib=300,
        enforcement="mig",
        cordoned=True,
        architecture="Ampere",
        driver_version="580.65.06",
        isolation="mig",
        compute_percent=43,
    )
    placement = Gpu(
        id="GPU-2/1g.10gb@0",
        vendor="nvidia",
        model="NVIDIA H100 1g.10gb",
        memory_mib=9984,
        isolation="mig",
        parent="GPU-2",
    )
    return Inventory(
        gpus=(gpu, Gpu(id="amd-0", vendor="amd", model="MI300X", memory_mib=196592), placement),
        mode="dra",
        problem="CDI is off",
        findings=(Finding("cdi-off", "CDI is off"),),
        drained="token",
        agent="gpuslice-system/pods/agent:9401",
        shrunk=("share-pod 1700000000-7",),
        cpu_milli=64000,
        ram_mib=524288,
    )


def _node_files(folder):
    host = Host(folder / "node")
    state, specs = host.path(STATE_DIR), Specs(host.path(CDI_DIR))
    access = Edits(env=("A=b",), device_nodes=(DeviceNode("/dev/nvidia0", "/dev/nvidia0", 0o666),))
    specs.write(SHARE.pod.uid, "ticket", access + prepare_containers(host.root))
    library = Mount("/usr/lib/libcuda.so.1", "/usr/lib/libcuda.so.1", ("ro", "bind"), "bind")
    hook = Hook("createContainer", "/bin/hook", ("hook", "update-ldcache"), ("A=b",), 10)
    specs.write_driver(Edits(mounts=(library,), hooks=(hook,)))
    LimiterFiles(host, STATE_DIR).keep_mask(SHARE, MASK)
    claimed = Claimed("gpu", DEVICE.id, 4000, 30, 24000, is_admin=True)
    ClaimRecords(state / "claims").write(Prepared(1, "team", "claim", "claim-uid", (claimed,)))
    incidents = {DEVICE.id: Incident("Xid 79", 1_700_000_000.5)}
    (state / "incidents.json").write_bytes(msgspec.json.encode(incidents))
    IdleFile(state / "idle.json").write({SHARE.pod.uid: SavedClock(600, "train")})
    (state / "mig").mkdir()
    created = {f"{DEVICE.id}/1g.10gb@0": Created(SHARE.pod.uid, 7, "MIG-1")}
    MigRecord(state / f"mig/{DEVICE.id}.json", proc_in(folder)).store(created)
    _run_the_limiter(folder, state)
    return pack(host.root)


def _run_the_limiter(folder, state):
    """On a stand-in GPU. Its files are copied while its program holds memory and runs kernels."""
    with LimiterEnv(folder) as env:
        container = env.container(cores=30)
        program = env.start(container)
        assert program.ask(f"plain {COUNTED // MIB}") == program.ask("kernels 1000000") == "0"
        while not any((container.folder / "seats-0").read_bytes()):
            time.sleep(0.01)
        for ledger in (*state.glob("containers/*/*/ledger"), *state.glob("claimants/*/ledgers/*")):
            shutil.copyfile(container.folder / "ledger", ledger)
        shutil.copyfile(container.folder / "seats-0", *state.glob("limiter/seats-*"))

"""ResourceClaims on the real kubelet."""

from gpuslice.allocations.claims import device_name
from gpuslice.kube import paths
from tests.builders import on_claim
from tests.node.environment import gpu_container
from tests.node.gpu_programs import CUDA, HIP
from tests.node.workload import Workload
from tests.standins.host import STRIX_HALO
from tests.standins.rocm import install_kfd
from tests.waiting import eventually

OK, REFUSED = "0", "2"
SOON = {"gracePeriodSeconds": 1}


async def test_an_inference_pod_and_an_image_pod_share_a_claim_on_strix_halo(env):
    host = env.host
    host.add_amd(STRIX_HALO, bank=96 << 30)
    host.write("sys/module/amdgpu/version", "1")
    rocm, _ = install_kfd(host, 96 << 10)
    host.write("proc/meminfo", f"MemTotal: {128 << 20} kB")
    await env.start_agent(gpus=1, mode="dra", procDir=f"{host.root}/proc")
    await env.claim("halo", "gpu.architecture == 'gfx1151'", "gpu.driverVersion == semver('1.0.0')")

    def join(name, **asks):
        return Workload.in_pod(env, name, HIP, rocm, claims=["halo"], **asks)

    server = await join("server", gpumem="60Gi")
    painter = await join("painter", gpumem="28Gi")
    for pod, gib in ((server, 60), (painter, 28)):
        assert pod.report.devices == {"/dev/kfd", "/dev/dri/renderD128"}
        wanted = {"HSA_OVERRIDE_GFX_VERSION": "11.5.1", "HSA_XNACK": "1"}
        assert wanted.items() <= pod.report.env.items()
        assert await pod.ask("sizes") == " ".join([str(gib << 10)] * 5)
        assert [await pod.ask(f"plain {size << 10}") for size in (gib + 1, gib - 1)] == [
            REFUSED,
            OK,
        ]
        assert await env.agent_metric("container_memory_share_bytes", pod=pod.name) == gib << 30
    await env.metric_reaches(96 << 30, "gpu_memory_allocated_bytes", node="real")

    await env.delete("server", SOON)
    await eventually(server.is_gone)
    registry = env.node.file("/var/lib/kubelet/plugins_registry")
    (dead,) = registry.glob("gpu.*")
    await env.restart_agent()
    await eventually(env.agent_is_ready)
    (live,) = registry.glob("gpu.*")
    assert live != dead, "the kubelet may be backing off from that name"
    assert [await painter.ask(f"plain {mib}") for mib in (1025, 1024)] == [REFUSED, OK]
    own = [{"name": "HSA_XNACK", "value": "0"}]
    late = await join("late", gpumem="80Gi", variables=own)
    assert (wanted | {"HSA_XNACK": "0"}).items() <= late.report.env.items()
    assert "only 69632 MiB" in await late.event("GPUClaimShort")
    assert (await env.get("painter"))["status"]["containerStatuses"][0]["restartCount"] == 0

    for name in ("painter", "late"):
        await env.delete(name, SOON)
    files = "state/claims/*", "state/claimants/*/*/*"
    await eventually(lambda: not env.specs() and not any(list(host.root.glob(f)) for f in files))


async def test_claims_on_parts_of_a_gpu_are_limited_measured_and_watched(env):
    env.host.install_nvidia()
    (gpu,) = env.host.add_nvidia()
    await env.start_agent(gpus=1, mode="dra", graceSeconds=0)
    for name, size in (("a", "4000Mi"), ("b", "3000Mi"), ("c", "2000Mi")):
        await env.claim(name, memory=size, cores=20)
    single = await Workload.in_pod(env, "single", claims=["a"])
    double = await Workload.in_pod(env, "double", claims=["b", "c"])
    assert single.report.devices == {f"/dev/nvidia{gpu.minor}"}
    assert (
        single.report.env["GPUSLICE_MEMORY_MIB"],
        single.report.env["NVIDIA_VISIBLE_DEVICES"],
    ) == ("4000", "void")
    assert await double.ask("sizes") == "5000 5000 5000 5000"
    assert [await single.ask(f"plain {mib}") for mib in (4001, 3000)] == [REFUSED, OK]
    await single.uses(3000)
    assert await env.agent_metric("container_cores_share_ratio", pod="double") == 0.4
    assert await env.agent_metric("gpu_memory_outside_bytes") == 0

    await env.node.start_kubelet()
    await env.claim("d", memory="1000Mi")
    after = await Workload.in_pod(env, "after", claims=["d"])
    assert await after.ask("sizes") == "1000 1000 1000 1000"
    assert await single.ask("unseen 2000") == OK
    await eventually(single.is_gone)
    assert await double.stays()


async def test_a_pod_that_joins_a_claim_waits_for_its_limit_and_has_a_ledger_of_its_own(env):
    env.host.install_nvidia()
    env.host.add_nvidia()
    await env.start_agent(gpus=1, mode="dra")
    await env.claim("shared")
    first = await Workload.in_pod(env, "first", claims=["shared"], gpumem=4000)
    assert await first.ask("plain 3000") == OK
    env.node.stop("agent")
    late = await Workload.in_pod(env, "late", claims=["shared"], gpumem=2000)
    late.tell("plain 2001")

    def has_said_that_it_waits():
        (log,) = (env.node.folder / "log/pods").glob(f"{env.namespace}_late_*/app/0.log")
        return "waiting for the node's agent" in log.read_text()

    await eventually(has_said_that_it_waits)
    assert (late.folder / "out").read_text() == ""
    await env.restart_agent()
    assert (await late.answer(), await late.ask("plain 2000")) == (REFUSED, OK)

    processes = env.node.processes_running(CUDA)
    ledgers = [list((each / "root/.gpuslice/ledgers").iterdir()) for each in processes]
    assert [len(own) for own in ledgers] == [1, 1]
    # The agent finds a ledger there: it counts only the memory that the limiter has not seen.
    assert await first.ask("unseen 500") == OK
    await first.uses(3500)

    async def has_been_told():
        return (await first.ask("sizes")).startswith("500 ")

    await eventually(has_been_told)


async def test_a_node_changes_its_mode_only_once_it_is_empty(env):
    env.host.install_nvidia()
    env.host.add_nvidia()
    await env.start_agent(gpus=1)
    await env.create("share", gpumem=1000)
    await env.report("share")

    async def becomes(mode, problem):
        async def published():
            spec = await env.inventory()
            return (spec["mode"], bool(spec["problem"])) == (mode, problem)

        await eventually(published)

    env.write_settings(mode="dra")
    await becomes("shares", problem=True)
    await env.claim("whole")
    await env.create("claim", spec=on_claim("whole", app=gpu_container()))
    await env.refusal("claim")
    assert (await env.api.get(paths.SLICES, dict))["items"] == []
    await env.delete("share", SOON)
    await env.report("claim")

    await env.create("next-share", gpumem=1000)
    await env.refusal("next-share")
    env.write_settings()
    await becomes("dra", problem=True)
    await env.offers_devices(0)
    await env.refusal("next-share")
    await env.delete("claim", SOON)
    await env.report("next-share")


async def test_a_bad_gpu_is_withdrawn_and_claims_take_the_smallest_instance(env):
    host = env.host
    host.install_nvidia(version="535.104.05")
    whole, _ = host.add_nvidia(81559, "NVIDIA H100 80GB HBM3", count=2)
    large, middle, _ = host.cut_nvidia(1, "3g.40gb", "2g.20gb", "1g.10gb")
    await env.start_agent(gpus=4, mode="dra", procDir=f"{host.root}/proc")
    whole.error = 15
    devices = await env.offers_devices(3)
    assert {each["attributes"]["driverVersion"]["version"] for each in devices} == {"535.104.5"}
    for name, instance in (("first", middle), ("second", large)):
        await env.claim(name, "size.isGreaterThan(quantity('12Gi'))")
        await env.create(name, spec=on_claim(name, app=gpu_container()))
        assert (await env.report(name)).env["GPUSLICE_GPUS"] == instance.id
        assert await env.device_of(name) == ("real", device_name(instance.id))
    whole.error = 0
    await env.offers_devices(4)


async def test_amd_claims_get_disjoint_compute_units(env):
    env.host.add_amd(STRIX_HALO)
    await env.start_agent(gpus=1, mode="dra")
    masks = []
    for name, cores in (("a", 25), ("b", 30)):
        await env.claim(name, memory="1Gi", cores=cores)
        await env.create(name, spec=on_claim(name, app=gpu_container()))
        masks.append((await env.report(name)).env["HSA_CU_MASK"])
    assert masks == ["0:0-9", "0:10-21"]

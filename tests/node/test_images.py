"""What an image sets for itself still counts beside what the agent adds."""

from nodeagent.host.limiter_files import built_library
from nodeagent.host.preload_files import MODULE
from tests.builders import on_claim
from tests.node import gpu_programs, image
from tests.node.environment import REPORT, STAY, gpu_container
from tests.standins.host import STRIX_HALO

NAME = "gpuslice.test/own:1"
LOADED = f"export LOADED=$(echo $(LD_TRACE_LOADED_OBJECTS=1 {gpu_programs.ENV}) | tr ' ' ,)"


async def test_its_preloads_load_and_its_variables_win(env):
    own = {"etc/ld.so.preload": b"/opt/own.so # no end of line"}
    own["opt/own.so"] = built_library(MODULE).read_bytes()
    built = image.build(env.node.busybox, gpu_programs.files() | own, [NAME], ["HSA_XNACK=0"])
    (archive := env.host.root / "own.tar").write_bytes(built)
    await env.node.load_image(archive)
    env.host.add_amd(STRIX_HALO)
    env.host.add_amd(STRIX_HALO, bus=5)
    await env.start_agent(gpus=2)

    def app(**more):
        locked = {"runAsUser": 1000, "readOnlyRootFilesystem": True}
        command = ["sh", "-c", f"{LOADED}; {REPORT}; {STAY}"]
        return gpu_container(image=NAME, command=command, securityContext=locked, **more)

    async def check(name, *, has_limiter=True, has_own=True):
        seen = (await env.report(name)).env
        assert (seen["HSA_XNACK"], seen["HSA_OVERRIDE_GFX_VERSION"]) == ("0", "11.5.1")
        loaded = "/opt/own.so" in seen["LOADED"], "libgpuslice.so" in seen["LOADED"]
        assert loaded == (has_own, has_limiter)

    await env.create("share", gpumem=1000, spec={"containers": [app()]})
    await env.create("whole", gpus=1, spec={"containers": [app()]})
    # The volume hides the image's list anyway, and must not hide ours.
    covered = app(volumeMounts=[{"name": "etc", "mountPath": "/etc"}])
    volumes = [{"name": "etc", "emptyDir": {}}]
    await env.create("covered", gpumem=1000, spec={"containers": [covered], "volumes": volumes})
    await check("share")
    await check("whole", has_limiter=False)
    await check("covered", has_own=False)

    await env.end_pods()
    env.write_settings(mode="dra")
    await env.claim("one")
    await env.claim("two")
    await env.create("claims", spec=on_claim("one", "two", app=app()))
    await check("claims")

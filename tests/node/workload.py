"""A GPU program in a pod, or beside the pods, that takes orders from the test."""

import os

from tests.builders import on_claim
from tests.node.environment import gpu_container
from tests.node.gpu_programs import CUDA
from tests.standins.compiler import cuda_caller
from tests.standins.rocm import hip_library
from tests.waiting import eventually


class Workload:
    def __init__(self, env, name):
        self._env, self.name = env, name
        self.folder = env.host.root / "orders" / name
        self.folder.mkdir(parents=True)
        os.mkfifo(self.folder / "in")
        (self.folder / "out").touch()
        for file in self.folder.iterdir():
            file.chmod(0o666)
        self._pipe = env.stack.enter_context((self.folder / "in").open("r+b", buffering=0))
        self._asked = 0

    @classmethod
    async def in_pod(
        cls,
        env,
        name,
        program=CUDA,
        libraries=None,
        spec=None,
        claims=(),
        variables=(),
        limits=None,
        **asks,
    ):
        """As a user with no rights and an empty environment, and once it has started."""
        self = cls(env, name)
        folders = {"/orders": self.folder}
        if libraries:
            # HIP compiles its own kernels in /tmp.
            (scratch := self.folder / "tmp").mkdir()
            scratch.chmod(0o777)
            hip = hip_library().parents[1]
            folders |= {"/usr/lib": libraries, "/tmp": scratch, str(hip): hip}
        mounts = {f"folder-{number}": path for number, path in enumerate(folders)}
        app = gpu_container(
            then=f"exec env -i {program} </orders/in >>/orders/out",
            volumeMounts=[{"name": name, "mountPath": path} for name, path in mounts.items()],
            securityContext={"runAsUser": 1000, "readOnlyRootFilesystem": True},
            env=list(variables),
        )
        if limits:
            app["resources"] = {"limits": limits}
        volumes = [{"name": n, "hostPath": {"path": str(folders[to])}} for n, to in mounts.items()]
        own = on_claim(*claims, app=app) if claims else {"containers": [app]}
        await env.create(name, spec=own | {"volumes": volumes, **(spec or {})}, **asks)
        self.report = await env.report(name)
        return self

    @classmethod
    def outside(cls, env, name, gpu=0):
        self = cls(env, name)
        variables = f"LD_LIBRARY_PATH={env.host.libraries}", f"STANDIN_FIRST_GPU={gpu}"
        script = f"exec {cuda_caller()} <{self.folder}/in >>{self.folder}/out"
        env.node.spawn(name, "env", *variables, "sh", "-c", script)
        env.stack.callback(env.node.stop, name)
        return self

    def tell(self, order):
        self._pipe.write(f"{order}\n".encode())
        self._asked += 1

    async def answer(self):
        def answered():
            return (self.folder / "out").read_text().split("\n")[self._asked - 1 : -1]

        return (await eventually(answered))[0]

    async def ask(self, order):
        self.tell(order)
        return await self.answer()

    async def uses(self, mib):
        async def measured():
            return (
                await self._env.agent_metric("container_memory_used_bytes", pod=self.name)
                == mib << 20
            )

        await eventually(measured)

    async def event(self, reason):
        return (await eventually(lambda: self._env.events(self.name, reason)))[0]["message"]

    async def is_gone(self):
        return all(pod["metadata"]["name"] != self.name for pod in await self._env.all())

    async def stays(self):
        await self._env.watchdog_has_judged()
        return "deletionTimestamp" not in (await self._env.get(self.name))["metadata"]

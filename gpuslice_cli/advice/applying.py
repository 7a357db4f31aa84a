"""Resizes the running pods of the workloads that advise has named."""

import asyncio
from collections.abc import Iterable

from gpuslice.kube import paths
from gpuslice.kube.client import Api
from gpuslice.objects import names
from gpuslice.objects.pod import Pod
from gpuslice.runtime.errors import Failure
from gpuslice.runtime.program import for_each
from gpuslice_cli.advice.history import Key
from gpuslice_cli.advice.resizing import Advice, workload_of
from gpuslice_cli.fleet.resizing import ask_for, await_resize
from gpuslice_cli.tables import remark

_AT_ONCE = 16


async def apply_advice(api: Api, advice: Advice, running: Iterable[Key], seconds: float) -> int:
    """Gives the exit status."""
    sizes = {(s.namespace, s.workload, s.container): s.suggested_mib for s in advice.items}
    wanted: dict[tuple[str, str], dict[str, dict[str, str]]] = {}
    for key in running:
        if size := sizes.get(workload_of(key)):
            own = wanted.setdefault((key.namespace, key.pod), {})
            own[key.container] = {names.GPUMEM: f"{size}Mi"}
    asked: list[Pod] = []
    failures: list[str] = []

    def fail(name: str, cause: str) -> None:
        failures.append(name)
        remark(f"{name} {cause}")

    async def ask(named: tuple[str, str]) -> None:
        try:
            # Prometheus still knows of a pod for a while after it has gone.
            if (pod := await api.find(paths.pod(*named), Pod)) and not pod.finished:
                asked.append(await ask_for(api, pod, wanted[named]))
        except Failure as cause:
            fail("/".join(named), f"was not resized: {cause}")

    async def wait(pod: Pod) -> None:
        try:
            await await_resize(api, pod, max(deadline - asyncio.get_running_loop().time(), 0))
            remark(f"{pod.full_name} is resized")
        except Failure as cause:
            fail(pod.full_name, f"is not resized: {cause}")

    await for_each(sorted(wanted), ask, _AT_ONCE)
    deadline = asyncio.get_running_loop().time() + seconds
    await for_each(asked, wait, _AT_ONCE)
    if asked:
        remark("New pods get their template's size, so change the workloads too.")
    return int(bool(failures))

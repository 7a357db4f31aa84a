"""Removes the pods that the kubelet has failed because the agent was away, as after a reboot.

Their controllers have replaced them, and Kubernetes keeps failed pods until there are thousands.
"""

import asyncio
import logging
from typing import NoReturn

import msgspec

from gpuslice.kube import paths
from gpuslice.kube.client import Api
from gpuslice.kube.eviction import evict
from gpuslice.kube.mirror import Store
from gpuslice.objects import names
from gpuslice.objects.pod import Pod, PodStatus
from gpuslice.runtime.program import running

log = logging.getLogger(__name__)

_REASONS = ("UnexpectedAdmissionError", f"OutOf{names.SLOT}")
# Other controllers either delete a failed pod themselves, or read their own state from it.
_REPLACING = ("ReplicaSet", "ReplicationController", "Job")


class _Status(PodStatus):
    reason: str = ""


class _Pod(Pod):
    status: _Status = msgspec.field(default_factory=_Status)


async def keep_removing_rejected_pods(api: Api, node: str, pause: float) -> NoReturn:
    failed = Store(_Pod)
    async with running(failed.follow(api, paths.PODS, f"spec.nodeName={node},status.phase=Failed")):
        while True:
            await asyncio.sleep(pause)
            for pod in list(filter(_is_left_over, failed.by_uid.values())):
                eviction = await evict(api, pod.metadata)
                if not eviction.is_done:
                    # After a reboot, the extender that must approve it may not be up yet.
                    log.debug("cannot remove the failed pod %s: %s", pod.full_name, eviction.cause)


def _is_left_over(pod: _Pod) -> bool:
    controller = pod.metadata.controller
    return (
        pod.status.reason in _REASONS
        and pod.has_slot
        and not pod.metadata.deletion_timestamp
        and bool(controller and controller.kind in _REPLACING)
    )

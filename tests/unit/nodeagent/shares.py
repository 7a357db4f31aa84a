"""Shares of one GPU of 24000 MiB."""

from gpuslice.gpus.inventory import Gpu
from gpuslice.objects.pod import Metadata
from gpuslice.objects.units import MIB
from nodeagent.core.shares import Share

GPU = Gpu(id="gpu", vendor="nvidia", model="A10", memory_mib=24000)


def share(pod, mib=4000, limit=0, *, leaving=False):
    about = Metadata(name=pod, uid=pod, deletion_timestamp="now" if leaving else None)
    return Share(
        about, "app", "gpu", 0, mib * MIB, max(mib, limit) * MIB, 0, mib * MIB, f"id-{pod}"
    )

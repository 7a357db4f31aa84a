"""The samples of stored formats: whose they are, and how a node's files are kept as text."""

import json
import re

from gpuslice.objects.pod import Metadata
from gpuslice.objects.units import MIB
from nodeagent.core.device import Device
from nodeagent.core.shares import Share
from nodeagent.host.files import Host
from nodeagent.host.limiter_files import LimiterFiles
from nodeagent.limiter.formats import Advice

STATE_DIR, CDI_DIR = "/var/lib/gpuslice", "/var/run/cdi"
DEVICE = Device(id="GPU-8f6c1b2e", vendor="nvidia", model="NVIDIA A10", memory_bytes=24000 * MIB)
SHARE, CLAIMANT = (
    Share(
        pod=Metadata(name=uid, namespace="team", uid=uid),
        container="app",
        gpu=DEVICE.id,
        position=0,
        memory=4000 * MIB,
        limit=6000 * MIB,
        cores=30,
        pod_memory=4000 * MIB,
        container_id="",
        claim=claim,
    )
    for uid, claim in (("share-pod", ""), ("claim-pod", "claim-uid"))
)
# What the limiter had counted when the sample was taken, and the parts of an AMD GPU's mask.
COUNTED = 1000 * MIB
MASK = {"amd-0": [0, 1, 5]}


def prepare_containers(root):
    """Returns what is mounted into the container with the share."""
    files = LimiterFiles(Host(root), STATE_DIR)
    edits = files.prepare([SHARE], [DEVICE])
    files.prepare_claimant([CLAIMANT], [DEVICE], True)
    for share in (SHARE, CLAIMANT):
        files.advise(share, Advice(unseen=300 * MIB, withheld=500 * MIB, patience=2), until=1000)
    return edits


def proc_in(folder):
    """Returns a /proc that always tells of the same boot."""
    (boot := folder / "proc/sys/kernel/random/boot_id").parent.mkdir(parents=True, exist_ok=True)
    boot.write_text("one-boot\n")
    return folder / "proc"


def amounts_of(request):
    return {
        each.name: [each.gpus, each.memory.mib, each.cores, str(each.selector)]
        for each in request.containers
    }


def pack(root):
    """By path. A binary file is its size and, by offset, its runs of 8 bytes that are not zero."""
    files = {}
    for path in sorted(root.rglob("*")):
        name = f"/{path.relative_to(root)}"
        if path.is_symlink():
            files[name] = {"link": str(path.readlink())}
        elif path.suffix == ".json":
            files[name] = {"json": json.loads(path.read_bytes())}
        elif path.is_file():
            content = path.read_bytes()
            words = {at: content[at : at + 8] for at in range(0, len(content), 8)}
            used = {str(at): word.hex() for at, word in words.items() if any(word)}
            files[name] = {"size": len(content), "bytes": used}
    return files


def unpack(files, root):
    for name, file in files.items():
        path = root / name.lstrip("/")
        path.parent.mkdir(parents=True, exist_ok=True)
        if "link" in file:
            path.symlink_to(file["link"])
        elif "json" in file:
            path.write_text(json.dumps(file["json"]))
        else:
            content = bytearray(file["size"])
            for at, word in file["bytes"].items():
                content[int(at) : int(at) + len(word) // 2] = bytes.fromhex(word)
            path.write_bytes(content)


def as_text(by_name):
    """JSON with one entry on each line."""
    return re.sub(r"\n {2,}|\n (?=[}\]])", " ", json.dumps(by_name, indent=1)) + "\n"

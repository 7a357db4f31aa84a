"""A one-layer image, made with no registry."""

import hashlib
import io
import json
import platform
import subprocess
import tarfile

NAME = "gpuslice.test/workload:1"


def _archive(files, links=()):
    content = io.BytesIO()
    with tarfile.open(fileobj=content, mode="w") as archive:
        for name, data in files.items():
            entry = tarfile.TarInfo(name)
            entry.size, entry.mode = len(data), 0o755
            archive.addfile(entry, io.BytesIO(data))
        for name, target in links:
            entry = tarfile.TarInfo(name)
            entry.type, entry.linkname = tarfile.SYMTYPE, target
            archive.addfile(entry)
    return content.getvalue()


def build(busybox, files, names=(NAME,), variables=()):
    applets = subprocess.run([busybox, "--list"], capture_output=True, text=True).stdout.split()
    links = [(f"bin/{name}", "busybox") for name in applets if name != "busybox"]
    layer = _archive({"bin/busybox": busybox.read_bytes()} | files, links)
    config = {
        "architecture": {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()],
        "os": "linux",
        # As CUDA images have it.
        "config": {
            "Env": ["PATH=/bin", "NVIDIA_VISIBLE_DEVICES=all", *variables],
            "Cmd": ["sleep", "inf"],
        },
        "rootfs": {"type": "layers", "diff_ids": [f"sha256:{hashlib.sha256(layer).hexdigest()}"]},
    }
    manifest = [{"Config": "config.json", "RepoTags": names, "Layers": ["layer.tar"]}]
    described = {"config.json": config, "manifest.json": manifest}
    return _archive(
        {"layer.tar": layer} | {k: json.dumps(v).encode() for k, v in described.items()}
    )

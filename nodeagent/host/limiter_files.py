"""The limiter and its files on the host."""

import hashlib
import importlib.util
import os
import shutil
from collections.abc import Sequence
from pathlib import Path

import msgspec

from gpuslice.errors import Failure
from nodeagent.core.cdi import Edits, Mount
from nodeagent.core.device import Device
from nodeagent.core.shares import Share
from nodeagent.host.files import Host, write_atomically
from nodeagent.limiter import formats
from nodeagent.limiter.formats import ACCOUNT_BYTES, LIBRARY, SEATS_BYTES, Account, Advice, Terms

# At the top, where no volume of the pod's can be in the way.
IN_CONTAINER = "/.gpuslice"

Parts = dict[str, list[int]]


def built_library() -> Path:
    spec = importlib.util.find_spec("nodeagent.limiter.libgpuslice")
    if not spec or not spec.origin:
        raise Failure("gpuslice was installed with no C compiler at hand")
    return Path(spec.origin)


class LimiterFiles:
    def __init__(self, host: Host, state_dir: str) -> None:
        self._host = host
        self._shared = host.path(state_dir, "limiter")
        self._containers = host.path(state_dir, "containers")
        self.pods = {folder.name for folder in self._containers.glob("*")}

    def install(self) -> None:
        """A running container keeps the copy that it started with."""
        try:
            write_atomically(self._shared / LIBRARY, built_library().read_bytes(), 0o755)
            write_atomically(self._shared / "ld.so.preload", f"{IN_CONTAINER}/{LIBRARY}\n".encode())
        except OSError as error:
            raise Failure(f"{error} (setting stateDir)") from None
        if os.statvfs(self._shared).f_flag & os.ST_NOEXEC:
            raise Failure(f"{self._shared} does not allow programs to run (setting stateDir)")

    def prepare(self, shares: Sequence[Share], devices: Sequence[Device]) -> Edits:
        """For one container. Its processes may have these files mapped, so none is replaced."""
        folder = self._folder(shares[0])
        self.pods.add(shares[0].pod.uid)
        allowances = formats.encode_limits(
            Terms(device.runtime_name or device.id, share.memory, share.limit, share.cores)
            for share, device in zip(shares, devices, strict=True)
        )
        writable = {"ledger": _created(folder / "ledger", bytes(ACCOUNT_BYTES * len(shares)))}
        for position, device in enumerate(devices):
            if device.vendor == "nvidia":
                name = f"seats-{hashlib.sha256(device.id.encode()).hexdigest()[:16]}"
                writable[f"seats-{position}"] = _created(self._shared / name, bytes(SEATS_BYTES))
        return Edits(
            mounts=(
                # Unlike LD_PRELOAD, this outlasts an emptied environment, and musl ignores it.
                self._mount(self._shared / "ld.so.preload", "/etc/ld.so.preload"),
                self._mount(self._shared / LIBRARY, f"{IN_CONTAINER}/{LIBRARY}"),
                self._mount(
                    _created(folder / "limits", allowances, 0o644), f"{IN_CONTAINER}/limits"
                ),
                *(self._mount(path, f"{IN_CONTAINER}/{to}", "rw") for to, path in writable.items()),
            )
        )

    def account(self, share: Share) -> Account | None:
        """None if the container has no limiter."""
        try:
            with (self._folder(share) / "ledger").open("rb", buffering=0) as file:
                content = os.pread(file.fileno(), ACCOUNT_BYTES, share.position * ACCOUNT_BYTES)
        except OSError:
            return None
        return formats.decode_account(content)

    def advise(self, share: Share, advice: Advice, until: float) -> None:
        with (self._folder(share) / "limits").open("r+b", buffering=0) as file:
            os.pwrite(file.fileno(), *formats.encode_advice(share.position, advice, until))

    def masks(self) -> dict[tuple[str, str], Parts]:
        """By pod and container, the parts that it has of each AMD card."""
        found = {}
        for file in self._containers.glob("*/*/units.json"):
            try:
                found[file.parts[-3], file.parts[-2]] = msgspec.json.decode(
                    file.read_bytes(), type=Parts
                )
            except msgspec.DecodeError:
                # Only a power cut leaves one half written, and that ended its container too.
                file.unlink()
        return found

    def keep_mask(self, share: Share, parts: Parts) -> None:
        self.pods.add(share.pod.uid)
        write_atomically(self._folder(share) / "units.json", msgspec.json.encode(parts))

    def remove(self, pod_uid: str) -> None:
        shutil.rmtree(self._containers / pod_uid, ignore_errors=True)
        self.pods.discard(pod_uid)

    def _folder(self, share: Share) -> Path:
        return self._containers / f"{share.pod.uid}/{share.container}"

    def _mount(self, file: Path, to: str, access: str = "ro") -> Mount:
        return Mount(self._host.name_of(str(file)), to, ("bind", access, "nosuid", "nodev"))


def _created(path: Path, content: bytes, mode: int = 0o666) -> Path:
    """Any user of the container may write it, and the folder keeps the host's users out."""
    if not path.exists() or path.stat().st_size < len(content):
        write_atomically(path, content, mode)
        path.parent.chmod(0o700)
    return path

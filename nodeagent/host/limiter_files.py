"""The limiter and its files on the host."""

import contextlib
import hashlib
import importlib.util
import os
import shutil
import stat
from collections.abc import Sequence
from pathlib import Path

import msgspec

from gpuslice.requests.compute_priority import ComputePriority
from gpuslice.runtime.errors import Failure
from nodeagent.core.cdi import Edits, Mount
from nodeagent.core.device import Device
from nodeagent.core.shares import Share
from nodeagent.core.vendors import TRAITS
from nodeagent.host.cgroups import ContainerRoots
from nodeagent.host.files import Host, write_atomically
from nodeagent.host.selinux import Labeller
from nodeagent.limiter import formats
from nodeagent.limiter.formats import (
    ACCOUNT_BYTES,
    FAIR_QUEUE_BYTES,
    LIBRARY,
    Account,
    Advice,
    Limits,
)

# At the top, where no volume of the pod's can be in the way.
IN_CONTAINER = "/.gpuslice"

Parts = dict[str, list[int]]


def built_library(module: str = "nodeagent.limiter.libgpuslice") -> Path:
    spec = importlib.util.find_spec(module)
    if not spec or not spec.origin:
        raise Failure("gpuslice was installed with no C compiler at hand")
    return Path(spec.origin)


class LimiterFiles:
    def __init__(
        self, host: Host, state_dir: str, sys_dir: str = "/sys", proc_dir: str = "/proc"
    ) -> None:
        self._roots = ContainerRoots(host.path(proc_dir))
        self._host = host
        self._labeller = Labeller(host.path(sys_dir))
        self._shared = host.path(state_dir, "limiter")
        self._containers = host.path(state_dir, "containers")
        # By namespace, which is as far as a claim reaches.
        self._claimants = host.path(state_dir, "claimants")
        folders = *self._containers.glob("*"), *self._claimants.glob("*/containers/*")
        self.pods = {folder.name for folder in folders}

    def install(self) -> None:
        """A running container keeps the copy that it started with."""
        try:
            write_atomically(self._shared / LIBRARY, built_library().read_bytes(), 0o755)
            # New files take their folder's type, but the level of the process that makes them.
            self._labeller.share(self._shared.parent, self._shared, self._shared / LIBRARY)
        except OSError as error:
            raise Failure(f"{error} (setting stateDir)") from None

    def prepare(
        self,
        shares: Sequence[Share],
        devices: Sequence[Device],
        priority: ComputePriority = "normal",
    ) -> Edits:
        """Serves one container. Its processes may have these files mapped, so none is replaced."""
        folder = self._folder(shares[0])
        self.pods.add(shares[0].pod.uid)
        writable = {"ledger": _created(folder / "ledger", bytes(ACCOUNT_BYTES * len(shares)))}
        for position, device in enumerate(devices):
            if TRAITS[device.vendor].has_fair_queue:
                writable[f"seats-{position}"] = self._fair_queue(device)
        limits = _created(folder / "limits", _allowances(shares, devices, priority), 0o644)
        return Edits(
            mounts=(
                self._library_mount(),
                self._mount(limits, f"{IN_CONTAINER}/limits"),
                *(self._mount(path, f"{IN_CONTAINER}/{to}", "rw") for to, path in writable.items()),
            )
        )

    def mounts_for_claim(self, namespace: str, device: Device) -> Edits:
        """All containers of a claim get these. The runtime makes each a tmpfs of its own."""
        folder = self._open_folder(self._claimants / namespace / "containers")
        own = "nosuid", "nodev", "noexec", "mode=777", "size=4m"
        mounts = [
            self._library_mount(),
            self._mount(folder, f"{IN_CONTAINER}/containers"),
            Mount("tmpfs", f"{IN_CONTAINER}/ledgers", own, "tmpfs"),
        ]
        if TRAITS[device.vendor].has_fair_queue:
            fair_queue = self._fair_queue(device)
            mounts.append(self._mount(fair_queue, f"{IN_CONTAINER}/{fair_queue.name}", "rw"))
        return Edits(mounts=tuple(mounts))

    def prepare_claimant(
        self,
        shares: Sequence[Share],
        devices: Sequence[Device],
        is_limited: bool,
        priority: ComputePriority = "normal",
    ) -> None:
        """Does so only once. The limiter waits for the last of these files."""
        folder = self._folder(shares[0])
        self.pods.add(shares[0].pod.uid)
        if (limits := folder / "limits").exists():
            return
        self._open_folder(folder.parent)
        self._open_folder(folder)
        links = {"ledger": _own_ledger(shares[0])}
        for position, device in enumerate(devices):
            if TRAITS[device.vendor].has_fair_queue:
                links[f"seats-{position}"] = self._fair_queue(device).name
        for name, target in links.items():
            (folder / name).unlink(missing_ok=True)
            (folder / name).symlink_to(f"{IN_CONTAINER}/{target}")
            self._labeller.share(folder / name)
        write_atomically(
            folder / "new", _allowances(shares, devices, priority) if is_limited else b""
        )
        self._labeller.share(folder / "new")
        (folder / "new").replace(limits)

    def forget_limits(self, share: Share) -> None:
        (self._folder(share) / "limits").unlink(missing_ok=True)

    def account(self, share: Share) -> Account | None:
        """Returns None if the container has no limiter."""
        if not (ledger := self._ledger(share)):
            return None
        try:
            content = _read_plain_file(ledger, ACCOUNT_BYTES, share.position * ACCOUNT_BYTES)
        except OSError:
            return None
        return formats.decode_account(content)

    def advise(self, share: Share, advice: Advice, until: float) -> None:
        with (self._folder(share) / "limits").open("r+b", buffering=0) as file:
            # It is empty for a claim's container that has no limit.
            if os.fstat(file.fileno()).st_size:
                os.pwrite(file.fileno(), *formats.encode_advice(share.position, advice, until))

    def set_amounts(self, share: Share, amounts: Sequence[int | None]) -> None:
        """Writes memory, limit and cores into the file that is mapped. None changes nothing."""
        with (
            contextlib.suppress(FileNotFoundError),
            (self._folder(share) / "limits").open("r+b", buffering=0) as file,
        ):
            for content, offset in formats.encode_amounts(share.position, amounts):
                if os.pread(file.fileno(), len(content), offset) != content:
                    os.pwrite(file.fileno(), content, offset)

    def masks(self) -> dict[tuple[str, str], Parts]:
        """Returns by pod and container the parts that it has of each AMD GPU."""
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
        for folder in (
            self._containers / pod_uid,
            *self._claimants.glob(f"*/containers/{pod_uid}"),
        ):
            shutil.rmtree(folder, ignore_errors=True)
        for ledger in self._claimants.glob(f"*/ledgers/{pod_uid}_*"):
            with contextlib.suppress(IsADirectoryError):
                ledger.unlink()
        self.pods.discard(pod_uid)

    def _folder(self, share: Share) -> Path:
        of_claims = self._claimants / share.pod.namespace / "containers"
        return (of_claims if share.claim else self._containers) / share.pod.uid / share.container

    def _ledger(self, share: Share) -> Path | None:
        if not share.claim:
            return self._folder(share) / "ledger"
        root = self._roots.of(share.container_id)
        return root and root / IN_CONTAINER.lstrip("/") / _own_ledger(share)

    def _open_folder(self, folder: Path) -> Path:
        """Opens it to any user of a container. The topmost keeps the host's users out."""
        self._claimants.mkdir(0o700, parents=True, exist_ok=True)
        folder.mkdir(parents=True, exist_ok=True)
        self._labeller.share(folder)
        return folder

    def _fair_queue(self, device: Device) -> Path:
        name = f"seats-{hashlib.sha256(device.id.encode()).hexdigest()[:16]}"
        return _created(self._shared / name, bytes(FAIR_QUEUE_BYTES))

    def _library_mount(self) -> Mount:
        return self._mount(self._shared / LIBRARY, f"{IN_CONTAINER}/{LIBRARY}")

    def _mount(self, file: Path, to: str, access: str = "ro") -> Mount:
        self._labeller.share(file)
        return Mount(self._host.name_of(str(file)), to, ("bind", access, "nosuid", "nodev"))


def _own_ledger(share: Share) -> str:
    """Returns where the limiter of a claim's container keeps its ledger, beside the library."""
    return f"ledgers/{share.pod.uid}_{share.container}"


def _allowances(
    shares: Sequence[Share], devices: Sequence[Device], priority: ComputePriority
) -> bytes:
    limits = (
        Limits(device.runtime_name or device.id, share.memory, share.limit, share.cores)
        for share, device in zip(shares, devices, strict=True)
    )
    return formats.encode_limits(limits, priority)


def _read_plain_file(path: Path, size: int, offset: int) -> bytes:
    """Opens neither a link nor a device that a tenant has put in its place."""
    found = os.open(path, os.O_PATH | os.O_NOFOLLOW)
    try:
        if not stat.S_ISREG(os.fstat(found).st_mode):
            return b""
        with Path(f"/proc/self/fd/{found}").open("rb", buffering=0) as file:
            return os.pread(file.fileno(), size, offset)
    finally:
        os.close(found)


def _created(path: Path, content: bytes, mode: int = 0o666) -> Path:
    """Any user of the container may write it, and the folder keeps the host's users out."""
    if not path.exists() or path.stat().st_size < len(content):
        write_atomically(path, content, mode)
        path.parent.chmod(0o700)
    return path

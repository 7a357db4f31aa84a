"""What a container needs for an NVIDIA GPU: from a spec that the node has, or from nvidia-ctk."""

import logging
import re
import shutil
import subprocess
from pathlib import Path

import msgspec
import yaml

from gpuslice.runtime.errors import Failure
from nodeagent.core.cdi import DeviceNode, Edits, Spec
from nodeagent.core.device import Device
from nodeagent.core.edits import Access
from nodeagent.core.settings import NodeSettings
from nodeagent.host.files import Host, write_atomically
from nodeagent.host.nvidia_root import find_driver
from nodeagent.host.sysfs import text_in

log = logging.getLogger(__name__)

_KINDS = ("nvidia.com/gpu", "k8s.device-plugin.nvidia.com/gpu")
_GPU_FILE = re.compile(r"/dev/nvidia[0-9]+")
_TOOL_SECONDS = 30
# CUDA needs it. Its module loads at first use, and a spec that is made earlier leaves it out.
_UVM = "/dev/nvidia-uvm"
_LOAD_UVM = "run nvidia-modprobe -u -c 0 on the node"


class NvidiaCdi:
    """Every method may block."""

    def __init__(self, host: Host, settings: NodeSettings) -> None:
        self._host = host
        self._settings = settings
        self._specs: dict[str, Spec] | None = None
        # By content. YAML is slow to parse, and the files seldom change.
        self._parsed: dict[bytes, Spec | None] = {}
        self._present: dict[str, bool] = {}

    def forget_files(self) -> None:
        """Between two calls of this, each file is looked at once, however many GPUs need it."""
        self._specs, self._present = None, {}

    def _node_specs(self) -> dict[str, Spec]:
        """Returns each by the host's name for its file."""
        specs: dict[str, Spec] = {}
        earlier, self._parsed = self._parsed, {}
        for folder in self._settings.vendor_cdi_dirs:
            for file in sorted(self._host.path(folder).glob("*")):
                if file.suffix not in (".json", ".yaml") or file.name.startswith("gpuslice"):
                    continue
                try:
                    content = file.read_bytes()
                except OSError as error:
                    log.warning("passing over the CDI spec %s: %s", file, error)
                    continue
                spec = earlier[content] if content in earlier else _parse(file, content)
                self._parsed[content] = spec
                if spec and spec.kind in _KINDS:
                    specs[f"{folder}/{file.name}"] = spec
        return specs

    def access(self, device: Device, known: Access | None = None) -> Access:
        if not device.placement:
            return self._from_a_spec(device, known)
        # No spec of the node's knows an instance that has just been created.
        driver = self._from_a_spec(device, known and Access(Edits(), known.driver)).driver
        return Access(self._files_of_instance(device), driver)

    def _files_of_instance(self, device: Device) -> Edits:
        """Nothing makes a new instance's files on the host, so the runtime gets their numbers."""
        driver = find_driver(self._host, self._settings)
        if isinstance(driver, str):
            raise Failure(driver)
        drivers = text_in(self._host.path(self._settings.proc_dir, "devices"))
        major = re.search(r"([0-9]+) nvidia-caps$", drivers, re.MULTILINE)
        minors = [file.rpartition("nvidia-cap")[2] for file in device.files[1:]]
        if not major or not all(map(str.isdecimal, minors)):
            raise Failure(f"{self._settings.proc_dir} lists no nvidia-caps (setting procDir)")
        gpu = DeviceNode(device.files[0], driver.device_root.rstrip("/") + device.files[0], 0o666)
        keys = (
            DeviceNode(file, "", 0o666, "c", int(major[1]), int(minor))
            for file, minor in zip(device.files[1:], minors, strict=True)
        )
        return Edits(device_nodes=(gpu, *keys))

    def _from_a_spec(self, device: Device, known: Access | None) -> Access:
        """The node's specs come before what is known, so that a corrected one takes effect."""
        if self._specs is None:
            self._specs = self._node_specs()
        incomplete = ""
        for name, spec in self._specs.items():
            if (found := _access_in(spec, device)) and self.is_current(found, device):
                if _has_uvm(found):
                    return found
                incomplete = incomplete or name
        if known and self.is_current(known, device):
            return known
        try:
            return self._generate(device)
        except Failure:
            if incomplete:
                remedy = f"{_LOAD_UVM}, and make the spec again"
                raise Failure(f"the CDI spec {incomplete} lacks {_UVM}; {remedy}") from None
            raise

    def is_current(self, access: Access, device: Device) -> bool:
        """A spec from before an upgrade names libraries that are gone, or of the old version."""
        edits = access.driver + access.gpu
        files = [mount.host_path for mount in edits.mounts]
        versions = re.findall(r"/libcuda\.so\.([0-9]{3}\.[0-9.]+)$", "\n".join(files), re.MULTILINE)
        files += [node.host_path for node in edits.device_nodes]
        files += [hook.path for hook in edits.hooks]
        for file in set(files) - self._present.keys():
            self._present[file] = self._host.path(file).exists()
        return set(versions) <= {device.driver_version} and all(map(self._present.get, files))

    def _generate(self, device: Device) -> Access:
        tool, hook = shutil.which("nvidia-ctk"), shutil.which("nvidia-cdi-hook")
        if not tool or not hook:
            raise Failure(
                f"no current CDI spec for it in {' or '.join(self._settings.vendor_cdi_dirs)} "
                "(setting vendorCdiDirs), and no nvidia-ctk and nvidia-cdi-hook on PATH to make one"
            )
        driver = find_driver(self._host, self._settings)
        if isinstance(driver, str):
            raise Failure(driver)
        # The runtime runs the hook on the host, which cannot see our image.
        hook_on_host = f"{self._settings.state_dir}/bin/nvidia-cdi-hook"
        roots = {str(self._host.path(root)) for root in (driver.root, driver.device_root)}
        command = [
            *(tool, "cdi", "generate", "--format=json", "--device-name-strategy=uuid"),
            # One GPU at a time, since a broken one fails the whole command.
            f"--device-id={device.runtime_name or device.id}",
            f"--driver-root={self._host.path(driver.root)}",
            f"--dev-root={self._host.path(driver.device_root)}",
            f"--library-search-path={driver.nvml.parent}",
            f"--nvidia-cdi-hook-path={hook_on_host}",
        ]
        try:
            write_atomically(self._host.path(hook_on_host), Path(hook).read_bytes(), 0o755)
            done = subprocess.run(command, capture_output=True, timeout=_TOOL_SECONDS)
            if done.returncode:
                last_line = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
                # Less the time, which would make every try a change to the GPUNode.
                raise Failure(f"nvidia-ctk failed: {last_line.split('msg=', 1)[-1][:300]}")
            spec = msgspec.json.decode(done.stdout, type=Spec)
        except (OSError, subprocess.TimeoutExpired, msgspec.DecodeError) as error:
            raise Failure(f"cannot make its CDI spec: {error}") from None
        if not (found := _access_in(spec, device)):
            raise Failure(f"nvidia-ctk found no device file for it under {driver.device_root}")
        if not _has_uvm(found):
            raise Failure(f"there is no {driver.device_root.rstrip('/')}{_UVM}; {_LOAD_UVM}")

        def on_host(path: str) -> str:
            inside = any(Path(path).is_relative_to(root) for root in roots)
            return self._host.name_of(path) if inside else path

        return Access(*(edits.relocated(on_host) for edits in found))


def _access_in(spec: Spec, device: Device) -> Access | None:
    """Goes by the device file, since a spec's indexes and UUIDs can be from an earlier boot."""
    if device.placement:
        return Access(Edits(), spec.container_edits.relocated(str))
    for entry in spec.devices:
        files = [node.path for node in entry.container_edits.device_nodes]
        gpus = [file for file in files if _GPU_FILE.fullmatch(file)]
        # These open a MIG instance.
        keys = sorted(file for file in files if "nvidia-caps/" in file)
        if gpus == list(device.files[:1]) and keys == sorted(device.files[1:]):
            return Access(entry.container_edits.relocated(str), spec.container_edits.relocated(str))
    return None


def _parse(file: Path, content: bytes) -> Spec | None:
    try:
        return msgspec.yaml.decode(content, type=Spec)
    except (msgspec.DecodeError, yaml.YAMLError) as error:
        log.warning("passing over the CDI spec %s: %s", file, error)
        return None


def _has_uvm(access: Access) -> bool:
    return any(node.path == _UVM for node in (access.driver + access.gpu).device_nodes)

"""Stand-in GPUs, and programs to run on them."""

import contextlib
import subprocess
from pathlib import Path

import pytest

from nodeagent.host.limiter_files import built_library
from tests.debian import hip_headers
from tests.limiter.container import CC, Container, Program, build
from tests.standins.compiler import cuda_caller
from tests.standins.host import RX_7900_XTX, StandInHost
from tests.standins.rocm import hip_caller, install_kfd

_RUNTIMES = {"address,undefined": "libasan.so", "thread": "libtsan.so"}
SANITIZERS = tuple(_RUNTIMES)
_SUPPRESSIONS = Path(__file__).with_name("tsan.supp")
# For threads that allocate together. HIP 6.3 frees managed memory once for each GPU that it sees,
# and the second time can hit what another thread has just got at that address, limiter or not.
ONE_GPU = {"ROCR_VISIBLE_DEVICES": "0"}


class LimiterEnv(contextlib.ExitStack):
    def __init__(self, folder, vendor="cuda", sanitizer="", partitions=1):
        super().__init__()
        self.folder, self.vendor, self.sanitizer = folder, vendor, sanitizer
        self.host = StandInHost(folder / "host")
        flags = [f"-fsanitize={sanitizer}"] * bool(sanitizer)
        if vendor == "cuda":
            self.machine, libraries = self.host.install_nvidia(), self.host.libraries
            self.gpus = [self.machine.add(24000, minor=0) for _ in range(2)]
            self.caller, self._names = [cuda_caller(*flags)], [gpu.id for gpu in self.gpus]
        elif hip_headers():
            buses = (0x1A, 0x1B)[: 2 // partitions]
            for bus in buses:
                self.host.add_amd(RX_7900_XTX, bus, partitions, bank=24000 << 20)
            libraries, self.machine = install_kfd(self.host, 24000, 24000)
            self.gpus, self.caller = self.machine.gpus[:2], [hip_caller(*flags)]
            self._names = [f"0000:{bus:02x}:00.{n}" for bus in buses for n in range(partitions)]
        else:
            pytest.skip("HIP's header comes from Debian")
        self.environment = {"LD_LIBRARY_PATH": str(libraries)}

    def container(self, share=4000, gpus=1, **terms):
        names = self._names[:gpus]
        library, environment = built_library(), self.environment
        if self.sanitizer:
            asked = [CC, f"-print-file-name={_RUNTIMES[self.sanitizer]}"]
            library, environment = (
                build(self.sanitizer),
                environment
                | {
                    "LD_PRELOAD": subprocess.check_output(asked, text=True).strip(),
                    # HIP's compiler replaces the signal stack, and HIP is not built for TSan.
                    "ASAN_OPTIONS": "detect_leaks=0 use_sigaltstack=0",
                    "TSAN_OPTIONS": f"halt_on_error=1 suppressions={_SUPPRESSIONS}",
                },
            )
        container = Container(self.folder, library, names, share, environment=environment, **terms)
        return self.enter_context(container)

    def start(self, container=None, **variables):
        return (container or self.container()).start(*self.caller, **variables)

    def start_unlimited(self):
        program = Program(self.caller, self.environment)
        self.callback(lambda: program.process.returncode is not None or program.kill())
        return program

"""A container's /etc/ld.so.preload, and the default variables that reach it that way."""

import os
from collections.abc import Mapping
from pathlib import Path

from gpuslice.runtime.errors import Failure
from nodeagent.core.cdi import Edits, Hook, Mount
from nodeagent.core.edits import setting
from nodeagent.host.files import Host, write_atomically
from nodeagent.host.limiter_files import IN_CONTAINER, built_library
from nodeagent.host.selinux import Labeller
from nodeagent.limiter.formats import LIBRARY

MODULE = "nodeagent.preload.libpreload"
_PRELOAD = "libpreload.so"


class PreloadFiles:
    def __init__(self, host: Host, state_dir: str, sys_dir: str = "/sys") -> None:
        self._host = host
        self._labeller = Labeller(host.path(sys_dir))
        self._folder = host.path(state_dir, "preload")

    def install(self) -> None:
        try:
            write_atomically(self._folder / _PRELOAD, built_library(MODULE).read_bytes(), 0o755)
            self._labeller.share(self._folder.parent, self._folder, self._folder / _PRELOAD)
        except OSError as error:
            raise Failure(f"{error} (setting stateDir)") from None
        if os.statvfs(self._folder).f_flag & os.ST_NOEXEC:
            raise Failure(f"{self._folder} does not allow programs to run (setting stateDir)")

    def edits(self, defaults: Mapping[str, str], *, has_limiter: bool) -> Edits:
        """Unlike LD_PRELOAD, that file outlasts an emptied environment, and musl ignores it."""
        libraries = [
            name for name, is_on in ((_PRELOAD, defaults), (LIBRARY, has_limiter)) if is_on
        ]
        if not libraries:
            return Edits()
        listing = self._folder / f"{'-'.join(Path(name).stem for name in libraries)}.list"
        write_atomically(listing, "".join(f"{IN_CONTAINER}/{n}\n" for n in libraries).encode())
        mounts = [self._mount(listing, "/etc/ld.so.preload")]
        if defaults:
            mounts.append(self._mount(self._folder / _PRELOAD, f"{IN_CONTAINER}/{_PRELOAD}"))
        program = self._host.name_of(str(self._folder / _PRELOAD))
        variables = {f"GPUSLICE_DEFAULT_{name}": value for name, value in defaults.items()}
        hook = Hook("createContainer", program, (_PRELOAD,))
        return setting(variables) + Edits(mounts=tuple(mounts), hooks=(hook,))

    def _mount(self, file: Path, to: str) -> Mount:
        self._labeller.share(file)
        return Mount(self._host.name_of(str(file)), to, ("bind", "ro", "nosuid", "nodev"))

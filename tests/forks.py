"""Starting gpuslice's programs from a process that has imported them, which saves a second each."""

import gc
import importlib
import multiprocessing
import os
import pkgutil
import sys
import threading
from pathlib import Path

from gpuslice_cli import commands
from tests.node.isolation import enter_network

_SUBCOMMANDS = pkgutil.iter_modules(commands.__path__, f"{commands.__name__}.")
_PROGRAMS = "gpuslice_cli.__main__", "extender.__main__", "nodeagent.__main__"
_forks = multiprocessing.get_context("forkserver")
# Typer imports these only once it reads a command line, or shows an error.
_LATE = "typer._adapters", "typer.rich_utils"
_forks.set_forkserver_preload([__name__, *_PROGRAMS, *(each.name for each in _SUBCOMMANDS), *_LATE])


class Forked:
    """A package's command, with the methods of subprocess.Popen."""

    def __init__(self, package, words, variables, files, prepare=None):
        """files: its standard input, output and error. prepare: is called in the new process."""
        network = Path("/proc/thread-self").resolve() / "ns/net"
        arguments = package, words, variables, files, network, prepare
        child = self._child = _forks.Process(target=_run, args=arguments)
        child.start()
        self.pid, self.kill, self.terminate = child.pid, child.kill, child.terminate

    def poll(self):
        return self._child.exitcode

    def wait(self):
        self._child.join()
        return self.poll()


def _run(package, words, variables, files, network, prepare):
    # The collector would go through all that was imported, and so copy each page of it.
    gc.freeze()
    enter_network(network)
    os.environ.clear()
    os.environ.update({name: str(value) for name, value in variables.items()})
    for number, (stream, file) in enumerate(zip(("stdin", "stdout", "stderr"), files, strict=True)):
        os.dup2(os.open(file, os.O_RDWR | os.O_CREAT | os.O_APPEND), number)
        setattr(sys, stream, open(number, "w" if number else "r", closefd=False))  # noqa: SIM115
    sys.argv = list(map(str, words))
    if prepare:
        prepare()
    threading.Thread(target=_end_with_the_tests, daemon=True).start()
    importlib.import_module(f"{package}.__main__").main()


def _end_with_the_tests():
    multiprocessing.parent_process().join()
    os._exit(1)

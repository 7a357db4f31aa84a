"""A container's limiter with no container. It needs only the standard library and a C compiler."""

import contextlib
import functools
import os
import subprocess
import sys
import tempfile
import time
import tomllib
from pathlib import Path

from nodeagent.limiter import formats
from tests import cache

ROOT = Path(__file__).parents[2]
MIB = 1 << 20
OUT_OF_MEMORY = 2
CC = cache.CC


@functools.cache
def build(sanitizer="", without=(), root=ROOT):
    """As an installation builds it, or with a sanitizer and libc, or without some files."""
    setup = tomllib.loads((root / "pyproject.toml").read_text())["tool"]["setuptools"]
    recipe = setup["ext-modules"][0]
    checked = ["-Werror", f"-fsanitize={sanitizer}", "-fno-sanitize-recover=all", "-Wl,-Bsymbolic"]
    command = ["-shared", "-fPIC", "-g", *recipe["extra-compile-args"]]
    command += [each for each in recipe["sources"] if Path(each).name not in without]
    command += checked if sanitizer else recipe["extra-link-args"]
    return cache.compiled("limiter.so", command, root.glob("nodeagent/limiter/*.[ch]"), root)


class Program:
    """Answers each line that it is given with one line."""

    def __init__(self, command, environment):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self.process = subprocess.Popen(command, env=environment, text=True, **pipes)

    def tell(self, order):
        print(order, file=self.process.stdin, flush=True)

    def answer(self):
        line = self.process.stdout.readline()
        assert line, f"the program ended with {self.process.wait()}"
        return line.strip()

    def ask(self, order):
        self.tell(order)
        return self.answer()

    def numbers(self, order):
        return [int(word) for word in self.ask(order).split()]

    def kill(self):
        self.process.kill()
        self.process.communicate()

    def finish(self):
        self.process.communicate()
        assert self.process.returncode == 0


class Container(contextlib.ExitStack):
    """Sizes are MiB. Containers in the same parent folder share their GPUs."""

    def __init__(
        self, parent, library, gpus, share, limit=None, cores=0, environment=(), priority="normal"
    ):
        super().__init__()
        self.folder = Path(tempfile.mkdtemp(dir=parent))
        self.library = self.folder / formats.LIBRARY
        self.library.symlink_to(library)
        terms = [formats.Limits(gpu, share * MIB, (limit or share) * MIB, cores) for gpu in gpus]
        (self.folder / "limits").write_bytes(formats.encode_limits(terms, priority))
        (self.folder / "ledger").write_bytes(bytes(formats.ACCOUNT_BYTES * len(gpus)))
        for position, gpu in enumerate(gpus):
            if not (fair_queue := parent / f"seats-{gpu}").exists():
                fair_queue.write_bytes(bytes(formats.FAIR_QUEUE_BYTES))
            (self.folder / f"seats-{position}").symlink_to(fair_queue)
        self.environment = dict(environment)
        self.environment["LD_PRELOAD"] = f"{self.environment.get('LD_PRELOAD', '')} {self.library}"

    def start(self, *command, **variables):
        program = Program(command, self.environment | variables)
        self.callback(lambda: program.process.returncode is not None or program.kill())
        return program

    def python(self, module, function, *arguments, **variables):
        """Starts a function of a test module in a Python of its own."""
        call = f"import {module} as module; module.{function}(*{arguments!r})"
        return self.start(sys.executable, "-c", call, PYTHONPATH=str(ROOT), **variables)

    def advise(self, seconds=3600, **advice):
        content = formats.encode_advice(0, formats.Advice(**advice), time.monotonic() + seconds)
        with (self.folder / "limits").open("r+b") as file:
            os.pwrite(file.fileno(), *content)

    def resize(self, share):
        with (self.folder / "limits").open("r+b") as file:
            for content in formats.encode_amounts(0, (share * MIB, share * MIB, None)):
                os.pwrite(file.fileno(), *content)

    def account(self):
        return formats.decode_account(
            (self.folder / "ledger").read_bytes()[: formats.ACCOUNT_BYTES]
        )

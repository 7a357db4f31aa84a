"""An image with as much of this machine's Python as the self-test's program needs."""

import subprocess
import sys
from pathlib import Path

from gpuslice_cli.selftest import probe
from nodeagent.host.limiter_files import IN_CONTAINER
from nodeagent.limiter.formats import LIBRARY
from tests.node import image
from tests.standins.rocm import KFD, libraries_for_hip

NAME = "gpuslice.test/python:1"
KFD_FOLDER = "kfd"
# The stand-in for AMD's kernel driver comes after the limiter, if the node has one.
_PYTHON = f"""#!/bin/sh
kfd={probe.NODE_ROCM}/{KFD_FOLDER}/{KFD}
[ -e $kfd ] && export LD_PRELOAD="{IN_CONTAINER}/{LIBRARY} $kfd"
LD_LIBRARY_PATH={{search}} exec {{python}} -S "$@"
"""
_LIST_FILES = """
exec(open(sys.argv[1]).read(), {"__name__": "probe"})
import encodings.ascii, encodings.latin_1, traceback
print(*filter(None, (getattr(each, "__file__", "") for each in sys.modules.values())))
"""


def build(busybox):
    python = Path(sys.executable).resolve()
    listing = [python, "-S", "-c", f"import sys{_LIST_FILES}", probe.__file__]
    names = {str(python), *subprocess.check_output(listing, text=True, env={}).split()}
    binaries = [str(python), *(each for each in names if each.endswith(".so"))]
    linked = subprocess.check_output(["ldd", *binaries], text=True).split()
    libraries = {each for each in linked if each.startswith("/") and not each.endswith(":")}
    libraries.update(libraries_for_hip())
    files = {each[1:]: Path(each).read_bytes() for each in names | libraries}
    search = ":".join({str(Path(each).parent) for each in libraries})
    files["bin/python3"] = _PYTHON.format(search=search, python=python).encode()
    return image.build(busybox, files, [NAME])

"""Running the gpuslice command.

Its imports take most of a second. So only the first run of each subcommand, among all workers,
starts a new Python, and later ones are forked.
"""

import asyncio
import os
import sys
import tempfile
from pathlib import Path

from tests.forks import Forked
from tests.running import checked_output, run

COMMAND = sys.executable, "-P", "-m", "gpuslice_cli"
# conftest.py names a folder that the workers share, for a file for each subcommand that has run.
STARTED_ANEW = "GPUSLICE_TEST_SUBCOMMANDS"


async def gpuslice(*arguments, stdin="", status=0, environment=None):
    """As tests.running.run."""
    if _is_first_run(*arguments[:1]):
        return await run(*COMMAND, *arguments, stdin=stdin, status=status, environment=environment)
    variables = dict(os.environ) | (environment or {})
    outcome = await forked("gpuslice_cli", ["gpuslice", *arguments], variables, stdin)
    return checked_output(status, *outcome)


def _is_first_run(subcommand=""):
    if STARTED_ANEW not in os.environ:
        return True
    note = Path(os.environ[STARTED_ANEW], str(subcommand).encode().hex() or "none")
    is_first = not note.exists()
    note.touch()
    return is_first


async def forked(package, words, variables, stdin="", prepare=None):
    """The status, the output and the errors of that package's command."""
    with tempfile.TemporaryDirectory() as name:
        files = [Path(name, stream) for stream in ("stdin", "stdout", "stderr")]
        files[0].write_bytes(stdin.encode())
        child = Forked(package, words, variables, files, prepare)
        try:
            status = await asyncio.to_thread(child.wait)
        finally:
            child.kill()
        return status, *(each.read_bytes() for each in files[1:])

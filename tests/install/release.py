"""The last release, taken from the repository's history."""

import subprocess
import tempfile
from pathlib import Path

from tests.install import images

COMMIT, VERSION = "9c35157", "0.1.0"


def is_in_history():
    asked = ["git", "-C", images.ROOT, "cat-file", "-e", f"{COMMIT}^{{commit}}"]
    return subprocess.run(asked, capture_output=True).returncode == 0


def check_out(folder):
    archive = subprocess.check_output(["git", "-C", images.ROOT, "archive", COMMIT])
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    return Path(folder)


async def image():
    with tempfile.TemporaryDirectory() as folder:
        return await images.build(check_out(folder), VERSION)

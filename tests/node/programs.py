"""What a real node needs, fetched once into the user's cache."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from gpuslice_cli.localcluster.programs import KUBERNETES, cache_folder, fetch

# Debian 12 has containerd 1.6, which lacks CDI. Debian 13's runs on it.
_SUITE = "trixie"
_KEYRING = "/usr/share/keyrings/debian-archive-keyring.gpg"


def why_no_node():
    if os.geteuid() != 0:
        return "a real node needs root"
    if missing := [name for name in ("unshare", "nsenter", "mount") if not shutil.which(name)]:
        return f"a real node needs {', '.join(missing)}"
    if subprocess.run(["unshare", "--pid", "--net", "--mount", "--fork", "true"]).returncode:
        return "a real node needs the right to make namespaces"
    if not _debian_source() and not (shutil.which("containerd") and shutil.which("busybox")):
        return "a real node needs Debian, or containerd 1.7 and a static busybox on PATH"
    return ""


async def search_path():
    packages = (f"kubernetes-node {KUBERNETES}.*", "runc")
    folders = [await fetch(f"node-{KUBERNETES}", packages, print) / "bin"]
    if source := _debian_source():
        folders.append(_unpack_from_debian(source, "containerd", "busybox-static") / "usr/bin")
    return os.pathsep.join([*map(str, folders), os.environ["PATH"]])


def _debian_source():
    """The mirror that this machine itself uses."""
    if not Path(_KEYRING).exists() or not shutil.which("apt-get"):
        return None
    listing = ["apt-get", "indextargets", "--no-release-info", "--format", "$(REPO_URI)"]
    sources = subprocess.run(listing, capture_output=True, text=True).stdout.split()
    return next((each for each in sources if each.rstrip("/").endswith("/debian")), None)


def _unpack_from_debian(source, *packages):
    """With an apt state of its own, so that nothing is installed on the machine."""
    target = cache_folder() / "-".join((_SUITE, *packages))
    if target.exists():
        return target
    with tempfile.TemporaryDirectory(dir=cache_folder()) as name:
        work = Path(name)
        (work / "lists/partial").mkdir(parents=True)
        (work / "sources.list").write_text(f"deb [signed-by={_KEYRING}] {source} {_SUITE} main\n")
        options = {
            "Dir::Etc::SourceList": work / "sources.list",
            "Dir::Etc::SourceParts": os.devnull,
            "Dir::State::Lists": work / "lists",
            "Dir::State::Status": os.devnull,
            "Dir::Cache": work,
            "APT::Sandbox::User": "root",
            "Acquire::Retries": 3,
        }
        apt = ["apt-get", "-qq", *(f"-o{key}={value}" for key, value in options.items())]
        subprocess.run([*apt, "update"], check=True)
        subprocess.run([*apt, "download", *packages], cwd=work, check=True)
        for package in work.glob("*.deb"):
            subprocess.run(["dpkg", "-x", package, work / "files"], check=True)
        (work / "files").rename(target)
    return target

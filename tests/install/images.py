"""The images that the chart runs, built with no registry and no engine."""

import configparser
import os
import shutil
import ssl
import subprocess
import sys
import tempfile
from pathlib import Path

from gpuslice_cli.localcluster.programs import cache_folder, fetch
from tests import cache
from tests.debian import SUITE, bootstrap

ROOT = Path(__file__).parents[2]
REGISTRY = "registry.test:5000/team"
VERSION = "0.2.0"
_SOURCES = ("extender", "gpuslice", "gpuslice_cli", "nodeagent")
_NVIDIA_TOOLS = ("nvidia-ctk", "nvidia-cdi-hook")


def name_of(version):
    return f"{REGISTRY}/gpuslice:{version}"


NAME = name_of(VERSION)


async def build(root=ROOT, version=VERSION):
    """An archive of deploy/Containerfile's result. It is kept until a source file changes."""
    tools = list(filter(None, map(shutil.which, _NVIDIA_TOOLS)))
    archive = cache_folder() / f"gpuslice-{version}-{_fingerprint(root, tools)}.tar"
    program = await fetch("buildah", ["buildah >=1.43"], print) / "bin/buildah"
    with cache.locked("image"), tempfile.TemporaryDirectory(dir=cache_folder()) as work:
        if not archive.exists():
            built = _build(_Buildah(program, Path(work)), Path(work), tools, root, version)
            for earlier in cache_folder().glob(f"gpuslice-{version}-*.tar"):
                earlier.unlink()
            built.rename(archive)
    return archive


def _build(buildah, work, tools, root, version):
    settings = _pip_settings(work)
    base = f"base-{cache.digest(*(source.read_bytes() for source, _ in settings))}"
    if f"localhost/{base}" not in buildah("images", "--format={{.Name}}").split():
        buildah.assemble(base, _debian(), *settings)
    nvidia = "--build-arg=NVIDIA=none"
    if tools:
        folder = "/artifacts/deb/usr/bin/"
        buildah.assemble("toolkit", None, *((tool, folder) for tool in tools))
        nvidia = "--build-arg=TOOLKIT=localhost/toolkit"
    # Its own defaults are above what a caller may be allowed.
    limits = [f"--ulimit={name}=4096:4096" for name in ("nofile", "nproc")]
    options = "--pull=never", "--layers", f"--build-arg=BASE=localhost/{base}", nvidia, *limits
    source, name = ("--file", root / "deploy/Containerfile", root), name_of(version)
    # Only layers with a tag outlast the pruning.
    buildah(
        "build",
        *options,
        "--target=dependencies",
        f"--tag=localhost/dependencies:{version}",
        *source,
    )
    buildah("build", *options, f"--tag={name}", *source)
    buildah("push", name, f"docker-archive:{work}/image.tar:{name}")
    buildah("rmi", "--prune")
    return work / "image.tar"


class _Buildah:
    def __init__(self, program, work):
        (work / "policy.json").write_text('{"default": [{"type": "insecureAcceptAnything"}]}')
        # With chroot isolation it makes no network, but it insists on knowing how.
        self._settings = work / "containers.conf"
        self._settings.write_text(f'[engine]\nhelper_binaries_dir = ["{work}"]\n')
        (work / "netavark").symlink_to(shutil.which("false"))
        self._policy = f"--signature-policy={work}/policy.json"
        store = cache_folder() / "image-layers"
        storage = f"--root={store}/storage", f"--runroot={store}/run", "--storage-driver=overlay"
        # Its mounts end with it.
        self._command = "unshare", "--mount", program, *storage

    def __call__(self, verb, *arguments):
        policy = [self._policy] * (verb in ("from", "commit", "build", "push"))
        done = subprocess.run(
            [*self._command, verb, *policy, *arguments],
            env=os.environ
            | {"BUILDAH_ISOLATION": "chroot", "CONTAINERS_CONF": str(self._settings)},
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
        return done.stdout.strip()

    def assemble(self, name, archive, *files):
        container = self("from", "scratch")
        if archive:
            self("add", container, archive, "/")
        for source, target in files:
            self("copy", container, source, target)
        self("commit", "--rm", container, f"localhost/{name}")


def _debian():
    archive = cache_folder() / f"{SUITE}-base.tar"
    if not archive.exists():
        partial = archive.with_suffix(".partial.tar")
        bootstrap(partial)
        partial.rename(archive)
    return archive


def _pip_settings(work):
    """As a site's own base image would have them: this machine's index and authorities."""
    listed = subprocess.check_output([sys.executable, "-m", "pip", "config", "list"], text=True)
    own = dict(line.rpartition(".index-url")[::2] for line in listed.splitlines())
    index = own.get(":env:") or own.get("global")
    settings = configparser.RawConfigParser()
    settings["global"] = {"cert": "/etc/site.crt", "timeout": "180"}
    if index:
        settings["global"]["index-url"] = index.strip("='")
    with (work / "pip.conf").open("w") as file:
        settings.write(file)
    authorities = Path(ssl.get_default_verify_paths().cafile).resolve()
    return (work / "pip.conf", "/etc/pip.conf"), (authorities, "/etc/site.crt")


def _fingerprint(root, tools):
    files = [root / name for name in ("deploy/Containerfile", "pyproject.toml", "constraints.txt")]
    files += [file for name in _SOURCES for file in (root / name).rglob("*.[pch]*")]
    sources = sorted(file for file in files if file.suffix != ".pyc")
    names = repr((tools, [str(file.relative_to(root)) for file in sources]))
    return cache.digest(names.encode(), *(file.read_bytes() for file in sources))

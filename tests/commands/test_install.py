"""The demo works from an installation, away from the checkout."""

import shutil
import subprocess
import sys
import tempfile
import tomllib
import venv
from pathlib import Path

import pytest

from gpuslice_cli.localcluster.programs import cache_folder
from tests import cache

ROOT = Path(__file__).parents[2]
PIP = sys.executable, "-m", "pip"


def run(*command, cwd):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def repository(tmp_path):
    """The working tree as it would be committed."""
    copy = tmp_path / "repository"
    if not (ROOT / ".git").exists():
        pytest.skip("not a git checkout")
    for name in run("git", "ls-files", "-co", "--exclude-standard", cwd=ROOT).splitlines():
        if (ROOT / name).exists():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, copy / name, follow_symlinks=False)
    run("git", "init", cwd=copy)
    run("git", "add", ".", cwd=copy)
    run("git", "-c", "user.name=test", "-c", "user.email=test@test", "commit", "-m.", cwd=copy)
    return copy


def dependencies():
    """A folder with those that the project declares, and none of the development tools."""
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    pins = ROOT / "constraints.txt"
    name = cache.digest(repr((declared, sys.version)).encode(), pins.read_bytes())
    folder = cache_folder() / f"dependencies-{name}"
    with cache.locked("dependencies"), tempfile.TemporaryDirectory(dir=cache_folder()) as work:
        if not folder.exists():
            run(*PIP, "install", "--target=all", f"--constraint={pins}", *declared, cwd=work)
            Path(work, "all").rename(folder)
    return folder


def install(package, folder):
    """Into a new environment. Gives its own files, but for pip's notes of where they came from."""
    venv.create(folder, symlinks=True)
    (packages,) = folder.glob("lib/*/site-packages")
    (packages / "dependencies.pth").write_text(str(dependencies()))
    run(*PIP, f"--python={folder}/bin/python", "install", "--no-compile", package, cwd=folder)
    assert len(list(packages.glob("*.dist-info"))) == 1, "a dependency was missing"
    return {
        # The compiler records its own folder.
        file.relative_to(packages): file.suffix == ".so" or file.read_bytes()
        for file in packages.rglob("*")
        if file.is_file() and file.name not in ("RECORD", "direct_url.json")
    }


@pytest.mark.system
def test_the_demo_from_a_wheel_which_has_the_same_files_as_one_from_git(repository, tmp_path):
    from_git = install(f"git+{repository.as_uri()}", tmp_path / "other")
    run(sys.executable, "-m", "build", "--outdir", tmp_path, cwd=repository)
    assert install(*tmp_path.glob("*.whl"), tmp_path / "venv") == from_git
    shutil.rmtree(repository)
    # A folder of the user's that has the name of one of our packages.
    (tmp_path / "extender").mkdir()
    (tmp_path / "extender/__init__.py").write_text("raise SystemExit('the wrong package')")

    assert list(tmp_path.glob("venv/lib/*/site-packages/nodeagent/limiter/libgpuslice*.so"))
    assert list(tmp_path.glob("venv/lib/*/site-packages/extender/page/static/page.js"))
    shown = " ".join(run("venv/bin/gpuslice", "demo", "--exit", cwd=tmp_path).split())
    assert "gke-acceptance 4000 MiB, 30% cores" in shown
    assert "90112 of 98304 MiB 100% cores" in shown
    assert "retrieval 49152 MiB" in shown
    assert "chat of claim halo 57344 MiB" in shown
    assert "too-big does not fit" in shown
    assert "no GPU is as large as 122880 MiB" in shown
    assert shown.count("does not fit") == 1

import gc
import os
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
# For make test-unit. make test tries all the examples.
settings.register_profile("quick", settings.get_profile("seeded"), max_examples=25)
settings.load_profile("seeded")
# The Kubernetes programs then spend less of the processor on collecting garbage.
os.environ.setdefault("GOGC", "300")

# The tests of a folder share a cluster, a node or builds, so they go to one worker. Two are
# divided between two workers, the second of which begins at the file that is named.
_SHARING = {"node": "test_health", "cluster": "test_fit"}
_SHARING |= dict.fromkeys(("install", "autoscaling", "chart", "docs", "client"), "")
_SHARING |= dict.fromkeys(("limiter", "released"), "")
_WITH_THEIR_OWN = "test_1_29", "test_old_authority"
_LONGEST_FIRST = "node", "install", "cluster", "autoscaling", "benchmarks", "limiter", "commands"
_LONGEST_FIRST += "chart", "docs"


def pytest_configure(config):
    if not hasattr(config, "workerinput"):
        folder = tempfile.TemporaryDirectory(prefix="gpuslice-subcommands-")
        config.add_cleanup(folder.cleanup)
        os.environ["GPUSLICE_TEST_SUBCOMMANDS"] = folder.name


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        folder, file = _folder(item), item.path.stem
        if folder == "install":
            item.add_marker(pytest.mark.system)
        if folder in _SHARING and file not in _WITH_THEIR_OWN:
            item.add_marker(pytest.mark.xdist_group(f"{folder}-{int(file >= _SHARING[folder])}"))
    order = {folder: place for place, folder in enumerate(_LONGEST_FIRST)}
    items.sort(key=lambda item: order.get(_folder(item), len(order)))


def pytest_collection_finish():
    # What has been imported stays, so the garbage collector need not go through it again.
    gc.freeze()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """In CI a skip would hide that a part of the suite has stopped running."""
    report = yield
    may_skip = item.get_closest_marker("may_skip") or _folder(item) == "hardware"
    is_skipped = report.skipped and not hasattr(report, "wasxfail")
    if is_skipped and os.environ.get("CI") and not may_skip:
        report.outcome = "failed"
        report.longrepr = f"With CI set, this test may not skip. {report.longrepr[2]}"
    return report


def _folder(item):
    return item.path.relative_to(Path(__file__).parent).parts[0]

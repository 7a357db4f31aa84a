import contextlib

import pytest

from gpuslice_cli.localcluster.programs import KUBERNETES
from tests.debian import debian_source
from tests.install import release
from tests.install.installation import NAMESPACE, InstalledNodeEnv, gke_like
from tests.node.programs import why_no_node


def pytest_itemcollected(item):
    # Whichever test comes first on a fresh machine builds two images.
    item.add_marker(pytest.mark.timeout(1500))


@pytest.fixture(scope="package", autouse=True)
def can_run():
    if reason := why_no_node() or ("the image's base needs Debian" * (not debian_source())):
        pytest.skip(reason)


@pytest.fixture(scope="package")
async def empty_installation(tmp_path_factory, request):
    if release.is_in_history() and any(
        t.path.stem == "test_upgrade" for t in request.session.items
    ):
        # Now, since the node's network reaches no package.
        await release.image()
    async with gke_like(
        tmp_path_factory.mktemp("installation"), KUBERNETES, helm_major=4
    ) as started:
        yield started


@pytest.fixture
async def installation(empty_installation):
    """With the chart installed, and nothing for the doctor to find."""
    if not await empty_installation.helm("list", "--short", f"--namespace={NAMESPACE}"):
        await empty_installation.install(None, "--wait")
    # The last test may have had a stand-in, to which a pod could still be sent.
    await empty_installation.publishes("Tesla T4", 180)
    await empty_installation.findings_become()
    return empty_installation


@pytest.fixture
async def env(installation, tmp_path):
    async with contextlib.AsyncExitStack() as stack:
        opened = InstalledNodeEnv(installation.node, stack, tmp_path)
        await opened.open()
        await opened.has_slots(32)
        stack.push_async_callback(opened.clear)
        yield opened

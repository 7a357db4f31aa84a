"""gpuslice local, as a script or a person runs it."""

import asyncio
import json
import os
import re
import signal
import socket
import ssl
import subprocess
import sys
from pathlib import Path
from urllib.parse import urlsplit

import aiohttp
import pytest

from gpuslice.kube import paths
from gpuslice.kube.client import connect
from gpuslice.simulation.fleet import Fleet
from gpuslice_cli.localcluster.cluster import local_cluster
from gpuslice_cli.localcluster.programs import KUBERNETES, fetch_kubernetes, minor_version
from tests.builders import manifest
from tests.cluster.environment import scrape
from tests.waiting import eventually

BIN = Path(sys.executable).parent
NOBODY = 65534
FLEET = """\
nodes:
  - {name: t4, count: 2, gpus: [{vendor: nvidia, model: Tesla T4, memoryMiB: 15360, count: 2}]}
  - {name: cpu, cpu: 8}
"""


def processes_using(folder):
    found = {}
    for entry in Path("/proc").glob("[0-9]*"):
        try:
            command = (entry / "cmdline").read_bytes().decode(errors="replace")
        except OSError:
            continue
        if f"{folder}/gpuslice-local" in command:
            found[int(entry.name)] = command
    return found


def url_in(process, option):
    return re.search(f"--{option}=(\\S+)", " ".join(process.command))[1]


async def status_of(method, url, trust):
    """None if the server ends the connection instead."""
    connector = aiohttp.TCPConnector(ssl=trust)
    try:
        async with (
            aiohttp.ClientSession(connector=connector) as session,
            session.request(method, url, json={"key": "a2V5", "value": "dmFsdWU="}) as reply,
        ):
            return reply.status
    except aiohttp.ClientError:
        return None


@pytest.fixture
def start(tmp_path):
    (tmp_path / "fleet.yaml").write_text(FLEET)
    started = []

    def start(*more, **variables):
        command = [BIN / "gpuslice", "local", "--fleet=fleet.yaml", "--dir=.", *more]
        environment = os.environ | {"KUBECONFIG": str(tmp_path / "users-own"), **variables}
        started.append(
            subprocess.Popen(
                command, cwd=tmp_path, env=environment, stderr=subprocess.PIPE, text=True
            )
        )
        return started[-1]

    yield start
    for process in started:
        with process:
            process.kill()


async def test_it_serves_until_sigterm_and_leaves_nothing(start, tmp_path):
    (tmp_path / "users-own").write_text("not to be read")
    local = start()
    await eventually((tmp_path / "ready.json").exists, seconds=300)
    ready = json.loads((tmp_path / "ready.json").read_text())
    assert ready.keys() == {"kubeconfig", "extender", "metrics"}
    assert await scrape(ready["metrics"], "gpuslice_gpu_memory_capacity_bytes") == 4 * 15360 << 20
    # The seventh is Prometheus, for which the cluster does not wait.
    await eventually(lambda: len(processes_using(tmp_path)) == 7, seconds=300)

    async with connect(Path(ready["kubeconfig"])) as api:
        await api.call("POST", paths.namespaced("default", "pods"), manifest("p", gpumem=4000))

        async def is_running():
            return (await api.get(paths.pod("default", "p"), dict))["status"]["phase"] == "Running"

        async def is_gone():
            return not await api.find(paths.pod("default", "p"), dict)

        await eventually(is_running)
        await api.call("DELETE", paths.pod("default", "p"))
        await eventually(is_gone)

    assert "another local cluster is running" in start().communicate()[1]
    assert (tmp_path / "ready.json").exists()
    local.terminate()
    assert local.wait() == 0
    assert processes_using(tmp_path) == {}
    assert not (tmp_path / "ready.json").exists()
    assert (tmp_path / "users-own").read_text() == "not to be read"


@pytest.fixture(scope="module")
async def cluster(tmp_path_factory):
    async with local_cluster(Fleet([]), tmp_path_factory.mktemp("shared")) as started:
        yield started


@pytest.mark.xdist_group("local")
async def test_only_who_can_read_its_folder_can_change_the_control_plane(cluster):
    assert cluster.folder.stat().st_mode & 0o777 == 0o700
    etcd, plane = cluster.processes["etcd"], cluster.plane
    for method, url in (
        ("POST", url_in(etcd, "listen-client-urls") + "/v3/kv/put"),
        ("GET", url_in(etcd, "listen-peer-urls") + "/members"),
    ):
        assert await status_of(method, url, trust=False) is None
        owner = ssl.create_default_context(cafile=cluster.folder / "etcd.crt")
        owner.load_cert_chain(cluster.folder / "etcd.crt", cluster.folder / "etcd.key")
        assert await status_of(method, url, owner) == 200
    for method, url in (
        ("GET", f"{plane.api_url}/api/v1/secrets"),
        ("PUT", f"{plane.scheduler_url}/debug/flags/v"),
    ):
        assert await status_of(method, url, trust=False) == 403


@pytest.mark.xdist_group("local")
@pytest.mark.skipif(os.geteuid() != 0, reason="only root can be two users")
async def test_another_user_can_neither_call_the_extender_nor_own_the_folder(
    cluster, start, tmp_path
):
    async def status_for(user, url):
        os.seteuid(user)
        try:
            own = socket.create_connection(("127.0.0.1", urlsplit(url).port))
        finally:
            os.seteuid(0)
        reader, writer = await asyncio.open_connection(sock=own)
        writer.write(b"POST /bind HTTP/1.0\r\n\r\n")
        status = int((await reader.readline()).split()[1])
        writer.close()
        return status

    assert [await status_for(user, cluster.extender_url) for user in (NOBODY, 0)] == [403, 400]
    (theirs := tmp_path / "theirs").mkdir()
    os.chown(theirs, NOBODY, NOBODY)
    assert "belongs to another user" in start("--dir=theirs").communicate()[1]


async def test_kill_9_leaves_nothing_and_the_folder_serves_again_with_options(start, tmp_path):
    first = start()
    await eventually(lambda: len(processes_using(tmp_path)) >= 3, seconds=300)
    first.kill()
    await eventually(lambda: not processes_using(tmp_path))

    second = start("--", "--runtime-class", "nvidia", "--no-manage-whole-gpu-pods")
    await eventually((tmp_path / "ready.json").exists, seconds=300)
    ready = json.loads((tmp_path / "ready.json").read_text())
    async with connect(Path(ready["kubeconfig"])) as api:
        share, whole = [
            json.loads(await api.call("POST", paths.namespaced("default", "pods"), pod))["spec"]
            for pod in (manifest("a", gpumem=4000), manifest("b", limits={"nvidia.com/gpu": 1}))
        ]
    assert (share["runtimeClassName"], whole["schedulerName"]) == ("nvidia", "default-scheduler")

    (scheduler,) = [
        pid for pid, text in processes_using(tmp_path).items() if "kube-scheduler" in text
    ]
    os.kill(scheduler, signal.SIGKILL)
    assert "kube-scheduler ended with status -9" in second.communicate()[1]
    assert (second.returncode, processes_using(tmp_path)) == (1, {})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--polcy=spread"], "No such option"),
        (["--hold-seconds", "soon"], "'soon' is not a number of seconds"),
        (["--policy"], "requires an argument"),
        (["--listen", "127.0.0.1:8888"], "cannot pass --listen to the extender: it picks"),
        (["--no-page", "--scheduler-name=other"], "cannot pass --scheduler-name"),
    ],
)
def test_a_bad_option_for_the_extender_starts_nothing(start, tmp_path, options, message):
    local = start("--", *options)
    errors = local.communicate()[1]
    assert (local.returncode, message in errors, errors.count("\n")) == (1, True, 1), errors
    assert not (tmp_path / "gpuslice-local").exists()


@pytest.mark.slow
async def test_a_restarted_extender_keeps_its_options(tmp_path):
    async with local_cluster(Fleet([]), tmp_path, extender_options=["--no-page"]) as cluster:
        cluster.processes["extender"].kill()
        cluster.processes["extender"].start()
        await cluster.extender_ready()
        assert await cluster.answers(cluster.metrics_url)
        assert not await cluster.answers(cluster.page_url)


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("--fleet=missing.yaml", "error: cannot read missing.yaml: No such file or directory\n"),
        ("--bin-dir=/nowhere", "error: /nowhere lacks etcd, kube-apiserver"),
        ("--dir=fleet.yaml", "fleet.yaml: File exists\n"),
    ],
)
def test_bad_arguments(start, argument, message):
    local = start(argument)
    errors = local.communicate()[1]
    assert (local.returncode, message in errors, errors.count("\n")) == (1, True, 1)


async def test_a_variable_chooses_the_version_of_kubernetes(start, tmp_path):
    """The tests of the chart need this version too, so it is no further download."""
    usual = await fetch_kubernetes(KUBERNETES, print)
    variables = {"GPUSLICE_KUBERNETES": " v1.29", "PATH": f"{usual}:{os.environ['PATH']}"}
    start(**variables, GPUSLICE_BIN_DIR="")

    def api_servers():
        return [text for text in processes_using(tmp_path).values() if "kube-apiserver" in text]

    (command,) = await eventually(api_servers, seconds=300)
    assert await minor_version(command.partition("\0")[0]) == 29


def test_a_version_that_is_none_is_refused(start):
    errors = start(GPUSLICE_KUBERNETES="latest", GPUSLICE_BIN_DIR="").communicate()[1]
    assert "GPUSLICE_KUBERNETES is 'latest'; write a version such as 1.34" in errors

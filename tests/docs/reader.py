"""Does what a page tells its reader to do. CONTRIBUTING.md gives the form that the page needs."""

import asyncio
import contextlib
import importlib
import json
import re
import shlex
import string
import subprocess
import sys
import tomllib
from pathlib import Path
from typing import NamedTuple

import pytest
import typer
import yaml

from gpuslice.kube import paths
from gpuslice.kube.client import Api, connect
from tests.chart.helm import Helm, Rendered
from tests.cluster.shapes import SHAPES
from tests.docs.markdown import ROOT, nodes, pattern, text_of, tree
from tests.running import run
from tests.waiting import DEADLINE_FACTOR, eventually

_PODS = paths.namespaced("default", "pods")
_SECONDS = 60 * DEADLINE_FACTOR
_PROMISE = re.compile(
    r"(?P<pods>\d+) pods? with (?P<memory>\d+) MiB(?: and (?P<cores>\d+) cores)?"
    r"(?: on each of (?P<gpus>\d+) GPUs|(?P<together> on the same GPU))?"
)


class Demo(NamedTuple):
    api: Api
    environment: dict[str, str]
    # The UIDs of the pods that it starts with.
    examples: set[str]


@contextlib.asynccontextmanager
async def started(arguments, variables, folder=None, environment=()):
    """Runs a cluster in one terminal, and gives what its first exports make of a second one."""
    command = Path(sys.executable).with_name("gpuslice"), *arguments
    process = await asyncio.create_subprocess_exec(*command, stdout=subprocess.PIPE, cwd=folder)
    try:
        exports = []
        while len(exports) < len(variables):
            line = (await process.stdout.readline()).decode()
            assert line, "the cluster has ended"
            exports += re.findall(r"export .*", line)
        script = "; ".join([*exports, f"printenv {' '.join(variables)}"])
        values = (await run("sh", "-c", script)).splitlines()
        environment = dict(environment) | dict(zip(variables, values, strict=True))
        async with connect(Path(environment["KUBECONFIG"])) as api:
            examples = (await api.get(paths.PODS, dict))["items"]
            yield Demo(api, environment, {pod["metadata"]["uid"] for pod in examples})
    finally:
        if process.returncode is None:
            process.terminate()
        await process.communicate()


def steps_by_section(page):
    """Under each main heading, the blocks of code and the bold texts that begin with a number."""
    sections, title = {}, page.name
    for node in nodes(tree(page), "heading", "fence", "code_block", "strong"):
        if node.type == "heading":
            title = text_of(node) if node.tag == "h2" else title
        elif node.type != "strong" or text_of(node)[0].isdecimal():
            sections.setdefault(title, []).append(node)
    return sections


def _file_name(block):
    named = re.match(r"# ([\w-]+\.yaml)\n", block.content)
    assert named, f"this block does not begin with the name of its file:\n{block.content}"
    return named[1]


class Reader:
    def __init__(self, demo, page, folder):
        self._demo, self._folder = demo, folder
        self._variables, self._output = {}, ""
        self._built, self._pushed = set(), set()
        # Files that the section shows and has not applied, and that are in the cluster.
        self._unused, self._applied = set(), set()
        self._is_checked, self._command = True, []
        self._own_cluster = None
        (folder / "deploy").symlink_to(ROOT / "deploy")
        for block in nodes(tree(page), "fence"):
            if block.info == "yaml" and block.content.startswith("#"):
                (folder / _file_name(block)).write_text(block.content)

    async def follow(self, steps):
        for step in steps:
            if step.type == "strong":
                await self._expect_pods(text_of(step))
            elif step.info == "yaml":
                await self._read_file(_file_name(step))
            elif step.info == "sh":
                for line in step.content.replace("\\\n", "").splitlines():
                    await self._type(string.Template(line).substitute(self._variables))
            elif step.info == "text":
                await self._expect_output(step.content)
            else:
                pytest.fail(f"cannot check this block:\n{step.content}")
        assert not self._unused, "the section never applies these"
        assert self._is_checked, "the section does not say which shares its pods get"

    async def clean_up(self):
        if self._own_cluster:
            await self._own_cluster.aclose()
            return
        if self._applied:
            await self._run("kubectl", "delete", *(f"--filename={f}" for f in self._applied))
        for pod in await self._pods():
            if not pod["metadata"].get("ownerReferences"):
                await self._demo.api.call("DELETE", paths.named(_PODS, pod["metadata"]["name"]))

        async def none_is_left():
            return not await self._pods()

        await eventually(none_is_left)

    async def _type(self, line):
        assert not re.search(r"[|&;<>`]", line), f"write one plain command on each line: {line}"
        match words := shlex.split(line, comments=True):
            case ["make", "demo"]:
                # It is running already.
                assert "gpuslice demo" in await run("make", "-C", ROOT, "--just-print", "demo")
            case [assignment] if "=" in assignment:
                self._variables.update([assignment.split("=", 1)])
            case ["gpuslice", "selftest" as command, *arguments]:
                _parse(command, arguments)
            case ["gpuslice", "local", "--fleet", file, *_]:
                self._unused.remove(file)
                self._own_cluster = contextlib.AsyncExitStack()
                cluster = started(words[1:], ["KUBECONFIG"], self._folder, self._demo.environment)
                self._demo = await self._own_cluster.enter_async_context(cluster)
            case ["kubectl", "apply", "-f", file, *options]:
                await self._apply(file, options)
            case ["kubectl", "delete", "-f", file]:
                assert self._is_checked, f"nothing says which shares {file} gets"
                self._applied.remove(file)
                await self._run(*words)
            case ["kubectl", "exec", workload, "--", "nvidia-smi", *_]:
                # The demo starts no container.
                await self._run("kubectl", "get", workload)
            case ["kubectl", "get" | "set" | "rollout" | "create", *_] | ["gpuslice", *_]:
                self._command, self._output = words, await self._run(*words)
            case ["docker", "build", "-f", file, "-t", image, "."]:
                assert (ROOT / file).is_file()
                self._built.add(image)
            case ["docker", "push", image]:
                assert image in self._built
                self._pushed.add(image)
            case ["helm", "install", *arguments]:
                await self._render(arguments)
            case ["pipx", "install", "."]:
                project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
                assert "gpuslice" in project["scripts"]
            case _:
                pytest.fail(f"cannot check this command: {line}")

    async def _run(self, *command):
        within = "env", "--chdir", self._folder, "timeout", _SECONDS
        return await run(*within, *command, environment=self._demo.environment)

    async def _read_file(self, file):
        content = next(yaml.safe_load_all((self._folder / file).read_text()))
        if "singleuser" in content:
            await self._create(_jupyterhub_pods(content))
        else:
            self._unused.add(file)

    async def _apply(self, file, options):
        self._applied.add(file)
        self._unused.discard(file)
        await self._run("kubectl", "apply", "--warnings-as-errors", "-f", file, *options)
        content = next(yaml.safe_load_all((self._folder / file).read_text()))
        await self._create(_kuberay_pods(content) if content["kind"] == "RayCluster" else ())

    async def _create(self, pods):
        """For a tool that is not running."""
        self._is_checked = False
        for pod in pods:
            await self._demo.api.call("POST", _PODS, pod, query={"fieldValidation": "Strict"})

    async def _render(self, arguments):
        helm = await Helm.of_version(4)
        arguments = [ROOT / each if each.startswith("deploy/") else each for each in arguments]
        chart = Rendered(await helm("template", *arguments, "--kube-version=1.34.3"))
        assert chart.agent["containers"][0]["image"] in self._pushed

    async def _expect_output(self, excerpt):
        """The teams' shares take a while to settle, so that command is typed again."""

        async def has_settled():
            self._output = await self._run(*self._command)
            return not _first_missing(excerpt, self._output)

        if self._command[:2] == ["gpuslice", "quota"]:
            with contextlib.suppress(AssertionError):
                await eventually(has_settled, least_pause=1)
            self._is_checked = True
        missing = _first_missing(excerpt, self._output)
        assert not missing, f"{missing!r} is not in its place in:\n{self._output}"

    async def _pods(self):
        pods = (await self._demo.api.get(_PODS, dict))["items"]
        return [pod for pod in pods if pod["metadata"]["uid"] not in self._demo.examples]

    async def _expect_pods(self, text):
        promise = _PROMISE.fullmatch(text)
        assert promise, f"cannot check this promise: {text}"
        count, memory, cores = (int(promise[key] or 0) for key in ("pods", "memory", "cores"))

        async def are_running():
            pods = await self._pods()
            with_gpu = [pod for pod in pods if _shares(pod)]
            return len(with_gpu) >= count and all(map(_is_running, pods)) and with_gpu

        pods = await eventually(are_running)
        shares = [[(each["memoryMiB"], each["cores"]) for each in _shares(pod)] for pod in pods]
        assert shares == [[(memory, cores)] * int(promise["gpus"] or 1)] * count
        gpus = {(pod["spec"]["nodeName"], each["gpu"]) for pod in pods for each in _shares(pod)}
        assert len(gpus) == 1 or not promise["together"]
        self._is_checked = True


def _first_missing(excerpt, output):
    position = 0
    for line in excerpt.splitlines():
        if not (found := pattern(line).search(output, position)):
            return line
        position = found.end() if found[0] else position
    return ""


def _is_running(pod):
    return pod["status"]["phase"] == "Running" and "deletionTimestamp" not in pod["metadata"]


def _shares(pod):
    record = pod["metadata"].get("annotations", {}).get("gpuslice.io/allocation", "{}")
    return [share for own in json.loads(record).get("containers", {}).values() for share in own]


def _parse(command, arguments):
    """For a command that needs a real node."""
    application = typer.Typer()
    module = importlib.import_module(f"gpuslice_cli.commands.{command}")
    application.command()(getattr(module, command))
    typer.main.get_command(application).make_context(command, arguments)


def _jupyterhub_pods(values):
    """One for each profile, as the chart's spawner makes them."""
    shape = SHAPES["JupyterHub"].pod
    has_own_scheduler = values.get("scheduling", {}).get("userScheduler", {}).get("enabled", True)
    scheduler = {"schedulerName": "hub-user-scheduler"} if has_own_scheduler else {}
    for number, profile in enumerate(values["singleuser"]["profileList"]):
        annotations = profile.get("kubespawner_override", {}).get("extra_annotations", {})
        metadata = shape["metadata"] | {"name": f"jupyter-{number}", "annotations": annotations}
        yield shape | {"metadata": metadata, "spec": shape["spec"] | scheduler}


def _kuberay_pods(cluster):
    head, workers = cluster["spec"]["headGroupSpec"], cluster["spec"]["workerGroupSpecs"]
    for group in (head, *workers):
        template = group["template"]
        metadata = template.get("metadata", {}) | {"generateName": "ray-"}
        yield from [template | {"metadata": metadata}] * group.get("replicas", 1)

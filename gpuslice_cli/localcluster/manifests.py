"""The files under deploy/, and applying them."""

import json
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import yaml

from gpuslice.autoscaling.pools import POOLS_KEY
from gpuslice.kube import paths
from gpuslice.kube.client import Api
from gpuslice.objects import names
from gpuslice.requests.conventions import NO_CONVENTIONS, Conventions
from gpuslice_cli.localcluster.controlplane import SIMULATION

DEPLOY = Path(__file__).parent.parent / "deploy"

_OTHER_SCHEDULERS = "volcano|kai-scheduler"

Manifest = dict[str, Any]


def load(*files: Path) -> list[Manifest]:
    # PyYAML can be built without its parser in C, which is ten times as fast.
    loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
    return [item for file in files for item in yaml.load_all(file.read_bytes(), loader) if item]


def load_folder(name: str) -> list[Manifest]:
    return load(*sorted((DEPLOY / name).glob("*.yaml")))


def collection_of(manifest: Manifest, namespace: str = "") -> str:
    version, kind = manifest["apiVersion"], manifest["kind"].lower()
    group = "/api/v1" if version == "v1" else f"/apis/{version}"
    plural = re.sub("ss$", "sse", re.sub("y$", "ie", kind)) + "s"
    namespace = manifest["metadata"].get("namespace", namespace)
    return paths.namespaced(namespace, plural, group) if namespace else f"{group}/{plural}"


async def create(api: Api, manifests: Iterable[Manifest], namespace: str = "") -> None:
    for manifest in sorted(manifests, key=lambda each: each["kind"] != "Namespace"):
        path = collection_of(manifest, namespace)
        await api.call("POST", path, manifest, query={"fieldValidation": "Strict"})


def base_for_local_use(
    webhook_url: str, page_url: str = "", conventions: Conventions = NO_CONVENTIONS
) -> list[Manifest]:
    """deploy/base, with the webhook on loopback and simulated agents."""
    manifests, aliases = load_folder("base"), conventions.aliases
    schedulers = conventions.taken_over_schedulers
    pattern = "|".join(schedulers).replace(".", "[.]").replace("*", ".*")
    variables = {"aliases": repr(list(aliases) or [""]), "takenOver": repr(pattern)}
    for manifest in manifests:
        is_for_agents = manifest["metadata"]["name"].startswith("gpuslice-agent")
        if manifest["kind"] == "ClusterRoleBinding" and is_for_agents:
            manifest["subjects"].append({"kind": "User", "name": SIMULATION})
        if "webhooks" in manifest:
            manifest["metadata"]["annotations"] = {
                names.LOCAL_PAGE: page_url,
                names.RESOURCE_ALIASES: json.dumps(aliases),
                names.TAKEN_OVER_SCHEDULERS: ",".join(schedulers),
            }
            widened = ", ".join(map(repr, (names.SLOT, *aliases)))
            # The first is for new pods, and the last for Jobs.
            for asks in (manifest["webhooks"][at]["matchConditions"][0] for at in (0, -1)):
                text = asks["expression"].replace(repr(names.SLOT), widened)
                asks["expression"] = text.replace(
                    _OTHER_SCHEDULERS, f"{_OTHER_SCHEDULERS}|{pattern}"
                )
        for variable in manifest.get("spec", {}).get("variables", ()):
            variable["expression"] = variables.get(variable["name"], variable["expression"])
        for webhook in manifest.get("webhooks", ()):
            webhook["clientConfig"] = {
                "url": webhook_url + webhook["clientConfig"]["service"]["path"]
            }
    return manifests


def for_autoscaling(pools: Mapping[str, Any]) -> list[Manifest]:
    config_map, *others = load(DEPLOY / "chart/files/autoscaling.yaml")
    return [config_map | {"data": {POOLS_KEY: json.dumps(pools)}}, *others]


def scheduler_config(kubeconfig: Path, extender_url: str) -> Manifest:
    (config,) = load(DEPLOY / "scheduler-config.yaml")
    config["extenders"][0]["urlPrefix"] = extender_url
    config["leaderElection"] = {"leaderElect": False}
    config["clientConnection"] = {"kubeconfig": str(kubeconfig), "qps": 5000, "burst": 5000}
    return config

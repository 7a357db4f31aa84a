"""Reads what why and the page say of a pod, and follows a remedy word for word."""

import copy
import json
import re

from gpuslice.kube import paths
from tests.cluster import fleets
from tests.cluster.tenants import get
from tests.waiting import eventually

_COMPARED = "obstacles", "changes", "waitsFor", "fitsOn"


async def rows_on_the_page(env):
    _, text = await get(f"{env.cluster.page_url}/fleet?namespace={env.namespace}")
    return {row["name"]: row for row in json.loads(text)["waiting"]}


async def advice_for(env, name, row=None):
    """Returns why's answer, once the page says the same in the pod's row or in the one named."""
    await env.refusal(name)
    answer = await env.answer("why", name)
    print(name, json.dumps({key: answer[key] for key in _COMPARED}, indent=1))

    async def page_agrees():
        shown = (await rows_on_the_page(env)).get(row or name, {}).get("why")
        print("  on the page:", shown)
        return shown and all(shown[key] == answer[key] for key in _COMPARED)

    await eventually(page_agrees)
    return answer


def kinds_in(answer):
    return {obstacle["kind"] for obstacle in answer["obstacles"]}


async def follow(env, pods, remedy):
    """Creates the pods as the remedy has them, waits until they are bound, and undoes it all."""
    pods, undo = copy.deepcopy(pods), []
    for step in re.sub(r"^for each member like \S+, ", "", remedy).split(", and "):
        if node := re.fullmatch(r"kubectl uncordon (\S+)", step):
            path = paths.named(paths.NODES, node[1])
            await env.api.patch(path, {"spec": {"unschedulable": False}})
            undo.append((path, {"spec": {"unschedulable": True}}))
        elif step.startswith("raise "):
            for key, quota, amount in re.findall(r"(\S+) of (\S+) to (\S+)", step):
                path = paths.named(paths.namespaced(env.namespace, "resourcequotas"), quota)
                undo.append((path, {"spec": (await env.api.get(path, dict))["spec"]}))
                await env.api.patch(path, {"spec": {"hard": {key: amount}}})
        elif size := re.fullmatch(r'give every member (\S+): "(\d+)"', step):
            pods = pods[: int(size[2])]
            for pod in pods:
                pod["metadata"]["annotations"][size[1]] = size[2]
        else:
            for pod in pods:
                _edit(pod, step)
    names = [(await env.submit(pod))["metadata"]["name"] for pod in pods]
    for name in names:
        await env.bound(name)
    for name in names:
        await env.delete(name)
    for path, change in undo:
        await env.api.patch(path, change)
    await (fleets.all_know if undo else fleets.extender_knows_all)(env)


def _edit(pod, step):
    annotations, spec = pod["metadata"]["annotations"], pod["spec"]
    (container,) = spec["containers"]
    if step.startswith("set "):
        pairs = (setting.split(": ") for setting in step.removeprefix("set ").split(" and "))
        annotations |= {key: value.strip('"') for key, value in pairs}
    elif found := re.fullmatch(r"remove (\S+) from the nodeSelector", step):
        del spec["nodeSelector"][found[1]]
    elif found := re.fullmatch(r"add the toleration {key: (\S+), operator: Exists}", step):
        spec.setdefault("tolerations", []).append({"key": found[1], "operator": "Exists"})
    elif found := re.fullmatch(r"request at most (\S+) of (\S+)", step):
        container["resources"]["requests"][found[2]] = found[1]
    else:
        place, key = {
            "allow other models": (annotations, "gpuslice.io/model"),
            "choose another host port": (container, "ports"),
            "widen the required node affinity": (spec.get("affinity"), "nodeAffinity"),
            "loosen that anti-affinity": (spec.get("affinity"), "podAntiAffinity"),
        }[step]
        del place[key]

"""Finds pod templates in an object of any kind, by their shape."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from gpuslice.objects import names
from gpuslice.requests import kai

Tree = dict[str, Any]

# The first that a level has counts. Levels multiply, as a JobSet's replicas and parallelism do.
_COUNTS = ("replicas", "parallelism", "replicaCount", "numNodes", "instances", "minReplicas")
_RESOURCES = ("resources", "resourcesPerNode")
_PLAIN_STEPS = ("spec", "template", "jobTemplate")
_GPU_KEYS = (*names.COUNT_LIMITS, *names.SHARE_LIMITS, *names.AMOUNT_ALIASES, *kai.AMOUNTS)
_PLACEMENT = ("nodeSelector", "affinity", "tolerations", "priorityClassName", "runtimeClassName")


class Template(NamedTuple):
    # Where in the object it is. Empty for the usual place.
    part: str
    replicas: int
    metadata: Any
    spec: Tree
    remarks: tuple[str, ...] = ()
    # If the object makes workloads that control the pods: how many pods each of those has.
    per_controller: int | None = None


class UnclearTemplate(ValueError):
    pass


def templates_in(manifest: Tree, *, by_resources: bool = False) -> Iterator[Template]:
    """With `by_resources`, GPU resources outside any pod's spec stand for a pod."""

    def within(tree: Tree, parent: Tree, path: list[str], above: list[Tree]) -> Iterator[Template]:
        levels = [*above, tree]
        part = ".".join(step for step in path if step not in _PLAIN_STEPS)
        if trees_at(tree, "containers"):
            about = parent.get("metadata", {}) if path[-1:] == ["spec"] else _metadata_in(tree)
            yield Template(part, _replicas(levels), about, tree)
        elif by_resources and (key := next((k for k in _RESOURCES if _has_gpus(tree, k)), None)):
            spec = picked(tree, *_PLACEMENT) | {"containers": [{"resources": tree[key]}]}
            remark = f"It has no pod template, so its {key} are judged as one container's"
            yield Template(part, _replicas(levels), _metadata_in(tree), spec, (remark,))
        else:
            for steps, child in _children(tree):
                yield from within(child, tree, path + steps, levels)

    return within(manifest, {}, [], [])


def tree_at(tree: Tree, *keys: str) -> Tree:
    """Returns an empty tree if there is no mapping at that path."""
    for key in keys:
        tree = found if isinstance(found := tree.get(key), dict) else {}
    return tree


def trees_at(tree: Tree, key: str) -> list[Tree]:
    found = tree.get(key)
    return [each for each in found if isinstance(each, dict)] if isinstance(found, list) else []


def picked(tree: Tree, *keys: str) -> Tree:
    return {key: tree[key] for key in keys if key in tree}


def merged_metadata(*trees: Tree) -> Tree:
    """A later one's keys win."""
    return {
        field: {key: value for tree in trees for key, value in tree_at(tree, field).items()}
        for field in ("annotations", "labels")
    }


def count_at(tree: Tree, key: str, default: int) -> int:
    written = str(tree.get(key, default)).strip().removesuffix(".0")
    if not (written.isdecimal() and len(written) <= 10):
        raise UnclearTemplate(f"{key} is {written[:40]!r}; write a whole number")
    return int(written)


def gpu_key_in(content: Any) -> str:
    """The first key at any depth with which a GPU is asked for."""
    if isinstance(content, dict):
        keys = (k for k in map(str, content) if k in _GPU_KEYS or k.startswith(names.PREFIX))
        return next(keys, "") or gpu_key_in(list(content.values()))
    return next(filter(None, map(gpu_key_in, content)), "") if isinstance(content, list) else ""


def _has_gpus(tree: Tree, key: str) -> bool:
    return bool(gpu_key_in(picked(tree_at(tree, key), "limits", "requests")))


def _metadata_in(tree: Tree) -> Tree:
    """Serves a pod's spec that is inlined among other fields."""
    own = {"annotations": tree.get("podAnnotations"), "labels": tree.get("podLabels")}
    return merged_metadata(tree, tree_at(tree, "metadata"), tree_at(tree, "podMetadata"), own)


def _children(tree: Tree) -> Iterator[tuple[list[str], Tree]]:
    for key, value in tree.items():
        if key in ("metadata", "status"):
            continue
        if isinstance(value, dict):
            yield [str(key)], value
        for index, item in enumerate(trees_at(tree, key)):
            yield [str(key), str(item.get("name") or item.get("groupName") or index)], item


def _replicas(levels: list[Tree]) -> int:
    product = 1
    for tree in levels:
        product *= _ray_workers(tree) if "groupName" in tree else _count(tree)
    return product


def _count(tree: Tree) -> int:
    # Some kinds have a list or a mapping under such a name.
    key = next((k for k in _COUNTS if not isinstance(tree.get(k, []), list | dict)), None)
    count = count_at(tree, key, 1) if key else 1
    if key == "parallelism":
        return min(count, count_at(tree, "completions", count))
    # What scales to zero still needs one pod to serve.
    return max(count, 1) if key == "minReplicas" else count


def _ray_workers(group: Tree) -> int:
    count = max(count_at(group, "replicas", 0), count_at(group, "minReplicas", 0))
    return min(count, count_at(group, "maxReplicas", count)) * count_at(group, "numOfHosts", 1)

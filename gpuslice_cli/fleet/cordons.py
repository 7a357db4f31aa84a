"""Closing and opening GPUs, in the Node's annotations."""

from collections.abc import Callable, Sequence

from gpuslice.gpus.inventory import GPUNode, Inventory, UnreadableInventory
from gpuslice.hami import options as hami_options
from gpuslice.kube import paths
from gpuslice.kube.client import Api, ignoring
from gpuslice.objects import names
from gpuslice.objects.pod import Object
from gpuslice.requests.maintenance import ALL, is_meant, listed_in
from gpuslice.runtime.errors import Failure


async def inventory_at(api: Api, node: str) -> Inventory:
    if not (found := await api.find(paths.named(paths.GPU_NODES, node), GPUNode)):
        raise Failure(f"there is no GPU node {node!r}; kubectl get gpunodes lists them")
    try:
        return found.inventory()
    except UnreadableInventory as cause:
        raise Failure(f"cannot read the GPUNode {node}: {cause}") from None


async def gpus_named(api: Api, node: str, typed: Sequence[str] | None) -> list[str]:
    """As the annotation has them."""
    gpus, named = (await inventory_at(api, node)).cards, []
    # A MIG placement stands for its GPU, since the others would take its slices.
    whole = list(dict.fromkeys(gpu.parent or gpu.id for gpu in gpus))
    for text in (
        word.casefold() for each in typed or () for word in each.replace(",", " ").split()
    ):
        exact = [name for name in whole if name.casefold() == text]
        exact += [gpu.parent for gpu in gpus if gpu.parent and gpu.id.casefold() == text]
        ids = exact or [name for name in whole if name.casefold().startswith(text)]
        # As nvidia-smi and lspci print them.
        address = text[-12:] if text.count(":") == 2 else f"0000:{text}"
        if any(gpu.pci_address == address for gpu in gpus):
            named.append(address)
        elif len(ids) == 1:
            named += ids
        else:
            choices = ", ".join(ids or whole)
            raise Failure(f"{text!r} names {len(ids)} GPUs of {node}; write one of {choices}")
    if typed and not named:
        raise Failure("a GPU's name is empty; leave it out to mean all GPUs")
    return named or [ALL]


async def cordon_gpus(api: Api, node: str, named: list[str], token: str = "") -> str:
    """Gives the drain's token, which is that of one under way, if there is one."""

    def with_them(annotations: dict[str, str]) -> dict[str, str | None]:
        closed = dict.fromkeys(listed_in(annotations, names.CORDON) + named)
        asked = {names.DRAIN: annotations.get(names.DRAIN) or token} if token else {}
        return {names.CORDON: ALL if ALL in closed else ",".join(closed), **asked}

    changes = await _annotate(api, node, with_them)
    return changes.get(names.DRAIN) or ""


async def uncordon_gpus(api: Api, node: str, named: list[str]) -> None:
    present = (await inventory_at(api, node)).cards
    opened = [gpu for gpu in present if any(is_meant(gpu, name) for name in named)]

    def without_them(annotations: dict[str, str]) -> dict[str, str | None]:
        changes: dict[str, str | None] = {names.DRAIN: None}
        for key in (names.CORDON, hami_options.CORDON):
            closed: list[str] = []
            for name in listed_in(annotations, key) if named != [ALL] else ():
                meant = [gpu for gpu in present if is_meant(gpu, name)]
                others = [gpu.parent or gpu.id for gpu in meant if gpu not in opened]
                closed += [name] if len(others) == len(meant) and name not in named else others
            changes[key] = ",".join(dict.fromkeys(closed)) or None
        return changes

    await _annotate(api, node, without_them)


async def _annotate(
    api: Api, node: str, changes_to: Callable[[dict[str, str]], dict[str, str | None]]
) -> dict[str, str | None]:
    path = paths.named(paths.NODES, node)
    while True:
        about = (await api.get(path, Object)).metadata
        changes = changes_to(about.annotations)
        patch = {"metadata": {"annotations": changes, "resourceVersion": about.resource_version}}
        with ignoring(409):
            await api.patch(path, patch)
            return changes

"""Guarantees, weights and departments that cannot be read, or cannot be kept."""

from collections.abc import Container, Iterable, Iterator, Mapping

from gpuslice.objects import names
from gpuslice.teams.accounts import plain_account
from gpuslice.teams.entitlements import GUARANTEE_KEYS, by_namespace
from gpuslice.teams.guarantees import in_words
from gpuslice.teams.quota import OUTSIDERS, ResourceQuota, ceiling_of
from gpuslice.teams.registry import Teams
from gpuslice_cli.doctor.findings import Finding, finding


def namespace_findings(
    quotas: Iterable[ResourceQuota],
    aliases: Mapping[str, str] = {},
    existing: Container[str] | None = None,
) -> Iterator[Finding]:
    """Checks each namespace's annotations. Unless those that exist are known, any parent does."""
    teams = Teams()
    for namespace, own in by_namespace(quotas).items():
        teams.set_quotas(namespace, own, aliases)
    for namespace, stated in teams.tree.entitlements.items():
        for slip in stated.slips:
            what = (
                "guarantee" if slip.key in GUARANTEE_KEYS else slip.key.removeprefix(names.PREFIX)
            )
            subject = f"resourcequota/{namespace}/{slip.quota}"
            yield finding(f"unreadable-{what}", f"a {what} is unclear: {slip.cause}", subject)
        for fault in teams.tree.faults_of(namespace, existing or {stated.parent}):
            yield finding("bad-parent", f"the namespace {fault}", f"namespace/{namespace}")
        for amount, most in enumerate(stated.guarantees.get("", ())):
            ceiling = ceiling_of(teams.limits.get(namespace, ()), amount)
            if most and ceiling and most > ceiling.most:
                problem = (
                    f"the namespace is guaranteed {in_words(amount, most)}, "
                    f"but {ceiling.key} allows it only {in_words(amount, ceiling.most)}"
                )
                subject = f"resourcequota/{namespace}/{ceiling.quota}"
                yield finding("guarantee-above-ceiling", problem, subject)


def fleet_findings(teams: Teams, namespace: str = "") -> Iterator[Finding]:
    """With a namespace, it yields only what that namespace has a part in."""
    tree = teams.tree
    for limit, left in teams.left_to_outsiders():
        amount, model = limit.amount, limit.model
        where = f" on the model {model}" if model else ""
        stated = ((name, own.guarantees.get(model)) for name, own in tree.entitlements.items())
        parts = {name: part for name, own in stated if own and (part := own[amount])}
        if limit.most < 0 and namespace in ("", *parts):
            problem = (
                f"the guarantees add up to {in_words(amount, tree.guaranteed[model][amount])}"
                f"{where}, but the fleet has {in_words(amount, teams.fleet(model)[amount])}"
            )
            yield finding("guarantees-exceed-fleet", problem, *_largest_first(parts))
        held = {
            name: teams.own.use_of(name, model)[amount]
            for name in teams.own.by_holder
            if OUTSIDERS in teams.holders_of(plain_account(name))
        }
        if left < 0 and namespace in ("", *tree.owners, *held):
            problem = (
                f"namespaces that state no guarantee or weight hold {in_words(amount, -left)}"
                f"{where} of the room that others are guaranteed"
            )
            holding = {name: part for name, part in held.items() if part}
            yield finding("guaranteed-room-is-held", problem, *_largest_first(holding))


def _largest_first(parts: Mapping[str, int]) -> list[str]:
    return [f"namespace/{name}" for name in sorted(parts, key=lambda name: (-parts[name], name))]

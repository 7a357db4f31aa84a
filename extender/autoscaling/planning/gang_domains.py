"""Chooses the domain in which a gang's new nodes are asked for."""

import dataclasses
from collections.abc import Generator, Iterator, Sequence

from extender.autoscaling.planning.demand import Demand
from extender.autoscaling.planning.packing import Choice, Packing, Refusal
from gpuslice.autoscaling.pools import Pools
from gpuslice.objects.selectors import NodeSelector, NodeTerm, Requirement
from gpuslice.scheduling.state.gangs import Gang
from gpuslice.scheduling.state.node_facts import NodeFacts

Members = Sequence[tuple[Demand, Choice]]

_MOST_DOMAINS = 16


def pack_gang(
    gang: Gang, members: Members, packing: Packing, facts: NodeFacts, *, may_use_existing: bool
) -> Generator[None, None, Refusal | None]:
    """Takes the narrowest level that holds it, and there the domain with the fewest new nodes."""
    pools, refusal = members[0][0].pools, _no_pool_in(gang.within)
    # Bound members have settled the domain, and each demand knows what that requires.
    for domains in () if gang.staying else _levels(gang, pools, facts):
        fitting: list[tuple[int, Members]] = []
        for domain in domains[:_MOST_DOMAINS]:
            if not (inside := _confined(members, domain)):
                continue
            outcome = yield from packing.add_all(
                inside, may_use_existing=may_use_existing, is_trial=True
            )
            if isinstance(outcome, Refusal):
                refusal = outcome
            else:
                fitting.append((outcome, inside))
        if fitting:
            members = min(fitting, key=lambda pair: pair[0])[1]
            break
    else:
        if gang.within and not gang.staying:
            return refusal
    outcome = yield from packing.add_all(members, may_use_existing=may_use_existing)
    return outcome if isinstance(outcome, Refusal) else None


def _levels(gang: Gang, pools: Pools, facts: NodeFacts) -> Iterator[list[dict[str, str]]]:
    """Yields the labels of each domain in which a pool can grow."""
    stated = [pool.node_selector for pool in pools.by_name.values()]
    for key in filter(None, (gang.near, *reversed(facts.domains.topology))):
        yield _distinct(stated, [*gang.within, key])
    if gang.within:
        # An autoscaler may know more of a pool than the pool states, such as its zones.
        seen = [labels for labels in facts.labels.values() if pools.of_node(labels)]
        yield _distinct(stated, gang.within) or _distinct(seen, gang.within)


def _distinct(nodes: Sequence[dict[str, str]], keys: Sequence[str]) -> list[dict[str, str]]:
    values = {tuple(map(labels.__getitem__, keys)) for labels in nodes if labels.keys() >= {*keys}}
    return [dict(zip(keys, own, strict=True)) for own in sorted(values)]


def _confined(members: Members, domain: dict[str, str]) -> Members:
    """Returns nothing if some member has no pool there."""
    rules = [Requirement("In", key, values=[value]) for key, value in domain.items()]
    place, confined = NodeSelector([NodeTerm(rules)]), []
    for demand, choice in members:
        inside = dataclasses.replace(demand, places=[*demand.places, place])
        if not (pools := [name for name in choice.pools if name in inside.by_pool]):
            return ()
        confined.append((inside, choice._replace(pools=pools)))
    return confined


def _no_pool_in(keys: Sequence[str]) -> Refusal:
    labels = " and ".join(keys)
    return Refusal(
        "NoPool", f"its gang must share one {labels}, and no pool that suits it states that label"
    )

"""Pods and scrapes as a script, from which follow both the samples and the true totals."""

from collections import Counter, defaultdict
from collections.abc import Callable
from typing import NamedTuple

HOUR = 3600
GIB = 1 << 30


class Share(NamedTuple):
    """Times are seconds since the history began, and the functions take them."""

    namespace: str
    pod: str
    node: str
    start: float
    end: float
    part: Callable = lambda _: 0.25
    load: Callable = lambda _: 0.2
    cores: float = 0
    container: str = "app"
    team: str = ""
    # False for one whose room the next container has taken.
    counts: bool = True
    # The part of it that is borrowed.
    borrowed: Callable = lambda _: 0
    # The limit of a spare pod, as a part of the GPU.
    spare: float = 0


class Scraper(NamedTuple):
    node: str
    instance: str
    start: int
    end: int
    interval: int
    # Without honor_labels, pod and namespace are the agent's.
    honours: bool = True


def lines_of(origin, models, shares, scrapers, leaders, department_of):
    """models: by node, that of its one GPU and its GiB. leaders: the extender's scrapers."""
    series = defaultdict(list)

    def add(name, labels, at, value):
        written = ",".join(f'{key}="{text}"' for key, text in labels.items() if text)
        series[f"gpuslice_{name}{{{written}}}"].append((origin + at, value))

    for scraper in scrapers:
        model, gib = models[scraper.node]
        target = {"node": scraper.node, "gpu": "gpu-0", "instance": scraper.instance}
        agent = {"namespace": "gpuslice-system", "pod": f"agent-{scraper.instance}"}
        for at in range(scraper.start, scraper.end, scraper.interval):
            add("gpu_info", target | agent | {"model": model}, at, 1)
            for each in shares:
                if each.node == scraper.node and each.start <= at < each.end:
                    own = {"namespace": each.namespace, "pod": each.pod}
                    if not scraper.honours:
                        own = agent | {f"exported_{key}": text for key, text in own.items()}
                    labels = target | own | {"container": each.container, "team": each.team}
                    add("container_memory_share_bytes", labels, at, each.part(at) * gib * GIB)
                    limit = each.spare or each.part(at)
                    add("container_memory_limit_bytes", labels, at, limit * gib * GIB)
                    add("container_cores_share_ratio", labels, at, each.cores)
                    if each.load(at) is not None:
                        add("container_utilization_ratio", labels, at, each.load(at))
    for leader in leaders:
        for at in range(leader.start, leader.end, leader.interval):
            for node, (_, gib) in models.items():
                labels = {"node": node, "gpu": "gpu-0", "instance": leader.instance}
                add("gpu_memory_capacity_bytes", labels, at, gib * GIB)
            for namespace in {each.namespace for each in shares}:
                labels = {"namespace": namespace, "department": department_of(namespace, at)}
                labels["instance"], held, borrowed = leader.instance, Counter(), Counter()
                add("team_weight", labels, at, 1)
                for each in shares:
                    if each.namespace == namespace and each.start <= at < each.end:
                        held[models[each.node][0]] += each.part(at)
                        borrowed[models[each.node][0]] += each.part(at) * each.borrowed(at)
                for model in held:
                    add("namespace_allocated_ratio", labels | {"model": model}, at, held[model])
                    add("namespace_borrowed_ratio", labels | {"model": model}, at, borrowed[model])
    return (f"{name} {value} {at}\n" for name in sorted(series) for at, value in series[name])


def true_hours(shares, scrapers, group_of, start=0, end=24 * HOUR):
    """Minute by minute, wherever anything scraped the node."""
    totals = defaultdict(Counter)
    for each in (each for each in shares if each.counts):
        for at in range(max(each.start, start), min(each.end, end), 60):
            if any(one.node == each.node and one.start <= at < one.end for one in scrapers):
                total = totals[group_of(each, at)]
                hours, load = max(each.part(at), each.cores) / 60, each.load(at)
                total["allocated"] += hours
                total["used"] += (load or 0) / 60
                total["idle"] += hours * (load == 0)
                total["unmeasured"] += hours * (load is None)
                total["borrowed"] += hours * each.borrowed(at)
                total["spare"] += each.spare / 60
    return totals

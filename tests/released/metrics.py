"""The metrics of the extender and the agent, each with its type and labels."""

from prometheus_client import CollectorRegistry

from extender.metrics.registry import Metrics
from gpuslice.runtime.metricchoice import ChosenMetrics
from gpuslice.scheduling.placer import Placer
from gpuslice.scheduling.state.cluster_state import Rules
from nodeagent.metrics import Counters, GpuMetrics


def current():
    extender = Metrics(Placer(Rules("packed")), as_hami=True)
    extender.snapshot()
    agent = CollectorRegistry()
    Counters(agent)
    agent.register(GpuMetrics("node", 1, ChosenMetrics(agent, None), as_hami=True))
    return of_registry("extender", extender.registry) | of_registry("agent", agent)


def of_registry(program, registry):
    """A scrape shows no labels until there is a sample, so they are read where they are stated."""
    facts = {}
    for collector in registry._collector_to_names:
        for family in collector.collect():
            labels = [
                *getattr(collector, "_labelnames", ()),
                *getattr(family, "_labelnames", ()),
                *(label for sample in family.samples for label in sample.labels),
            ]
            name = family.name + "_total" * (family.type == "counter")
            facts[f"{program} {name}"] = [f"({family.type})", *dict.fromkeys(labels)]
    return facts

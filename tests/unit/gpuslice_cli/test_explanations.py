"""The commands judge a request without the extender, and must come to the same answer."""

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuslice.explain.changes import describe
from gpuslice.explain.forecast import Forecast, Subject
from gpuslice.explain.inquiry import Fleet
from gpuslice.explain.quotas import Admission, NamespaceQuotas
from gpuslice.explain.wanted import Wanted
from gpuslice.objects.node import Node
from gpuslice.objects.pod_details import PodDetails
from gpuslice.requests.parsing import read_request
from gpuslice.scheduling.loading import add_overview, state_of
from gpuslice.scheduling.overview import overview_later
from gpuslice.scheduling.steps import result_of
from gpuslice.scheduling.transaction import Snapshot
from gpuslice_cli.advice.history import Key
from gpuslice_cli.advice.resizing import workload_of
from tests.builders import inventory, make_gpu, manifest, pod
from tests.unit.extender.cluster import Cluster

GPUS = st.sampled_from(
    [
        make_gpu(24000),
        make_gpu(15000, model="Tesla T4", max_containers=2),
        make_gpu(24000, healthy=False),
        make_gpu(24000, outside_mib=5000),
        make_gpu(9984, isolation="mig", compute_percent=14),
    ]
)
ASKS = st.fixed_dictionaries(
    {"gpus": st.sampled_from([1, 1, 2])},
    optional={
        "gpumem": st.sampled_from([2000, 9000, 16000, "50%"]),
        "gpucores": st.sampled_from([10, 60, 100]),
        "model": st.just("T4"),
    },
)
TOLERATION = {"key": "ours", "operator": "Exists"}
# A node's taint, and whether kube-scheduler then offers it for a pod with that toleration.
TAINTS = st.sampled_from(
    [
        ([], True),
        ([{"key": "ours", "effect": "NoSchedule"}], True),
        ([{"key": "theirs", "effect": "PreferNoSchedule"}], True),
        ([{"key": "theirs", "effect": "NoSchedule"}], False),
        ([{"key": "theirs", "effect": "NoExecute"}], False),
    ]
)


def forecast_for(cluster, nodes):
    fleet, state = overview_later(cluster.placer)(), state_of((), nodes)
    add_overview(state, fleet)
    cluster = Snapshot(state).fork()
    return Forecast(state, cluster, Fleet(fleet), NamespaceQuotas(), Admission(), ())


@given(
    st.lists(st.lists(GPUS, min_size=1, max_size=3), min_size=1, max_size=3),
    st.tuples(TAINTS, TAINTS, TAINTS),
    st.lists(ASKS, max_size=6),
    ASKS,
)
def test_what_is_said_to_fit_does(layouts, taints, earlier, asks):
    cluster = Cluster(**{f"n{n}": inventory(*gpus) for n, gpus in enumerate(layouts)})

    def places(**asked):
        asking = pod(**asked)
        return bool(cluster.filter(asking).nodes) and cluster.place(asking)

    def would_place(**asked):
        verdict = cluster.filter(asking := pod(**asked))
        cluster.placer.forget(asking.metadata.uid)
        return bool(verdict.nodes)

    for each in earlier:
        places(**each)
    described = msgspec.convert(manifest(**asks, spec={"tolerations": [TOLERATION]}), PodDetails)
    by_node = dict(zip(cluster.nodes, taints, strict=False))
    nodes = {
        name: msgspec.convert({"metadata": {"name": name}, "spec": {"taints": own}}, Node)
        for name, (own, _) in by_node.items()
    }
    cluster.nodes = [name for name, (_, is_offered) in by_node.items() if is_offered]
    forecast = forecast_for(cluster, nodes.values())
    subject = Subject(described, Wanted(read_request(described), "shares", []))
    explanation, count = result_of(forecast.explain(subject)), forecast.add(subject, 1000)
    assert bool(explanation.fits_on) == bool(count) == would_place(**asks)
    assert explanation.fits_on or explanation.nearest or explanation.obstacles
    for change in explanation.changes:
        edited, offered = dict(asks), cluster.nodes
        for step in change.split(", and "):
            if step == "allow other models":
                del edited["model"]
            elif step.startswith("add the toleration {key: theirs"):
                cluster.nodes = list(nodes)
            else:
                written = (each.split(": ") for each in step.removeprefix("set ").split(" and "))
                edited |= {key.rpartition("/")[2]: value.strip('"') for key, value in written}
        assert would_place(**edited)
        cluster.nodes = offered
    if asks["gpus"] == 1:
        assert sum(bool(places(**asks)) for _ in range(count + 1)) == count


@pytest.mark.parametrize(
    ("name", "workload"),
    [
        ("serve-7bc9b8498d-wp8q9", "serve"),
        ("nightly-29123456-x7k2p", "nightly"),
        ("train-x7k2p", "train"),
        ("worker-12", "worker"),
        ("my-model", "my-model"),
    ],
)
def test_a_pods_workload(name, workload):
    assert workload_of(Key("team", name, "app", "a", "gpu-0")) == ("team", workload, "app")


@pytest.mark.parametrize(
    ("asks", "words"),
    [
        ({"gpus": 1}, "a whole GPU"),
        ({"gpus": 2}, "2 whole GPUs"),
        ({"gpus": 2, "gpumem": "50%"}, "50% of a GPU, on each of 2 GPUs"),
        ({"gpumem": "4Gi", "gpucores": 30}, "4Gi and 30% of its cores"),
    ],
)
def test_a_request_in_words(asks, words):
    assert describe(*read_request(pod(**asks)).containers) == words


def test_a_pod_that_admission_has_not_seen_still_needs_a_slot():
    asking = msgspec.convert(manifest(gpumem=1000), PodDetails)
    status = {"allocatable": {"pods": "9"}}
    node = msgspec.convert({"metadata": {"name": "a"}, "status": status}, Node)
    forecast = forecast_for(Cluster(a=inventory(24000)), [node])
    explanation = result_of(
        forecast.explain(Subject(asking, Wanted(read_request(asking), "shares", [])))
    )
    assert [obstacle.kind for obstacle in explanation.obstacles] == ["slots"]

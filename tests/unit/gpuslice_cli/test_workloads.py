"""Finding the pods of a file, however odd the file is."""

import copy
import json
import random
from pathlib import Path

import pytest

from gpuslice.runtime.errors import Failure
from gpuslice.runtime.yamlfile import read_documents
from gpuslice_cli.explain.workloads import contents_of
from tests.builders import container, manifest

CUSTOM = Path(__file__).parents[2] / "cluster/custom_workloads.yaml"
SPEC = {"containers": [container()]}


def read(tmp_path, text):
    (file := tmp_path / "file.yaml").write_text(text)
    return contents_of(file, read_documents(file))


def custom(group="example.com", kind="Team", **spec):
    return {"apiVersion": f"{group}/v1", "kind": kind, "metadata": {"name": "x"}, "spec": spec}


@pytest.mark.parametrize(
    ("content", "replicas"),
    [
        (
            {
                "kind": "CronJob",
                "spec": {"jobTemplate": {"spec": {"parallelism": 3, "template": {"spec": SPEC}}}},
            },
            3,
        ),
        (
            {
                "kind": "DeploymentList",
                "items": [{"spec": {"replicas": 2.0, "template": {"spec": SPEC}}}],
            },
            2,
        ),
        ({"kind": "PodTemplate", "template": {"spec": SPEC}}, 1),
        (custom(replicas={"max": 9}, template={"spec": SPEC}), 1),
        (custom(replicas="4", **SPEC) | {"status": {"last": {"spec": SPEC}}}, 4),
        (
            custom(
                "leaderworkerset.x-k8s.io",
                "LeaderWorkerSet",
                replicas=2,
                leaderWorkerTemplate={"size": 3, "workerTemplate": {"spec": SPEC}},
            ),
            6,
        ),
    ],
)
def test_the_number_of_pods(tmp_path, content, replicas):
    ((workload,),) = read(tmp_path, json.dumps(content)).groups
    assert workload.replicas == replicas


def test_json_with_a_character_escaped_in_two_halves(tmp_path):
    ((workload,),) = read(tmp_path, json.dumps(manifest("pod", {"note": "\N{ROCKET}"}))).groups
    assert workload.template["metadata"]["annotations"] == {"note": "\N{ROCKET}"}


def test_a_gpu_request_beside_a_template_without_one_is_not_passed_over(tmp_path):
    content = custom(driver={"spec": SPEC}, executor={"gpuslice.io/gpumem": "4000"})
    (skipped,) = read(tmp_path, json.dumps(content)).skipped
    assert skipped.may_need_gpus


def test_aliases_cannot_make_it_work_for_ever(tmp_path):
    with pytest.raises(Failure, match="levels deep"):
        read(tmp_path, "spec: &again {spec: *again}")
    doubling = (f"k{n + 1}: &k{n + 1} [*k{n}, *k{n}]" for n in range(40))
    with pytest.raises(Failure, match="once aliases are expanded"):
        read(tmp_path, "\n".join(["k0: &k0 [0]", *doubling]))


def test_a_value_of_the_wrong_type_is_judged_or_named_and_never_crashes():
    def places(tree):
        for key in tree if isinstance(tree, dict) else range(len(tree)):
            yield tree, key
            if isinstance(tree[key], dict | list):
                yield from places(tree[key])

    chance, documents, outcomes = random.Random(1), read_documents(CUSTOM), set()
    for _ in range(3000):
        spoilt = [copy.deepcopy(chance.choice(documents))]
        tree, key = chance.choice(list(places(spoilt)))
        tree[key] = chance.choice([7, -1, True, "text", [], {}, [None], [[7]], {True: 1}, [{}]])
        try:
            outcomes.add("judged" if contents_of(CUSTOM, spoilt).groups else "silent")
        except Failure:
            outcomes.add("named")
    assert outcomes == {"judged", "named"}

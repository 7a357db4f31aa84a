"""Other tools' marks about gangs are honoured or refused, and controllers are judged."""

import msgspec
import pytest

from extender.admission.rules.pods import admit
from extender.admission.rules.request import Context
from gpuslice.explain.controllers import Controller, why_never_complete
from gpuslice.gpus.request import RequestError
from gpuslice.objects import names
from gpuslice.objects.pod import Metadata, Pod
from gpuslice.requests.conventions import Conventions
from gpuslice.requests.gangs import Terms, gang_of
from gpuslice.requests.pod_groups import PodGroup
from tests.builders import manifest
from tests.unit.extender.admitting import controlled

MEMBER = {names.GANG: "train", names.GANG_SIZE: "2"}
KUEUE, KAI = "kueue.x-k8s.io/podset-", "kai.scheduler/"
MIN_MEMBER = "scheduling.volcano.sh/group-min-member"
LWS = "leaderworkerset.sigs.k8s.io/"


def admitted(annotations, labels=None, **spec):
    """Returns the annotations that the pod is stored with, and the warnings."""
    content = manifest("pod", annotations, gpus=1, spec=spec)
    content["metadata"]["labels"] = labels or {}
    context = Context(Conventions((), ("volcano",), {}))
    result = admit(
        msgspec.convert(controlled(content, "Job", "j", "12345678"), Pod),
        manage_whole_gpus=False,
        context=context,
    )
    (stored,) = (step["value"] for step in result.patch if step["path"] == "/metadata/annotations")
    return stored, result.warnings


@pytest.mark.parametrize(
    ("annotations", "spec", "added"),
    [
        ({}, {"schedulingGroup": {"podGroupName": "g"}}, {names.POD_GROUP: "scheduling.k8s.io/g"}),
        (
            {MIN_MEMBER: " 3"},
            {"schedulerName": "volcano"},
            {names.GANG_SIZE: "3", names.GANG: "job-j-12345678"},
        ),
        (MEMBER | {f"{KUEUE}required-topology": " rack"}, {}, {names.GANG_WITHIN: "rack"}),
        (MEMBER | {f"{KAI}topology-preferred-placement": "rack"}, {}, {names.GANG_NEAR: "rack"}),
    ],
)
def test_a_mark_is_restated(annotations, spec, added):
    stored, warnings = admitted(annotations, **spec)
    assert (added.items() <= stored.items(), warnings) == (True, [])


@pytest.mark.parametrize("scheduler", ["default-scheduler", "gpuslice-tickets", "another"])
def test_volcano_s_marks_count_only_when_it_is_taken_over(scheduler):
    marks = {MIN_MEMBER: "3", "scheduling.k8s.io/group-name": "g"}
    assert not gang_of(Metadata(annotations=admitted(marks, schedulerName=scheduler)[0]))


def test_kueue_keeps_the_topology_of_its_own_pods():
    marks = {f"{KUEUE}required-topology": "rack", f"{KUEUE}slice-required-topology": "rack"}
    assert names.GANG_WITHIN not in admitted(marks, {"kueue.x-k8s.io/queue-name": "q"})[0]


@pytest.mark.parametrize(
    ("annotations", "spec", "cause"),
    [
        ({}, {"workloadRef": {"name": "w"}}, "workloadRef"),
        ({MIN_MEMBER: "many"}, {"schedulerName": "volcano"}, "group-min-member"),
        (MEMBER | {f"{KUEUE}slice-required-topology": "rack"}, {}, "only a whole gang"),
        (MEMBER | {f"{KAI}segment-topology-required-placement": "rack"}, {}, "only a whole gang"),
        (MEMBER | {"volcano.sh/network-topology-mode": "hard"}, {}, "only a whole gang"),
        (MEMBER | {f"{KUEUE}required-topology": "a", names.GANG_WITHIN: "b"}, {}, "disagree"),
        ({names.GANG_WITHIN: "rack"}, {}, "in no gang"),
        ({names.GANG_TIMEOUT: "10m"}, {}, "in no gang"),
        (MEMBER | {names.GANG_WITHIN: "rack=r1"}, {}, "not the key of one label"),
        (MEMBER | {names.GANG_WITHIN: "zone,rack"}, {}, "not the key of one label"),
        (MEMBER | {names.GANG_TIMEOUT: "10"}, {}, "not a time with a unit"),
        ({names.LINKS: "nvlink"}, {}, "neither required nor preferred"),
    ],
)
def test_what_cannot_be_honoured_is_refused(annotations, spec, cause):
    with pytest.raises(RequestError, match=cause):
        admitted(annotations, **spec)


@pytest.mark.parametrize(
    ("spec", "size", "within", "is_supported"),
    [
        ({"schedulingPolicy": {"basic": {}}}, 1, "", True),
        (
            {
                "schedulingPolicy": {"gang": {"minCount": 3}},
                "schedulingConstraints": {"topology": [{"key": "rack"}]},
            },
            3,
            "rack",
            True,
        ),
        (
            {"minMember": 2, "topologyConstraint": {"requiredTopologyLevel": "rack"}},
            2,
            "rack",
            True,
        ),
        ({"minMember": 2, "networkTopology": {"mode": "soft"}}, 2, "", True),
        ({"minMember": 2, "networkTopology": {"highestTierAllowed": 1}}, 2, "", False),
        ({"subGroups": [{"topologyConstraint": {"requiredTopologyLevel": "rack"}}]}, 1, "", False),
    ],
)
def test_a_pod_group_of_any_kind_is_read(spec, size, within, is_supported):
    terms = Terms.of_group(msgspec.convert({"spec": spec}, PodGroup))
    assert (terms.size, terms.within, not terms.unsupported) == (size, within, is_supported)


def gang_name(written, labels):
    return gang_of(
        Metadata(annotations={names.GANG: written, names.GANG_SIZE: "2"}, labels=labels)
    ).name


def test_the_controllers_of_one_workload_make_one_gang():
    versions = (
        gang_name(f"replicaset-a-b-{h}-{h}000000", {"pod-template-hash": h}) for h in ("5d", "7f")
    )
    assert set(versions) == {"deployment-a-b"}
    assert gang_name("train", {"pod-template-hash": "5d"}) == "train"

    def of_group(owner, index, revision="r"):
        labels = {"name": "llm", "group-index": index, "template-revision-hash": revision}
        return gang_name(f"statefulset-{owner}", {LWS + key: labels[key] for key in labels})

    assert of_group("llm-1111", "0") == of_group("llm-0-2222", "0")
    assert len({of_group("llm", "0"), of_group("llm", "1"), of_group("llm", "0", "new")}) == 3


def pods(size, gang=None):
    marks = ({names.GANG_SIZE: str(size)} if size else {}) | ({names.GANG: gang} if gang else {})
    return {"metadata": {"annotations": marks}}


def a_job(count, *marks, **more):
    return {"parallelism": count, "template": pods(*marks), **more}


def job_set(**second):
    jobs = [
        {"name": "a", "template": {"spec": a_job(1, 3, "g")}},
        {"name": "b", "template": {"spec": a_job(2, 3, "g")}, **second},
    ]
    return {"replicatedJobs": jobs}


def groups(size, leader, worker, **more):
    templates = {"leaderTemplate": pods(leader), "workerTemplate": pods(worker)}
    return {"leaderWorkerTemplate": {"size": size, **templates}, **more}


@pytest.mark.parametrize(
    ("kind", "spec", "field"),
    [
        ("Deployment", {"replicas": 3, "template": pods(4)}, "spec.replicas is 3"),
        ("Deployment", {"replicas": 0, "template": pods(4)}, None),
        ("Deployment", {"replicas": 3, "template": pods(4, "shared")}, None),
        ("StatefulSet", {"replicas": 3, "template": pods(3)}, "podManagementPolicy"),
        ("StatefulSet", {"replicas": 3, "template": pods(3, "g")}, "podManagementPolicy"),
        (
            "StatefulSet",
            {"replicas": 3, "template": pods(3), "podManagementPolicy": "Parallel"},
            None,
        ),
        ("Job", a_job(4, 4), None),
        ("Job", a_job(4, 4, completions=2), "spec.completions is 2"),
        ("CronJob", {"jobTemplate": {"spec": a_job(1, 4)}}, "spec.jobTemplate.spec.parallelism"),
        ("JobSet", job_set(), None),
        ("JobSet", job_set(dependsOn=[{"name": "a"}]), "spec.replicatedJobs[1].dependsOn"),
        (
            "JobSet",
            job_set() | {"startupPolicy": {"startupPolicyOrder": "InOrder"}},
            "startupPolicy",
        ),
        ("LeaderWorkerSet", groups(3, 3, 3), None),
        ("LeaderWorkerSet", groups(3, 0, 2, startupPolicy="LeaderReady"), None),
        ("LeaderWorkerSet", groups(3, 3, 3, startupPolicy="LeaderReady"), "LeaderCreated"),
        ("LeaderWorkerSet", groups(3, 0, 3), "leaderTemplate"),
        ("LeaderWorkerSet", groups(2, 3, 3), "leaderWorkerTemplate.size is 2"),
    ],
)
def test_the_field_is_named_that_keeps_a_gang_incomplete(kind, spec, field):
    warnings = why_never_complete(msgspec.convert({"kind": kind, "spec": spec}, Controller))
    assert [field in warning for warning in warnings] == ([True] if field else [])

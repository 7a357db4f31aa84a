"""Which gang admission puts a pod in, and which members it sends to the extender."""

import msgspec
import pytest

from extender.admission.rules.request import Context
from gpuslice.gpus.request import RequestError
from gpuslice.objects import names
from gpuslice.objects.pod import Metadata
from gpuslice.requests.conventions import Conventions
from gpuslice.requests.gangs import (
    KUEUE_COUNT,
    KUEUE_GROUP,
    MAX_GANG_NAME,
    MAX_GANG_SIZE,
    gang_of,
)
from gpuslice.requests.pod_groups import COSCHEDULING_LABEL
from tests.builders import manifest
from tests.unit.extender.admitting import admitted, controlled

OURS = {names.GANG: "a", names.GANG_SIZE: "2"}, {}
FOREIGN = [({KUEUE_COUNT: "2"}, {KUEUE_GROUP: "a"}), ({}, {COSCHEDULING_LABEL: "a"})]


def member(marks, **fields):
    content = manifest("p", marks[0], **fields)
    content["metadata"]["labels"] = marks[1]
    return content


def gang_name(content):
    return gang_of(msgspec.convert(content["metadata"], Metadata)).name


def is_steered(content):
    limits = content["spec"]["containers"][0].get("resources", {}).get("limits", {})
    return content["spec"].get("schedulerName") == "gpuslice" and names.STEERED in limits


@pytest.mark.parametrize(
    ("asks", "words"),
    [
        *(({"gang": "a", "gang_size": n}, "from 1 to 1024") for n in (0, MAX_GANG_SIZE + 1)),
        ({"gang": "a", "gang_size": "six"}, 'gang-size: "six": not a number'),
        *(({"gang": n, "gang_size": 2}, "a name has") for n in ("", " ", "a" * 321)),
        ({"gang": "a"}, "the gang has no size"),
        ({"gang_size": 2}, "has no controller"),
        ({"gangsize": 2}, "Did you mean gpuslice.io/gang-size"),
    ],
)
@pytest.mark.parametrize("share", [{}, {"gpumem": 4000}])
def test_an_unclear_gang_is_refused(asks, words, share):
    with pytest.raises(RequestError, match=words):
        admitted(manifest(**asks, **share))


def test_a_gang_is_named_after_the_controller_and_so_is_a_copy_s():
    stored, warnings = admitted(controlled(manifest(gang_size=2, gpumem=4000)))
    assert (gang_name(stored), warnings) == ("job-train-3f9a01bc", [])
    again = controlled(stored, uid="77777777-0000")
    assert gang_name(admitted(again)[0]) == "job-train-77777777"
    del stored["metadata"]["ownerReferences"]
    assert gang_name(admitted(stored)[0]) == "job-train-3f9a01bc"
    again["metadata"]["annotations"][names.GANG] = "chosen"
    assert gang_name(admitted(again)[0]) == "chosen"


def test_a_long_name_keeps_the_uid():
    name = gang_name(admitted(controlled(manifest(gang_size=2), "K" * 63, "n" * 253))[0])
    assert (len(name), name[-9:]) == (MAX_GANG_NAME, "-3f9a01bc")


def test_a_group_that_a_later_webhook_names_wins_over_the_controller():
    stored, _ = admitted(controlled(manifest(gang_size=2)))
    stored["metadata"]["labels"] = {COSCHEDULING_LABEL: "group"}
    assert gang_name(admitted(stored)[0]) == "group"


@pytest.mark.parametrize("marks", [OURS, *FOREIGN])
def test_a_member_with_no_gpu_is_steered_unless_another_scheduler_has_it(marks):
    context = Context(Conventions(taken_over_schedulers=["hub-*"]))
    for scheduler in ("default-scheduler", "gpuslice", "hub-users"):
        stored, warnings = admitted(member(marks, spec={"schedulerName": scheduler}), context)
        assert (is_steered(stored), warnings) == (True, [])
    stored, warnings = admitted(member(marks, spec={"schedulerName": "volcano"}), context)
    assert not is_steered(stored)
    assert len(warnings) == (marks is OURS)


@pytest.mark.parametrize(
    "spec", [{"nodeName": "a"}, {"resourceClaims": [{"name": "nic", "resourceClaimName": "a"}]}]
)
def test_a_member_that_cannot_wait_is_refused_or_warned_of(spec):
    with pytest.raises(RequestError, match="wait for the rest of its gang"):
        admitted(member(OURS, spec=spec))
    stored, (warning,) = admitted(member(FOREIGN[0], spec=spec))
    assert "wait for the rest of its gang" in warning
    assert not is_steered(stored)


def test_too_large_a_group_of_kueue_s_is_refused_only_if_it_needs_a_gpu():
    marks = {KUEUE_COUNT: MAX_GANG_SIZE + 1}, {KUEUE_GROUP: "a"}
    assert admitted(member(marks)) == (member(marks), [])
    with pytest.raises(RequestError, match="from 1 to 1024"):
        admitted(member(marks, gpumem=4000))

"""Which Jobs are warned that evictions would fail them."""

import msgspec
import pytest

from extender.admission.rules.jobs import Job, PriorityClass, eviction_warnings


def warning(classes=(), lends=True, pod=None, **spec):
    job = msgspec.convert({"spec": {"template": {"spec": pod or {}}, **spec}}, Job)
    return "".join(eviction_warnings(job, classes, lends=lends))


def policy(action="Ignore", **condition):
    conditions = [{"type": "DisruptionTarget"} | condition]
    return {"podFailurePolicy": {"rules": [{"action": action, "onPodConditions": conditions}]}}


def priority(name, value, **fields):
    return msgspec.convert({"metadata": {"name": name}, "value": value, **fields}, PriorityClass)


@pytest.mark.parametrize(
    ("spec", "limit"),
    [
        ({}, "backoffLimit of 6"),
        ({"backoffLimit": 0}, "backoffLimit of 0"),
        ({"backoffLimit": 7}, None),
        ({"backoffLimit": 60, "parallelism": 10}, "backoffLimit of 60"),
        ({"backoffLimit": 61, "parallelism": 10}, None),
        ({"backoffLimit": 13, "parallelism": 10, "completions": 2}, None),
        ({"backoffLimit": 2**31 - 1, "backoffLimitPerIndex": 6}, "backoffLimitPerIndex of 6"),
        ({"backoffLimitPerIndex": 7}, None),
        ({"backoffLimit": 3, "backoffLimitPerIndex": 7}, "backoffLimit of 3"),
        (policy(), None),
        (policy("Count"), "backoffLimit of 6"),
        (policy(status="False"), "backoffLimit of 6"),
        (policy(type="ConfigIssue"), "backoffLimit of 6"),
    ],
)
def test_only_a_limit_that_evictions_could_use_up_is_named(spec, limit):
    assert f"its {limit}." in warning(**spec) if limit else not warning(**spec)


def test_a_job_that_restarts_its_containers_is_told_that_the_policy_needs_never():
    assert "restartPolicy: Never" in warning(pod={"restartPolicy": "OnFailure"})
    assert "restartPolicy" not in warning(pod={"restartPolicy": "Never"})


@pytest.mark.parametrize(
    ("own", "classes", "is_warned"),
    [
        ("", [], False),
        ("", [priority("high", 1)], True),
        ("high", [priority("high", 1)], False),
        ("", [priority("system-node-critical", 2_000_001_000)], False),
        ("", [priority("patient", 1, preemptionPolicy="Never")], False),
        ("", [priority("usual", 9, globalDefault=True), priority("low", 1)], False),
        ("low", [priority("low", -1)], True),
        ("", [priority("usual", -1, globalDefault=True)], False),
    ],
)
def test_a_job_can_be_preempted_only_by_a_class_that_is_higher(own, classes, is_warned):
    assert bool(warning(classes, False, {"priorityClassName": own})) == is_warned

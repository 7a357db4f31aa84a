"""Admission, as the API server applies it to a manifest."""

import copy

import msgspec

from extender.admission.rules.pods import admit
from extender.admission.rules.request import NO_CONTEXT
from gpuslice.objects.pod import Pod


def patched(content, patch):
    content = copy.deepcopy(content)
    for change in patch:
        *path, field = change["path"].split("/")[1:]
        target = content
        for key in path:
            target = target[int(key)] if key.isdigit() else target.setdefault(key, {})
        target[field] = change["value"]
    return content


def controlled(content, kind="Job", name="train", uid="3f9a01bc-0000"):
    owner = {"kind": kind, "name": name, "uid": uid, "controller": True}
    return content | {"metadata": content["metadata"] | {"ownerReferences": [owner]}}


def admitted(content, context=NO_CONTEXT):
    """The stored pod and the warnings. A second call must change nothing."""

    def call(pod):
        decoded = msgspec.convert(pod, Pod)
        return admit(decoded, manage_whole_gpus=True, context=context)

    first = call(content)
    stored = patched(content, first.patch)
    assert call(stored).patch == []
    return stored, first.warnings

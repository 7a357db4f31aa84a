"""What a new pod's author wrote. The API server notes that before any default or webhook."""

import msgspec
from msgspec import Raw, Struct, field

from gpuslice.objects.decoding import decode

# By container, each of its resources with the field that has it: ("limits", "cpu").
Authored = dict[str, set[tuple[str, str]]]


class _Resources(Struct, rename=lambda name: f"f:{name}"):
    limits: dict[str, Raw] = {}
    requests: dict[str, Raw] = {}


class _Container(Struct):
    resources: _Resources = field(name="f:resources", default_factory=_Resources)


class _Spec(Struct):
    containers: dict[str, _Container] = field(name="f:containers", default={})
    init_containers: dict[str, _Container] = field(name="f:initContainers", default={})


class _Metadata(Struct):
    annotations: dict[str, Raw] = field(name="f:annotations", default={})


class _Fields(Struct):
    metadata: _Metadata = field(name="f:metadata", default_factory=_Metadata)
    spec: _Spec = field(name="f:spec", default_factory=_Spec)


class _Entry(Struct):
    fields: _Fields = field(name="fieldsV1", default_factory=_Fields)


def authored_in(managed_fields: Raw) -> Authored:
    """Returns nothing if that is not known."""
    authored: Authored = {}
    for spec in (each.spec for each in _fields_in(managed_fields)):
        for key, container in (spec.containers | spec.init_containers).items():
            name = key.removeprefix('k:{"name":"').removesuffix('"}')
            authored.setdefault(name, set()).update(
                (kind, resource.removeprefix("f:"))
                for kind, resources in msgspec.structs.asdict(container.resources).items()
                for resource in resources
            )
    return authored


def authored_annotations(managed_fields: Raw) -> set[str]:
    every = _fields_in(managed_fields)
    return {key.removeprefix("f:") for each in every for key in each.metadata.annotations}


def _fields_in(managed_fields: Raw) -> list[_Fields]:
    try:
        return [entry.fields for entry in decode(managed_fields, list[_Entry])]
    except msgspec.DecodeError:
        return []

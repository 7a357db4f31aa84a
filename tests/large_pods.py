"""The largest pods that the API server stores: 256 KB of annotations, thousands of containers."""

from gpuslice.hami import options as hami_options
from tests.builders import container, manifest, sidecar

CPU = {"requests": {"cpu": "1m", "memory": "1Mi"}, "limits": {"cpu": "1"}}
HAMIS_SELECTORS = [
    f"{vendor}.com/{use}-{what}"
    for vendor, ids in (("nvidia", "gpuuuid"), ("amd", "gpu-uuid"))
    for use in ("use", "nouse")
    for what in ("gputype", ids)
]


def long_list(first, letter):
    return ",".join([first, *(f"{letter}{n:x}" for n in range(4000))])[:16_000]


def with_long_selectors(containers=64):
    """Every list allows gpu-0, an NVIDIA A10."""
    own = [f"gpuslice.io/{word}" for word in ("model", "exclude-model", "gpu-id")]
    annotations = {
        key: long_list("x", "z")
        if "nouse" in key or "exclude" in key
        else long_list("gpu-0" if key.endswith("id") else "a10", "y")
        for key in own + HAMIS_SELECTORS
    }
    annotations["gpuslice.io/vendor"] = ",".join(["nvidia", "amd"] * 1450)
    annotations |= {f"gpuslice.io/gpumem.c{n}": 300 for n in range(containers)}
    apps = [container(f"c{n}") for n in range(containers)]
    return manifest("selectors", annotations, spec={"containers": apps})


def with_many_containers(each=2000, annotations=None, limits=None, **spec):
    """That many sidecars, init containers and app containers."""
    inits = [sidecar(f"s{n}", resources=CPU) for n in range(each)]
    inits += [container(f"i{n}", resources=CPU) for n in range(each)]
    apps = [container(limits=limits), *(container(f"c{n}", resources=CPU) for n in range(1, each))]
    return manifest("many", annotations, spec={"initContainers": inits, "containers": apps, **spec})


def with_many_annotations():
    annotations = {f"hami.io/k{n}": "" for n in range(15_000)}
    return manifest("annotations", annotations | {hami_options.BIND_PHASE: ""}, gpumem=4000)

"""NVIDIA's cuda-bindings and pynvml, which find every function through a look-up."""

import pytest

STREAMS = {"legacy": {}, "per-thread": {"CUDA_PYTHON_CUDA_PER_THREAD_DEFAULT_STREAM": "1"}}


def start(cuda, check, **variables):
    return cuda.container().python("tests.limiter.bindings", check, **variables)


@pytest.mark.parametrize(
    "check",
    ["sizes", "arrays", "virtual_memory", "virtual_memory_with_no_context", "signatures_to_come"],
)
def test_with_no_stream(cuda, check):
    start(cuda, check).finish()


@pytest.mark.parametrize("stream", STREAMS)
@pytest.mark.parametrize("check", ["plain_memory", "pools", "destroyed_pools"])
def test_with_either_default_stream(cuda, check, stream):
    start(cuda, check, **STREAMS[stream]).finish()


@pytest.mark.parametrize(
    ("way", "stream"),
    [
        ("captured", "legacy"),
        ("captured", "per-thread"),
        ("built", "legacy"),
        ("built_generally", "legacy"),
    ],
)
def test_graphs(cuda, way, stream):
    (program := start(cuda, "graphs", **STREAMS[stream])).tell(way)
    program.finish()


def test_a_captured_allocation_that_cannot_fit_is_refused_at_once(cuda):
    start(cuda, "refusal_in_a_capture").finish()


def test_a_refusal_does_not_spoil_the_capture_of_another_stream(cuda):
    start(cuda, "refusals_beside_a_capture").finish()


@pytest.mark.parametrize("check", ["contexts", "other_contexts"])
def test_contexts_count_and_take_their_memory_along(cuda, check):
    cuda.gpus[0].multiprocessors = 132
    start(cuda, check).finish()


def test_nvml_gives_the_limit_on_a_gpu_that_has_no_size(cuda):
    cuda.gpus[0].unified = 1
    start(cuda, "unified_memory").finish()

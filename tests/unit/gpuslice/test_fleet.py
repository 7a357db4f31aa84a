import pytest

from gpuslice.runtime.errors import Failure
from gpuslice.runtime.yamlfile import read_yaml
from gpuslice.simulation.fleet import Fleet, simulated_gpus

CLEAN = """\
nodes:
  - name: t4
    count: 2
    cpu: 64
    labels: {gpu: on, driver: 580.10, present: true}
    gpus:
      - {vendor: nvidia, model: 4090, memoryMiB: 15360, count: 2}
"""


@pytest.fixture
def read(tmp_path):
    def read(content):
        path = tmp_path / "fleet.yaml"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_yaml(path, Fleet)

    return read


def test_values_stay_as_they_were_typed(read):
    (first, group), (second, _) = read(CLEAN).each_node()
    assert (first, second, group.cpu) == ("t4-0", "t4-1", "64")
    assert group.labels == {"gpu": "on", "driver": "580.10", "present": "true"}
    gpus = simulated_gpus(group.gpus)
    assert [(each.id, each.model, each.memory_mib) for each in gpus] == [
        ("gpu-0", "4090", 15360),
        ("gpu-1", "4090", 15360),
    ]


def test_a_choice_is_read_in_any_case(read):
    text = CLEAN.replace("cpu: 64", "mode: DRA").replace("count: 2}", "isolation: MIG}")
    (group,) = read(text).nodes
    assert (group.mode, simulated_gpus(group.gpus)[0].isolation) == ("dra", "mig")


def test_a_name_may_be_as_long_as_a_nodes(read):
    text = CLEAN.replace("t4", "n" * 251).replace("count: 2\n", "count: 10\n")
    assert {len(name) for name, _ in read(text).each_node()} == {253}


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.replace("\n", "\r\n"),
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        f"---\n{CLEAN}---\n",
        CLEAN.replace("15360", '"15360"').replace("nvidia", "NVIDIA"),
        CLEAN.replace("    cpu: 64\n", "    <<: {cpu: 64}\n    memory:\n"),
    ],
)
def test_other_ways_to_save_it(read, content):
    assert read(content) == read(CLEAN)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "missing required field `nodes`"),
        (CLEAN.replace("memoryMiB", "memoryMB"), r"unknown field `memoryMB`.*gpus\[0\]"),
        (CLEAN.replace("15360", "15Gi"), "memoryMiB"),
        (CLEAN.replace("15360", "0"), "memoryMiB"),
        (CLEAN.replace("15360", "16"), "memoryMiB is 16, which no GPU has"),
        (CLEAN.replace("15360", "15728640"), "memoryMiB is 15728640, which no GPU has"),
        (CLEAN.replace("cpu: 64", "memory: 263921232"), "memory is '263921232'"),
        (CLEAN.replace("64", "64 cores"), "cpu is '64 cores'"),
        (CLEAN.replace("nvidia", "intel"), "'intel'; write nvidia or amd"),
        (CLEAN.replace("t4", "My Node"), "'My Node'; write lower-case"),
        (CLEAN.replace("cpu: 64", "memory: 256GB"), "256Gi"),
        (CLEAN.replace("cpu: 64", "mode: mig"), "mode is 'mig'; write shares or dra"),
        (CLEAN.replace("count: 2}", "isolation: mps}"), "isolation is 'mps'; write mig or"),
        (CLEAN.replace("t4", "n" * 252), "at most 253 characters"),
        (CLEAN.replace("cpu: 64", "count: 3"), "line 4: count is repeated"),
        (CLEAN.replace("    cpu", "\tcpu"), r"line 4.*\\t"),
        (CLEAN.replace("count: 2\n", "count: 1000000\n"), "20000"),
        (CLEAN.replace("count: 2}", "count: 300}"), "at most 256"),
        (CLEAN + "  - {name: t4-1}\n", "two nodes are named t4-1"),
        (f"{CLEAN}---\n{CLEAN}", "2 YAML documents"),
        (CLEAN.replace("4090", "Radéon").encode("cp1252"), "save it as UTF-8"),
        pytest.param("#" * 5_000_000, "limit of 4 MiB", id="too large"),
    ],
)
def test_a_bad_file_is_refused_with_the_cause(read, content, cause):
    with pytest.raises(Failure, match=rf"fleet\.yaml.*{cause}"):
        read(content)

"""The autoscaling file."""

import pytest

from gpuslice.autoscaling.pools import Pools
from gpuslice.runtime.errors import Failure
from gpuslice.runtime.yamlfile import FollowedFile

GPUS = "gpus: [{vendor: nvidia, model: Tesla T4, memoryMiB: 15360, count: 1}]"
T4 = f"pools:\n  t4:\n    nodeSelector: {{pool: t4}}\n    {GPUS}\n"


def read(tmp_path, text, encoding="utf-8"):
    (tmp_path / "pools.yaml").write_bytes(text.encode(encoding))
    return FollowedFile.of(tmp_path / "pools.yaml", Pools).content


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_it_is_read_as_people_save_it(tmp_path, encoding):
    text = T4.replace("{pool: t4}", "{gpu: on, zone: 1}") + "    cpu: 7.5\n    maxNodes: '3'\n"
    pools = read(tmp_path, text.replace("\n", "\r\n"), encoding)
    (pool,) = pools.by_name.values()
    assert (pool.max_nodes, pool.allocatable["cpu"], pool.resource) == (
        3,
        7500,
        "nvidia.com/gpu",
    )
    assert pools.of_node({"gpu": "on", "zone": "1", "other": ""}) == "t4"
    assert pools.of_node({"gpu": "on"}) == ""


@pytest.mark.parametrize("memory", ["31482280Ki", "32237854720", "32237854720000m", "32237855k"])
def test_amounts_are_read_as_kubectl_prints_them(tmp_path, memory):
    pool = read(tmp_path, f"{T4}    cpu: 7910m\n    memory: {memory}").by_name["t4"]
    assert pool.allocatable == {"cpu": 7910, "memory": pytest.approx(31482280 << 10, abs=1000)}


def test_a_model_may_be_pasted_from_a_web_page(tmp_path):
    pool = read(tmp_path, T4.replace("Tesla T4", "Tesla\u00a0T4")).by_name["t4"]
    assert pool.node_gpus[0].model == "Tesla T4"


def test_a_node_is_in_the_pool_that_describes_it_best(tmp_path):
    pools = read(tmp_path, f"{T4}  spot:\n    nodeSelector: {{pool: t4, spot: 'yes'}}\n    {GPUS}")
    assert [pools.of_node({"pool": "t4"} | more) for more in ({}, {"spot": "yes"})] == [
        "t4",
        "spot",
    ]


@pytest.mark.parametrize(
    ("text", "named"),
    [
        (T4.replace("pools", "pool", 1), "unknown field `pool`"),
        (T4.replace("t4:", "T 4:"), "a pool's name is 'T 4'"),
        (T4.replace("nodeSelector", "nodeselector"), "pool t4: .*`nodeselector`"),
        (T4.replace("{pool: t4}", "{}"), "pool t4: nodeSelector is empty"),
        (T4.replace("{pool: t4}", "{pool: t 4}"), "pool t4: label pool"),
        (T4.replace("15360", "15Gi"), "pool t4: .*memoryMiB"),
        (T4.replace("nvidia", "intel"), "pool t4: vendor"),
        (T4.replace("count: 1", "count: 0"), "pool t4: gpus is empty"),
        (T4.replace("}]", "}, {vendor: amd, model: m, memoryMiB: 8192}]"), "two vendors"),
        (T4 + "    maxNodes: -1", "pool t4: .*maxNodes"),
        (T4 + "    memory: 32 GB", "pool t4: memory"),
        (T4 + "    memory: 31482280", "pool t4: memory is '31482280'; write a Kubernetes size"),
        (T4 + "    memory: 32Mi", "pool t4: memory is '32Mi'"),
        (T4 + "    cpu: 7910", "pool t4: cpu is 7910 cores; for thousandths, write 7910m"),
        (T4 + "    resources: {storage: 400Gi}", "a resource is 'storage'; write pods, ephemeral-"),
        (T4 + "    resources: {cpu: 8}", "a resource is 'cpu'"),
        (T4 + "    resources: {ephemeral-storage: 400GB}", "ephemeral-storage is '400GB'"),
        (T4 + "    resources: {ephemeral-storage: 400}", "400 bytes; write a size such as 400Gi"),
        (T4 + "    cpu: 0", "pool t4: cpu is '0'"),
        (T4.replace("15360", "16"), "pool t4: memoryMiB is 16, .* 16384 for 16 GiB"),
        (T4 + "    taints: [{key: gpu, effect: never}]", "pool t4: effect"),
        (T4 + T4.partition("\n")[2].replace("t4:", "b:"), "b and t4 have the same nodeSelector"),
        ("pools: [t4]", "pools"),
    ],
)
def test_a_slip_is_named(tmp_path, text, named):
    with pytest.raises(Failure, match=named):
        read(tmp_path, text)

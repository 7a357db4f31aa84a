"""CSV files as people save them."""

import re

import pytest

from gpuslice.runtime.errors import Failure
from gpuslice.simulation.trace import TraceNode, TracePod, read_rows, warn_of_unknown_models

CLEAN = "sn,cpu_milli,memory_mib,gpu,model\na,64000,262144,2,T4\nb,96500,1048576,8,A 100\n"
NODES = [TraceNode("a", 64000, 262144, 2, "T4"), TraceNode("b", 96500, 1048576, 8, "A 100")]


def read(tmp_path, content, kind=TraceNode):
    (file := tmp_path / "list.csv").write_bytes(
        content if isinstance(content, bytes) else content.encode()
    )
    return read_rows(file, kind)


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r").strip(),
        "sep=;\n" + CLEAN.replace(",", ";").replace("96500", "96.500").replace(";2;", ";2,0;"),
        CLEAN.replace(",", "\t").replace("1048576", "1 048 576"),
        "Our nodes,,,\n\n" + CLEAN.replace("\n", ",,\n,,,,\n"),
        CLEAN.replace(",", " , ").replace("cpu_milli", '"CPU milli"').replace("sn", "SN"),
        CLEAN.replace("64000", '"64,000"').replace("96500", "9.65E+04").replace(",8,", ",8.0,"),
    ],
)
def test_the_same_nodes(tmp_path, text):
    assert read(tmp_path, text) == NODES


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (CLEAN.replace("64000", "64.000"), "row 2: cpu_milli is '64.000', which can be read two"),
        (CLEAN.replace("96500", "96.5"), "row 3: cpu_milli is '96.5'; write a whole number"),
        (CLEAN.replace("96500", "96,500"), "row 3: it has 6 cells, and the header 5"),
        (CLEAN.replace(",2,", ",-2,"), "row 2: gpu is '-2'"),
        (CLEAN.replace(",2,", ",9999,"), "row 2: .*<= 256"),
        (CLEAN + "Total,,,10\n", "row 4: cpu_milli is empty"),
        (CLEAN + "Total,160500,1310720,10\n", "row 4: .* looks like a row of totals; delete it"),
        (CLEAN.replace("T4", '"T4'), "row 3: a quotation mark is misplaced or not closed"),
        (CLEAN.replace("\nb,", "\na,"), "row 3: row 2 has the same sn"),
        (CLEAN.replace("gpu,", "cards,"), "row 1: the header lacks gpu"),
        (CLEAN.replace("model", "gpu"), "two columns are named gpu"),
        (CLEAN.encode("utf-16"), "save it as CSV UTF-8"),
        (CLEAN.partition("\n")[0], "no rows below its header"),
        ("", "the header lacks sn"),
    ],
)
def test_a_message_names_the_row_and_the_cause(tmp_path, content, cause):
    with pytest.raises(Failure, match=cause):
        read(tmp_path, content)


def test_a_part_of_no_gpu(tmp_path):
    with pytest.raises(Failure, match="row 2: num_gpu and gpu_milli must both be 0, or neither"):
        read(tmp_path, "name,cpu_milli,memory_mib,num_gpu,gpu_milli\np,1,1,0,500", TracePod)


PODS = "name,cpu_milli,memory_mib,num_gpu,gpu_milli\na,1000,2048,1,600\nb,2000,2048,1,700\n"


@pytest.mark.parametrize(
    "row", ["Total,3000,4096,2,1300", "Grand total:,3000,4096,2,650", "SUM,,,2,", ",Total,,2,1300"]
)
def test_a_row_of_totals_is_named(tmp_path, row):
    with pytest.raises(Failure, match=r"row 4: [^`$]*looks like a row of totals; delete it$"):
        read(tmp_path, PODS + row, TracePod)


@pytest.mark.parametrize("row", ["total,3000,1024,1,500", "sum-up,3000,4096,1,500"])
def test_a_pod_that_only_resembles_a_total_is_kept(tmp_path, row):
    assert len(read(tmp_path, PODS + row, TracePod)) == 3


def test_a_pod_may_ask_by_size(tmp_path):
    text = PODS.replace("gpu_milli", "GPU memory MiB").replace("700", "30000") + "c,1,1,0,"
    assert [str(each.gpu_memory) for each in read(tmp_path, text, TracePod)] == [
        "600 MiB",
        "30000 MiB",
        "0%",
    ]


def with_column(text, name, value):
    header, *rows = text.splitlines()
    return "\n".join([f"{header},{name}", *(f"{row},{value}" for row in rows)])


@pytest.mark.parametrize(
    ("kind", "text", "warning"),
    [
        (TraceNode, with_column(CLEAN, "VRAM", 16000), "vram is passed over; .* gpu_memory_mib"),
        (TraceNode, CLEAN.replace("model", "GPU type"), "gpu_type is passed over; .* model"),
        (TracePod, with_column(PODS, "gpu_model", "T4"), "gpu_model is passed over; .* gpu_spec"),
        (TracePod, with_column(PODS, "gpucores", 30), "gpucores is passed over; .* gpu_cores"),
        (TraceNode, with_column(CLEAN, "gpu_memory_mib", 16), "gpu_memory_mib is at most 16; "),
        (TraceNode, CLEAN.replace("000,", ",").replace("500,", ","), "cpu_milli is at most 96; "),
        (TracePod, PODS.replace("2048", "2"), "memory_mib is at most 2; check that it is in MiB"),
        (TracePod, PODS.replace("00\n", "0\n"), "gpu_milli is at most 70; .* thousandths"),
    ],
)
def test_a_likely_slip_is_not_passed_over_in_silence(tmp_path, caplog, kind, text, warning):
    assert len(read(tmp_path, text, kind)) == 2
    (said,) = caplog.messages
    assert re.search(warning, said)


def test_a_model_that_no_node_has_is_named_once(caplog):
    pods = [TracePod("p", 1, 1, 1, 500, spec) for spec in ("", "t4", "T4|V100", "T44", "T44")]
    warn_of_unknown_models(NODES, pods)
    assert caplog.messages == ["no node has a model that the gpu_spec T44 allows"]


def test_the_columns_of_alibabas_trace_need_no_remark(tmp_path, caplog):
    read(tmp_path, with_column(PODS, "qos,pod_phase,scheduled_time", "LS,Running,0"), TracePod)
    assert caplog.messages == []

"""CSV files as people save them."""

import pytest

from gpuslice.errors import Failure
from gpuslice.trace import TraceNode, TracePod, read_rows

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


def test_a_part_of_no_card(tmp_path):
    with pytest.raises(Failure, match="row 2: num_gpu and gpu_milli must both be 0, or neither"):
        read(tmp_path, "name,cpu_milli,memory_mib,num_gpu,gpu_milli\np,1,1,0,500", TracePod)

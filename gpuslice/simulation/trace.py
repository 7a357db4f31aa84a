"""Lists of nodes and pods, in the columns of Alibaba's 2023 GPU trace."""

import csv
import functools
import io
import logging
import re
from collections import Counter
from collections.abc import Iterator
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, NamedTuple, TypeVar

import msgspec

from gpuslice.gpus.inventory import MAX_GPUS
from gpuslice.gpus.request import Selector
from gpuslice.objects.units import MAX_MEMORY_MIB, Memory
from gpuslice.runtime.errors import Failure
from gpuslice.simulation.fleet import LEAST_GPU_MIB

log = logging.getLogger(__name__)

# The trace counts thousandths of a GPU and gives no sizes. This makes each one 16 MiB.
GPU_MIB = 16_000
MAX_BYTES = 64 << 20

_Amount = Annotated[int, msgspec.Meta(ge=0, le=10**9)]
_Count = Annotated[int, msgspec.Meta(ge=0, le=MAX_GPUS)]
_Time = Annotated[int, msgspec.Meta(ge=0)]
_Size = Annotated[int, msgspec.Meta(ge=0, le=MAX_MEMORY_MIB)]
_TITLE_ROWS = 20
_SIZE_COLUMN = "gpu_memory_mib"
# A pod may ask by size instead.
_PART_COLUMN = "gpu_milli"
# Of Alibaba's trace.
_UNUSED_COLUMNS = "qos", "pod_phase", "scheduled_time"
_TOTAL = re.compile(r"\W*(grand |sub-?)?(totals?|sum)([\s:(].*|\W*)", re.IGNORECASE)


class TraceNode(msgspec.Struct, frozen=True):
    sn: str
    cpu_milli: _Amount
    memory_mib: _Amount
    gpu: _Count
    model: str = ""
    # Of each GPU. 0 is unknown.
    gpu_memory_mib: _Size = 0

    @property
    def gpu_mib(self) -> int:
        return self.gpu_memory_mib or GPU_MIB


class TracePod(msgspec.Struct, frozen=True):
    name: str
    cpu_milli: _Amount
    memory_mib: _Amount
    num_gpu: _Count
    # Of each GPU.
    gpu_milli: Annotated[int, msgspec.Meta(ge=0, le=1000)]
    gpu_spec: str = ""
    # Percent of each GPU's compute, if not the same part as of its memory.
    gpu_cores: Annotated[int, msgspec.Meta(ge=0, le=100)] | None = None
    creation_time: _Time | None = None
    deletion_time: _Time | None = None
    # Of each GPU, whatever its size. gpu_milli is then only a part of the compute.
    gpu_memory_mib: _Size = 0

    def __post_init__(self) -> None:
        if bool(self.num_gpu) != bool(self.gpu_milli or self.gpu_memory_mib):
            amount = _SIZE_COLUMN if self.gpu_memory_mib else _PART_COLUMN
            raise ValueError(f"num_gpu and {amount} must both be 0, or neither")

    @property
    def gpu_memory(self) -> Memory:
        if self.gpu_memory_mib:
            return Memory(mib=self.gpu_memory_mib)
        return Memory(millionths=self.gpu_milli * 1000)

    @property
    def milli(self) -> int:
        return self.num_gpu * self.gpu_milli

    @property
    def cores(self) -> int:
        return self.gpu_milli // 10 if self.gpu_cores is None else self.gpu_cores

    @property
    def models(self) -> list[str]:
        return [each.strip() for each in re.split("[|,;]", self.gpu_spec) if each.strip()]


T = TypeVar("T", TraceNode, TracePod)

# A column that stays below its amount was probably written in cores, GiB or percent.
_USUAL: dict[type, dict[str, tuple[int, str]]] = {
    TraceNode: {
        "cpu_milli": (1000, "thousandths of a core"),
        "memory_mib": (4096, "MiB"),
        _SIZE_COLUMN: (LEAST_GPU_MIB, "MiB"),
    },
    TracePod: {
        "cpu_milli": (100, "thousandths of a core"),
        "memory_mib": (512, "MiB"),
        _SIZE_COLUMN: (LEAST_GPU_MIB, "MiB"),
        _PART_COLUMN: (101, "thousandths of a GPU"),
    },
}


def read_rows(path: Path, kind: type[T]) -> list[T]:
    lines = io.StringIO(_text_of(path), newline="").readlines()
    required = [each.name for each in _columns_of(kind) if each.is_required]
    skipped, delimiter, header = _header(path, lines, required)
    columns = {name: header.index(name) for name in kind.__struct_fields__ if name in header}
    if repeated := [name for name in columns if header.count(name) > 1]:
        raise Failure(f"{path}, row {skipped}: two columns are named {repeated[0]}")
    rows: list[T] = []
    first_rows: dict[str, int] = {}
    reader = csv.reader(lines[skipped:], delimiter=delimiter, skipinitialspace=True, strict=True)
    cells: list[str] = []
    try:
        for cells in reader:
            cells = [cell.strip() for cell in cells]
            if not any(cells) or list(map(_column, cells)) == header:
                continue
            if any(cells[len(header) :]):
                raise ValueError(f"it has {len(cells)} cells, and the header {len(header)}")
            given = {name: cells[at] for name, at in columns.items() if any(cells[at : at + 1])}
            row = _row(kind, given, delimiter)
            # Its figures can pass for those of one large pod or node.
            if _is_named_total(cells) and _is_sum(row, rows):
                raise ValueError("its cpu_milli and memory_mib are the sums of the rows above")
            rows.append(row)
            here = skipped + reader.line_num
            if (first := first_rows.setdefault(given[required[0]], here)) != here:
                raise ValueError(f"row {first} has the same {required[0]}")
    except (ValueError, msgspec.ValidationError) as error:
        advice = ". It looks like a row of totals; delete it" if _is_named_total(cells) else ""
        raise Failure(f"{path}, row {skipped + reader.line_num}: {error}{advice}") from None
    except csv.Error:
        cause = "a quotation mark is misplaced or not closed, or a cell is far too long"
        raise Failure(f"{path}, row {skipped + reader.line_num}: {cause}") from None
    if not rows:
        raise Failure(f"{path} has no rows below its header")
    for slip in _likely_slips(header, rows):
        log.warning("%s: %s", path, slip)
    return rows


def warn_of_unknown_models(nodes: list[TraceNode], pods: list[TracePod]) -> None:
    present = sorted({node.model for node in nodes if node.gpu})
    for models in dict.fromkeys(tuple(pod.models) for pod in pods if pod.gpu_spec):
        allows = Selector(models=tuple(map(str.casefold, models))).allows_model
        if not any(allows("nvidia", model) for model in present):
            log.warning("no node has a model that the gpu_spec %s allows", "|".join(models))


def _likely_slips(header: list[str], rows: list[T]) -> Iterator[str]:
    kind: type = type(rows[0])
    known: list[str] = [column.name for column in _columns_of(kind)]
    unknown = [name for name in header if name and name not in (*known, *_UNUSED_COLUMNS)]
    if unknown and (absent := [name for name in known if name not in header]):
        yield (
            f"{', '.join(unknown)[:200]} {'is' if len(unknown) == 1 else 'are'} passed over; "
            f"the other columns that count are {', '.join(absent)}"
        )
    for name, (least, unit) in _USUAL[kind].items():
        if 0 < (largest := max(getattr(row, name) for row in rows)) < least:
            yield f"{name} is at most {largest}; check that it is in {unit}"


def _row(kind: type[T], given: dict[str, str], delimiter: str) -> T:
    if _SIZE_COLUMN in given or given.get("num_gpu") == "0":
        given = {_PART_COLUMN: "0", **given}
    values: dict[str, str | int] = {}
    for name, is_required, is_text, most in _columns_of(kind):
        if name not in given:
            if is_required:
                raise ValueError(f"{name} is empty")
        elif is_text:
            values[name] = given[name]
        else:
            values[name] = number = _number(name, given[name], delimiter)
            if most is not None and number > most:
                raise ValueError(f"{name} is {number}; write a number <= {most}")
    return msgspec.convert(values, kind)


class _Column(NamedTuple):
    name: str
    is_required: bool
    is_text: bool
    most: int | None


@functools.cache
def _columns_of(kind: type) -> list[_Column]:
    described: Any = msgspec.inspect.type_info(kind)
    columns = []
    for field in described.fields:
        # An optional number is a union, whose first member is the number.
        own = getattr(field.type, "types", [field.type])[0]
        is_text = isinstance(own, msgspec.inspect.StrType)
        columns.append(_Column(field.name, field.required, is_text, None if is_text else own.le))
    return columns


def _is_named_total(cells: list[str]) -> bool:
    return any(map(_TOTAL.fullmatch, cells))


def _is_sum(row: T, above: list[T]) -> bool:
    return (
        len(above) > 1
        and row.cpu_milli == sum(each.cpu_milli for each in above)
        and row.memory_mib == sum(each.memory_mib for each in above)
    )


def _text_of(path: Path) -> str:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
        if len(content) > MAX_BYTES:
            raise Failure(f"{path} is larger than the limit of {MAX_BYTES >> 20} MiB")
        return content.decode("utf-8-sig")
    except OSError as error:
        raise Failure(f"cannot read {path}: {error.strerror}") from None
    except UnicodeError as error:
        raise Failure(f"{path} is not UTF-8 ({error}); save it as CSV UTF-8") from None


def _column(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.strip().strip("\"'").strip().lower())


def _header(path: Path, lines: list[str], required: list[str]) -> tuple[int, str, list[str]]:
    """Finds the row with the columns' names, and so the delimiter. Titles may precede it."""
    candidates = [
        (number, delimiter, [_column(name) for name in line.split(delimiter)])
        for number, line in enumerate(lines[:_TITLE_ROWS], start=1)
        for delimiter in ",;\t|"
    ]
    best = max(candidates, key=lambda each: len({*each[2]} & {*required}), default=(1, ",", []))
    present = best[2] + ([_PART_COLUMN] if _SIZE_COLUMN in best[2] else [])
    if missing := list(Counter(required) - Counter(present)):
        raise Failure(f"{path}, row {best[0]}: the header lacks {', '.join(missing)}")
    return best


def _number(name: str, text: str, delimiter: str) -> int:
    """Every number is whole, which settles most spellings."""
    digits = re.sub(r"(?<=\d)[\s'\u2019](?=\d{3})", "", text.removeprefix("'"))
    grouped = re.fullmatch(r"([1-9]\d{0,2}(?:([.,])\d{3})(?:\2\d{3})*)(?:(?!\2)[.,]0+)?", digits)
    if grouped:
        # 32.000 is thirty-two or thirty-two thousand, unless commas are known to be no decimals.
        if re.fullmatch(r"\d+[.,]000", digits) and (grouped[2], delimiter) != (",", ","):
            raise ValueError(f"{name} is {text!r}, which can be read two ways; write digits alone")
        if len(digits) > 7 or grouped[2] == delimiter or delimiter == ";":
            digits = grouped[1].replace(grouped[2], "")
    if re.fullmatch(r"\+?\d{1,20}([.,]\d{0,20})?([eE]\+?\d{1,2})?", digits):
        value = Decimal(digits.replace(",", "."))
        if value == int(value):
            return int(value)
    raise ValueError(f"{name} is {text[:40]!r}; write a whole number, 0 or more")

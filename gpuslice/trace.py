"""Lists of nodes and pods, in the columns of Alibaba's 2023 GPU trace."""

import csv
import io
import re
from collections import Counter
from decimal import Decimal
from pathlib import Path
from typing import Annotated, TypeVar

import msgspec

from gpuslice.errors import Failure
from gpuslice.model.inventory import MAX_CARDS

# The trace counts thousandths of a card and gives no sizes. This makes each one 16 MiB.
CARD_MIB = 16_000
MAX_BYTES = 64 << 20

_Amount = Annotated[int, msgspec.Meta(ge=0, le=10**9)]
_Count = Annotated[int, msgspec.Meta(ge=0, le=MAX_CARDS)]
_Time = Annotated[int, msgspec.Meta(ge=0)]
_TITLE_ROWS = 20


class TraceNode(msgspec.Struct, frozen=True):
    sn: str
    cpu_milli: _Amount
    memory_mib: _Amount
    gpu: _Count
    model: str = ""


class TracePod(msgspec.Struct, frozen=True):
    name: str
    cpu_milli: _Amount
    memory_mib: _Amount
    num_gpu: _Count
    # Of each card.
    gpu_milli: Annotated[int, msgspec.Meta(ge=0, le=1000)]
    gpu_spec: str = ""
    # Percent of each card's compute, if not the same part as of its memory.
    gpu_cores: Annotated[int, msgspec.Meta(ge=0, le=100)] | None = None
    creation_time: _Time | None = None
    deletion_time: _Time | None = None

    def __post_init__(self) -> None:
        if bool(self.num_gpu) != bool(self.gpu_milli):
            raise ValueError("num_gpu and gpu_milli must both be 0, or neither")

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


def read_rows(path: Path, kind: type[T]) -> list[T]:
    lines = io.StringIO(_text_of(path), newline="").readlines()
    fields = msgspec.structs.fields(kind)
    required = [field.name for field in fields if field.required]
    texts = {field.name for field in fields if field.type is str}
    skipped, delimiter, header = _header(path, lines, required)
    columns = {name: header.index(name) for name in kind.__struct_fields__ if name in header}
    if repeated := [name for name in columns if header.count(name) > 1]:
        raise Failure(f"{path}, row {skipped}: two columns are named {repeated[0]}")
    rows: list[T] = []
    first_rows: dict[str, int] = {}
    reader = csv.reader(lines[skipped:], delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        for cells in reader:
            cells = [cell.strip() for cell in cells]
            if not any(cells) or list(map(_column, cells)) == header:
                continue
            if any(cells[len(header) :]):
                raise ValueError(f"it has {len(cells)} cells, and the header {len(header)}")
            given = {name: cells[at] for name, at in columns.items() if any(cells[at : at + 1])}
            if empty := [name for name in required if name not in given]:
                raise ValueError(f"{empty[0]} is empty")
            values = {k: v if k in texts else _number(k, v, delimiter) for k, v in given.items()}
            rows.append(msgspec.convert(values, kind))
            here = skipped + reader.line_num
            if (first := first_rows.setdefault(given[required[0]], here)) != here:
                raise ValueError(f"row {first} has the same {required[0]}")
    except (ValueError, msgspec.ValidationError, csv.Error) as error:
        raise Failure(f"{path}, row {skipped + reader.line_num}: {error}") from None
    if not rows:
        raise Failure(f"{path} has no rows below its header")
    return rows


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
    """The row with the columns' names, which also shows the delimiter. Titles may precede it."""
    candidates = [
        (number, delimiter, [_column(name) for name in line.split(delimiter)])
        for number, line in enumerate(lines[:_TITLE_ROWS], start=1)
        for delimiter in ",;\t|"
    ]
    best = max(candidates, key=lambda each: len({*each[2]} & {*required}), default=(1, ",", []))
    if missing := list(Counter(required) - Counter(best[2])):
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

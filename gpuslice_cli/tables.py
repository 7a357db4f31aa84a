"""Columns as kubectl prints them. rich's tables would take a minute over 40,000 GPUs."""

import sys
from collections.abc import Collection, Iterable, Sequence

from rich.cells import cell_len

from gpuslice_cli.terminal import console, indented, printable

_CODES = {"bold": "1", "dim": "2", "red": "31", "green": "32", "yellow": "33", "cyan": "36"}

# Text, or text and one of those styles.
Cell = str | tuple[str, str]


def lines_of(rows: Iterable[Sequence[Cell]], right: Collection[str] = ()) -> list[str]:
    """The first row is the heading. right: the columns of numbers."""
    out = console()
    has_colour = out.is_terminal and not out.no_color
    table = list(rows)
    columns = []
    for index, cells in enumerate(zip(*table, strict=True)):
        texts = [cell if isinstance(cell, str) else cell[0] for cell in cells]
        if not (whole := "".join(texts)).isprintable():
            texts = list(map(printable, texts))
        lengths = list(map(len if whole.isascii() else cell_len, texts))
        width, is_last = max(lengths), index == len(table[0]) - 1
        if has_colour:
            styles = ["bold", *("" if isinstance(cell, str) else cell[1] for cell in cells[1:])]
            texts = [
                f"\x1b[{_CODES[s]}m{t}\x1b[0m" if s and t else t
                for t, s in zip(texts, styles, strict=True)
            ]
        gaps = (" " * (width - length) for length in lengths)
        if cells[0] in right:
            texts = [gap + text for gap, text in zip(gaps, texts, strict=True)]
        elif not is_last:
            texts = [text + gap for gap, text in zip(gaps, texts, strict=True)]
        columns.append(texts)
    return ["  ".join(row).rstrip() for row in zip(*columns, strict=True)]


def print_table(
    rows: Iterable[Sequence[Cell]], right: Collection[str] = (), indent: str = ""
) -> None:
    sys.stdout.write("".join(f"{indent}{line}\n" for line in lines_of(rows, right)))
    sys.stdout.flush()


def print_wrapped(text: str) -> None:
    out = console()
    out.print(indented(text, out.width if out.is_terminal else sys.maxsize), soft_wrap=True)


def remark(text: str) -> None:
    """Beside the table, so that a pipe gets rows alone."""
    if text:
        console(stderr=True).print(printable(text), style="dim", soft_wrap=True)


def short_id(gpu_id: str) -> str:
    """Returns a UUID's beginning, which cordon and drain take too."""
    return gpu_id[:12] if len(gpu_id) == 40 and gpu_id.startswith(("GPU-", "MIG-")) else gpu_id


def percent(amount: int | None) -> str:
    return "-" if amount is None else f"{amount}%"

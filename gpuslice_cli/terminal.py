"""What the commands share in how they talk to a person."""

import contextlib
import textwrap
import time
from collections.abc import Iterator

from rich.console import Console
from rich.text import Text

from gpuslice_cli.localcluster.programs import Progress


def console(*, stderr: bool = False) -> Console:
    # Names come from the cluster; none of it is markup.
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False)


def printable(text: str) -> str:
    """Text from the cluster must not steer the terminal."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else "\N{REPLACEMENT CHARACTER}" for each in text)


def say(text: str) -> None:
    print(printable(text), flush=True)


def indented(text: str, width: int) -> str:
    """Wrapped between words only, so that names and commands can be copied."""
    wrapper = textwrap.TextWrapper(
        width, "  ", "  ", break_long_words=False, break_on_hyphens=False
    )
    return wrapper.fill(printable(text))


@contextlib.contextmanager
def steps() -> Iterator[Progress]:
    """Shows a spinner and then the time taken. In a pipe, it prints a line for each step."""
    out = console(stderr=True)
    if not out.is_terminal:
        yield lambda step: out.print(f"{step} ...", soft_wrap=True)
        return
    current, started = "", 0.0

    def begin(step: str) -> None:
        nonlocal current, started
        if current:
            took = f" {time.monotonic() - started:.1f} s"
            out.print(Text.assemble(("✓ ", "green"), current, (took, "dim")))
        current, started = step, time.monotonic()
        spinner.update(Text(step))

    with out.status("") as spinner:
        yield begin
        begin("")

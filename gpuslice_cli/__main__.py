"""The gpuslice command, also installed as kubectl-gpuslice."""

import gc
import importlib
import sys
from pathlib import Path

import typer

_PANELS = {
    "Look": ("nodes", "pods", "top", "quota", "queue", "why", "fit", "advise", "report", "ui"),
    "Operate": ("doctor", "selftest", "resize", "defrag", "cordon", "drain", "uncordon"),
    "Try it with no cluster": ("demo", "local", "simulate"),
}
_MODULES = dict.fromkeys(("cordon", "drain", "uncordon"), "maintenance")
_TAKE_A_VALUE = ("-n", "--namespace", "--context", "--kubeconfig", "-o", "--output")


def _unwrapped(docstring: str) -> str:
    """Puts each paragraph on one line, since typer keeps the line breaks of all but the first."""
    return "\n\n".join(" ".join(paragraph.split()) for paragraph in docstring.split("\n\n"))


def _application(asked: str, is_plugin: bool) -> typer.Typer:
    """Loads only the command that was asked for, since loading them all takes a second."""
    app = typer.Typer(
        help="Share NVIDIA and AMD GPUs between Kubernetes pods.",
        callback=lambda: None,
        add_completion=not is_plugin,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["--help", "-h"]},
    )
    panels = {name: panel for panel, names in _PANELS.items() for name in names}
    for name in [asked] if asked in panels else panels:
        module = importlib.import_module(f"gpuslice_cli.commands.{_MODULES.get(name, name)}")
        command = getattr(module, name)
        app.command(help=_unwrapped(command.__doc__ or ""), rich_help_panel=panels[name])(command)
    return app


def _command_first(words: list[str]) -> list[str]:
    """kubectl's users also write its options before the command."""
    at = 0
    while at < len(words) and words[at].startswith("-") and not words[at].endswith("-completion"):
        at += 1 + (words[at] in _TAKE_A_VALUE)
    return [*words[at : at + 1], *words[:at], *words[at + 1 :]]


def main() -> None:
    # Collecting over the imports and a large fleet would take as long as the work itself.
    gc.set_threshold(1_000_000)
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    words = _command_first(sys.argv[1:])
    is_plugin = Path(sys.argv[0]).name == "kubectl-gpuslice"
    try:
        _application("".join(words[:1]), is_plugin)(
            words, prog_name="kubectl gpuslice" if is_plugin else "gpuslice"
        )
    finally:
        gc.freeze()


if __name__ == "__main__":
    main()

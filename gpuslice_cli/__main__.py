"""The gpuslice command, also installed as kubectl-gpuslice."""

import typer

from gpuslice_cli.commands.demo import demo
from gpuslice_cli.commands.local import local

app = typer.Typer(
    help="Share NVIDIA and AMD GPUs between Kubernetes pods.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)
app.command()(demo)
app.command()(local)


def main() -> None:
    app()


if __name__ == "__main__":
    main()

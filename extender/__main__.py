"""The gpuslice-extender command."""

from extender.memory import keep_freed_memory
from extender.options import Options
from extender.service import run_extender
from gpuslice.runtime.program import service


def main() -> None:
    keep_freed_memory()
    service(Options, run_extender)()


if __name__ == "__main__":
    main()

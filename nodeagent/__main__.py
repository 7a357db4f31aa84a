"""The gpuslice-agent command."""

from gpuslice.runtime.program import service
from nodeagent.service import Options, run_agent


def main() -> None:
    service(Options, run_agent)()


if __name__ == "__main__":
    main()

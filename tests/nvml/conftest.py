from tests.unit.nodeagent.conftest import discover, dropped, host

__all__ = ["discover", "dropped", "host"]

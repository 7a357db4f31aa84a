import math
import time
from types import SimpleNamespace

import pytest

from nodeagent.core.settings import NodeSettings
from nodeagent.runner import Runner


def long_running():
    runner = Runner.__new__(Runner)
    runner._settings, runner._started_at, runner._failure = NodeSettings(), -math.inf, ""
    runner._plugin = SimpleNamespace(problem="", changed_at=-math.inf)
    return runner


def test_a_failed_update_makes_the_agent_unready_until_one_succeeds():
    runner = long_running()
    runner._update = lambda: 1 / 0
    runner._refresh_inventory()
    assert "ZeroDivisionError" in runner.problem
    runner._update = lambda: None
    runner._refresh_inventory()
    assert not runner.problem


@pytest.mark.parametrize("late", ["_tickets", "_dra", "_gpu_count"])
def test_the_wait_for_another_plugin_begins_when_a_slow_kubelet_comes(late):
    runner = long_running()
    runner._agent = SimpleNamespace(configuration=SimpleNamespace(has_dra=True))
    runner._tickets = runner._dra = runner._gpu_count = SimpleNamespace(problem="")
    runner._serves_claims = True
    setattr(runner, late, SimpleNamespace(problem="not yet"))

    runner._plugin.changed_at = time.monotonic()
    assert runner.problem == "not yet"
    runner._plugin.changed_at -= 5
    assert not runner.problem

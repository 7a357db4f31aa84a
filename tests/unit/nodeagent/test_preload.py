import subprocess
import sys

import pytest

from nodeagent.host.limiter_files import built_library
from nodeagent.host.preload_files import MODULE


def test_a_default_yields_to_any_value_of_the_containers_own():
    defaults = {f"GPUSLICE_DEFAULT_{name}": "ours" for name in ("A", "AB", "EMPTY", "B")}
    given = defaults | {"AB": "own", "EMPTY": "", "LD_PRELOAD": str(built_library(MODULE))}
    call = "import os; print([os.environ[name] for name in ('A', 'AB', 'EMPTY', 'B')])"
    seen = subprocess.check_output([sys.executable, "-c", call], env=given, text=True)
    assert seen == "['ours', 'own', '', 'ours']\n"


@pytest.mark.parametrize("state", ["", "{", '{"bundle": "', '{"bundle": "FOLDER"}'])
@pytest.mark.parametrize("config", ["", '{"root": {"path": "."}}'])
def test_the_hook_fails_no_container_and_changes_no_list_that_is_not_covered(
    tmp_path, state, config
):
    (tmp_path / "config.json").write_text(config)
    (tmp_path / "etc").mkdir()
    (listing := tmp_path / "etc/ld.so.preload").write_text("own.so")
    state = state.replace("FOLDER", str(tmp_path))
    subprocess.run(built_library(MODULE), input=state, text=True, check=True)
    assert listing.read_text() == "own.so"

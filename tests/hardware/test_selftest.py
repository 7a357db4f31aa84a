"""The checks of gpuslice selftest, with processes for pods and nvidia-smi for the agent."""

import json
import sys
import time

import pytest

from gpuslice_cli.selftest import probe
from gpuslice_cli.selftest.checks import SHARES, Observed, Report, judge

WORKING_SECONDS = 10


@pytest.mark.deadline(40)
def test_every_check_passes(smi, container, tmp_path):
    (stop := tmp_path / "stop").touch()
    files = [tmp_path / f"report-{share.cores}" for share in SHARES]
    programs, measured = [], []
    for share, file in zip(SHARES, files, strict=True):
        before = int(smi("memory.used")[0][0])
        arguments = map(str, ("nvidia", *share, stop, file))
        programs.append(container(*share).start(sys.executable, probe.__file__, *arguments))
        # It says when it holds its memory, or ends with the cause in its report.
        programs[-1].process.stdout.readline()
        measured.append(int(smi("memory.used")[0][0]) - before)
    time.sleep(WORKING_SECONDS)
    stop.write_text("now")
    for program in programs:
        program.finish()
    reports = (Report(**json.loads(file.read_text())) for file in files)
    checks = judge(list(map(Observed, SHARES, reports, measured)))
    for each in checks:
        print(f"{each.check} {each.outcome}: {each.detail}")
    assert [each.outcome for each in checks] == ["passed"] * 8

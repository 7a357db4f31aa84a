"""gpuslice doctor"""

import contextlib
from collections import Counter
from typing import Annotated

import typer
from rich.text import Text

from gpuslice.gpus.selftest import LastTest
from gpuslice.kube.client import Api, ApiError
from gpuslice.objects.words import counted, first_few
from gpuslice_cli import kubectl
from gpuslice_cli.doctor.examination import examine
from gpuslice_cli.doctor.findings import FIXES, Finding
from gpuslice_cli.selftest.results import last_results
from gpuslice_cli.tables import remark
from gpuslice_cli.terminal import console, indented, printable


def _check(text: str) -> str:
    if (check := text.strip().lower()) not in FIXES:
        raise typer.BadParameter(f"{text!r} is none of {', '.join(FIXES)}")
    return check


def doctor(
    ignore: Annotated[
        list[str] | None,
        typer.Option(parser=_check, metavar="CHECK", help="A kind of finding; repeatable."),
    ] = None,
    namespace: Annotated[
        str | None, typer.Option("--namespace", "-n", help="Judge only its pods. Default: all.")
    ] = None,
    all_namespaces: kubectl.AllNamespaces = False,
    output: kubectl.Output = kubectl.Format.TEXT,
    kubeconfig: kubectl.Kubeconfig = None,
    context: kubectl.Context = None,
) -> None:
    """Check a cluster, and say how to fix what is wrong. Changes nothing; exits 1 on a finding."""

    async def check(api: Api, current: str) -> int:
        found = await examine(api, namespace or current, bool(namespace) and not all_namespaces)
        findings = [each for each in found if each.check not in (ignore or ())]
        selftests = {}
        # The findings say so if the nodes cannot be read.
        with contextlib.suppress(ApiError):
            last = await last_results(api)
            selftests = {node: LastTest.of(results).outcome for node, results in last.items()}
        if output is kubectl.Format.JSON:
            kubectl.print_json({"findings": findings, "selftests": selftests})
        else:
            _show(findings, selftests)
        return 1 if findings else 0

    kubectl.with_cluster(kubeconfig, context, check)


def _show(findings: list[Finding], selftests: dict[str, str]) -> None:
    out = console()
    for each in findings:
        where = first_few(each.subjects)
        out.print(Text.assemble(("✗ ", "red"), (printable(each.check), "bold")))
        for text, style in ((each.problem, ""), (where, "dim"), (f"Fix: {each.fix}", "green")):
            if text:
                out.print(indented(text, out.width), style=style, soft_wrap=True)
        out.print()
    if findings:
        out.print(counted(len(findings), "finding"))
    else:
        out.print(Text.assemble(("✓ ", "green"), "Nothing is wrong"))
    if counts := sorted(Counter(selftests.values()).items()):
        told = (f"{outcome} on {counted(count, 'node')}" for outcome, count in counts)
        remark(f"gpuslice selftest: {', '.join(told)}")

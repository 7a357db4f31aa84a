"""A user can find each message on the troubleshooting page, because it is still worded that way."""

import ast
import re

from gpuslice.gpus.request import ContainerRequest, Request, Selector
from gpuslice.objects.units import Memory
from gpuslice.requests.reasons import Shortfalls
from tests.docs.markdown import ANY_TEXT, ROOT, files, nodes, pattern, tree

PACKAGES = "gpuslice", "extender", "nodeagent", "gpuslice_cli"
FROM_KUBERNETES = {
    "failed calling webhook",
    "FailedPrepareDynamicResources",
    "Insufficient gpuslice.io/share",
    "Insufficient nvidia.com/gpu",
    "UnexpectedAdmissionError",
}


def quoted():
    rows = nodes(tree(ROOT / "docs/reference/troubleshooting.md"), "tr")
    return {code.content for row in rows for code in nodes(row.children[0], "code_inline")}


def strings_in(node):
    """Without docstrings, and with … for each value in an f-string."""
    match node:
        case ast.Expr(value=ast.Constant()):
            pass
        case ast.Constant(value=str(text)):
            yield text
        case ast.JoinedStr(values=parts):
            yield "".join(p.value if isinstance(p, ast.Constant) else ANY_TEXT for p in parts)
        case _:
            for child in ast.iter_child_nodes(node):
                yield from strings_in(child)


def messages():
    for package in PACKAGES:
        for file in files(".py", under=ROOT / package):
            yield from strings_in(ast.parse(file.read_text()))
        for file in files(".c", under=ROOT / package):
            yield from re.findall(r'fputs\("(.*)"', file.read_text())
    # The reasons for a pending pod are put together from single words.
    for gpus in (1, 2):
        container = ContainerRequest("app", gpus, Memory(4000), selector=Selector(models=("t4",)))
        yield from vars(Shortfalls(Request((container,), ()), container)).values()


def test_each_quoted_message_is_in_the_source():
    source, on_the_page = "\n".join(messages()), quoted()
    assert on_the_page > FROM_KUBERNETES
    assert {m for m in on_the_page - FROM_KUBERNETES if not pattern(m).search(source)} == set()

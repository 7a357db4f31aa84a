"""The tutorial and the tasks with whole manifests work as written, without a real GPU."""

import pytest

from tests.docs.markdown import ROOT, nodes, tree
from tests.docs.reader import Reader, steps_by_section
from tests.running import run

_TASKS = "serving", "training", "notebooks", "rolling-updates", "teams"
_PAGES = ROOT / "docs/tutorial.md", *(ROOT / f"docs/tasks/{name}.md" for name in _TASKS)
SECTIONS = [
    pytest.param(page, steps, id=f"{page.stem}: {title}")
    for page in _PAGES
    for title, steps in steps_by_section(page).items()
    # That section has only a part of a manifest.
    if title != "Surviving evictions"
]


@pytest.mark.parametrize(("page", "steps"), SECTIONS)
async def test_a_reader_gets_what_the_section_promises(demo, page, steps, tmp_path):
    reader = Reader(demo, page, tmp_path)
    try:
        await reader.follow(steps)
    finally:
        await reader.clean_up()


@pytest.mark.parametrize("task", ["gangs", "quotas"])
async def test_the_cluster_accepts_the_manifests_of_a_task(demo, task):
    blocks = nodes(tree(ROOT / f"docs/tasks/{task}.md"), "fence")
    manifests = "---\n".join(b.content for b in blocks if b.content.startswith("apiVersion"))
    command = "kubectl", "apply", "--dry-run=server", "--warnings-as-errors", "-f-"
    await run(*command, stdin=manifests, environment=demo.environment)

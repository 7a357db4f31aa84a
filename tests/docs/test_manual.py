"""The manual stays short, its generated pages are current, and it names all that is released."""

import re
import shlex

import pytest

from gpuslice.objects import names
from tests.docs import generate
from tests.docs.markdown import GENERATED, ROOT, files, name_of, nodes, text_of, tree, words_by_hand
from tests.released.facts import FROZEN

MOST_WORDS = 23_000
# About two screens.
MOST_WORDS_IN_A_TASK = 550
MOST_WORDS_BEFORE_AN_EXAMPLE = 70

MANUAL = files(".md", under=ROOT / "docs")


@pytest.fixture(scope="module")
def manual():
    return "\n".join(page.read_text() for page in MANUAL)


def test_the_manual_is_short():
    assert sum(words_by_hand().values()) <= MOST_WORDS


@pytest.mark.parametrize("page", files(".md", under=ROOT / "docs/tasks"), ids=name_of)
def test_a_task_is_short_and_leads_with_an_example(page):
    introduction, fence, _ = page.read_text().partition("```")
    assert fence
    assert len(introduction.split()) <= MOST_WORDS_BEFORE_AN_EXAMPLE
    assert words_by_hand()[name_of(page)] <= MOST_WORDS_IN_A_TASK


def test_each_gpuslice_command_in_an_example_is_understood():
    commands = generate.command_of("gpuslice").commands
    blocks = (b.content for page in MANUAL for b in nodes(tree(page), "fence") if b.info == "sh")
    lines = re.findall(r"^gpuslice ([^>\n]*)", "".join(blocks), re.MULTILINE)
    assert lines
    for line in lines:
        name, *arguments = shlex.split(line, comments=True)
        commands[name].make_context(name, arguments)


def test_the_generated_pages_are_current():
    written = {page: text for page in MANUAL if GENERATED in (text := page.read_text())}
    assert written == generate.pages(), "run make docs"


@pytest.mark.parametrize("page", [p for p in MANUAL if GENERATED in p.read_text()], ids=name_of)
def test_each_generated_row_has_a_description(page):
    rows = nodes(tree(page), "tr")
    assert [text_of(row.children[0]) for row in rows if not text_of(row.children[-1])] == []


def test_each_annotation_is_in_the_manual(manual):
    texts = [value for value in vars(names).values() if isinstance(value, str)]
    keys = [text for text in texts if re.search(r"gpuslice\.io/.", text)]
    missing = [key for key in keys if f"`{key}`" not in manual]
    assert missing == [], "describe each in names.py, with a comment that begins with #:"


def test_each_released_metric_and_route_is_in_the_manual(manual):
    records = *FROZEN.glob("*/metrics.txt"), *FROZEN.glob("*/routes.txt")
    released = "".join(record.read_text() for record in records)
    metrics = re.findall(r"^\w+ ((?:gpuslice|hami)_\w+):", released, re.MULTILINE)
    routes = re.findall(r"[A-Z]+:(/[\w-]+)\s", released)
    assert metrics
    assert routes
    assert {name for name in metrics + routes if name not in manual} == set()

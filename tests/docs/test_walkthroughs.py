"""The tutorial, the recipes and the teams' example work as written, without a real GPU."""

import pytest

from tests.docs.markdown import ROOT
from tests.docs.reader import Reader, steps_by_section

SECTIONS = [
    pytest.param(page, steps, id=f"{page.stem}: {title}")
    for page in (ROOT / "docs/tutorial.md", ROOT / "docs/recipes.md", ROOT / "docs/teams.md")
    for title, steps in steps_by_section(page).items()
    if page.stem != "teams" or title.startswith("An example")
]


@pytest.mark.parametrize(("page", "steps"), SECTIONS)
async def test_a_reader_gets_what_the_section_promises(demo, page, steps, tmp_path):
    reader = Reader(demo, page, tmp_path)
    try:
        await reader.follow(steps)
    finally:
        await reader.clean_up()

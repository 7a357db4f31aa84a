"""What the manual points at exists: pages, headings, files and make targets."""

import re
from urllib.parse import unquote, urlsplit

import pytest

from tests.docs.markdown import PAGES, ROOT, anchors, files, links, name_of, nodes, text_of, tree

# A test cannot count on the network, so open a link yourself before you add it here.
EXTERNAL = {
    "https://docs.nvidia.com/datacenter/tesla/mig-user-guide/supported-gpus.html",
    "https://github.com/alibaba/clusterdata",
    "https://github.com/hkust-adsl/kubernetes-scheduler-simulator",
    "https://github.com/NVIDIA/KAI-Scheduler",
    "https://github.com/Project-HAMi/HAMi",
}
_FOLDERS = r"\.ci|\.github|benchmarks|contributing|deploy|docs|extender|gpuslice|gpuslice_cli"
_FOLDERS += "|nodeagent|tests"
_PATH = re.compile(rf"(?<![\w./-])(?:{_FOLDERS})/[\w./-]*\w")

each_page = pytest.mark.parametrize("page", PAGES, ids=name_of)


def code_in(page):
    return "\n".join(each.content for each in nodes(tree(page), "code_inline", "fence"))


def is_alive(page, link):
    address = urlsplit(link)
    if address.scheme:
        return link in EXTERNAL
    target = (page.parent / unquote(address.path)).resolve() if address.path else page
    if not (target.exists() and target.is_relative_to(ROOT.resolve())):
        return False
    return not address.fragment or (target.suffix == ".md" and address.fragment in anchors(target))


@each_page
def test_no_link_is_dead(page):
    assert [link for link in links(page) if not is_alive(page, link)] == []
    # What is left of a link that Markdown did not recognise.
    prose = (each.content for each in nodes(tree(page), "text"))
    assert [text for text in prose if re.search(r"\][(\[]", text)] == []


@each_page
def test_each_path_exists(page):
    code = code_in(page)
    modules = re.findall(r"\b(benchmarks|tests)\.(\w+)", code)
    named = _PATH.findall(code) + [f"{package}/{module}*" for package, module in modules]
    # NAME and VERSION stand for any name.
    patterns = [re.sub(r"\b[A-Z]{2,}\b", "*", path) for path in named]
    assert [each for each in patterns if not any(ROOT.glob(each))] == []


@each_page
def test_each_make_target_exists(page):
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    named = re.findall(r"^make ([\w-]+)", code_in(page), re.MULTILINE)
    assert set(named) - set(targets) == set()


def test_each_page_that_the_source_names_exists():
    text = "".join(file.read_text() for file in files(".py", ".yaml", ".txt", ".toml", ".tpl"))
    named = set(re.findall(r"(?<![\w/])(?:docs|contributing)/[\w/-]+\.md", text))
    assert "docs/tasks/install.md" in named
    assert {path for path in named if not (ROOT / path).exists()} == set()


def test_the_readme_leads_to_every_page():
    readme = ROOT / "README.md"
    (table,) = (t for t in nodes(tree(readme), "table") if text_of(t).startswith("Page"))
    introduced = nodes(table.previous_sibling, "link") + nodes(table, "link")
    listed = {ROOT / each.attrs["href"] for each in introduced}
    install = ROOT / "docs/tasks/install.md"
    platforms = {install.parent / link for link in links(install) if link.startswith("platforms/")}
    assert set(files(".md", under=ROOT / "docs")) - listed - platforms == set()

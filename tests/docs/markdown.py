"""The repository's Markdown files, read as GitHub reads them."""

import functools
import os
import re
from collections import Counter
from pathlib import Path

from markdown_it import MarkdownIt
from markdown_it.tree import SyntaxTreeNode

ROOT = Path(__file__).parents[2]
ANY_TEXT = "…"
GENERATED = "<!-- `make docs` writes this page from the code. Do not edit it. -->"


def files(*suffixes, under=ROOT):
    """Without what a build or a tool has left in the checkout."""
    found = []
    for folder, inner, names in os.walk(under):
        inner[:] = [name for name in inner if not re.fullmatch(r"\.(?!github$).*|build|dist", name)]
        found += [Path(folder, name) for name in names if name.endswith(suffixes)]
    return sorted(found)


PAGES = files(".md")


def name_of(path):
    return str(path.relative_to(ROOT))


def words_by_hand():
    """Counts the manual's pages as `wc -w` does, so examples count too."""
    manual = ROOT / "README.md", *files(".md", under=ROOT / "docs")
    texts = {name_of(page): page.read_text() for page in manual}
    return {name: len(text.split()) for name, text in texts.items() if GENERATED not in text}


@functools.cache
def tree(page):
    return SyntaxTreeNode(MarkdownIt("commonmark").enable("table").parse(page.read_text()))


def nodes(within, *types):
    return [node for node in within.walk() if node.type in types]


def text_of(node):
    words = nodes(node, "text", "code_inline", "softbreak")
    return "".join(" " if each.type == "softbreak" else each.content for each in words)


def anchors(page):
    seen, found = Counter(), set()
    for heading in nodes(tree(page), "heading"):
        slug = re.sub(r"[^\w -]", "", text_of(heading).lower()).replace(" ", "-")
        found.add(f"{slug}-{seen[slug]}" if seen[slug] else slug)
        seen[slug] += 1
    return found


def links(page):
    return [
        each.attrs.get("href", each.attrs.get("src")) for each in nodes(tree(page), "link", "image")
    ]


def pattern(excerpt):
    """Matches the excerpt on one line, with any text for each … and any width for each space."""
    parts = (r" +".join(map(re.escape, part.split())) for part in excerpt.split(ANY_TEXT))
    return re.compile(".*".join(parts))

"""Every relative link in the manual leads to a file, and to a heading if it names one."""

import re
from collections import Counter
from pathlib import Path
from urllib.parse import unquote, urlsplit

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[1]
MARKDOWN = MarkdownIt().enable("table")


def links(page):
    for block in MARKDOWN.parse(page.read_text()):
        for token in block.children or []:
            if token.type in ("link_open", "image"):
                yield token.attrs.get("href", token.attrs.get("src"))


def anchors(page):
    """As GitHub names them: a repeated heading gets -1, -2 and so on."""
    blocks = MARKDOWN.parse(page.read_text())
    headings = [blocks[place + 1] for place, block in enumerate(blocks) if block.type == "heading_open"]
    titles = ["".join(token.content for token in heading.children) for heading in headings]
    names = Counter(re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles)
    return {f"{name}-{number}" if number else name for name, count in names.items() for number in range(count)}


def broken(page):
    for link in links(page):
        address = urlsplit(link)
        if not address.scheme:
            target = page.parent / unquote(address.path) if address.path else page
            heading = unquote(address.fragment) if target.suffix == ".md" else ""
            if not target.exists() or (heading and heading not in anchors(target)):
                yield link


def test_every_relative_link_and_anchor_resolves():
    pages = [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), *ROOT.glob("examples/*/*.md")]
    assert len(pages) > 20
    assert [f"{page.relative_to(ROOT)}: {link}" for page in pages for link in broken(page)] == []


def test_a_missing_file_picture_or_heading_is_found(tmp_path):
    (tmp_path / "other.md").write_text("# The `plan's` id\n## Keys\n## Keys\n```\n# A comment\n```\n")
    (tmp_path / "page.md").write_text(
        "# Top\n[a](#top) [b](other.md#the-plans-id) [c](other.md#keys-1) [d](https://example.com/) `[e](code.md)`\n\n"
        "[f](gone.md) ![g](gone.png) [h](#keys) [i](other.md#a-comment) [j](other.md#keys-2)\n"
    )
    wanted = ["gone.md", "gone.png", "#keys", "other.md#a-comment", "other.md#keys-2"]
    assert list(broken(tmp_path / "page.md")) == wanted

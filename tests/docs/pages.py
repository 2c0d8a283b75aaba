"""The manual's pages, as a Markdown parser reads them."""

import re
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PAGES = sorted(
    str(path.relative_to(ROOT)) for path in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
)


def _parse_page(page):
    return MarkdownIt("commonmark").enable("table").parse((ROOT / page).read_text("utf-8"))


def list_code_blocks(page, language):
    """Returns the first line number and the text of each fenced block."""
    fences = (token for token in _parse_page(page) if token.type == "fence")
    return [(fence.map[0] + 2, fence.content) for fence in fences if fence.info == language]


def list_inline_tokens(page, *token_types):
    return [
        part
        for token in _parse_page(page)
        for part in token.children or ()
        if part.type in token_types
    ]


def list_links(page):
    link_tokens = list_inline_tokens(page, "link_open", "image")
    return [link.attrs.get("href") or link.attrs["src"] for link in link_tokens]


def list_anchors(page):
    """Returns the anchors that GitHub generates for the headings."""
    tokens = _parse_page(page)
    titles = (
        tokens[i + 1].content for i, token in enumerate(tokens) if token.type == "heading_open"
    )
    return [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]

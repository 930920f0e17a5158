"""Extraction of code, links and anchors from the Markdown pages."""

import re
from functools import cache
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).resolve().parents[2]
PAGES = sorted(
    path.relative_to(ROOT).as_posix()
    for pattern in ("*.md", "docs/**/*.md", "benchmarks/*.md", "checkpoints/*.md")
    for path in ROOT.glob(pattern)
)


@cache
def _parse_page(page):
    return MarkdownIt("commonmark").enable("table").parse((ROOT / page).read_text("utf-8"))


def _get_inline_tokens(page, *token_types):
    return [child for token in _parse_page(page) for child in token.children or () if child.type in token_types]


def get_code_blocks(page):
    """Return the language and text of each code block. The default language is sh, so that every block is tested."""
    tokens = _parse_page(page)
    return [(token.info or "sh", token.content) for token in tokens if token.type in ("fence", "code_block")]


def get_code_spans(page):
    return [token.content for token in _get_inline_tokens(page, "code_inline")]


def get_links(page):
    return [token.attrs.get("href") or token.attrs["src"] for token in _get_inline_tokens(page, "link_open", "image")]


def get_anchors(page):
    """Return the anchors that GitHub generates from the headings."""
    tokens = _parse_page(page)
    headings = [tokens[index + 1].children for index, token in enumerate(tokens) if token.type == "heading_open"]
    titles = ("".join(token.content for token in heading) for heading in headings)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}

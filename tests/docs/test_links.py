import re
from urllib.parse import unquote, urlsplit

import pytest

from tests.docs.pages import PAGES, ROOT, get_anchors, get_links

SOURCE_PATTERNS = (
    "*.py",
    "*.toml",
    "transmorph/**/*.py",
    "configs/**/*.yaml",
    "benchmarks/**/*.py",
    "examples/**/*.py",
)


def resolve_links(page):
    """Yield the repository-relative path and the anchor of each relative link."""
    for link in map(urlsplit, get_links(page)):
        if not link.scheme:
            path = ((ROOT / page).parent / unquote(link.path)).resolve() if link.path else ROOT / page
            yield path.relative_to(ROOT).as_posix(), unquote(link.fragment)


@pytest.mark.parametrize("page", PAGES)
def test_links_resolve(page):
    assert not [
        (path, anchor)
        for path, anchor in resolve_links(page)
        if not (ROOT / path).exists() or (anchor and anchor not in get_anchors(path))
    ]


def test_readme_links_every_manual_page():
    assert not {page for page in PAGES if page.startswith("docs/")} - {path for path, _ in resolve_links("README.md")}


def test_pages_named_in_source_and_configs_exist():
    references = [
        (path.relative_to(ROOT).as_posix(), page)
        for pattern in SOURCE_PATTERNS
        for path in ROOT.glob(pattern)
        for page in re.findall(r"\bdocs/[\w/-]+\.md", path.read_text("utf-8"))
    ]
    assert references
    assert not [(path, page) for path, page in references if page not in PAGES]

"""Whatever a page points at exists."""

import re
from urllib.parse import urlsplit

import pytest

from . import pages
from .pages import PAGES, ROOT

# Capitals stand for a name of the reader's choosing.
SOURCE_PATH = re.compile(r"(csrc|docs|examples|fastcnn|tests|triton_kernels)/[a-z0-9_/.-]+")


@pytest.mark.parametrize("page", PAGES)
def test_a_page_renders_with_a_title(page):
    assert (ROOT / page).read_text("utf-8").startswith("# ")


@pytest.mark.parametrize("page", PAGES)
def test_links_and_anchors_resolve(page):
    for link in map(urlsplit, pages.list_links(page)):
        if not link.scheme:
            target = (ROOT / page).parent / link.path if link.path else ROOT / page
            assert target.exists(), link.geturl()
            assert not link.fragment or link.fragment in pages.list_anchors(target), link.geturl()


@pytest.mark.parametrize("page", PAGES)
def test_named_source_files_exist(page):
    names = (code.content for code in pages.list_inline_tokens(page, "code_inline"))
    assert not [n for n in names if SOURCE_PATH.fullmatch(n) and not (ROOT / n).exists()]


def test_the_readme_lists_every_page():
    assert set(PAGES) - set(pages.list_links("README.md")) == {"README.md"}

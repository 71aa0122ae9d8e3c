import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
README = ROOT / "README.md"
PAGES = [README, ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def read_without_code_blocks(page):
    return re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)


def list_links(page):
    """Return the (path, anchor) of each relative link in `page`."""
    prose = re.sub(r"`[^`\n]*`", "", read_without_code_blocks(page))
    links = re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", prose)
    return [((page.parent / path).resolve() if path else page, anchor) for path, anchor in links]


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)", read_without_code_blocks(page), flags=re.MULTILINE)
    return [re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_anchors_exist(page):
    for path, anchor in list_links(page):
        assert path.exists()
        assert not anchor or anchor in list_anchors(path), path


def test_readme_links_every_page():
    linked_paths = {path for path, _ in list_links(README)}
    assert {page.resolve() for page in PAGES[1:]} <= linked_paths

"""Links between the pages lead somewhere, and the README leads to every page."""

import re

import pytest

from tests.manual.samples import FENCE, PAGES


def prose(page):
    return FENCE.sub("", page.read_text())


def relative_links(page):
    text = re.sub(r"`[^`\n]*`", "", prose(page))
    return [link for link in re.findall(r"\]\(([^)\s]+)\)", text) if "://" not in link]


def anchors(page):
    headings = re.findall(r"^#+ (.+)", prose(page), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    broken = []
    for link in relative_links(page):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert broken == []


def test_readme_links_to_every_page():
    readme, *pages = PAGES
    linked = {readme.parent / link.partition("#")[0] for link in relative_links(readme)}
    assert [page.name for page in pages if page not in linked] == []

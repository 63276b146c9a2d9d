"""The manual's links lead somewhere, and so do mentions of its pages elsewhere."""

import re

import pytest
from harness import ROOT

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors(page):
    """As GitHub makes them of the headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def resolves(link, source):
    path, _, anchor = link.partition("#")
    target = source.parent / path if path else source
    return target.exists() and (not anchor or anchor in anchors(target))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_links_and_anchors_resolve(page):
    links = re.findall(r"\]\((?!https://)([^)]*)\)", prose(page))
    assert [link for link in links if not resolves(link, page)] == []


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in ROOT.glob("docs/*.md") if f"docs/{page.name}" not in readme] == []


def test_the_pages_that_code_and_notebooks_name_exist():
    patterns = "xlatrain/**/*.py", "tests/**/*.py", "benchmarks/**/*.py", "recipes/*.*", "*/*.ipynb"
    mentions = [
        (path.name, link)
        for pattern in patterns
        for path in ROOT.glob(pattern)
        for link in re.findall(r"docs/[\w-]+\.md(?:#[\w-]+)?", path.read_text())
    ]
    assert mentions
    assert [(name, link) for name, link in mentions if not resolves(link, ROOT / "README.md")] == []

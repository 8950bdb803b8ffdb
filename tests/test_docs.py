"""The docs name files and tests, which move."""

import re
from pathlib import Path

import pytest

PROJECT = Path(__file__).parents[1]
PAGES = [PROJECT / "CONTRIBUTING.md", PROJECT / "docs/architecture.md", PROJECT / "docs/guarantees.md"]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_file_and_folder_that_a_page_names_exists(page):
    named = set(re.findall(r"`((?:\w+/)+(?:\w+\.(?:py|md))?)(?:::\w+)?`", page.read_text()))
    tops = [PROJECT, PROJECT / "src/rota"]
    assert named
    assert [path for path in named if not any((top / path).exists() for top in tops)] == []

import doctest
import re
from pathlib import Path
from textwrap import indent

import pytest
from conftest import ROOT, python

from experiments import tables

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
SOURCE = (ROOT / "gps.py").read_text("utf-8")


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text("utf-8"), re.M | re.S)


def test_the_excerpts_are_in_the_source_in_that_order():
    excerpts = [part for block in blocks("docs/gps.md", "python") for part in block.split("...\n")]
    assert len(excerpts) > 10
    place = 0
    for excerpt in excerpts:
        found = [SOURCE.find("\n" + indent(excerpt, "    " * depth), place) for depth in range(6)]
        assert (place := max(found)) >= 0, excerpt


def test_the_worked_decision():
    failed, tried = doctest.testfile(str(ROOT / "docs/gps.md"), False, encoding="utf-8")
    assert not failed and tried > 10


def test_the_variant_can_be_made_as_written():
    source = SOURCE
    for diff in blocks("docs/variant.md", "diff"):
        before, after = (re.sub(pattern, "", diff) for pattern in (r"(?m)^ |^\+.*\n", r"(?m)^."))
        assert source.count(before) == 1
        source = source.replace(before, after)
    Path("my_gps.py").write_text(source, "utf-8")
    program = "from my_gps import *; print(subsequences([3], 'ab', [1], True, 4, Args())[0][2])"
    assert python("-c", program).stdout.strip() == "0.97"


def rows(text):
    """The cells of Markdown tables, without padding, rules or code marks."""
    lines = [line.replace("`", "") for line in text.splitlines() if re.match(r"\|(?! ?:?-)", line)]
    return "\n".join("|".join(cell.strip() for cell in line.split("|")) for line in lines)


@pytest.mark.parametrize("page", ["README.md", "docs/results.md", "docs/experiments.md"])
def test_the_tables_are_those_of_the_results(page):
    text = (ROOT / page).read_text("utf-8")
    marked = re.findall(r"<!-- ([\w -]+): (.+) -->\n((?:\|.*\n)+)", text)
    assert marked
    for names, title, shown in marked:
        runs = tables.read([ROOT / f"results/{name}.runs.jsonl" for name in names.split()])
        made = next(table for table in tables.tables(runs) if table.title.startswith(title))
        assert rows(shown) == rows(made.render())


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for link in re.findall(r"\]\(([^)#]+)", page.read_text("utf-8")):
        assert (page.parent / link).exists(), link

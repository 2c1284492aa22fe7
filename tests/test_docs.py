import csv
import doctest
import json
import re
from functools import cache
from textwrap import indent

import matplotlib.pyplot as plt
import pytest
import torch
from conftest import ROOT, copy_of, saved, tiny_flags

import gps
from experiments import tables

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
PAGES_OF_RESULTS = ["results", "experiments", "environments", "continuous", "gps-plus", "sequences"]
PAGES_OF_RESULTS += ["exercises", "decoders"]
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


@pytest.mark.parametrize("page", ["gps.md", "agents.md"])
def test_the_worked_examples(page):
    failed, tried = doctest.testfile(str(ROOT / "docs" / page), False, encoding="utf-8")
    assert not failed and tried > 4


def edits(text):
    diffs = re.findall(r"^```diff\n(.*?)^```", text, re.M | re.S)
    return [[re.sub(rf"(?m)^\{sign}.*\n|^.", "", diff) for sign in "+-"] for diff in diffs]


@pytest.mark.parametrize("number", range(1, 6))
def test_an_exercise_changes_what_is_learnt(number):
    section = (ROOT / "docs/exercises.md").read_text("utf-8").split("\n## ")[number]
    actors = []
    for script in gps, copy_of("gps.py", *edits(section)):
        flags = [*tiny_flags("gps"), "--run-dir", f"run{len(actors)}"]
        result = script.train(script.parse_args(flags))
        actors.append(saved(result["args"]["run_dir"])["parts"]["policy"]["actor.mlp.0.weight"])
    assert not torch.equal(*actors)


def test_the_variant_can_be_made_as_written():
    script, pools = copy_of("gps.py", *edits((ROOT / "docs/variant.md").read_text("utf-8"))), []
    play_episode = script.play_episode
    script.play_episode = lambda *given: pools.append(given[2]) or play_episode(*given)
    result = script.train(script.parse_args(tiny_flags("gps")))
    assert result["wrappers"] == ["TransformAction"]
    assert max(tokens.count(4) for tokens in pools[0]) == 5


def rows(text):
    """The cells of Markdown tables, without padding, rules or code marks."""
    lines = [line.replace("`", "") for line in text.splitlines() if re.match(r"\|(?! ?:?-)", line)]
    return "\n".join("|".join(cell.strip() for cell in line.split("|")) for line in lines)


@cache
def tables_of(names):
    paths = [ROOT / f"results/{name}.runs.jsonl" for name in names.split()]
    return tables.tables(tables.read(paths))


@pytest.mark.parametrize("page", ["README.md", *(f"docs/{name}.md" for name in PAGES_OF_RESULTS)])
def test_the_tables_are_those_of_the_results(page):
    text = (ROOT / page).read_text("utf-8")
    marked = re.findall(r"<!-- ([\w -]+): (.+) -->\n((?:\|.*\n)+)", text)
    assert marked
    for names, title, shown in marked:
        made = next(table for table in tables_of(names) if table.title.startswith(title))
        assert rows(shown) == rows(made.render())


def test_the_table_of_skips_is_the_stored_one():
    lines = (ROOT / "results/tabular_table_2.csv").read_text("utf-8").splitlines()
    stored = {(row["max_skip"], row["schedule"]): row for row in csv.DictReader(lines)}
    text = (ROOT / "docs/experiments.md").read_text("utf-8").split("| Longest skip |")[1]
    shown = re.findall(r"^\| (\d+) (.*)", text, re.M)
    assert len(stored) == 48 and shown
    for skip, cells in shown:
        runs = [stored[skip, schedule] for schedule in ("linear", "log", "constant")]
        ours = re.findall(r"([\d.]+) \(", cells)
        assert ours == [run[name] for run in runs for name in ("auc", "decisions")]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!https:)([^)#]+)", page.read_text("utf-8")):
        assert (page.parent / link).exists(), link


def test_the_notebook_runs(monkeypatch):
    pictures, names = [], {}
    plt.switch_backend("agg")
    monkeypatch.setattr(plt, "show", lambda: pictures.append(plt.gcf()) or plt.close())
    with torch.enable_grad():  # the notebook turns it off
        for cell in json.loads((ROOT / "one_decision.ipynb").read_text("utf-8"))["cells"]:
            if cell["cell_type"] == "code":
                exec("".join(cell["source"]), names)
    assert len(pictures) == 6 and len(names["stored"]) == max(1, 3 * len(names["plan"]) - 3)
    assert names["plan"][0] == 3  # the goal lies to the right

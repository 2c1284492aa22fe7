import csv
import doctest
import json
import re
from functools import cache
from textwrap import indent

import matplotlib.pyplot as plt
import pytest
import torch
import user_envs  # noqa: F401
from conftest import ROOT, blocks, columns, copy_of, edits, saved, tiny_flags

import gps
import gps_plus
from experiments import tables

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
PAGES_OF_RESULTS = ["results", "results-other", "gps"]


@pytest.mark.parametrize(
    ("page", "script", "more_than"), [("gps", "gps", 10), ("gps-plus", "gps_plus", 4)]
)
def test_the_excerpts_are_in_the_source_in_that_order(page, script, more_than):
    source = (ROOT / f"{script}.py").read_text("utf-8")
    shown = [block for block in blocks(f"docs/{page}.md", "python") if "import " not in block]
    excerpts = [part for block in shown for part in block.split("...\n")]
    assert len(excerpts) > more_than
    place = 0
    for excerpt in excerpts:
        found = [source.find("\n" + indent(excerpt, "    " * depth), place) for depth in range(6)]
        assert (place := max(found)) >= 0, excerpt


@pytest.mark.parametrize("page", ["gps.md", "runs.md"])
def test_the_worked_examples(page):
    failed, tried = doctest.testfile(str(ROOT / "docs" / page), False, encoding="utf-8")
    assert not failed and tried > 3


@pytest.mark.parametrize("number", range(1, 6))
def test_an_exercise_changes_what_is_learnt(number):
    section = re.split(r"\n\*\*\d\. ", (ROOT / "docs/gps.md").read_text("utf-8"))[number]
    actors = []
    for script in gps, copy_of("gps.py", *edits(section)):
        flags = [*tiny_flags("gps"), "--run-dir", f"run{len(actors)}"]
        result = script.train(script.parse_args(flags))
        actors.append(saved(result["args"]["run_dir"])["parts"]["policy"]["actor.mlp.0.weight"])
    assert not torch.equal(*actors)


def test_the_variant_can_be_made_as_written():
    page = (ROOT / "docs/variant.md").read_text("utf-8").partition("## Give the agent a memory")[0]
    script = copy_of("gps.py", *edits(page))
    whole = ["--no-store-singles", "--no-store-prefixes", "--no-store-suffixes", "--end-e", "1"]
    result = script.train(script.parse_args(tiny_flags("gps", *whole)))
    lengths = (columns("run")[1] != 4).sum(1)
    assert result["wrappers"] == ["TransformAction"]
    assert (lengths < 5).sum() <= 600 / 75 < len(lengths) / 5  # the time limit cuts one an episode


def rows(text):
    """The cells of Markdown tables, without padding, rules or code marks."""
    lines = [line.replace("`", "") for line in text.splitlines() if re.match(r"\|(?! ?:?-)", line)]
    return "\n".join("|".join(cell.strip() for cell in line.split("|")) for line in lines)


@cache
def tables_of(names):
    paths = [ROOT / f"results/{name}.runs.jsonl" for name in names.split()]
    return tables.tables(tables.read_all(paths))


@pytest.mark.parametrize("page", ["README.md", *(f"docs/{name}.md" for name in PAGES_OF_RESULTS)])
def test_the_tables_are_those_of_the_results(page):
    text = (ROOT / page).read_text("utf-8")
    marked = re.findall(r"<!-- ([\w -]+): (.+) -->\n((?:\|.*\n)+)", text)
    assert marked
    for names, title, shown in marked:
        made = next(table for table in tables_of(names) if table.title.startswith(title))
        assert rows(shown) == rows(made.render())


def test_the_tabular_table_is_the_stored_one():
    stored = csv.DictReader((ROOT / "results/tabular_table_1.csv").read_text("utf-8").splitlines())
    shown = re.findall(
        r"(\d\.\d{3}) \(",
        (ROOT / "docs/results-other.md").read_text("utf-8").split("## Tabular")[1],
    )
    assert shown == [row["auc"] for row in stored]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)", page.read_text("utf-8")):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_the_notebook_runs(monkeypatch):
    pictures, names = [], {}
    plt.switch_backend("agg")
    monkeypatch.setattr(plt, "show", lambda: pictures.append(plt.gcf()) or plt.close())
    with torch.enable_grad():  # the notebook turns it off
        for cell in json.loads((ROOT / "one_decision.ipynb").read_text("utf-8"))["cells"]:
            if cell["cell_type"] == "code":
                exec("".join(cell["source"]), names)
    assert len(pictures) == 6
    assert names["plan"][0] == 3  # the goal lies to the right


def test_the_plans_on_the_road_are_long_only_where_it_is_calm():
    count = blocks("docs/gps-plus.md", "python")[-1]
    flags = "--env-id Road-v0 --total-timesteps 10000 --exploration-steps 3000 --no-cuda"
    flags += " --val-frequency 2000 --val-size 5 --test-size 20 --run-dir runs/road"
    gps_plus.train(gps_plus.parse_args(flags.split()))
    exec(count, names := {})
    calm, windy = (sum(each) / len(each) for each in names["lengths"].values())
    assert calm > 1.5 * windy and windy < 1.3

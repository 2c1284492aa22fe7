import json
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest

from maze_env import Maze, UserError
from mazes.maps import read_map
from mazes.scenarios import read_scenario

WALLS = [[1, 1, 1, 1], [1, 0, 0, 1], [0, 0, 1, 0]]


def joined(separator, cell="{}"):
    return "".join(separator.join(cell.format(x) for x in row) + "\n" for row in WALLS)


FORMS = {
    "drawn": "####\n#..#\n..#.\n",
    "markers": "####\n#SG#\nOe#.\n",
    "spaces": "####\n#  #\n  # \n",
    "digits": joined(""),
    "spaced": joined(" "),
    "commas": joined(","),
    "commas and spaces": joined(", "),
    "semicolons": joined(";"),
    "tabs": joined("\t"),
    "quoted": joined(",", '"{}"'),
    "savetxt": joined(" ", "{:.18e}"),
    "pandas": ",0,1,2,3\n0,1,1,1,1\n1,1,0,0,1\n2,0,0,1,0\n",
    "pandas without index": "0,1,2,3\n" + joined(","),
    "moving ai": "type octile\nheight 3\nwidth 4\nmap\n@OTW\n@.G@\nS.@.\n",
    "no type": "Height 3\nWidth 4\nMap\n@@@@\n@..@\n..@.\n",
    "json": json.dumps(WALLS, indent=1) + "\n",
    "spaced drawing": "# # # #\n# . . #\n. . # .\n",
    "indented": "    ####\n    #..#\n    ..#.\n",
    "drawing in a sheet": "#,#,#,#\n#,.,.,#\n.,.,#,.\n",
    "booleans": joined(",").replace("1", "True").replace("0", "FALSE"),
    "json booleans": json.dumps(np.array(WALLS, bool).tolist()) + "\n",
    "decimal commas": joined(";", "{},0"),
    "other keys": json.dumps({"id": None, "ok": True, "Maze": WALLS}) + "\n",
    "two marks": "####\n#b.#\n.a#.\n",
    "marks among numbers": "1,1,1,1\n1,F,0,1\n0,S,1,0\n",
    "marks in a list": '[[1, 1, 1, 1], [1, "g", 0, 1], [0, "r", 1, 0]]\n',
    "appendix g": "{\n'maze': [\n'1111', # top\n'1001',\n'0010']}\n",
}
SAVED = {
    "clean": lambda text: text,
    "windows": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "blank lines": lambda text: "\n" + text.replace("\n", "\n\n"),
    "in a fence": lambda text: f"```text\n{text}```\n",
    "no final newline": lambda text: text[:-1],
    "trailing spaces": lambda text: text.replace("\n", "  \n"),
}


def read(text, *wall_symbols):
    Path("map").write_bytes(text.encode())
    return read_map("map", *wall_symbols).walls.astype(int).tolist()


@pytest.mark.parametrize("saving", SAVED)
@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_walls(form, saving):
    is_ambiguous = (form, saving) == ("spaces", "trailing spaces")  # they may be open cells
    with pytest.raises(UserError, match="row ends") if is_ambiguous else nullcontext():
        assert read(SAVED[saving](FORMS[form])) == WALLS


@pytest.mark.parametrize(
    ("form", "mark"), [("commas", ","), ("semicolons", ";"), ("tabs", "\t"), ("pandas", ",")]
)
def test_separator_at_the_end_of_every_row(form, mark):
    assert read(FORMS[form].replace("\n", mark + "\n")) == WALLS


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("####\n#.#\n####", "line 2: 3 cells, where most rows have 4"),
        ("####\n#...#\n####", "line 2: 5 cells"),
        ("####\n#.?#\n####", "line 2: '\\?' is not a cell"),
        ("My maze\n####\n#..#\n####", "line 1: .* title"),
        ("Maze\n1,1\n0,0\n1,1", "line 1: .* title"),
        ("1,1,1\n1,,1\n1,1,1", "line 2: an empty cell"),
        ("1,1,1\n1,0,\n1,1,1", "line 2: an empty cell"),
        ("1 1\n1 2", "line 2: '2' is not a cell"),
        ("height 3\nwidth 2\nmap\n..\n..", "line 1: 'height 3', but the grid's height is 2"),
        ("[[1, 0], [1]", "line 1: not valid JSON"),
        ('{"walls": []}', "line 1: expected a list of rows"),
        ("[[1, 0], [1, 0], [1]]", "row 3: 1 cells"),
        ("\n", "line 1: the file is empty"),
        ("Level 1\n\n#######\n#.....#\n#######", "line 1: .* title"),
        ("WWWW\nW  W\nWWWW", "line 1: 'W' is not a cell; the symbols are 'W' ' '.*--wall-symbols"),
        ("+-+-+\n|   |\n+-+-+", "line 1: the walls are drawn between the cells"),
        ("####\n#\n#  #\n####", "line 2: 1 cells.*editors trim spaces"),
        ("0\n" * 1030, "line 1: .*limit of 1024x1024"),
        ("0 " * 1030, "line 1: .*limit of 1024x1024"),
        ("." * 1025, "line 1: .*limit of 1024x1024"),
    ],
)
def test_faults_name_the_file_the_line_and_the_cause(text, message):
    with pytest.raises(UserError, match=f"^map, {message}"):
        read(text)


@pytest.mark.parametrize(
    ("text", "symbols"),
    [
        ("0 0 0 0\n0 1 1 0\n1 1 0 1", "0"),
        ("xxxx\nx--x\n--x-", "X"),
        ("%%@@\n%P.%\n..@.", "%@"),
        ("255,255,255,255\n255,2,5,255\n0,0,255,0", "255"),
        ("x x x x\nx o o x\no o x o", "x"),
    ],
)
def test_wall_symbols_settle_it(text, symbols):
    assert read(text, symbols) == WALLS
    assert Maze("map", wall_symbols=symbols).walls.tolist() == WALLS
    with pytest.raises(UserError, match="none of --wall-symbols"):
        read(text, "?")


@pytest.mark.parametrize(
    ("text", "shape", "doubt"),
    [
        ("000\n010\n000", (3, 3), "--wall-symbols 0"),
        ("0,1\n1,0\n0,0", (3, 2), "may be a header"),
        ("\n####\n#  #\n####", (3, 4), ""),
        ("\n# ##\n#  #\n####", (3, 4), "blank rows"),
        ("####\n#  #\n####", (3, 4), ""),
        ("\n####\n#..#\n####", (3, 4), ""),
        ("  #####\n  #   #\n  #####", (3, 5), ""),
        ("###\n   \n###", (3, 3), ""),
        ("### \n    \n### ", (3, 3), "row ends"),
    ],
)
def test_a_doubtful_reading_must_be_confirmed(text, shape, doubt):
    with pytest.raises(UserError, match=doubt) if doubt else nullcontext():
        assert np.shape(read(text)) == shape
    assert read_map("map", "#1").walls.shape == shape


@pytest.mark.parametrize("form", ["two marks", "marks among numbers", "marks in a list"])
def test_marks_are_a_task_outside_the_splits(form):
    read(FORMS[form])
    assert Maze("map").marked == ((2, 1), (1, 1)) and Maze("map").splits == Maze(WALLS).splits


def test_arrays_are_read_and_never_unpickled():
    for kind in bool, float, np.uint8:
        np.save("map.npy", np.array(WALLS, kind))
        assert read_map("map.npy").walls.tolist() == WALLS
    np.save("map.npy", np.array(WALLS, object))
    with pytest.raises(UserError, match="Python objects"):
        read_map("map.npy")


def test_a_file_past_the_limit_is_not_parsed(monkeypatch):
    monkeypatch.delattr(json, "loads")
    with pytest.raises(UserError, match="limit of 1024x1024"):
        read("[" + ("[" + "0," * 1100 + "],") * 1100 + "]")
    with open("map", "wb") as file:
        file.truncate(10**8)
    with pytest.raises(UserError, match="over 32 MB"):
        read_map("map")


def test_an_image_is_not_a_map():
    Path("map.png").write_bytes(b"\x89PNG\r\n\x1a\n")
    with pytest.raises(UserError, match="map.png is not UTF-8 text"):
        read_map("map.png")


def scenario(*tasks, separator="\t", size=(4, 3)):
    lines = [separator.join(map(str, [0, "my.map", *size, *task, 1.41])) for task in tasks]
    Path("a.scen").write_text("\n".join(["version 1", *lines]))
    return "a.scen"


@pytest.mark.parametrize("separator", ["\t", " ", ",", ";"])
def test_scenario_has_columns_first_and_is_measured_again(separator):
    tasks = [(0, 2, 2, 1), (1, 1, 2, 1), (1, 1, 0, 2), (1, 1, 0, 2), (1, 1, 3, 2), (1, 1, 1, 1)]
    maze = Maze(WALLS, tasks=scenario(*tasks, separator=separator))
    found = sorted(task for split in maze.splits.values() for task in split)
    assert found == [((1, 1), (1, 2), 1), ((1, 1), (2, 0), 2), ((2, 0), (1, 2), 3)]
    assert "3 of the 6 tasks" in str(maze)


def test_scenario_of_another_map():
    with pytest.raises(UserError, match="line 2: a task for a 9x8 map"):
        read_scenario(scenario((1, 1, 2, 1), size=(8, 9)), np.array(WALLS))
    with pytest.raises(UserError, match="line 2: x = 0, y = 1 is not an open cell"):
        read_scenario(scenario((0, 1, 2, 1)), np.array(WALLS))

"""A table of text, printed as Markdown, CSV or LaTeX."""

import csv
import io
import re
import unicodedata
from typing import Literal, NamedTuple

Style = Literal["markdown", "csv", "latex"]

_LATEX = str.maketrans(
    {character: "\\" + character for character in "&%$#_{}"}
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "[": "{[}",  # after a row's \\, a bare [ or * would be read as its argument
        "*": "{*}",
        "±": r"$\pm$",
        "−": "$-$",
        '"': "{'}{'}",
        "²": "$^2$",
        "–": "--",
    }
)


class Bold(str):
    """A cell that stands out, where the style can show that."""


class Table(NamedTuple):
    title: str
    header: list[str]
    rows: list[list[str]]

    def render(self, style: Style = "markdown") -> str:
        title, rows = " ".join(self.title.split()), [self.header, *self.rows]
        lines = [[type(cell)(" ".join(cell.split())) for cell in row] for row in rows]
        return {"markdown": _markdown, "csv": _csv, "latex": _latex}[style](title, lines)


def _markdown(title: str, lines: list[list[str]]) -> str:
    def escape(text: str) -> str:  # an underscore inside a word means nothing to Markdown
        plain = re.sub(r"[\\|*`<~$&]|\](?=[(\[])|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", text)
        return f"**{plain}**" if isinstance(text, Bold) else plain

    lines = [[escape(cell) for cell in line] for line in lines]
    widths = [max(3, *map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    rows = ["| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines]
    return "\n".join([f"### {escape(title)}", "", *rows, ""])


def _csv(title: str, lines: list[list[str]]) -> str:
    def escape(text: str) -> str:  # a spreadsheet would run it as a formula
        is_number = re.fullmatch(r"-[\d.]+( ± [\d.]+| \[[-\d., ]+\])?", text)
        return "'" + text if text.startswith(("=", "+", "-", "@")) and not is_number else text

    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(map(escape, row) for row in [[title], *lines])
    return text.getvalue()


def _latex_character(character: str) -> str:
    """pdflatex reads accented Latin letters as they are, and Greek ones only as formulas."""
    words = unicodedata.name(character, "").split()
    if words[:3] == ["GREEK", "SMALL", "LETTER"] and len(words) == 4 and words[3] != "OMICRON":
        return "$\\" + words[3].lower().replace("lamda", "lambda") + "$"
    if (
        character.isascii()
        or unicodedata.normalize("NFD", character)[0].isascii()
        or character in "ßø"
    ):
        return character
    return f"(U+{ord(character):04X})"


def _latex(title: str, lines: list[list[str]]) -> str:
    def escape(text: str) -> str:
        plain = "".join(map(_latex_character, text.translate(_LATEX)))
        plain = re.sub(r"(?<![^ }])-(?=\d)", "$-$", plain)
        return rf"\textbf{{{plain}}}" if isinstance(text, Bold) else plain

    header, *rows = [" & ".join(map(escape, line)) + r" \\" for line in lines]
    label = "-".join(
        re.findall(r"[a-z0-9]+", re.split("[:;]", title.lower().replace("'", ""))[0])[:6]
    )
    return "\n".join(
        [
            r"\begin{table}  % needs \usepackage{booktabs}",
            r"\centering",
            rf"\caption{{{escape(title)}}}",
            rf"\label{{tab:{label}}}",
            r"\begin{tabular}{" + "l" * len(lines[0]) + "}",
            r"\toprule",
            header,
            r"\midrule",
            *rows,
            r"\bottomrule",
            r"\end{tabular}",
            r"\end{table}",
            "",
        ]
    )

"""A table of text, printed as Markdown, CSV or LaTeX."""

import csv
import io
import re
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
        "χ": r"$\chi$",
        "ε": r"$\epsilon$",
        "²": "$^2$",
        "–": "--",
    }
)


class Table(NamedTuple):
    title: str
    header: list[str]
    rows: list[list[str]]

    def render(self, style: Style = "markdown") -> str:
        lines = [[" ".join(cell.split()) for cell in row] for row in [self.header, *self.rows]]
        return {"markdown": _markdown, "csv": _csv, "latex": _latex}[style](self.title, lines)


def _markdown(title: str, lines: list[list[str]]) -> str:
    def escape(text: str) -> str:  # an underscore inside a word means nothing to Markdown
        return re.sub(r"[\\|*`<\[\]~$&]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", text)

    lines = [[escape(cell) for cell in line] for line in lines]
    widths = [max(3, *map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    rows = ["| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines]
    return "\n".join([f"### {escape(title)}", "", *rows, ""])


def _csv(title: str, lines: list[list[str]]) -> str:
    def escape(text: str) -> str:  # a spreadsheet would run it as a formula
        return "'" + text if text.startswith(("=", "+", "-", "@")) else text

    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(map(escape, row) for row in [[title], *lines])
    return text.getvalue()


def _latex(title: str, lines: list[list[str]]) -> str:
    header, *rows = [" & ".join(c.translate(_LATEX) for c in line) + r" \\" for line in lines]
    begin = r"\begin{tabular}{" + "l" * len(lines[0]) + "}"
    caption = r"\caption{" + title.translate(_LATEX) + "}"
    body = [begin, header, r"\hline", *rows, r"\end{tabular}"]
    return "\n".join([r"\begin{table}", caption, *body, r"\end{table}", ""])

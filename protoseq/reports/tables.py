"""A table of text, printed as Markdown, CSV or LaTeX. What a user wrote in it stays text."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from typing import Any, Literal, NamedTuple

Style = Literal["markdown", "csv", "latex"]
# What tabulate leaves to do. A [ or * after a row's \\ would be read as its argument.
_LATEX = {
    "[": "{[}",
    "*": "{*}",
    "|": r"\textbar{}",
    "–": "--",
    "\ue000": r"\textbf{",
    "\ue001": "}",
}


class Bold(str):
    """A cell that stands out, where the style can show that."""


class Table(NamedTuple):
    title: str
    header: list[str]
    rows: list[list[str]]

    @classmethod
    def of(cls, title: str, frame: Any) -> "Table":
        """From a pandas DataFrame of text, whose index is left out."""
        return cls(title, list(frame.columns), frame.to_numpy().tolist())

    def render(self, style: Style = "markdown") -> str:
        title, rows = " ".join(self.title.split()), [self.header, *self.rows]
        lines = [[type(cell)(" ".join(cell.split())) for cell in row] for row in rows]
        if style == "csv":
            return as_csv([[title], *lines])
        return _markdown(title, lines) if style == "markdown" else _latex(title, lines)


def as_csv(rows: Iterable[Sequence[Any]]) -> str:
    def escape(cell: Any) -> Any:  # a spreadsheet would run it as a formula
        is_risky = isinstance(cell, str) and cell.startswith(("=", "+", "-", "@"))
        return "'" + cell if is_risky and not re.fullmatch(r"-\d[-\d.e ±,\[\]]*", cell) else cell

    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(map(escape, row) for row in rows)
    return text.getvalue()


def _markdown(title: str, lines: list[list[str]]) -> str:
    from tabulate import tabulate  # late, since every script imports this module

    def escape(text: str) -> str:  # an underscore inside a word means nothing to Markdown
        plain = re.sub(r"[\\|*`<~$&]|\](?=[(\[])|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", text)
        return f"**{plain}**" if isinstance(text, Bold) else plain

    cells = [list(map(escape, line)) for line in lines]
    # Given as a header, the first row would get spaces that our wide tables have no room for.
    rule, header, *rows = tabulate(cells, tablefmt="github", disable_numparse=True).splitlines()
    return "\n".join([f"### {escape(title)}", "", header, rule, *rows, ""])


def _latex(title: str, lines: list[list[str]]) -> str:
    from tabulate import tabulate

    cells = [[f"\ue000{x}\ue001" if isinstance(x, Bold) else x for x in line] for line in lines]
    body = tabulate(cells, "firstrow", "latex_booktabs", disable_numparse=True)
    caption = tabulate([[title]], tablefmt="latex").splitlines()[2].removesuffix(r"\\").strip()
    label = "-".join(
        re.findall(r"[a-z0-9]+", re.split("[:;]", title.lower().replace("'", ""))[0])[:6]
    )
    start = [r"\begin{table}  % needs \usepackage{booktabs}", r"\centering"]
    parts = [*start, rf"\caption{{{caption}}}", rf"\label{{tab:{label}}}", body, "\\end{table}\n"]
    return "\n".join(parts).translate(str.maketrans(_LATEX))  # type: ignore[arg-type]

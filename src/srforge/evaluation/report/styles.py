"""A table as plain text, Markdown or LaTeX. Names stay text in each."""

import re
import textwrap
import unicodedata
from collections.abc import Callable
from dataclasses import dataclass, field

# pdfLaTeX knows Greek letters only as symbols of maths.
_GREEK = {
    letter: unicodedata.name(letter).split()[-1].replace("LAMDA", "LAMBDA")
    for letter in "αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΥΦΨΩ"
}
_LATEX = {
    **{c: f"$\\{name.lower() if c.islower() else name.title()}$" for c, name in _GREEK.items()},
    **dict.fromkeys([*map(chr, range(0x2000, 0x200B)), "\u202f", "\u205f", "\u3000"], "~"),
    **{character: f"\\{character}" for character in "&%$#_{}"},
    **{character: f"{{{character}}}" for character in "[]*"},  # These may follow \\ as options.
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\texttt{\char34}",
    "'": r"\textquotesingle{}",
    "`": r"\textasciigrave{}",
    "ς": r"$\varsigma$",
    "ο": "$o$",
    "↑": r"$\uparrow$",
    "↓": r"$\downarrow$",
}
_LATEX_ROWS = 36  # A float that is taller than the page loses its last rows.


@dataclass(frozen=True)
class Table:
    """Cells of plain text. The first `labels` columns are names, and `best` cells are bold."""

    caption: str
    header: list[str]
    rows: list[list[str]]
    labels: int = 1
    best: set[tuple[int, int]] = field(default_factory=set)


def printable(text: str) -> str:
    """A name with its control characters and undecodable bytes written out."""
    if text.isprintable():
        return text
    return "".join(c if _shows(c) else ascii(c)[1:-1] for c in text)


def _shows(character: str) -> bool:
    # Python counts neither other spaces nor the joiners of Persian and Indic words as printable.
    joins = character in "\u200c\u200d"
    return character.isprintable() or joins or unicodedata.category(character) == "Zs"


def _text(table: Table) -> str:
    rows = [[printable(cell) for cell in row] for row in [table.header, *table.rows]]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [
        "  ".join(
            cell.ljust(width) if column < table.labels else cell.rjust(width)
            for column, (cell, width) in enumerate(zip(row, widths, strict=True))
        )
        for row in rows
    ]
    caption = textwrap.fill(
        printable(table.caption), 100, break_long_words=False, break_on_hyphens=False
    )
    return "\n".join([caption, "", *lines])


def _marked(table: Table, escape: Callable[[str], str], bold: str) -> list[list[str]]:
    return [
        [
            bold % cell if (row, column) in table.best else cell
            for column, cell in enumerate(escape(printable(text)) for text in cells)
        ]
        for row, cells in enumerate([table.header, *table.rows], -1)
    ]


def _markdown(table: Table) -> str:
    def escape(text: str) -> str:
        return re.sub(r"([\\`*_\[\]|~$#!])", r"\\\1", text).translate(
            {ord("&"): "&amp;", ord("<"): "&lt;", ord(">"): "&gt;"}
        )

    header, *rows = _marked(table, escape, "**%s**")
    rule = [":--" if column < table.labels else "--:" for column in range(len(header))]
    lines = [f"| {' | '.join(row)} |" for row in [header, rule, *rows]]
    return "\n".join([escape(printable(table.caption)), "", *lines])


def _latex(table: Table) -> str:
    def escape(text: str) -> str:
        text = text.translate(str.maketrans(_LATEX))
        text = re.sub(r"([-, ])(?=\1)", r"\1\\/", text)  # TeX would join these into one.
        return re.sub(r"(?<!\S)-(?=\d)", "$-$", text)

    header, *rows = (" & ".join(row) + r" \\" for row in _marked(table, escape, r"\textbf{%s}"))
    columns = "l" * table.labels + "r" * (len(table.header) - table.labels)
    floats = [
        [
            r"\begin{table}",
            r"\centering",
            rf"\caption{{{escape(printable(table.caption))}{' Continued.' * (start > 0)}}}",
            r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
            rf"\begin{{tabular}}{{{columns}}}",
            *[r"\toprule", header, r"\midrule", *rows[start : start + _LATEX_ROWS], r"\bottomrule"],
            r"\end{tabular}}",
            r"\end{table}",
        ]
        for start in range(0, len(rows), _LATEX_ROWS)
    ]
    # LaTeX gives up when some fifty floats wait for a page.
    return "\n\\clearpage\n".join(map("\n".join, floats))


STYLES = {"text": _text, "markdown": _markdown, "latex": _latex}

"""A table as plain text, Markdown or LaTeX. Names stay text in each."""

import re
import textwrap
import unicodedata
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import groupby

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
    "±": r"$\pm$",
    "×": r"$\times$",
    "↑": r"$\uparrow$",
    "→": r"$\rightarrow$",
    "↓": r"$\downarrow$",
}
_LATEX_ROWS = 36  # A float that is taller than the page loses its last rows.


@dataclass(frozen=True)
class Table:
    """Cells of plain text. The first `labels` columns are names.

    `best` cells are bold, and `second` ones underlined. `above` names the set of each column.
    """

    caption: str
    header: list[str]
    rows: list[list[str]]
    labels: int = 1
    best: set[tuple[int, int]] = field(default_factory=set)
    second: set[tuple[int, int]] = field(default_factory=set)
    above: list[str] = field(default_factory=list)

    def spans(self) -> list[tuple[str, int]]:
        """Each name of `above`, and how many columns it stands over."""
        return [(name, len(list(columns))) for name, columns in groupby(self.above)]

    def flat_header(self) -> list[str]:
        """The header for a format that has only one line for it."""
        above = self.above or [""] * len(self.header)
        return [f"{a} {b}" if a else b for a, b in zip(above, self.header, strict=True)]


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
    # Marks stand before a figure, so that the figures stay aligned.
    marks = ("**%s", "*%s") if table.above else ("%s", "%s")
    rows = _marked(table, table.header, str, *marks)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    names, start = [], 0
    for name, count in table.spans():
        name, end = printable(name), start + count
        room = sum(widths[start:end]) + 2 * (count - 1)
        widths[start] += max(len(name) - room, 0)
        names.append(
            f" {name} ".center(room, "-") if 0 < len(name) < room - 3 else name.rjust(room)
        )
        start = end
    lines = ["  ".join(names)] * bool(names) + [
        "  ".join(
            cell.ljust(width) if column < table.labels else cell.rjust(width)
            for column, (cell, width) in enumerate(zip(row, widths, strict=True))
        )
        for row in rows
    ]
    caption = _caption(table, "marked **", "*") if table.above else printable(table.caption)
    caption = textwrap.fill(caption, 100, break_long_words=False, break_on_hyphens=False)
    return "\n".join([caption, "", *lines])


def _caption(table: Table, best: str, second: str) -> str:
    marks = f" The best is {best}{f', the second {second}' * bool(table.second)}."
    return printable(table.caption) + marks * bool(table.above and table.best)


def _marked(
    table: Table, header: list[str], escape: Callable[[str], str], best: str, second: str
) -> list[list[str]]:
    marks = dict.fromkeys(table.second, second) | dict.fromkeys(table.best, best)
    return [
        [
            marks.get((row, column), "%s") % escape(printable(text))
            for column, text in enumerate(cells)
        ]
        for row, cells in enumerate([header, *table.rows], -1)
    ]


def _markdown(table: Table) -> str:
    def escape(text: str) -> str:
        return re.sub(r"([\\`*_\[\]|~$#!])", r"\\\1", text).translate(
            {ord("&"): "&amp;", ord("<"): "&lt;", ord(">"): "&gt;"}
        )

    header, *rows = _marked(table, table.flat_header(), escape, "**%s**", "_%s_")
    rule = [":--" if column < table.labels else "--:" for column in range(len(header))]
    lines = [f"| {' | '.join(row)} |" for row in [header, rule, *rows]]
    return "\n".join([escape(_caption(table, "bold", "in italics")), "", *lines])


def _latex(table: Table) -> str:
    def escape(text: str) -> str:
        text = text.translate(str.maketrans(_LATEX))
        text = re.sub(r"([-, ])(?=\1)", r"\1\\/", text)  # TeX would join these into one.
        return re.sub(r"(?<!\S)-(?=\d)", "$-$", text)

    cells = _marked(table, table.header, escape, r"\textbf{%s}", r"\underline{%s}")
    header, *rows = (" & ".join(row) + r" \\" for row in cells)
    names, rules, done = [], "", 0
    for name, count in table.spans():
        names.append(rf"\multicolumn{{{count}}}{{c}}{{{escape(printable(name))}}}")
        rules += rf"\cmidrule(lr){{{done + 1}-{done + count}}}" * bool(name)
        done += count
    header = (" & ".join(names) + f" \\\\\n{rules}\n") * bool(names) + header
    caption = escape(_caption(table, "bold", "underlined"))
    columns = "l" * table.labels + "r" * (len(table.header) - table.labels)
    floats = [
        [
            r"\begin{table}",
            r"\centering",
            rf"\caption{{{caption}{' Continued.' * (start > 0)}}}",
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

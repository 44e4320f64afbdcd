import html
import re
import shutil
import subprocess

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from srforge.evaluation.report.styles import STYLES, Table, printable


def test_only_what_cannot_be_shown_is_written_out():
    assert printable("9.41\u202fAM é\u200c\u3000") == "9.41\u202fAM é\u200c\u3000"
    assert printable("a\n\x1b\u202e\udcff") == r"a\n\x1b\u202e\udcff"


@given(st.text("a1 \\`*_[]()<>|~$#!&;-=:", min_size=1, max_size=12).map(str.strip))
@example(r"a\|b")
def test_a_markdown_reader_gives_back_each_name(name):
    text = STYLES["markdown"](Table("Caption", ["Name", "S"], [[name, "1"]]))
    page = MarkdownIt().enable(["table", "strikethrough"]).render(text)
    cells = re.findall(r"<td[^>]*>([^<]*)</td>", page)
    assert list(map(html.unescape, cells)) == [name, "1"]


def test_latex_keeps_dashes_apart_and_signs_numbers():
    text = STYLES["latex"](Table("C", ["Name", "S"], [["λ--v2 x-1", "-1.5e-03"]] * 80))
    assert text.count(r"$\lambda$-\/-v2 x-1 & $-$1.5e-03 \\") == 80
    assert text.count(r"\begin{table}") == 3


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="pdfLaTeX is not installed")
def test_latex_compiles_and_stays_on_the_page(tmp_path):
    names = [*map(chr, range(128)), "αβγδεζηθικλμνξπρστυφχψω ΓΔΘΛΞΠΣΥΦΨΩ", "é\u202fß", "wide" * 30]
    table = Table("100% #1", ["Name_", "S ↑"], [[name, "-1"] for name in names], best={(0, 1)})
    preamble = r"\documentclass{article}\usepackage{booktabs,graphicx}\begin{document}"
    (tmp_path / "t.tex").write_text(preamble + STYLES["latex"](table) + r"\end{document}", "utf-8")
    command = ["pdflatex", "-interaction=nonstopmode", "t.tex"]
    log = subprocess.run(command, cwd=tmp_path, capture_output=True, check=True).stdout
    assert b"Overfull" not in log and b"too large" not in log

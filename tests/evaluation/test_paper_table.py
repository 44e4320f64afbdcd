import json
import math
import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import stats
from torch import nn

from srforge.data import Entry
from srforge.evaluation import (
    Evaluation,
    Result,
    as_json,
    as_paper_table,
    as_table,
    difference,
    write_csv,
)
from srforge.evaluation.report.tables import difference_table, image_table
from srforge.evaluation.results import Cost, Seeds
from srforge.evaluation.scoring.costs import cost_of
from srforge.metrics import F1Score, MetricScores
from srforge.models import as_model

ABOUT = {"name": None, "description": "Made up.", "caps": {"S": 120}, "decimals": {"S": 2}}


def result(values, **more):
    found = Result()
    for index in range(len(values)):
        scores = MetricScores()
        for name, each in {"S": values, **more}.items():
            raw = torch.tensor([each[index]], dtype=torch.float64)
            scores[name] = MetricScores.single(name, raw, best_min=False, weight=1)[name]
        found.add(str(index), scores)
    return found


def seeded(title="set", **methods):
    """Each method is a list of seeds, and each seed a list of scores."""
    results = {
        name: Seeds({f"{name}{n}": result(run) for n, run in enumerate(runs)})
        if len(runs) > 1
        else result(runs[0])
        for name, runs in methods.items()
    }
    return Evaluation(ABOUT, results, title, titled=True)


def test_with_like_images_the_interval_is_welchs():
    a, b, images = [30.1, 30.4, 30.2], [29.9, 30.3, 29.5, 30.0], np.array([-5, 0, 5])
    scored = seeded(a=[images + x for x in a], b=[images + x for x in b], fixed=[images + 29])
    found = difference(scored, "a", "b", "S")
    expected = stats.ttest_ind(a, b, equal_var=False).confidence_interval()
    assert found.interval == pytest.approx(expected)
    assert found.seed_interval == pytest.approx(expected)
    low, high = stats.ttest_1samp(a, 0).confidence_interval()
    assert difference(scored, "a", "fixed", "S").interval == pytest.approx((low - 29, high - 29))
    record = json.loads(as_json(scored))["results"]["set/a"]
    assert record["summary"]["S"] == pytest.approx(np.mean(a))
    assert record["deviation"]["S"] == pytest.approx(stats.tstd(a))
    assert record["runs"]["a1"]["images"]["2"]["S"] == pytest.approx(35.4)


def test_with_like_seeds_the_interval_is_that_of_the_images():
    a, b = np.random.default_rng(0).normal(30, 1, (2, 60))
    found = difference(seeded(a=[a, a], b=[b, b]), "a", "b", "S")
    expected = stats.bootstrap([a - b], np.mean, method="percentile", rng=0).confidence_interval
    assert found.interval == pytest.approx(tuple(expected), abs=0.03)


def test_a_gap_that_is_the_luck_of_the_seeds_is_seldom_called_real():
    generator, with_seeds, without = np.random.default_rng(0), 0, 0
    for _ in range(40):
        a, b = generator.normal(0, 0.1, (2, 3, 1)) + generator.normal(0, 0.03, (2, 3, 8))
        low, high = difference(seeded(a=a, b=b), "a", "b", "S").interval
        with_seeds += not low < 0 < high
        low, high = difference(seeded(a=[a.mean(0)], b=[b.mean(0)]), "a", "b", "S").interval
        without += not low < 0 < high
    assert with_seeds <= 4 and without >= 20


def test_one_seed_s_exact_match_does_not_lift_its_row():
    scored = seeded(lucky=[[120, 30, 32], [40, 31, 33]], better=[[41, 33, 35]])
    assert "| lucky | 31.50 ± 0.71 |\n| better | **34.00** |" in as_paper_table(scored, "markdown")
    assert difference(scored, "better", "lucky", "S").value == pytest.approx(2.5)


def test_pooled_seeds_are_each_pooled_first():
    truth, runs = torch.tensor([[1, 1, 1, 0], [1, 0, 0, 0]]).view(2, 1, 1, 1, 4) > 0, {}
    for name, guess in {"all": torch.ones_like(truth), "right": truth}.items():
        runs[name] = Result()
        for index in range(2):
            runs[name].add(str(index), F1Score()(x=guess[index], y=truth[index]))
    scored = Evaluation(ABOUT, {"both": Seeds(runs), "one": runs["all"]}, "set")
    assert scored.spread("F1Score", "both") == pytest.approx((5 / 6, math.sqrt(2) / 6))
    assert difference(scored, "both", "one", "F1Score").value == pytest.approx(1 / 6)


def test_best_and_second_are_marked_in_each_set():
    one = seeded("A", x=[[1], [3]], y=[[4]], z=[[3]], w=[[0]])
    two = seeded("B", x=[[9], [9]], y=[[9]], z=[[5]], w=[[0]])
    assert as_paper_table([one, two], "markdown").splitlines()[2:] == [
        "| Method | A S ↑ | B S ↑ |",
        "| :-- | --: | --: |",
        "| x | 2.00 ± 1.41 | **9.00 ± 0.00** |",
        "| y | **4.00** | **9.00** |",
        "| z | _3.00_ | 5.00 |",
        "| w | 0.00 | 0.00 |",
    ]
    assert r"z & \underline{3.00} & 5.00 \\" in as_paper_table([one, two], "latex")


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="pdfLaTeX is not installed")
def test_the_latex_compiles_whatever_the_names(tmp_path):
    odd = r"[a]_&%$#{}~^\input{x}"
    one = seeded(odd, **{odd: [[1, 2], [3, 5]], "lr=1e-3,λ": [[4, 4]], "*z": [[0, -1]]})
    one = replace(one, costs={odd: Cost(1234, 10**9, 0.5, "a result of 1280×720")})
    sets = [replace(one, title=odd + "x" * n) for n in range(6)]
    text = as_paper_table(sets, "latex") + as_table(one, "latex", per_image=True)
    preamble = r"\documentclass{article}\usepackage{booktabs,graphicx}\begin{document}"
    (tmp_path / "t.tex").write_text(preamble + text + r"\end{document}", "utf-8")
    command = ["pdflatex", "-interaction=nonstopmode", "t.tex"]
    log = subprocess.run(command, cwd=tmp_path, capture_output=True, check=True).stdout
    assert b"too large" not in log and b"Missing character" not in log


def test_a_column_has_one_notation_and_short_headings():
    ours = result([30, 30], A=[0.5, 0.5], B=[0.5, 0.9])
    theirs = result([30.001, 30.001], A=[0.49989, 0.49989], B=[0.50001, 0.89])
    scored = Evaluation(ABOUT, {"/long/way/ours/x4": ours, "/long/way/theirs/x4": theirs}, "set")
    assert [row[3] for row in difference_table(scored).rows] == ["0.00", "+0.00011", "+0.0050"]
    assert image_table(scored).header[-2:] == ["B ours/x4", "S theirs/x4 - ours/x4"]


def test_a_seed_and_a_row_of_one_name_are_both_in_the_csv(tmp_path):
    write_csv(seeded(a=[[1], [2]], a0=[[3]]), tmp_path / "all.csv")
    assert [row[-3:] for row in (tmp_path / "all.csv").read_text().split()[1:]] == [
        *("1.0", "2.0", "3.0")
    ]


def test_costs_on_different_inputs_say_whose_they_are():
    costs = {"a": Cost(1, 1, 1, "a frame"), "b": Cost(1, 1, 1, "a sample")}
    table = as_paper_table(replace(seeded(a=[[1]], b=[[2]]), costs=costs), "markdown")
    assert "are for a frame (a) or a sample (b)." in table


def test_flops_are_those_worked_out_by_hand():
    enlarger = nn.Sequential(nn.Conv2d(3, 12, 3, padding=1), nn.PixelShuffle(2))
    model = as_model(enlarger).set_io({"inputs": {"input": "lr"}, "outputs": "sr"})
    cost = cost_of(model, Entry(["a"], lr=torch.rand(1, 3, 5, 7)), torch.device("cpu"))
    assert cost[:2] == (12 * 27 + 12, 2 * 12 * 27 * 360 * 640) and cost.seconds > 0

    class Attending(nn.TransformerEncoderLayer):
        def forward(self, tokens):
            return super().forward(tokens)

    model = as_model(Attending(8, 2, 16, batch_first=True)).set_io({"outputs": "out"})
    cost = cost_of(model, Entry(["a"], tokens=torch.rand(1, 5, 8)), torch.device("cpu"))
    assert cost.flops == 2 * 5 * (4 * 8 * 8 + 2 * 8 * 16 + 2 * 5 * 8)

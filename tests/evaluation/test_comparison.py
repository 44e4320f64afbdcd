import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from srforge.evaluation import Evaluation, Result, as_table, differences
from srforge.metrics import F1Score, MetricScores

ABOUT = {"name": None, "description": "Made up."}


def compared(baseline=None, best_min=False, **methods):
    results = {name: Result() for name in methods}
    for name, values in methods.items():
        for index, value in enumerate(values):
            raw = torch.tensor([value], dtype=torch.float64)
            results[name].add(
                str(index), MetricScores.single("S", raw, best_min=best_min, weight=1)
            )
    return Evaluation(ABOUT, results, "set", baseline)


def test_the_interval_is_scipys_paired_bootstrap():
    generator = np.random.default_rng(1)
    a = generator.normal(30, 5, 60)
    b = a + generator.normal(0.3, 0.2, 60)
    (found,) = differences(compared("a", a=a, b=b))
    expected = stats.bootstrap([b - a], np.mean, method="percentile", random_state=0)
    assert found.value == pytest.approx((b - a).mean())
    assert found.interval == pytest.approx(tuple(expected.confidence_interval), abs=0.006)
    assert (found.wins, found.losses) == ((b > a).sum(), (b < a).sum())


def test_a_pooled_metric_is_pooled_again_in_each_resample():
    truth = torch.rand(40, 1, 1, 8, 8) < torch.rand(40, 1, 1, 1, 1) ** 3
    maps = {name: truth ^ (torch.rand(truth.shape) < p) for name, p in (("a", 0.05), ("b", 0.2))}
    results = {name: Result() for name in maps}
    for name, predicted in maps.items():
        for index in range(40):
            results[name].add(str(index), F1Score()(x=predicted[index], y=truth[index]))

    def gap(indices):
        y = truth.numpy()[indices]
        a, b = (each.numpy()[indices] for each in maps.values())
        return 2 * (b & y).sum() / (b.sum() + y.sum()) - 2 * (a & y).sum() / (a.sum() + y.sum())

    (found,) = differences(Evaluation(ABOUT, results, "set"))
    options = {"method": "percentile", "random_state": 0, "n_resamples": 2000}
    expected = stats.bootstrap([np.arange(40)], gap, **options).confidence_interval
    assert found.value == pytest.approx(gap(np.arange(40)), abs=1e-6)
    assert found.interval == pytest.approx(tuple(expected), abs=0.008)


@given(st.lists(st.floats(-50, 50), min_size=2, max_size=6), st.floats(0.1, 5), st.booleans())
def test_a_constant_gap_has_no_spread_and_decides_the_rank(values, gap, best_min):
    evaluation = compared(best_min=best_min, low=values, high=[value + gap for value in values])
    assert evaluation.ranking() == (["low", "high"] if best_min else ["high", "low"])
    (found,) = differences(evaluation)
    assert found.interval == pytest.approx((gap, gap) if best_min else (-gap, -gap))


def test_one_image_or_an_infinite_score_has_no_interval_and_nan_never_wins():
    assert differences(compared(a=[1], b=[2]))[0].interval is None
    assert differences(compared(a=[1, math.inf], b=[2, 3]))[0].interval is None
    evaluation = compared("bicubic", a=[9, math.nan], bicubic=[2, 3])
    assert evaluation.ranking() == ["bicubic", "a"]
    assert "a loses to bicubic" in as_table(evaluation)
    assert "includes 0" in as_table(compared("bicubic", a=[1, 5, 1], bicubic=[3, 3, 3]))
    assert "includes 0" not in as_table(compared("bicubic", a=[1, 2, 1], bicubic=[3, 3, 3]))
    assert "| bicubic | 2.5000 |" in as_table(evaluation, "markdown")


def test_nothing_loses_to_a_baseline_without_a_score():
    table = as_table(compared("bicubic", a=[1, 2], bicubic=[3, math.nan]))
    assert "loses" not in table
    assert "+nan" not in table


def test_a_small_difference_is_not_shown_as_zero():
    assert "+2.000e-05" in as_table(compared(a=[3e-5, 5e-5], b=[1e-5, 3e-5]), per_image=True)
    table = as_table(compared(a=[5.4e-5, 5.4e-5], b=[1e-6, 1e-6]))
    assert "-5.300e-05  -5.300e-05 to -5.300e-05" in table

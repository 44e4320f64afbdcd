"""Coverage and AUSE, against NumPy and SciPy by their definitions."""

import math

import numpy as np
import pytest
import torch
from pytest import approx
from scipy import stats

from srforge import metrics as m
from srforge.errors import UserError
from srforge.evaluation.comparison import difference
from srforge.evaluation.report.tables import summary_table
from srforge.evaluation.results import Evaluation, Result
from srforge.training.state.best import Bests


def score(metric, x, y, log_var, y_mask=None):
    return metric(x=x, y=y, log_var=log_var, y_mask=y_mask)[metric.name].final_value().item()


def ause(errors, doubts):
    """Ilg et al. 2018, section 5.2: remove the most uncertain, and average what is left."""
    curves = []
    for key in doubts, errors:
        ordered = errors[np.argsort(-key)]
        curves.append([ordered[removed:].mean() / errors.mean() for removed in range(len(errors))])
    return np.subtract(*curves).mean()


@pytest.mark.parametrize("level", [0.5, 0.9])
@pytest.mark.parametrize(
    ("family", "law", "power"), [("laplace", stats.laplace, 1), ("gauss", stats.norm, 0.5)]
)
def test_coverage_is_the_share_within_the_central_interval(level, family, law, power):
    x, log_var = torch.randn(2, 2, 3, 100, 100, dtype=torch.float64)
    predicted = law(x.numpy(), np.exp(power * log_var.numpy()))
    y = predicted.rvs(random_state=0)
    low, high = predicted.interval(level)
    inside, mask = (low <= y) & (y <= high), torch.rand(x.shape) < torch.rand(2, 1, 1, 1)
    metric, y = m.Coverage(level, family), torch.from_numpy(y)
    assert score(metric, x, y, log_var) == approx(inside.mean()) == approx(level, abs=0.01)
    assert score(metric, x, y, log_var, mask) == approx(inside[mask].mean())
    assert score(metric, x, y, log_var - 1) < level - 0.1


def test_coverage_cannot_choose_the_epoch_with_the_widest_intervals():
    x = torch.rand(1, 1, 4, 4)
    assert not m.Coverage()(x=x, y=x, log_var=x).weighted_entries()
    with pytest.raises(UserError, match="between 0 and 1"):
        m.Coverage(90)


@pytest.mark.parametrize("channels", [1, 3])
def test_ause_follows_its_definition_on_the_valid_values_of_each_image(channels, device):
    x, y = torch.rand(2, 2, 3, 8, 9)
    errors = (x - y).abs() if channels == 3 else (x - y).abs().mean(1, keepdim=True)
    log_var = errors.log() + torch.randn_like(errors)
    for mask in None, torch.rand(2, 1, 8, 9) > 0.3:
        valid = (errors >= 0) & (True if mask is None else mask)
        alone = [
            ause(*(t[n][valid[n]].double().numpy() for t in (errors, log_var))) for n in (0, 1)
        ]
        given = (None if each is None else each.to(device) for each in (x, y, log_var, mask))
        assert score(m.AUSE(), *given) == approx(np.mean(alone), abs=1e-6)
    assert score(m.AUSE(), x, y, errors.log()) == approx(0, abs=1e-7)


def test_ause_of_equal_uncertainties_does_not_depend_on_where_the_errors_lie():
    errors, zeros = torch.tensor([[[[1.0, 2.0, 6.0]]]]), torch.zeros(1, 1, 1, 3)
    expected = ((3 - 3) + (3 - 1.5) + (3 - 1)) / 3 / 3
    for placed in errors, errors.flip(-1):
        assert score(m.AUSE(), placed, zeros, zeros) == approx(expected)
    assert score(m.AUSE(), zeros, zeros, errors) == 0


def test_the_best_coverage_is_the_nearest_to_its_level():
    errors, bests = torch.arange(10.0)[None], Bests()
    results = {"narrow": Result(), "right": Result(), "wide": Result()}
    for epoch, (result, radius) in enumerate(zip(results.values(), (0.5, 5.5, 9.5), strict=True)):
        log_var = torch.full_like(errors, math.log(radius / math.log(2)))
        scores = m.Coverage(0.5)(x=errors, y=errors * 0, log_var=log_var)
        result.add("a", scores)
        bests.update(epoch, scores, [])
    evaluation = Evaluation({"name": None, "description": ""}, results, "set", baseline="wide")
    table = summary_table(evaluation)
    assert table.header[1] == "Coverage → 0.5" and table.best == {(0, 1)}
    assert [row[0] for row in table.rows] == ["right", "narrow", "wide"]
    assert difference(evaluation, "right", "wide", "Coverage").wins == 1
    assert bests.summary["best_per_metric"]["Coverage"] == {"value": approx(0.6), "epoch": 1}

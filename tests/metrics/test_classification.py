import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx
from sklearn import metrics as sklearn
from torch.testing import assert_close
from torchmetrics.functional import classification as torchmetrics

from srforge import metrics as m
from srforge.metrics.classification import confusion
from tests.metrics.examples import gradient, numbers, pixel, row, value

COUNTS = (m.TrueNegatives, m.FalsePositives, m.FalseNegatives, m.TruePositives)
SKLEARN = {
    m.Precision: sklearn.precision_score,
    m.Recall: sklearn.recall_score,
    m.F1Score: sklearn.f1_score,
    m.IoU: sklearn.jaccard_score,
    m.MCC: sklearn.matthews_corrcoef,
}
X, Y = row(0.9, 0.6, 0.2, 0.1), row(1, 0, 1, 0)  # Soft cells: tp 1.1, fp 0.7, fn 0.9, tn 1.3.


def test_hard_metrics_agree_with_scikit_learn_and_torchmetrics():
    x, y, weights = torch.rand(3, 2, 2, 9, 8)
    flat = (y >= 0.5).flatten(), (x >= 0.5).flatten()
    for ratio, score in SKLEARN.items():
        expected = score(*flat, sample_weight=weights.flatten())
        assert value(ratio(), x, y, weights) == approx(expected, abs=1e-6)
        alone = [
            score((b >= 0.5).flatten(), (a >= 0.5).flatten()) for a, b in zip(x, y, strict=True)
        ]
        assert value(ratio(aggregate="macro"), x, y) == approx(sum(alone) / 2, abs=1e-6)
    expected = sklearn.confusion_matrix(*flat).ravel().tolist()
    assert [value(count(), x, y) for count in COUNTS] == expected
    assert value(m.F1Score(), x, y) == approx(torchmetrics.binary_f1_score(x, y >= 0.5).item())
    tversky = m.TverskyIndex(alpha=0.2, beta=0.8)
    assert value(tversky, x, y) == approx(sklearn.fbeta_score(*flat, beta=2))


@pytest.mark.parametrize(
    ("metric", "name", "expected"),
    [
        (m.Precision(soft=True), "SoftPrecision", 2.1 / 2.8),
        (m.Recall(soft=True, smooth=0), "SoftRecall", 1.1 / 2),
        (m.MCC(soft=True), "SoftMCC", 0.8 / math.sqrt(1.8 * 2 * 2 * 2.2)),
        (m.DiceLoss(), "DiceLoss", 3.2 / 4.8),
        (m.JaccardLoss(smooth=2), "JaccardLoss", 3.1 / 4.7),
        (m.TverskyLoss(0.3, 0.7), "TverskyLoss", 2.1 / (2.1 + 0.21 + 0.63)),
    ],
)
def test_soft_ratios_report_the_overlap_and_enter_the_total_negated(metric, name, expected):
    assert metric.name == name and metric.differentiable
    assert metric(x=X, y=Y).total_weighted().item() == approx(-expected)
    assert (gradient(metric, X, Y) * Y).sum() < 0


def test_smoothing_is_added_once_to_the_pooled_cells():
    assert value(m.DiceLoss(), X.view(4, 1), Y.view(4, 1)) == approx(3.2 / 4.8)
    assert value(m.F1Score(smooth=1), X, Y) == approx(3 / 5)


def test_parts_and_traits():
    scores = m.LossCombiner([m.F1Score(), m.TruePositives(reduction="none")])(x=X, y=Y)
    assert numbers(scores["F1Score"].raw) == {"tp": 1, "fp": 1, "fn": 1, "tn": 1}
    assert numbers(scores["TruePositives"].raw) == {"sum": 1, "count": 4}
    assert scores.total_weighted().tolist() == [-0.5]
    assert [count().best_min for count in COUNTS] == [False, True, True, False]
    assert {count().aggregate for count in COUNTS} == {"custom"}
    assert not m.F1Score().differentiable and not m.TruePositives().differentiable


def test_a_value_at_the_threshold_is_positive():
    assert value(m.TruePositives(), row(0.5), row(0.5)) == 1
    assert value(m.TruePositives(threshold=0.7), row(0.7, 0.69), row(1, 1)) == 1


@given(st.floats(0, 1))
def test_logits_score_as_their_probabilities_do(threshold):
    logits, y = torch.linspace(-6, 6, 40, dtype=torch.float64)[None], torch.rand(1, 40).round()
    for make in lambda **o: m.TruePositives(threshold, **o), m.DiceLoss, m.BinaryCrossEntropy:
        expected = value(make(), logits.sigmoid(), y)
        assert value(make(from_logits=True), logits.float(), y) == approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    "metric", [m.F1Score, m.DiceLoss, m.TruePositives, m.BinaryCrossEntropy, m.CrossEntropy]
)
def test_logits_given_as_probabilities_are_refused(metric):
    for x in pixel(1.5, 0), pixel(-0.5, 1):
        with pytest.raises(ValueError, match=f"{metric.__name__}.*from_logits"):
            value(metric(), x, pixel(1, 0))


def test_a_hard_metric_with_its_own_threshold_takes_any_range():
    assert value(m.F1Score(threshold=128), row(200, -5), row(255, 0)) == 1
    with pytest.raises(ValueError, match="probability"):
        m.F1Score(threshold=2, from_logits=True)


def test_soft_and_threshold_do_not_mix():
    with pytest.raises(TypeError, match="threshold"):
        m.F1Score(soft=True, threshold=0.5)
    for loss in m.DiceLoss, m.JaccardLoss, m.TverskyLoss:
        for options in {"soft": True}, {"threshold": 0.5}:
            with pytest.raises(TypeError, match="always soft"):
                loss(**options)


def test_a_combiner_counts_each_set_of_cells_once(monkeypatch):
    counted, run = [], confusion.run
    monkeypatch.setattr(confusion, "run", lambda *args: counted.append(args[0]) or run(*args))
    other = m.F1Score(name="other").set_io({"inputs": {"x": "z"}})
    members = [*(ratio() for ratio in SKLEARN), m.TruePositives(), m.IoU(0.7, name="strict"), other]
    scores = m.LossCombiner(members)(x=X, y=Y, z=Y, y_mask=torch.ones(1, 1, 4)).mean_raw()
    assert [cells.threshold for cells in counted] == [0.5, 0.7, 0.5]
    assert (scores["F1Score"], scores["strict"], scores["other"]) == (0.5, 0.5, 1)


def test_cells_counted_for_a_watched_metric_do_not_cut_a_trained_one_from_its_graph():
    both = m.LossCombiner([m.JaccardLoss(weight=0), m.DiceLoss()])
    assert_close(gradient(both, X, Y), gradient(m.DiceLoss(), X, Y))


def test_subclasses_get_their_own_decisions():
    class Inverted(m.TruePositives):
        def predicted(self, x):
            return x < 0

    class Prevalence(m.ConfusionRatio):
        def ratio(self, c):
            return (c.actual_positive + 10 * c.predicted_positive) / c.total

    assert value(Inverted(), row(-3, -2, 1), row(1, 1, 1)) == 2
    assert value(Prevalence(), row(1, 0, 0, 0), row(1, 1, 1, 0)) == 13 / 4


def test_binary_cross_entropy():
    x, y = torch.rand(2, 2, 1, 4, 5)
    assert value(m.BinaryCrossEntropy(), x, y) == approx(F.binary_cross_entropy(x, y).item())
    logits = torch.randn_like(x) * 50
    expected = 2 * F.binary_cross_entropy_with_logits(logits, y, pos_weight=torch.tensor(3.0))
    assert value(m.BinaryCrossEntropy([2, 6], from_logits=True), logits, y) == approx(
        expected.item()
    )
    weighted = m.BinaryCrossEntropy(class_weights=[2, 6])
    assert value(weighted, row(0, 1), row(1, 0)) == approx(-4 * math.log(1e-7))
    with pytest.raises(ValueError, match="2 class_weights"):
        m.BinaryCrossEntropy(class_weights=[1, 2, 3])
    with pytest.raises(ValueError, match="targets from 0 to 1"):
        value(weighted, row(0.5), row(255))


@pytest.mark.parametrize("grid", [(), (6,), (4, 5), (2, 4, 5)])
@pytest.mark.parametrize("from_logits", [False, True])
def test_cross_entropy_takes_every_form_of_target(grid, from_logits):
    logits, labels = torch.randn(2, 3, *grid), torch.randint(3, (2, *grid))
    weights, mask = torch.tensor([1.0, 2, 5]), torch.rand(2, *grid)
    losses = F.cross_entropy(logits, labels, weights, reduction="none")
    metric = m.CrossEntropy(weights, from_logits=from_logits, aggregate="micro")
    x = logits if from_logits else logits.softmax(1)
    for y in labels, labels[:, None], labels.float(), F.one_hot(labels, 3).movedim(-1, 1).float():
        assert value(metric, x, y) == approx(losses.mean().item(), rel=1e-5)
        assert value(metric, x, y, mask) == approx(
            ((losses * mask).sum() / mask.sum()).item(), 1e-5
        )


def test_cross_entropy_refuses_what_it_cannot_read_unless_it_is_masked():
    x = torch.full((1, 2, 1, 2), 0.5)
    for label in 2, -1, 0.5, 255:
        with pytest.raises(ValueError, match="whole class indices from 0 to 1"):
            value(m.CrossEntropy(), x, row(1, label))
        assert value(m.CrossEntropy(), x, row(1, label), row(1, 0)) == approx(math.log(2))
    with pytest.raises(ValueError, match="BinaryCrossEntropy"):
        value(m.CrossEntropy(), row(1), row(0))
    with pytest.raises(ValueError, match="2 class_weights"):
        value(m.CrossEntropy([1, 2, 3]), x, row(1, 0))
    with pytest.raises(ValueError, match="targets from 0 to 1"):
        value(m.CrossEntropy(), x, x * 3)
    assert value(m.CrossEntropy(), pixel(0, 1), row(0)) == approx(-math.log(1e-12))


@pytest.mark.parametrize("base", [m.BinaryCrossEntropy, m.F1Score, m.L1])
def test_a_subclass_keeps_its_own_check_of_values(base):
    class Strict(base):
        def _check_values(self, inputs):
            raise ValueError("checked")

    with pytest.raises(ValueError, match="checked"):
        Strict()(x=torch.rand(1, 4), y=torch.ones(1, 4))


def test_a_ratio_follows_options_that_change_after_it_is_built():
    x, y = torch.tensor([[0.9, 0.9], [0.9, 0.1]]), torch.ones(2, 2)
    by_image, by_part = m.Recall(), m.Recall()
    by_image.aggregate, by_part.reductions = "macro", dict.fromkeys(["tp", "fp", "fn", "tn"], "max")
    assert by_image(x=x, y=y)["Recall"].raw.tolist() == [1, 0.5]
    assert by_part(x=x, y=y)["Recall"].final_value().item() == pytest.approx(2 / 3)

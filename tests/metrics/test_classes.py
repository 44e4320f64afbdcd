"""Scores of several classes, against scikit-learn and worked cases."""

import math

import pytest
import torch
import torch.nn.functional as F
import torchmetrics
from pytest import approx
from sklearn import metrics as sklearn
from torch.testing import assert_close

from srforge import metrics as m
from srforge.data import FieldSpec
from srforge.errors import UserError
from srforge.metrics.classification import classes
from srforge.ops.confusion import count_pairs, pairs_by_definition

MEANS = {
    "mIoU": sklearn.jaccard_score,
    "mF1": sklearn.f1_score,
    "mPrecision": sklearn.precision_score,
    "mRecall": sklearn.recall_score,
}


def maps(ignore=255):
    """Of 6 classes, the target lacks 3, the prediction 4, and both lack 5."""
    y = torch.tensor([0, 1, 2, 4, ignore])[torch.randint(5, (4, 1, 9, 11))]
    x = torch.randn(4, 6, 9, 11) + (y == torch.arange(6).view(6, 1, 1))
    x[:, 4:] = -20
    return x, y


def values(criterion, x, y, y_mask=None):
    flat = criterion(x=x, y=y, y_mask=y_mask).as_raw_flat_dict()
    return {key: float(value) for key, value in flat.items()}


def by_sklearn(predicted, y, ignore, weights=None):
    kept = y != ignore
    pair = y[kept], predicted[kept]
    given = {"sample_weight": None if weights is None else weights[kept].double()}
    labels = sorted({*torch.cat(pair).tolist()} - {ignore})
    found = {
        "OA": sklearn.accuracy_score(*pair, **given),
        "Kappa": sklearn.cohen_kappa_score(*pair, **given),
    }
    for name, score in MEANS.items():
        options = given | {"labels": labels, "zero_division": 0}
        found[name] = score(*pair, average="macro", **options)
        each = zip(labels, score(*pair, average=None, **options), strict=True)
        found |= {f"{name}.{label}": value for label, value in each}
    return found


@pytest.mark.parametrize("ignore", [255, -1, 0])
@pytest.mark.parametrize("mask", [None, "flags", "weights"])
def test_the_protocol_agrees_with_scikit_learn(ignore, mask, device):
    x, y = maps(ignore)
    weights = {"flags": torch.rand(y.shape) > 0.3, "weights": torch.rand(y.shape)}.get(mask)
    predicted = x.argmax(1, keepdim=True)
    expected = by_sklearn(predicted, y, ignore, weights)
    assert "mIoU.3" in expected and "mIoU.4" in expected and "mIoU.5" not in expected
    protocol = m.protocol("classes", classes=6, ignore=ignore)
    y, valid = y.to(device), None if weights is None else weights.to(device)
    for form in x, x.softmax(1), predicted, predicted[:, 0]:
        for target in y, y[:, 0]:
            assert values(protocol, form.to(device), target, valid) == approx(expected, abs=1e-12)


def test_matthews_correlation_and_the_matrix_agree_with_scikit_learn():
    x, y = maps()
    predicted, kept = x.argmax(1, keepdim=True), y != 255
    predicted[0, 0, 0] = 255  # A prediction of no class is a miss.
    pair, options = (y[kept], predicted[kept]), {"classes": 6, "ignore": 255}
    assert values(m.MCC(**options), predicted, y) == approx(
        {"MCC": sklearn.matthews_corrcoef(*pair)}
    )
    scores = m.protocol("classes", **options)(x=predicted, y=y)
    assert scores.as_raw_flat_dict() == approx(by_sklearn(predicted, y, 255))
    expected = sklearn.confusion_matrix(*pair, labels=range(6))
    assert scores["OA"].pooled_parts()["matrix"].tolist() == expected.tolist()


def test_batches_and_processes_pool_to_the_whole_and_macro_takes_each_image_alone():
    x, y = maps()
    y[1], y[2] = 255, 1
    protocol = m.protocol("classes", classes=6, ignore=255)
    states = [protocol(x=x[part], y=y[part]).state() for part in ([0], [1], [2, 3])]
    finalizers = {each.name: each.finalize for each in protocol}
    pooled = m.MetricScores.from_states(states, finalizers)
    predicted = x.argmax(1, keepdim=True)
    assert pooled.as_raw_flat_dict() == approx(by_sklearn(predicted, y, 255))
    assert pooled["mIoU"].left_out == 1
    alone = [by_sklearn(predicted[n], y[n], 255)["mIoU"] for n in (0, 2, 3)]
    macro = m.IoU(classes=6, ignore=255, aggregate="macro")
    assert values(macro, x, y) == approx({"IoU": sum(alone) / 3})


def test_one_count_serves_the_whole_protocol(monkeypatch):
    calls = []
    monkeypatch.setattr(classes, "count_pairs", lambda *a: calls.append(1) or count_pairs(*a))
    assert (
        len(m.protocol("classes", classes=6, ignore=255)(**dict(zip("xy", maps(), strict=True))))
        == 6
    )
    assert len(calls) == 1


def test_counts_stay_exact_beyond_float32():
    y = torch.zeros(1, 1, 1, 2**24 + 3, dtype=torch.uint8)
    assert m.Accuracy(classes=2)(x=y, y=y)["Accuracy"].raw["matrix"][0, 0, 0] == 2**24 + 3


@pytest.mark.parametrize("length", [1, 1025, 140_001])
def test_the_kernel_is_held_to_its_definition(length):
    x, y = torch.randn(2, 4, length).round(), torch.randint(-1, 6, (2, length))
    x[0, 1, ::7], x[1, :, ::5], x[1, 2, ::11] = math.nan, -math.inf, math.inf
    labels = torch.tensor([0, 1, 3, 2.5, -1, 5, math.nan, math.inf])[torch.randint(8, y.shape)]
    cases = [(x, y, None), (x, y, y > 0), (x, y, torch.rand(y.shape))]
    cases += [(y.flip(1)[:, None], y, None), (labels[:, None], y, None)]
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        for case in cases:
            for ignore in 5, 2:
                assert_close(count_pairs(*case, 4, ignore), pairs_by_definition(*case, 4, ignore))
    finally:
        torch.set_num_threads(before)


def test_soft_losses_follow_their_formulas_over_the_classes_of_the_target():
    x, y = maps()
    x = x.double().requires_grad_()
    kept = y[:, 0] != 255
    p, truth = x.softmax(1).movedim(1, -1)[kept], F.one_hot(y[:, 0][kept], 6)
    tp, fp, fn = ((a * b).sum(0) for a, b in ((p, truth), (p, 1 - truth), (1 - p, truth)))
    options = {"classes": 6, "ignore": 255, "from_logits": True}
    for loss, each in [
        (m.DiceLoss(**options), (2 * tp + 1) / (2 * tp + fp + fn + 1)),
        (m.JaccardLoss(smooth=0, **options), tp / (tp + fp + fn)),
        (m.TverskyLoss(0.3, 0.7, **options), (tp + 1) / (tp + 0.3 * fp + 0.7 * fn + 1)),
    ]:
        total, expected = loss(x=x, y=y).total_weighted().mean(), -each[[0, 1, 2, 4]].mean()
        assert_close(total, expected)
        gradients = [torch.autograd.grad(one, x, retain_graph=True) for one in (total, expected)]
        assert_close(*gradients)


def test_cross_entropy_ignores_a_label_as_pytorch_does():
    x, y = maps()
    loss = m.CrossEntropy(from_logits=True, ignore=255, aggregate="micro")
    expected = F.cross_entropy(x, y[:, 0], ignore_index=255).item()
    for target in y, y[:, 0], y.byte():
        assert values(loss, x, target)["CrossEntropy"] == approx(expected)


def test_accuracy_and_kappa_of_yes_and_no_agree_with_scikit_learn():
    x, y = torch.rand(2, 3, 1, 8, 8)
    pair = (y >= 0.5).flatten(), (x >= 0.5).flatten()
    assert values(m.Accuracy(), x, y)["Accuracy"] == approx(sklearn.accuracy_score(*pair))
    assert values(m.Kappa(), x, y)["Kappa"] == approx(sklearn.cohen_kappa_score(*pair))


def test_a_protocol_takes_the_names_of_its_target_unless_it_has_its_own():
    y, spec = torch.tensor([[0, 1]]), FieldSpec("labels", classes=("land", "sea"))
    assert FieldSpec.from_json(spec.to_json()).classes == ("land", "sea")
    for given, name in (2, "sea"), (["a", "b"], "b"), (3, "1"):
        protocol = m.protocol("classes", classes=given)
        protocol.fit_to(spec)
        assert values(protocol, y, y)[f"mIoU.{name}"] == 1
        assert protocol.describe()["classes"][1] == name


@pytest.mark.parametrize("kind", ["JaccardIndex", "Accuracy", "F1Score", "CohenKappa"])
def test_torchmetrics_multiclass_metrics_take_our_labels(kind):
    x, y = maps()
    inner = getattr(torchmetrics.classification, f"Multiclass{kind}")(6, ignore_index=255)
    expected = inner(x, y[:, 0]).item()
    metric = m.adapt(inner, aggregate="micro")
    for form in x, x.argmax(1, keepdim=True):
        for target in y, y.byte(), y.float():
            assert metric(x=form, y=target)[metric.name].final_value() == approx(expected)


ZEROS = torch.zeros(2, 1, 4, 4, dtype=torch.int64)


@pytest.mark.parametrize(
    ("options", "x", "y", "message"),
    [
        ({}, ZEROS, ZEROS + 255, "from 0 to 2, but the target has other values.*ignore"),
        ({"ignore": 255}, ZEROS + 3, ZEROS, "ignores 255, but the prediction has other"),
        ({}, ZEROS + 0.5, ZEROS, "the prediction has other values"),
        ({}, torch.rand(2, 4, 4, 4), ZEROS, r"each of its 3 classes.*x is \[2, 4, 4, 4\]"),
        ({}, torch.rand(2, 3, 4, 4), ZEROS.repeat(1, 3, 1, 1), "y with indices"),
        ({}, torch.rand(3, 4, 4), ZEROS[0], "y with indices"),
        ({"soft": True}, ZEROS, ZEROS, "a channel for each of its 3 classes, and"),
        ({"soft": True}, torch.randn(2, 3, 4, 4), ZEROS, "from_logits"),
        ({"soft": True}, torch.rand(2, 3, 4, 4), ZEROS + 3, "the target has other values"),
        ({"classes": 1}, ZEROS, ZEROS, "at least 2 for classes"),
        ({"classes": ["a", "a"]}, ZEROS, ZEROS, "different names"),
        ({"classes": None, "ignore": 255}, ZEROS, ZEROS, "only among classes"),
        ({"ignore": [0, 255]}, ZEROS, ZEROS, "one whole number"),
        ({"threshold": 0.3}, ZEROS, ZEROS, "threshold has no effect"),
    ],
)
def test_mistakes_are_refused_with_their_remedy(options, x, y, message):
    with pytest.raises(UserError, match=message):
        m.IoU(**{"classes": 3} | options)(x=x, y=y)

"""What a user's subclass of `Metric` gets, and what it is refused."""

from typing import Optional, Union

import pytest
import torch
from pytest import approx
from torch import Tensor

from srforge import metrics as m
from srforge.metrics import Metric
from tests.metrics import cases
from tests.metrics.examples import A, P, row, value


def epoch_value(metric, *batches):
    epoch = m.MetricScores.empty()
    for x in batches:
        epoch.add_scores(metric(x=x, y=x * 0))
    return epoch[metric.name].final_value().item()


@pytest.mark.parametrize(
    ("kind", "aggregations", "expected"),
    [
        (cases.Cubic, ("macro", "micro"), (1 + 64) / 2),
        (cases.RootError, ("macro",), 2.5),
        (cases.PooledRoot, ("custom",), 6**0.5),
        (cases.Worst, ("custom",), 4),
        (cases.LogError, ("macro",), torch.tensor([2.0, 17]).log().mean().item()),
    ],
)
def test_the_methods_written_decide_the_aggregates(kind, aggregations, expected):
    assert kind._stages.aggregations == aggregations and kind().aggregate == aggregations[0]
    assert epoch_value(kind(), row(1, 1), row(4)) == approx(expected, rel=1e-5)


def test_a_peak_over_the_epoch_and_over_bands():
    class PeakError(Metric):
        best_min = True
        reductions = {"peak": "max"}  # noqa: RUF012

        def calculate_score(self, x: Tensor, y: Tensor):
            return {"peak": (x - y).abs().flatten(1).amax(1)}

        def finalize(self, raw):
            return raw["peak"]

    assert epoch_value(PeakError(), row(1, -7), row(4)) == 7
    assert value(PeakError(), {"a": row(2), "b": row(6)}, {"a": row(0), "b": row(0)}) == 6


@pytest.mark.parametrize(
    ("rule", "expected"), [("sum", 9), ("mean", 3), ("min", 1), ("max", 6), ("cat", 2), (None, 2)]
)
def test_rules_collapse_the_samples_before_finalize(rule, expected):
    class Median(Metric):
        best_min = True
        reductions = property(lambda self: rule)

        def calculate_score(self, x):
            return x.flatten()

        def finalize(self, raw):
            return raw.median()

    assert epoch_value(Median(), torch.tensor([1.0, 6]), torch.tensor([2.0])) == expected
    if expected == 2:
        assert value(Median(), {"a": torch.tensor([1.0]), "b": torch.tensor([5.0])}) == 3


def test_inputs_are_the_parameters_and_an_unbound_one_keeps_its_default():
    class Scaled(Metric):
        best_min = property(lambda self: False)

        def pointwise(self, depth, gain=3.0):
            return depth * gain

    assert Scaled().binding.parameters.names == ("depth", "gain", "y_mask")
    assert value(Scaled(), depth=row(2)) == 6 and value(Scaled(), depth=row(2), gain=5) == 10


def test_a_micro_metric_gets_sums_for_sum_and_count_and_its_note_is_shown():
    class Pooled(Metric):
        best_min, aggregations, aggregation_note = True, ("micro",), "Images are too small."

        def calculate_score(self, x, y):
            return m.sum_and_count(x - y)

        def finalize(self, raw):
            return raw["sum"] / raw["count"]

    assert epoch_value(Pooled(), row(1, 1), row(4)) == 2
    with pytest.raises(ValueError, match="Images are too small"):
        Pooled(aggregate="macro")


@pytest.mark.parametrize(
    "members",
    [
        {"pointwise": lambda self, x, y_mask=None: x},
        {"pointwise": lambda self, *inputs: inputs[0]},
        {"calculate_score": lambda self, **inputs: inputs},
        {"calculate_score": lambda self, x: x, "aggregations": ("macro", "micro")},
        {"pointwise": lambda self, x: x, "aggregations": ()},
    ],
)
def test_a_class_that_cannot_work_is_refused_when_it_is_defined(members):
    with pytest.raises(TypeError, match="Mine"):
        type("Mine", (Metric,), {"best_min": True, **members})


def test_a_score_reduced_over_the_batch_is_refused():
    mine = type("Mine", (Metric,), {"best_min": True, "calculate_score": lambda self, x: x.mean()})
    with pytest.raises(ValueError, match="a row for each sample"):
        mine()(x=torch.ones(2, 3))


@pytest.mark.parametrize(
    ("annotation", "takes_tensors"),
    [
        (dict[str, Tensor], False),
        (dict, False),
        ("dict[str, Tensor]", False),
        (Optional[dict], False),  # noqa: UP045
        (Tensor | dict[str, Tensor], True),
        (Union[Tensor, dict], True),  # noqa: UP007
        ("torch.Tensor | Dict[str, torch.Tensor]", True),
    ],
)
def test_an_input_annotated_as_a_dict_gets_all_bands_at_once(annotation, takes_tensors):
    class Bands(Metric):
        best_min = True

        def calculate_score(self, x: annotation):
            return torch.tensor([float(len(x))])

    assert Bands()(x={"a": row(1), "b": row(1)}).as_raw_flat_dict() == {"Bands": 2}
    if takes_tensors:
        assert value(Bands(), row(1)) == 1
    else:
        with pytest.raises(TypeError, match="dict of bands"):
            value(Bands(), row(1))


def test_a_subclass_of_a_built_in_gets_its_own_maths():
    class Quartic(m.L1):
        def pointwise(self, x, y):
            return (x - y) ** 4

    class Worst(m.MSE):
        def reduce(self, score_map, mask=None):
            return score_map.flatten(1).amax(1)

    class Dissimilarity(m.SSIM):
        best_min = True

        def calculate_score(self, x, y, y_mask=None):
            return 1 - super().calculate_score(x, y, y_mask)

    assert value(Quartic(), row(2), row(0)) == 16 and value(Worst(), row(1, 3), row(0, 0)) == 9
    assert value(Dissimilarity(), P, A) == approx(1 - 0.9898145, abs=1e-5)
    corrected = m.CorrectedLoss(Quartic(), border=0, do_correction=False)
    assert value(corrected, row(2), row(0)) == 16


def test_traits_are_declared_by_keywords_and_passed_on_by_wrappers():
    class Decibels(cases.RootError, unit="dB", decimals=2, task="binary"):
        pass

    for metric in Decibels(), m.CorrectedLoss(Decibels()):
        traits = m.traits_of(metric)
        assert (traits.unit, traits.decimals, traits.task) == ("dB", 2, "binary")
    assert m.traits_of(m.UncertaintyLoss(m.CrossEntropy(from_logits=True))).logits
    with pytest.raises(ValueError, match="Did you mean 'binary'"):
        type("Mine", (m.L1,), {}, task="binery")


def test_a_subclass_keeps_the_kernel_until_it_overrides_the_maths(monkeypatch):
    class Squares:
        def pointwise(self, x, y):
            return (x - y) ** 2

    assert value(type("Mixed", (Squares, m.L1), {})(), row(3), row(0)) == 9
    monkeypatch.setattr(m.L1, "_run_stages", None)
    assert value(type("Renamed", (m.L1,), {})(), row(3), row(0)) == 3

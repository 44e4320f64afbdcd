import gc
import weakref

import pytest
import torch
from pytest import approx
from torch.utils._python_dispatch import TorchDispatchMode

from srforge import metrics as m
from srforge.metrics import MetricEntry, MetricScores
from srforge.metrics.core.checks import Check
from tests.metrics.examples import numbers, row


@pytest.fixture
def scores():
    x = torch.tensor([[0.1], [0.01]], requires_grad=True)
    members = [m.PSNR(weight=0.5), m.L1(weight=2, aggregate="micro"), m.TrueNegatives(weight=9)]
    return m.LossCombiner(members)(x=x, y=torch.zeros(2, 1))


def test_totals(scores):
    assert scores.total_weighted().tolist() == approx([-10 + 0.11, -20 + 0.11])
    assert scores.total_raw().tolist() == approx([20.055, 40.055])


def test_means_and_dicts(scores):
    raw, weighted = {"PSNR": 30, "L1": 0.055, "TrueNegatives": 2}, {"PSNR": -15, "L1": 0.11}
    weighted["TrueNegatives"] = 2
    parts = {"L1.sum": 0.11, "L1.count": 2, "TrueNegatives.sum": 2, "TrueNegatives.count": 2}
    assert numbers(scores.mean_raw()) == approx(raw)
    assert numbers(scores.mean_weighted()) == approx(weighted)
    summary = scores.as_summary_dict()
    assert numbers(summary.pop("raw")) == numbers(scores.as_raw_flat_dict()) == approx(raw | parts)
    assert numbers(summary) == approx(weighted | {"total": -14.89})
    assert set(scores.as_weighted_flat_dict(global_total_key="loss")) == {*raw, "loss"}
    assert set(scores.as_weighted_flat_dict(include_global_total=False)) == set(raw)
    assert scores.as_raw_flat_dict(reduce_batch=False)["PSNR"].tolist() == approx([20, 40])
    assert scores.as_raw_dict()["L1"].keys() == {"sum", "count"}
    assert scores.as_weighted_dict()["PSNR"].tolist() == approx([-10, -20])


def test_views_of_an_entry(scores):
    entry = MetricEntry({"a": torch.tensor([1.0, 2]), "b": torch.tensor([3.0, 6])}, False, 2)
    views = entry.as_raw(), entry.as_opt(), entry.as_weighted()
    assert [view["b"].tolist() for view in views] == [[3, 6], [-3, -6], [-6, -12]]
    batches = entry.raw_batch(), entry.opt_batch(), entry.weighted_batch()
    assert [batch.tolist() for batch in batches] == [[2, 4], [-2, -4], [-4, -8]]
    flat = MetricScores({"it": entry}).as_raw_flat_dict(include_metric_totals=False)
    assert entry.final_value() == 3 and numbers(flat) == {"it.a": 1.5, "it.b": 4.5}
    for name in "L1", "TrueNegatives":
        for view in scores[name].raw_batch, scores[name].opt_batch, scores[name].weighted_batch:
            with pytest.raises(TypeError, match="final_value"):
                view()


def test_access_and_an_injected_scalar_term(scores):
    before = scores.total_weighted()
    scores["extra"] = MetricEntry(torch.tensor(2.0), True, 3)
    assert (scores.total_weighted() - before).tolist() == approx([6, 6])
    assert "extra" in scores and "absent" not in scores
    assert [name for name, _ in scores] == list(scores.metrics)
    with pytest.raises(TypeError, match="MetricEntry"):
        scores["bare"] = torch.tensor(1.0)


def test_a_total_without_terms_is_zero():
    watched = MetricScores.single("it", torch.full((2,), torch.nan), best_min=True, weight=0)
    assert watched.total_weighted().tolist() == [0, 0] and watched.as_summary_dict()["total"] == 0
    assert MetricScores.empty().total_weighted() == 0


def test_merge_joins_metrics_and_add_scores_joins_batches(scores):
    other = MetricScores.single("other", torch.ones(2), best_min=True, weight=1)
    assert len(scores.merge(other)) == 4 and len(scores) == 3
    with pytest.raises(ValueError, match="other"):
        other.merge(other)
    changes = [
        (torch.ones(2), {"weight": 2}),
        (torch.ones(2), {"best_min": False}),
        (torch.ones(2), {"aggregate": "custom"}),
        ({"red": torch.ones(2)}, {}),
    ]
    for raw, change in changes:
        with pytest.raises(ValueError, match="other changed its"):
            other.add_scores(
                MetricScores.single("other", raw, **{"best_min": True, "weight": 1} | change)
            )


def test_detached_scores_have_no_graph(scores):
    assert scores.total_weighted().requires_grad
    assert not scores.detached().total_weighted().requires_grad
    assert scores.detached(cpu=False).total_weighted().tolist() == scores.total_weighted().tolist()


def test_a_check_from_a_device_is_raised_when_scores_are_read_but_not_by_the_total():
    failed = Check(torch.tensor([2.0]), 0, 1, "out of range")
    epoch = MetricScores.empty()
    for step in range(200):
        scores = MetricScores.single(
            "it", torch.ones(1), best_min=True, weight=1, checks=[failed] * (step == 3)
        )
        epoch.add_scores(scores)
        assert scores.total_weighted() == 1
    for read in epoch.as_summary_dict, epoch.mean_raw, epoch.detached, epoch.state:
        with pytest.raises(ValueError, match="out of range"):
            read()


def test_accumulation_keeps_no_graph():
    x = torch.rand(2, 1, 4, 4, requires_grad=True) * 1
    saved, epoch = weakref.ref(x), MetricScores.empty()
    epoch.add_scores(m.LossCombiner([m.MSE(), m.DiceLoss()])(x=x, y=x.detach().round()))
    del x
    gc.collect()
    assert saved() is None and not epoch.total_weighted().requires_grad


class Work(TorchDispatchMode):
    """Counts tensor operations and the elements that they read."""

    amount = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        listed = [item for arg in args for item in (arg if isinstance(arg, list) else [arg])]
        self.amount += 1 + sum(item.numel() for item in listed if isinstance(item, torch.Tensor))
        return function(*args, **kwargs or {})


@pytest.mark.parametrize(
    ("metric", "batches"), [(m.L1(), 100_000), (m.F1Score(), 6400), (m.TruePositives(), 6400)]
)
def test_adding_a_batch_and_reading_the_running_value_cost_the_same_at_any_point(metric, batches):
    scores, epoch = metric(row(1, 0), row(1, 1), row(1, 1)), MetricScores.empty()

    def cost_of_128_more():
        with Work() as work:
            for _ in range(128):
                epoch.add_scores(scores)
            epoch.as_summary_dict()
        return work.amount

    cost_of_128_more()
    early = cost_of_128_more()
    for _ in range(batches // 128 * 128):
        epoch.add_scores(scores)
    assert cost_of_128_more() == early
    entry, alone = epoch[metric.name], scores[metric.name].final_value().item()
    assert entry.size > batches
    assert entry.final_value().item() == approx(
        alone * (entry.size if entry.aggregate == "custom" else 1)
    )

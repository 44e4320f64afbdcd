"""Calling, binding, reducing and combining metrics from Python."""

import pytest
import torch
from pytest import approx
from torch.testing import assert_close

from srforge import metrics as m
from srforge.data import Entry
from srforge.metrics.regression import L1
from tests.metrics.examples import numbers, row, value

IO = {"inputs": {"x": "sr", "y": "hr"}}


def test_keywords_are_the_names_of_the_bound_fields():
    sr, hr = torch.rand(2, 4, 3, 64, 64)
    loss, plain, partly = L1().set_io(IO), L1(), L1().set_io({"inputs": {"x": "sr"}})
    calls = [loss(Entry(sr=sr, hr=hr)), loss(sr=sr, hr=hr), loss(sr, hr, None), partly(sr=sr, y=hr)]
    calls += [plain(Entry(x=sr, y=hr)), plain(x=sr, y=hr), plain(sr, hr, None)]
    for scores in calls:
        assert_close(scores["L1"].raw, (sr - hr).abs().mean((1, 2, 3)))
    for call in lambda: plain(sr=sr, hr=hr), lambda: plain(Entry(sr=sr)), lambda: loss(x=sr, y=hr):
        with pytest.raises(KeyError, match="Parameter 'x' not found!"):
            call()


@pytest.mark.parametrize(
    ("error", "mistake"),
    [
        (TypeError, lambda: L1(epsilon=1)),
        (TypeError, lambda: m.SSIM(reduction="none")),
        (TypeError, lambda: L1().set_io({"outputs": "score"})),
        (TypeError, lambda: L1().set_io({"inputs": [{"x": "sr"}]})),
        (TypeError, lambda: L1()(row(1), row(1))),
        (TypeError, lambda: L1()(row(1), y=row(1))),
        (TypeError, lambda: L1()(x=[1.0], y=[1.0])),
        (ValueError, lambda: L1(reduction="max")),
        (ValueError, lambda: L1(aggregate="micro", reduction="none")),
        (ValueError, lambda: m.PSNR(aggregate="micro", reduction="sum")),
        (ValueError, lambda: m.Regularizer(aggregate="micro")),
        (ValueError, lambda: L1().set_io({"inputs": {"z": "sr"}})),
        (ValueError, lambda: m.LossCombiner([L1(), m.LossCombiner(L1())])),
        (ValueError, lambda: m.LossScheduler({1: L1()})),
        (KeyError, lambda: L1().set_io({"inputs": {"y_mask": "valid"}})(x=row(1), y=row(1))),
    ],
)
def test_each_mistake_has_its_type_of_error(error, mistake):
    with pytest.raises(error):
        mistake()


def test_only_wrappers_and_containers_have_required_arguments_and_these_take_a_reduction():
    needs_more = {"CorrectedLoss", "UncertaintyLoss", "LPIPS", "DISTS", "VGGFeatureLoss", "Metric"}
    reducing, refusing = set(), set()
    for name in set(m.__all__) - needs_more:
        kind = getattr(m, name)
        if isinstance(kind, type) and issubclass(kind, m.Metric):
            if "Confusion" in name or "Adapter" in name:
                continue
            assert (kind().weight, kind().name) == (1, name)
            try:
                reducing.add(kind(reduction="sum").name)
            except TypeError:
                refusing.add(name)
    counts = {"TruePositives", "TrueNegatives", "FalsePositives", "FalseNegatives"}
    errors = {"L1", "MSE", "Charbonnier", "PSNR", "SAM", "CrossEntropy", "BinaryCrossEntropy"}
    assert reducing >= counts | errors | {"Regularizer"}
    without_map = """SSIM MSSSIM ERGAS MGE TotalVariation TBE Precision Recall F1Score IoU MCC
    TverskyIndex DiceLoss JaccardLoss TverskyLoss GANDiscriminatorLoss GANGeneratorLoss
    RaGANDiscriminatorLoss RaGANGeneratorLoss"""
    assert refusing >= set(without_map.split())


def test_reductions():
    fields = {"x": row(2, 4, 8), "y": row(0, 0, 0), "y_mask": row(1, 0.5, 0)}
    assert L1(reduction="sum")(**fields)["L1"].raw == 4
    mapped = L1(reduction="none")(**fields)
    assert_close(mapped["L1"].raw, row(2, 2, 0))
    assert mapped.total_weighted().tolist() == approx([4 / 3])


@pytest.mark.parametrize(("aggregate", "expected"), [("macro", 0.06), ("micro", 5652.48 / 266240)])
def test_macro_weighs_images_and_micro_weighs_pixels(aggregate, expected):
    epoch = m.MetricScores.empty()
    for side, error in (512, 0.02), (64, 0.1):
        x = torch.full((1, 1, side, side), error)
        epoch.add_scores(L1(aggregate=aggregate)(x=x, y=x * 0))
    assert epoch["L1"].final_value().item() == approx(expected, rel=1e-5)


def test_a_micro_total_is_the_pooled_value_for_every_sample():
    x, mask = torch.tensor([[1.0, 1], [4, 9], [9, 9]]), torch.tensor([[1, 1], [1, 0], [0, 0]])
    assert L1(aggregate="micro")(x, x * 0, mask).total_weighted().tolist() == [2, 2, 2]


@pytest.mark.parametrize("aggregate", ["macro", "micro"])
def test_bands_count_equally_whatever_their_size_and_keep_the_order_of_x(aggregate):
    x, y = {"red": row(1, 1, 1), "nir": row(3)}, {"nir": row(0), "red": row(0, 0, 0)}
    flat = numbers(L1(aggregate=aggregate)(x=x, y=y).as_raw_flat_dict())
    assert list(flat.items()) == [("L1.red", 1), ("L1.nir", 3), ("L1", 2)]


def test_a_combiner_nests_iterates_and_applies_its_own_weight():
    members = [L1(weight=2), m.LossCombiner(m.MSE(), weight=3)]
    both = m.LossCombiner(members, weight=0.5).set_io(IO)
    assert list(both) == list(both.losses) == members
    for scores in both(sr=row(2), hr=row(0)), both(Entry(sr=row(2), hr=row(0))):
        assert scores.total_weighted() == 0.5 * (2 * 2 + 3 * 4)


def test_moving_a_container_moves_its_members():
    member = m.Regularizer(torch.nn.PReLU())
    m.LossScheduler({0: m.LossCombiner([member])}).to("meta")
    assert member.penalty.weight.is_meta


def test_a_mask_bound_on_a_combiner_is_never_dropped():
    with pytest.raises(ValueError, match="TBE takes no mask"):
        m.LossCombiner([L1(), m.TBE()]).set_io({"inputs": {"y_mask": "valid"}})


def test_a_scheduler_follows_the_epoch():
    first, second = L1(), m.MSE()
    scheduler = m.LossScheduler({50: second, 0: first})
    assert scheduler.update(49) is scheduler and scheduler.current_loss is first
    assert scheduler.update(50).get_loss_fn() is second
    assert scheduler(row(3), row(0), None).total_weighted() == 9
    assert m.LossScheduler({0: first, 5: second}, start_epoch=7).current_loss is second


def test_name_and_weight_can_be_changed():
    metric = L1()
    metric.name, metric.weight = "edges", 3
    assert value(metric, row(1), row(0)) == 1
    assert numbers(metric(x=row(1), y=row(0)).as_weighted_flat_dict()) == {"edges": 3, "total": 3}

"""Inputs on which metrics commonly go wrong, each with its float64 answer."""

import math

import pytest
import torch
from pytest import approx

from srforge import metrics as m
from tests.metrics.examples import NAN, A, P, gradient, pixel, row, value


def close(expected):
    return approx(expected, rel=1e-5, abs=1e-5)


class TestMasks:
    def test_content_under_a_zero_mask_does_not_reach_the_value(self):
        assert value(m.L1(), row(1, 2, 3, 4), row(0, 0, 0, NAN), row(1, 1, 1, 0)) == 2

    def test_nor_the_gradient(self):
        target, mask = A.clone(), torch.ones_like(A)
        target[..., 0, 0], mask[..., 0, 0] = NAN, 0
        assert value(m.SSIM(), P, target, mask) == close(0.9898079)
        found = gradient(m.SSIM(), P, target, mask)
        assert found.isfinite().all() and found[0, 0, 0, 0] == 0 and found.any()

    def test_soft_weights_are_normalised_even_if_they_sum_below_one(self):
        assert value(m.L1(), row(2, 4), row(0, 0), row(0.25, 0.25)) == 3
        assert value(m.L1(), row(2, 4), row(0, 0), row(0.3, 0.1)) == close(2.5)

    @pytest.mark.parametrize(("metric", "expected"), [(m.L1, 0.1), (m.PSNR, 20)])
    def test_an_empty_sample_is_left_out(self, metric, expected):
        x, mask = torch.full((2, 1, 4, 4), 0.1), torch.ones(2, 1, 4, 4)
        mask[1] = 0
        scores = metric(name="it")(x=x, y=x * 0, y_mask=mask)
        assert scores["it"].raw.tolist() == close([expected, 0])
        summary = scores.as_summary_dict()
        assert summary["raw"]["it"] == close(expected) and abs(summary["total"]) == close(expected)

    def test_a_band_with_nothing_valid_is_left_out(self):
        x, y = {"a": row(1), "b": row(5)}, {"a": row(0), "b": row(0)}
        for aggregate in "macro", "micro":
            assert value(m.L1(aggregate=aggregate), x, y, {"a": row(1), "b": row(0)}) == 1

    @pytest.mark.parametrize(("base", "expected"), [(m.L1, 0.25), (m.PSNR, 12.041200)])
    def test_an_empty_shift_cannot_win(self, base, expected):
        x, mask = torch.full((1, 1, 4, 4), 0.5), torch.zeros(1, 1, 4, 4)
        mask[..., 0, :] = 1
        metric = m.CorrectedLoss(base(), border=1, do_correction=False)
        assert value(metric, x, x / 2, mask) == close(expected)

    def test_a_mask_of_0_and_255_must_be_an_integer_one(self):
        ones = row(1, 1)
        assert value(m.TruePositives(), ones, ones, row(255, 0, dtype=torch.uint8)) == 1
        with pytest.raises(ValueError, match="TruePositives got a float mask"):
            value(m.TruePositives(), ones, ones, row(255, 0))

    def test_a_real_nan_is_not_hidden_by_a_threshold(self):
        assert math.isnan(value(m.F1Score(), row(NAN, 1), row(0, 1)))

    @pytest.mark.parametrize(("metric", "width"), [(m.SSIM, 10), (m.MGE, 2), (m.TotalVariation, 1)])
    def test_a_valid_strip_narrower_than_the_window_leaves_nothing(self, metric, width):
        mask = torch.zeros_like(A)
        mask[..., 2 : 2 + width] = 1
        entry = metric(name="it")(x=P, y=A, y_mask=mask)["it"]
        assert entry.raw == 0 and entry.left_out == 1
        mask[..., 2 + width] = 1
        assert metric(name="it")(x=P, y=A, y_mask=mask)["it"].left_out == 0

    def test_a_per_channel_mask_masks_each_channel_alone(self):
        assert value(m.L1(), pixel(1, 2, 6), pixel(0, 0, 0), pixel(1, 0, 1)) == 3.5

    def test_a_value_made_from_all_channels_needs_all_of_them(self):
        x, y = torch.rand(2, 1, 3, 1, 2)
        mask = torch.ones_like(x)
        mask[0, 1, 0, 0] = 0
        assert value(m.SAM(), x, y, mask) == close(value(m.SAM(), x[..., 1:], y[..., 1:]))


class TestNumberFormats:
    @pytest.mark.parametrize("aggregate", ["macro", "micro"])
    def test_half_precision_sums_do_not_overflow(self, aggregate):
        x = torch.full((1, 1, 256, 256), 0.5, dtype=torch.float16)
        assert value(m.L1(aggregate=aggregate), x, x * 0, torch.ones_like(x)) == 0.5

    def test_half_precision_squares_do_not_overflow(self):
        assert value(m.MSE(), row(300).half(), row(0).half()) == 90000

    @pytest.mark.parametrize("half", [torch.float16, torch.bfloat16])
    def test_autocast_does_not_lower_precision(self, half):
        with torch.autocast("cpu", half):
            assert value(m.SSIM(), 0.75 + P / 16, 0.75 + A / 16) == close(0.9953657)

    @pytest.mark.parametrize("mask", [None, row(1)])
    def test_integers_do_not_wrap(self, mask):
        x, y = row(200, dtype=torch.uint8), row(10, dtype=torch.uint8)
        assert value(m.L1(), x, y, mask) == value(m.L1(), y, x, mask) == 190
        for psnr in m.PSNR(), m.PSNR(data_range=255):
            assert value(psnr, x, y, mask) == close(2.555732)

    def test_uint16(self):
        assert value(m.L1(), row(60000, dtype=torch.uint16), row(1000, dtype=torch.uint16)) == 59000

    def test_counts_stay_exact(self):
        ones, epoch = torch.ones(1, 1, 257, 257), m.MetricScores.empty()
        scores = m.LossCombiner([m.TruePositives(), m.F1Score()])(x=ones, y=ones)
        for _ in range(257):
            epoch.add_scores(scores)
        flat = epoch.as_raw_flat_dict()
        assert flat["TruePositives"].item() == flat["F1Score.tp"].item() == 16974593

    def test_formulas_on_counts_hold_at_any_size(self):
        cells = {"tp": 4e15, "fp": 1e15, "fn": 1e15, "tn": 4e15}
        raw = {name: torch.tensor(count, dtype=torch.float64) for name, count in cells.items()}
        assert m.MCC().finalize(raw) == close(0.6)


class TestRanges:
    def test_ssim_scales_with_its_range_and_pads_nothing(self):
        assert value(m.SSIM(), P, A) == close(0.9898145)
        assert value(m.SSIM(data_range=10000), 10000 * P, 10000 * A) == close(0.9898145)

    @pytest.mark.parametrize("metric", [m.PSNR, m.SSIM, m.MSSSIM])
    def test_scaling_data_and_range_together_changes_no_score(self, metric):
        x, y = (image.repeat(1, 3, 11, 11) for image in (P, A))
        for luma in None, "bt601":
            scaled = value(metric(data_range=1e4, luma=luma), 1e4 * x, 1e4 * y)
            assert scaled == close(value(metric(luma=luma), x, y))

    def test_variance_does_not_cancel_on_a_large_offset(self):
        assert value(m.SSIM(data_range=1), P + 8000, A + 8000) == close(0.9898154)

    def test_negative_similarity_is_kept_and_stays_finite_at_five_scales(self):
        assert value(m.SSIM(), 1 - A, A) == close(-0.9902549)
        large = A.repeat(1, 1, 11, 11)
        assert value(m.MSSSIM(), 1 - large, large) == 0
        assert gradient(m.MSSSIM(), 1 - large, large).isfinite().all()

    @pytest.mark.parametrize("metric", [m.PSNR, m.SSIM, m.MSSSIM])
    def test_a_plainly_wrong_default_range_is_refused(self, metric):
        y = torch.full((1, 1, 161, 161), 5000.0)
        for target in y, y.to(torch.uint16), y.long():
            with pytest.raises(ValueError, match=f"{metric.__name__}.*data_range"):
                value(metric(), y + 100, target)

    def test_only_valid_values_count_towards_the_range(self):
        assert value(m.PSNR(data_range=10000), row(5100), row(5000)) == close(40)
        assert value(m.PSNR(), row(0.1, 0), row(0, 5000), row(1, 0)) == close(20)

    @pytest.mark.parametrize("data_range", [1, 255, 10000])
    def test_a_perfect_match_scores_120_db(self, data_range):
        image = A * data_range
        for aggregate in "macro", "micro":
            metric = m.PSNR(data_range=data_range, aggregate=aggregate)
            assert value(metric, image, image) == close(120)
            assert gradient(metric, image, image).isfinite().all()

    def test_pooled_and_per_image_psnr(self):
        x = torch.tensor([0.1, 0.01]).view(2, 1, 1, 1)
        assert value(m.PSNR(), x, x * 0) == close(30)
        assert value(m.PSNR(aggregate="micro"), x, x * 0) == close(22.967086)

    @pytest.mark.parametrize(("luma", "red"), [("bt601", 81.481), ("matlab", 81)])
    def test_luma_is_limited_range(self, luma, red):
        x, black = pixel(255, 0, 0, dtype=torch.uint8), pixel(0, 0, 0, dtype=torch.uint8)
        assert value(m.PSNR(luma=luma), x, black) == close(20 * math.log10(255 / (red - 16)))
        assert gradient(m.PSNR(luma=luma), x / 255, black / 255).all()


class TestShapes:
    def test_nothing_is_broadcast(self):
        x = torch.arange(2.0).view(2, 1, 1, 1).expand(2, 1, 2, 2)
        for y in x[:, 0], x.expand(2, 3, 2, 2):
            with pytest.raises(ValueError, match="L1 needs x and y of one shape"):
                m.L1()(x=x, y=y)

    def test_a_mask_starts_with_the_batch_axis(self):
        x = (torch.arange(1.0, 4)[:, None] * torch.arange(1.0, 4)).view(3, 3, 1, 1)
        mask = torch.tensor([1.0, 0, 1]).view(3, 1, 1)
        assert m.L1()(x=x, y=x * 0, y_mask=mask)["L1"].raw.tolist() == [2, 0, 6]

    @pytest.mark.parametrize(
        ("metric", "size", "smallest"),
        [
            (m.SSIM(), 8, 11),
            (m.SSIM(crop_border=2), 14, 15),
            (m.MSSSIM(), 160, 161),
            (m.CorrectedLoss(m.L1()), 6, 7),
            (m.MGE(), 1, 2),
            (m.TotalVariation(), 1, 2),
            (m.TBE(), 3, 4),
        ],
        ids=lambda each: getattr(each, "name", None),
    )
    def test_an_image_smaller_than_the_window_is_refused(self, metric, size, smallest):
        with pytest.raises(ValueError, match=f"{metric.name}.*{smallest}x{smallest}"):
            value(metric, *torch.rand(2, 1, 1, size, size))
        assert math.isfinite(value(metric, *torch.rand(2, 1, 1, smallest, smallest)))

    def test_channels_last(self):
        x, y = (i.repeat(2, 3, 1, 1).contiguous(memory_format=torch.channels_last) for i in (P, A))
        assert value(m.L1(), x, y) == close(0.0375977)


class TestGradientsAndTotals:
    def test_an_angle_has_no_floor_and_no_infinite_slope(self):
        spectrum = pixel(0.2, 0.4, 0.6)
        assert value(m.SAM(), spectrum, spectrum) == 0
        assert gradient(m.SAM(), spectrum, spectrum).isfinite().all()
        for brightness in 1, 1e-30, 1e30:
            angle = value(m.SAM(), pixel(1, 1e-4) * brightness, pixel(1, 0))
            assert angle == approx(1e-4, rel=1e-5)
        assert value(m.SAM(), -spectrum, spectrum) == close(math.pi)

    def test_a_zero_vector_has_a_fixed_angle(self):
        spectrum, zero = pixel(0.2, 0.4, 0.6), pixel(0, 0, 0)
        for x, y, angle in (zero, spectrum, 90), (spectrum, zero, 90), (zero, zero, 0):
            assert value(m.SAM(unit="degrees"), x, y) == close(angle)
            assert not gradient(m.SAM(), x, y).any()
        assert math.isnan(value(m.SAM(), spectrum * NAN, zero))

    @pytest.mark.parametrize("metric", [m.TotalVariation(eps=0), m.MGE(eps=0), m.ERGAS(), m.SAM()])
    def test_no_root_of_zero_reaches_the_gradient(self, metric):
        flat = torch.ones(1, 1, 4, 4)
        assert value(metric, flat, flat) == 0
        with torch.autograd.set_detect_anomaly(True):  # No NaN is made and dropped on the way.
            assert not gradient(metric, flat, flat).any()
        assert metric(x=flat.requires_grad_(), y=flat).total_weighted() == 0

    def test_a_ratio_without_a_denominator_is_zero(self):
        assert value(m.MCC(), row(1, 1), row(1, 0)) == 0
        for ratio in m.MCC, m.Precision, m.Recall, m.F1Score, m.IoU, m.TverskyIndex:
            soft = ratio(soft=True, smooth=0)
            assert value(soft, row(0, 0), row(0, 0)) == 0
            assert gradient(soft, row(0, 0), row(0, 0)).isfinite().all()

    @pytest.mark.parametrize("bad", [math.inf, NAN])
    def test_a_watched_metric_does_not_poison_the_total(self, bad):
        both = m.LossCombiner([m.L1(), m.Regularizer(lambda x: x * bad, weight=0)])
        summary = both(x=row(1), y=row(0)).as_summary_dict()
        assert summary["total"] == 1 and not summary["raw"]["Regularizer"].isfinite()
        assert gradient(both, row(1), row(0)) == 1

    def test_batch_means_are_not_averaged(self):
        epoch = m.MetricScores.empty()
        for x in torch.ones(2, 1, 1, 1), row(4):
            epoch.add_scores(m.L1()(x=x, y=x * 0))
        assert epoch["L1"].final_value() == 2


@pytest.mark.parametrize("metric", [m.SSIM(), m.SSIM(data_range=1), m.MSSSIM()], ids=str)
@pytest.mark.parametrize("stepped", ["x", "xy"])
def test_a_step_far_below_the_range_costs_ssim_no_digits(metric, stepped):
    y = torch.rand(1, 1, 170, 170)
    images = {"x": y + 0.07 * torch.randn_like(y), "y": y}
    for name in stepped:
        images[name][..., :80] -= 8000
    exact = metric(**{name: image.double() for name, image in images.items()})[metric.name].raw
    assert metric(**images)[metric.name].raw.item() == pytest.approx(exact.item(), abs=1e-6)

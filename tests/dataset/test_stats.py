import logging
import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.utils.class_weight import compute_class_weight

from srforge.config import ConfigResolver
from srforge.dataset import Dataset, ImageFolders, SubsetDataset
from srforge.dataset.stats import (
    channel_mean_std,
    class_counts,
    field_report,
    get_class_weights,
    indices_with_coverage,
    mask_coverage,
    spatial_sizes,
    value_range,
)
from srforge.errors import UserError
from srforge.transform import Standardize, Threshold

NAN = math.nan


def entries(*values, field="target", **others):
    rest = {name: torch.as_tensor(value) for name, value in others.items()}
    return [{field: torch.as_tensor(value), **rest} for value in values]


class Recorded(Dataset):
    def __init__(self, samples, **options):
        super().__init__(**options)
        self.samples, self.read = samples, []

    def __len__(self):
        return len(self.samples)

    def load(self, index):
        self.read.append(index)
        return self.samples[index]


@given(
    st.sampled_from([1, 2, 5, 25, 256, 300]),
    st.sampled_from([torch.int64, torch.int16, torch.float32, torch.float16, torch.uint16]),
    st.sampled_from([None, -100, 1, 255]),
    st.booleans(),
)
def test_counts_match_bincount(classes, dtype, ignore, masked):
    labels, mask = torch.randint(classes, (3, 9, 7)), torch.rand(3, 9, 7) > 0.3
    if ignore is not None and (ignore > 0 or dtype.is_signed):
        labels[:, 0] = ignore
    data = [{"target": each.to(dtype), "m": m} for each, m in zip(labels, mask, strict=True)]
    counts = class_counts(
        data, num_classes=classes, ignore_index=ignore, mask_field="m" if masked else None
    )
    kept = labels[mask] if masked else labels.flatten()
    kept = kept if ignore is None else kept[kept != ignore]
    assert counts.dtype == torch.float64
    assert counts.tolist() == torch.bincount(kept, minlength=classes).tolist()


def test_each_entry_is_read_once_after_its_transforms():
    threshold = Threshold(2.0).set_io({"inputs": {"image": "target"}})
    depth = Recorded(entries([0.5, 3.5], [7.25, 9.0]), transforms=[threshold])
    assert class_counts(depth).tolist() == [1, 3]
    assert depth.read == [0, 1]


def test_float_and_boolean_masks_are_two_classes():
    assert class_counts(entries([0.0, 1.0, 1.0], [True, False])).tolist() == [2, 3]


def test_counts_stay_exact_past_float32():
    assert class_counts(entries(torch.ones(257, 257)) * 257).tolist() == [0, 16974593]


@pytest.mark.parametrize("classes", [2, 40])
@pytest.mark.parametrize("label", [0.5, NAN, math.inf, -1, 40, 256, 2**40])
def test_a_bad_label_is_refused_unless_masked(label, classes):
    with pytest.raises(ValueError, match=r"'target' of entry 0 holds"):
        class_counts(entries([1, label]), num_classes=classes)
    masked = class_counts(entries([1, label], m=[1, 0]), num_classes=classes, mask_field="m")
    assert masked[:2].tolist() == [0, 1]


@pytest.mark.parametrize("labels", [(2, 3), (1, 2, 3)])
@pytest.mark.parametrize("mask", [(2, 3), (1, 2, 3)])
def test_a_mask_may_have_or_lack_a_channel_axis(labels, mask):
    valid = torch.tensor([0.2, 0, 1, 0, 0, 1]).view(mask)
    data = entries(torch.tensor([0, 0, 1, 1, 1, 1]).view(labels), m=valid)
    assert class_counts(data, mask_field="m").tolist() == [1, 2]


@pytest.mark.parametrize("options", [{"field": "targte"}, {"mask_field": "targte"}])
def test_a_missing_field_is_a_key_error(options):
    with pytest.raises(KeyError, match="Did you mean 'target'"):
        class_counts(entries([0]), **options)


def test_weights_follow_their_formulas():
    labels = [0] * 16 + [1] * 9
    data = entries(labels)
    balanced = compute_class_weight("balanced", classes=np.arange(2), y=labels)
    assert get_class_weights(data) == pytest.approx(balanced)
    assert get_class_weights(data, scheme="proportional") == pytest.approx([1.28, 0.72])
    expected = [1 / 0.8 / 1.4, 1 / 0.6 / 1.4]
    assert get_class_weights(data, scheme="inverse_sqrt_freq") == pytest.approx(expected)


@pytest.mark.parametrize("scheme", ["inverse_freq", "proportional", "inverse_sqrt_freq"])
def test_balanced_data_gives_a_plain_list_of_ones(scheme):
    data = entries([0, 1, 2, 9, 2], m=[1, 1, 1, 1, 0])
    weights = get_class_weights(data, "target", 3, 9, scheme, mask_field="m")
    assert weights == pytest.approx([1, 1, 1])
    assert type(weights) is list and {type(weight) for weight in weights} == {float}


def test_an_absent_class_counts_once_and_warns():
    with pytest.warns(UserWarning, match=r"\[1\] never occur"):
        assert get_class_weights(entries([0, 0, 0])) == pytest.approx([4 / 6, 2])


def test_weights_refuse_an_unknown_scheme_and_nothing_counted():
    with pytest.raises(ValueError, match="inverse_freq"):
        get_class_weights(entries([0]), scheme="inverse")
    for data in ([], entries([255])):
        with pytest.raises(ValueError, match="No label"):
            get_class_weights(data, ignore_index=255)


def test_weights_reach_a_loss_through_a_config(png, tmp_path):
    png("label/a.png", [[0, 0, 0, 255]])
    options = {"folders": {"label": str(tmp_path / "label")}, "labels": ["label"]}
    config = {
        "dataset": {
            "training": {"_target": "ImageFolders", "params": options | {"label_map": {255: 1}}}
        },
        "class_weights": {
            "_target": "srforge.dataset.stats.get_class_weights",
            "params": {"dataset": "${ref:dataset.training}", "field": "label", "num_classes": 2},
        },
        "criterion": {
            "_target": "srforge.metrics.classification.CrossEntropy",
            "params": {"class_weights": "${ref:class_weights}"},
        },
    }
    loss = ConfigResolver(config).get("criterion")
    assert torch.as_tensor(loss.class_weights).flatten().tolist() == pytest.approx([2 / 3, 2])


def test_levir_counts_match_the_published_cells(sample_data):
    folders = {"label": sample_data / "levir_cd/label"}
    tiles = ImageFolders(folders, labels=["label"], label_map={255: 1}, include="test_*")
    assert class_counts(tiles, "label").tolist() == [2649 + 207966, 48290 + 3239]


@given(st.sampled_from([0, -1]), st.sampled_from([0.0, 1e6]), st.booleans())
def test_mean_and_std_are_pooled_over_usable_pixels(channel_dim, offset, masked):
    images = [torch.rand(3, side, 5) + offset for side in (2, 9, 4)]
    images[1][0, 0, :2] = torch.tensor([NAN, math.inf])
    masks = [torch.rand(image.shape[1:]) > (0.3 if masked else -1) for image in images]
    data = [{"x": x.movedim(0, channel_dim), "m": m} for x, m in zip(images, masks, strict=True)]
    stats = channel_mean_std(data, "x", channel_dim=channel_dim, mask_field="m" if masked else None)
    pooled = torch.cat([x[:, m] for x, m in zip(images, masks, strict=True)], 1).double()
    usable = [row[row.isfinite()] for row in pooled]
    assert stats.count == [len(row) for row in usable]
    assert stats.mean == pytest.approx([row.mean().item() for row in usable], rel=1e-13)
    assert stats.std == pytest.approx([row.std(correction=0).item() for row in usable], rel=1e-8)


def test_two_axes_are_one_channel_and_integers_do_not_wrap():
    stats = channel_mean_std(entries(torch.tensor([[250, 254]] * 3, dtype=torch.uint8)), "target")
    assert (stats.mean, stats.std, stats.count) == ([252], [2], [6])


def test_stats_standardize_their_data():
    image = torch.rand(2, 300, 300) * torch.tensor([3.0, 7.0]).view(2, 1, 1)
    result = Standardize(stats=channel_mean_std(entries(image), "target"))(image)
    assert result.mean((1, 2)).tolist() == pytest.approx([0, 0], abs=1e-5)
    assert result.std((1, 2)).tolist() == pytest.approx([1, 1], abs=1e-4)


@pytest.mark.parametrize("statistic", [channel_mean_std, value_range])
def test_channel_statistics_refuse_what_they_cannot_pool(statistic):
    ones = torch.ones(2, 3, 3)
    with pytest.raises(TypeError, match="StackBands"):
        statistic([{"x": {"red": ones}}], "x")
    with pytest.raises(ValueError, match="1 channels in entry 1"):
        statistic(entries(ones, ones[:1]), "target")
    for shape in ((3, 4), (1, 3), (3, 3, 3), (3,)):
        with pytest.raises(ValueError, match="does not fit"):
            statistic(entries(ones, m=torch.ones(shape)), "target", mask_field="m")
    with pytest.raises(ValueError, match="Channel 1"):
        statistic(entries(ones * torch.tensor([1, NAN]).view(2, 1, 1)), "target")
    with pytest.raises(ValueError, match="no usable value"):
        statistic([], "target")


@pytest.mark.parametrize("statistic", [channel_mean_std, value_range, spatial_sizes, field_report])
def test_the_seed_fixes_a_random_subset(statistic):
    def read(seed):
        data = Recorded(entries(*torch.rand(30, 1, 2, 2)))
        statistic(data, "target", max_samples=5, seed=seed)
        return data.read

    assert read(1) == read(1) != read(2)
    assert len(set(read(1))) == 5


def test_a_random_dataset_gives_one_result_and_leaves_the_generator_alone():
    noisy = Recorded([{}] * 3, transforms=lambda _: {"x": torch.rand(4, 4)})
    state = torch.get_rng_state()
    first = channel_mean_std(noisy, "x")
    assert torch.equal(state, torch.get_rng_state())
    torch.manual_seed(5)
    assert channel_mean_std(noisy, "x") == first


def test_percentiles_interpolate_as_numpy_does():
    images = torch.randn(4, 2, 6, 5, dtype=torch.float64)
    found = value_range(entries(*images), "target", (5, 90))
    low, high = np.percentile(images.transpose(0, 1).flatten(1), (5, 90), axis=1)
    assert (found.low, found.high) == (pytest.approx(low), pytest.approx(high))
    assert found.percentiles == (5, 90)
    assert found.bounds() == pytest.approx((low.min(), high.max()))
    assert found.data_range() == pytest.approx(high.max() - low.min())


def test_extremes_are_exact_whatever_is_sampled():
    image = torch.rand(100, 100)
    image[3, :4] = torch.tensor([-7, 9, NAN, 99])
    data = entries(image, m=image != 99)
    assert value_range(data, "target", (0, 100), mask_field="m", max_values=10).bounds() == (-7, 9)
    half = value_range(data, "target", (0, 50), mask_field="m", max_values=2000)
    assert half.bounds() == pytest.approx((-7, 0.5), abs=0.05)


def test_values_are_drawn_equally_from_the_entries():
    data = entries(torch.zeros(10, 10), torch.ones(100, 100))
    assert value_range(data, "target", (45, 55), max_values=200).bounds() == (0, 1)


@pytest.mark.parametrize("percentiles", [(-1, 50), (50, 50), (60, 40), (0, 101), (1,), (NAN, 9)])
def test_percentiles_must_be_ordered(percentiles):
    with pytest.raises(ValueError, match="low < high"):
        value_range(entries([1.0]), "target", percentiles)


def test_the_report_summarises_fields_and_bands(caplog):
    data = [
        {"name": "a", "x": torch.tensor([1, NAN, 3, -math.inf]), "s": {"red": torch.arange(2)}},
        {"name": "b", "x": torch.tensor([5, 5]), "s": {"red": torch.arange(2)}},
    ]
    with caplog.at_level(logging.INFO):
        report = field_report(data)
    x = report["x"]
    assert list(report) == ["name", "x", "s.red"]
    assert (report["name"].kind, x.kind, x.entries) == ("str", "tensor", 2)
    assert (x.shapes, x.dtypes) == ({"(4,)": 1, "(2,)": 1}, {"float32": 1, "int64": 1})
    assert (x.elements, x.non_finite, x.non_finite_share) == (6, 2, 2 / 6)
    assert (x.min, x.max, x.constant_entries) == (1, 5, 1)
    words = ["non-finite", "constant", "mixed shapes", "mixed dtypes"]
    assert all(word in problem for word, problem in zip(words, x.problems(), strict=True))
    assert report["s.red"].problems() == []
    assert [record.levelname for record in caplog.records] == ["INFO", "WARNING", "INFO"]
    caplog.clear()
    assert list(field_report(data, ["s", "x"], log=False)) == ["s.red", "x"]
    assert not caplog.records


def test_coverage_selects_a_subset():
    data = entries([0, 0, 0, 9], [0, 0.1, 1, 0], [True] * 4, field="m")
    assert mask_coverage(data, "m") == [0.25, 0.5, 1]
    assert indices_with_coverage(data, "m") == [1, 2]
    assert mask_coverage(SubsetDataset(data, indices_with_coverage(data, "m", 0.9)), "m") == [1]
    with pytest.raises(UserError, match="from 0 to 1"):
        indices_with_coverage(data, "m", 50)


def test_size_extremes_are_taken_per_axis():
    sizes = spatial_sizes(entries(*map(torch.ones, [(3, 2, 9), (8, 4), (1, 8, 4)])), "target")
    assert (sizes.smallest, sizes.largest, sizes.most_common) == ((2, 4), (8, 9), (8, 4))
    assert sizes.counts == {"2x9": 1, "8x4": 2}

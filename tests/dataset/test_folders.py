import numpy as np
import pytest
import tifffile
import torch
from PIL import Image

from srforge.dataset import (
    EvaluationBatches,
    ImageFolders,
    LazyDataset,
    LazyMultiSpectralDataset,
    TrainingBatches,
    stats,
)
from srforge.errors import UserError
from srforge.files import write_image
from srforge.transform import Divide, Resize


def scaled(pixels, peak=255):
    return torch.from_numpy(np.atleast_3d(pixels).astype(np.float32)).permute(2, 0, 1) / peak


def under(root, *fields):
    return {field: root / field for field in fields}


def geotiff(path, pixels, nodata=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    tags = [] if nodata is None else [(42113, "s", 0, str(nodata), True)]
    tifffile.imwrite(path, pixels, extratags=tags, photometric="minisblack")


def test_folders_pair_by_name_in_natural_order(png, tmp_path):
    root = "café [1] x"
    hr = {name: png(f"{root}/hr/{name}.png", (8, 4, 3)) for name in ("10", "2")}
    lr = {name: png(f"{root}/lr/{name}x2.PNG", (4, 2, 3)) for name in hr}
    data = ImageFolders(under(tmp_path / root, "hr", "lr"), scale=2)
    assert [entry.name for entry in data] == ["2", "10"]
    for entry in data:
        assert torch.equal(entry.hr, scaled(hr[entry.name]))
        assert torch.equal(entry.lr, scaled(lr[entry.name]))
    assert data.problems() == [] and not any(s.nodata for s in data.specs().values())


def test_fields_are_images_masks_or_labels(png, tmp_path):
    png("x/a.png", [[0, 2500, 40000]], np.uint16)
    for field in ("m", "y"):
        png(f"{field}/a.png", [[0, 7, 255]])
    options = {"masks": ["m"], "labels": ["y"], "label_map": {"255": 1}, "max_value": 10000}
    data = ImageFolders(under(tmp_path, "x", "m", "y"), **options)
    assert data[0].x.tolist() == [[[0, 0.25, 4]]]
    assert data[0].m.dtype == torch.bool and data[0].m.tolist() == [[[False, True, True]]]
    assert data[0].y.dtype == torch.int64 and data[0].y.tolist() == [[[0, 7, 1]]]
    specs = data.take(1).specs()
    assert [spec.kind for spec in specs.values()] == ["image", "mask", "labels"]
    assert (specs["x"].dtype, specs["x"].max_value) == (torch.uint16, 10000)


def test_a_made_lr_crops_every_field_to_the_scale(png, tmp_path):
    hr = png("hr/a.png", (11, 13))
    png("m/a.png", (11, 13))
    entry = ImageFolders(under(tmp_path, "hr", "m"), scale=3, masks=["m"])[0]
    assert torch.equal(entry.hr, scaled(hr[:9, :12]))
    assert entry.m.shape == (1, 9, 12) and entry.lr.shape == (1, 3, 4)


def test_grey_and_rgba_join_rgb_photographs(png, tmp_path):
    grey, _, rgba = (png(f"{n}.png", s) for n, s in enumerate([(4, 4), (4, 4, 3), (4, 4, 4)]))
    data = ImageFolders({"hr": tmp_path}, scale=2)
    assert torch.equal(data[0].hr, scaled(grey).expand(3, 4, 4))
    assert torch.equal(data[2].hr, scaled(rgba)[:3])
    assert next(iter(TrainingBatches(data, 3))).lr.shape == (3, 3, 2, 2)
    assert torch.equal(ImageFolders({"hr": tmp_path}, include="2")[0].hr, scaled(rgba))
    assert len(ImageFolders({"hr": tmp_path}, include="0", channels=3)[0].hr) == 3


def test_no_data_and_nan_give_masks(png, tmp_path):
    geotiff(tmp_path / "hr/a.tif", np.array([[9, 65535], [1, 2]], np.uint16), nodata=65535)
    geotiff(tmp_path / "hr/b.tif", np.ones((2, 2), np.uint16))
    geotiff(tmp_path / "depth/a.tif", np.ones((2, 2), np.float32))
    geotiff(tmp_path / "depth/b.tif", np.array([[np.nan, -0.25], [1, 1]], np.float32))
    for name in "ab":
        geotiff(tmp_path / f"whole/{name}.tif", np.ones((2, 2), np.float32))
        png(f"hr_mask/{name}.png", [[1, 1], [0, 1]])
    data = ImageFolders(under(tmp_path, "hr", "depth", "whole", "hr_mask"), masks=["hr_mask"])
    (batch,) = EvaluationBatches(data, 2)
    assert [f for f, spec in (data + data).specs().items() if spec.nodata] == ["hr", "depth"]
    assert "whole_mask" not in batch
    whole = ImageFolders(under(tmp_path, "whole"), always_mask=["whole"])
    assert whole[0].whole_mask.tolist() == [[[True, True], [True, True]]]
    assert batch.hr_mask.flatten(1).tolist() == [[1, 0, 0, 1], [1, 1, 0, 1]]
    assert batch.depth_mask.flatten(1).tolist() == [[1, 1, 1, 1], [0, 1, 1, 1]]
    assert batch.depth[1].flatten().tolist() == [0, -0.25, 1, 1] and batch.hr[0, 0, 0, 1] == 0


@pytest.mark.parametrize("scale", [None, 2])
@pytest.mark.parametrize("size", [(19, 20), (10, 10), (21, 21), (40, 40)])
def test_an_lr_of_the_wrong_size_is_named_before_training(png, tmp_path, scale, size):
    for name in "abc":
        png(f"hr/{name}.png", (41, 40))
        png(f"lr/{name}.png", size if name == "a" else (20, 20))
    data = ImageFolders(under(tmp_path, "hr", "lr"), scale)
    (problem,) = data.problems()
    assert str(tmp_path / "lr" / "a.png") in str(problem) and "should be 20×20" in str(problem)
    for batches in (TrainingBatches(data, 1, patch_size=4), EvaluationBatches(data)):
        with pytest.raises(UserError, match="should be 20×20"):
            next(iter(batches))
    assert data[1].hr.shape == (1, 40, 40)
    assert data.take(0).problems() == [] and str(*data.take(1).problems()) == str(problem)
    assert data.problems()[0] is not problem
    assert ImageFolders(under(tmp_path, "hr", "lr"), aligned=False)[0].lr.shape[1:] == size


def test_a_scale_that_no_file_has_is_refused(png, tmp_path):
    png("hr/a.png", (100, 100))
    png("lr/a.png", (50, 50))
    assert "should be 25×25" in str(*ImageFolders(under(tmp_path, "hr", "lr"), 4).problems())
    png("lr/a.png", (49, 49))
    assert "not in one ratio" in str(*ImageFolders(under(tmp_path, "hr", "lr")).problems())


def test_all_bad_files_are_listed_at_once(tmp_path):
    for name, bands in (("a", 5), ("b", 5), ("c", 6)):
        np.save(tmp_path / f"{name}.npy", np.ones((bands, 9, 9), np.uint16))
    (tmp_path / "d.png").touch()
    first, second = map(str, ImageFolders({"x": tmp_path}).problems())
    assert "c.npy has 6 channel" in first and "d.png" in second


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"folders": {"hr": "nowhere"}}, "nowhere"),
        ({"folders": "hr"}, "must map fields to folders"),
        ({"folders": {"hr": "hr", "lr": "lr"}}, r"b\.png"),
        ({"folders": {"x": "hr"}, "scale": 2}, "hr and lr"),
        ({"scale": 1.5}, "whole number"),
        ({"masks": ["h"]}, "Did you mean 'hr'"),
        ({"label_map": {255: 1}}, "labels"),
        ({"max_value": 0}, "above 0"),
        ({"exclude": "val_*"}, "matches no sample"),
        ({"exclude": "*"}, "No sample is left"),
        ({"transforms": ["RandomCrop"]}, "must be transforms"),
    ],
)
def test_mistakes_are_refused_when_the_dataset_is_built(
    png, tmp_path, monkeypatch, options, message
):
    for name in ("hr/a", "hr/b", "lr/a"):
        png(f"{name}.png", (2, 2))
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match=message):
        ImageFolders(**{"folders": {"hr": "hr"}} | options)


def test_unequal_stacks_are_padded_with_alphas(png, tmp_path):
    for name, frames in (("RED/a", (10, 9, 2)), ("NIR/b", (0,))):
        png(f"{name}/HR.png", (6, 6), np.uint16)
        for frame in frames:
            png(f"{name}/LR{frame}.png", np.full((2, 2), frame + 1), np.uint16)
            png(f"{name}/QM{frame}.png", np.ones((2, 2)))
    mappings = {"lrs": "LR*.png", "qms": "QM*", "hr": "HR"}
    data = LazyDataset(tmp_path, mappings, depth=1, masks=["qms"], max_value=1)
    (batch,) = EvaluationBatches(data, 2)
    assert batch.name == ["NIR_b", "RED_a"] and batch.hr.shape == (2, 1, 6, 6)
    assert batch.lrs[:, 0, :, 0, 0].tolist() == [[1, 0, 0], [3, 10, 11]]
    assert batch.alphas.tolist() == batch.qms[:, 0, :, 0, 0].tolist() == [[1, 0, 0], [1, 1, 1]]

    for depth, message in ((0, "raise depth"), (2, "lower depth")):
        with pytest.raises(UserError, match=message):
            LazyDataset(tmp_path, mappings, depth)
    png("RED/a/LR9.png", (3, 2), np.uint16)
    assert "LR9.png is 2×3" in str(*LazyDataset(tmp_path, mappings, 1).problems())
    (tmp_path / "RED/a/QM9.png").rename(tmp_path / "RED/a/QM8.png")
    with pytest.raises(UserError, match=r"LR9.png where the matching frame is QM8"):
        LazyDataset(tmp_path, mappings, 1)
    (tmp_path / "RED/a/QM8.png").unlink()
    with pytest.raises(UserError, match="3 frames of lrs but 2 of qms"):
        LazyDataset(tmp_path, mappings, 1)


@pytest.mark.parametrize("bands", [["B1", "B11"], "*_B*.tif", {"B1": "*B1.tif", "B11": "*B11.*"}])
def test_bands_are_listed_matched_or_named(png, tmp_path, bands):
    for name in ("s1", "s2"):
        geotiff(tmp_path / name / f"{name}_B1.tif", np.full((6, 6), 1000, np.uint16), nodata=0)
        geotiff(tmp_path / name / f"{name}_B11.tif", np.full((2, 2), 5000, np.uint16))
        png(f"{name}/label.png", (6, 6))
    mappings = {"hr": bands, "label": "label.png"}
    entry = LazyMultiSpectralDataset(tmp_path, mappings, labels=["label"], max_value=4000)[1]
    assert {band: x.unique().item() for band, x in entry.hr.items()} == {"B1": 0.25, "B11": 1.25}
    assert entry.label.shape == (1, 6, 6) and entry.hr_mask["B11"].shape == (1, 2, 2)
    (tmp_path / "s2/s2_B11.tif").unlink()
    with pytest.raises(UserError, match=r"s2.*B11"):
        LazyMultiSpectralDataset(tmp_path, mappings)


@pytest.mark.parametrize("scale", [2, 3, 4])
def test_a_made_lr_is_set5s_own(sample_data, scale):
    folders = {"hr": sample_data / "set5/hr"}
    given = ImageFolders(folders | {"lr": sample_data / f"set5/lr_x{scale}"})
    for made, read in zip(ImageFolders(folders, scale), given, strict=True):
        assert torch.equal(made.lr, read.lr) and torch.equal(made.hr, read.hr)


def test_probav_as_it_is_laid_out(sample_data):
    mappings = {"lrs": "LR*.png", "qms": "QM*.png", "hr": "HR.png", "hr_mask": "SM.png"}
    data = LazyDataset(sample_data / "probav/train", mappings, 1, masks=["qms", "hr_mask"])
    frame = np.array(Image.open(sample_data / "probav/train/RED/imgset0000/LR011.png"))
    assert torch.equal(data[0].lrs[:, 11], scaled(frame, 65535))
    clear = data[0].qms.sum((0, 2, 3))
    assert (clear == clear.max()).nonzero().flatten().tolist() == [2, 3, 4, 5, 6, 7, 9, 12, 13]
    (batch,) = TrainingBatches(data, 2, steps_per_epoch=1, patch_size=96)
    assert batch.lrs.shape == batch.qms.shape == (2, 1, 17, 32, 32) and batch.hr_mask.all()


def test_sentinel2_as_it_is_laid_out(sample_data):
    reduce = Resize(0.5).set_io({"inputs": {"image": "hr"}, "outputs": "lrs"})
    options = {"max_value": 10000, "exclude": "S2A_*", "transforms": [reduce]}
    data = LazyMultiSpectralDataset(sample_data / "sentinel2", {"hr": "B*.tif"}, **options)
    band = tifffile.imread(sample_data / "sentinel2" / data[0].name / "B8A.tif")
    assert len(data) == 4 and torch.equal(data[0].hr["B8A"], scaled(band, 10000))
    (batch,) = TrainingBatches(data, 4, patch_size=48)
    assert [batch.lrs[band].shape[-1] for band in ("B02", "B8A", "B01")] == [24, 12, 4]


def test_scaling_tells_of_no_data_in_any_part_of_a_joined_set(tmp_path):
    for name, value in (("whole", 1.0), ("gaps", float("nan"))):
        write_image(tmp_path / name / "a.tif", torch.tensor([[[value, 1.0]]]))
    whole, gaps = (ImageFolders({"hr": tmp_path / name}) for name in ("whole", "gaps"))
    found = [each.specs()["hr"].nodata for each in (whole, gaps, whole + gaps)]
    assert found == [False, True, True]


def test_a_max_value_that_would_leave_large_floats_unscaled_is_refused(tmp_path):
    write_image(tmp_path / "hr" / "a.tif", torch.full((1, 2, 2), 5000.0))
    write_image(tmp_path / "unit" / "a.tif", torch.full((1, 2, 2), 0.5))
    write_image(tmp_path / "lr" / "a.tif", torch.full((1, 2, 2), 5000).to(torch.uint16))
    folders = {"hr": tmp_path / "hr", "lr": tmp_path / "lr"}
    with pytest.raises(UserError, match=r"a.tif holds floats.*Divide.*10000.*image: hr"):
        ImageFolders(folders, max_value=10000)[0]
    divide = Divide(10000).set_io({"inputs": {"image": "hr"}})
    assert ImageFolders(folders, max_value=10000, transforms=divide)[0].hr.max() == 0.5
    assert ImageFolders(folders, max_value={"lr": 10000})[0].hr.max() == 5000
    assert ImageFolders(folders | {"hr": tmp_path / "unit"}, max_value=10000)[0].hr.max() == 0.5


def test_no_image_of_a_folder_is_lost_silently(png, tmp_path):
    pixels = {name: png(name, (4, 4, 3)) for name in ("a.png", "b.ppm", "c.gif")}
    data = ImageFolders({"hr": tmp_path})
    assert len(data) == 3 and torch.equal(data[1].hr, scaled(pixels["b.ppm"]))
    assert "c.gif: it is not a PNG" in str(*data.problems())
    assert ImageFolders({"hr": tmp_path}, exclude="c").problems() == []
    png("c.png", (4, 4, 3))
    assert ImageFolders({"hr": tmp_path}).problems() == []


@pytest.mark.parametrize(
    ("first", "second", "max_value", "alike"),
    [
        (np.uint8(51), np.uint16(13107), None, True),
        (np.uint8(51), np.float32(0.2), None, True),
        (np.uint16(2000), np.int16(2000), 10000, True),
        (np.uint16(2000), np.float32(0.2), 10000, True),
        (np.uint8(51), np.float32(51), None, False),
        (np.uint16(2000), np.float32(2000), 10000, False),
        (np.uint16(2000), np.uint8(51), 10000, False),
        (np.uint16(2000), np.int16(2000), None, False),
        (np.uint16(2000), np.int32(2000), None, False),
    ],
)
def test_files_of_several_types_share_a_scale_or_are_refused(
    tmp_path, first, second, max_value, alike
):
    for name, value in (("a", first), ("b", first), ("c", second)):
        geotiff(tmp_path / f"{name}.tif", np.full((2, 2), value))
    data = ImageFolders({"hr": tmp_path}, max_value=max_value)
    if alike:
        assert [entry.hr.mean().item() for entry in data] == pytest.approx([0.2] * 3)
    else:
        assert f"c.tif holds torch.{second.dtype}" in str(*data.problems())


def test_statistics_leave_no_data_out(tmp_path):
    geotiff(tmp_path / "x/a.tif", np.array([[np.nan, 2, 4, 9]], np.float32))
    geotiff(tmp_path / "y/a.tif", np.array([[255, 0, 1, 1]], np.uint8), nodata=255)
    geotiff(tmp_path / "m/a.tif", np.array([[1, 1, 1, 0]], np.uint8))
    data = ImageFolders(under(tmp_path, "x", "y", "m"), masks=["m"], labels=["y"])
    assert stats.channel_mean_std(data, "x").mean == [5]
    assert stats.channel_mean_std(data, "x", mask_field="m").mean == [3]
    assert stats.value_range(data, "x", (0, 100)).bounds() == (2, 9)
    assert stats.class_counts(data, "y").tolist() == [1, 2]


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.filterwarnings("ignore")
def test_a_mask_band_marks_no_data(tmp_path, count):
    rasterio = pytest.importorskip("rasterio")
    valid = np.random.default_rng(0).random((16, 20)) < 0.7
    with rasterio.open(tmp_path / "a.tif", "w", "GTiff", 20, 16, count, dtype="uint8") as file:
        file.write(np.full((count, 16, 20), 255, np.uint8))
        file.write_mask(valid)
        file.build_overviews([2])
    entry = ImageFolders({"hr": tmp_path, "m": tmp_path}, masks=["m"])[0]
    assert np.array_equal(entry.hr_mask, [valid] * count) and np.array_equal(entry.m, [valid])
    assert np.array_equal(entry.hr, entry.hr_mask)

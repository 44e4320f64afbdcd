import numpy as np
import pytest
import torch
from PIL import Image
from torch.testing import assert_close

from srforge import files, models
from srforge.data import FieldSpec
from srforge.dataset import LazyDataset
from srforge.errors import UserError
from srforge.inference import Predictor, predict
from srforge.ops.resize import resize
from tests.models.networks import SMALL, bands, small_dsen2, stirred


def saved(path, channels=3, dtype=torch.uint8, size=(21, 26), **options):
    pixels = files.to_stored(torch.rand(channels, *size), dtype)
    files.write_image(path, pixels, **options)
    return pixels


def on_cpu(model, *args, **options):
    return Predictor(model, *args, **{"tile": 8, "device": "cpu", **options})


def assert_holds(path, expected):
    """Equal but for a value that rounds the other way."""
    pixels = files.read_image(path).pixels
    assert pixels.dtype == expected.dtype
    level = 1e-5 if pixels.is_floating_point() else 1
    assert_close(pixels.double(), expected.double(), atol=level, rtol=0)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.uint16])
@pytest.mark.parametrize("channels", [1, 2, 3, 4])
def test_depth_grey_and_alpha_are_kept(tmp_path, dtype, channels):
    model, pixels = stirred(SMALL["Compact"](2)), saved(tmp_path / "in/a [é].png", channels, dtype)
    if channels in (2, 4):  # All shows, so no colour is filled in.
        pixels[-1] = files.to_stored(0.25 + 0.75 * files.to_float(pixels[-1]), dtype)
        files.write_image(tmp_path / "in/a [é].png", pixels)
    assert predict(on_cpu(model), tmp_path / "in", tmp_path / "out") == [tmp_path / "out/a [é].png"]
    image, colours = files.to_float(pixels), 1 if channels < 3 else 3
    expected = files.to_stored(model(image[None, :colours].expand(1, 3, -1, -1))[0], dtype)
    expected = files.to_grey(expected) if colours == 1 else expected
    if channels > colours:
        expected = torch.cat([expected, files.to_stored(resize(image[-1:], 2), dtype)])
    assert_holds(tmp_path / "out/a [é].png", expected)


@pytest.mark.parametrize(("name", "dtype"), [("a.tif", torch.uint16), ("a.npy", torch.float32)])
def test_bands_and_the_training_range_are_kept(tmp_path, name, dtype):
    model, pixels = stirred(models.Compact(2, channels=5)), saved(tmp_path / name, 5, dtype)
    scaling = {"image": FieldSpec("image", torch.uint16, 10000)}
    (path,) = predict(on_cpu(model, scaling), tmp_path / name, tmp_path / "out")
    sharp = model(files.to_float(pixels, 10000)[None])[0]
    assert path.name == name
    assert_holds(path, files.to_stored(sharp, dtype, 10000))


def test_bicubic_rounds_as_matlab_does_and_jpegs_become_png(tmp_path):
    saved(tmp_path / "a.jpg", quality=90)
    steps = []
    (path,) = predict(
        on_cpu(models.Bicubic(3)), tmp_path / "a.jpg", tmp_path / "out", lambda *s: steps.append(s)
    )
    expected = resize(files.read_image(tmp_path / "a.jpg").pixels, 3)
    assert np.array_equal(Image.open(tmp_path / "out/a.png"), expected.permute(1, 2, 0))
    assert path.suffix == ".png" and steps == sorted(steps) and steps[-1] == (1, 1)


def test_a_pair_of_dates_gives_a_map_in_the_values_of_the_labels(tmp_path):
    model = models.ChangeUNet(features=2).eval()
    dates = [files.to_float(saved(tmp_path / f"in/{folder}/x.png"))[None] for folder in "AB"]
    model.classify.bias.data[1] -= model(*dates).diff(dim=1).mean()
    scaling = {
        "before": {"folder": "A"},
        "after": {"folder": "B"},
        "label": {"kind": "labels", "label_map": {"255": 1}},
    }
    scaling = {field: FieldSpec.from_json(saved) for field, saved in scaling.items()}
    (path,) = predict(on_cpu(model, scaling, target="label"), tmp_path / "in", tmp_path / "out")
    expected = 255 * model(*dates).argmax(1).byte()
    assert expected.unique().tolist() == [0, 255]
    assert torch.equal(files.read_image(path).pixels, expected)
    pair = {"before": tmp_path / "in/A/x.png", "after": tmp_path / "in/B/x.png"}
    (path,) = predict(on_cpu(model), pair, tmp_path / "map.png")
    assert torch.equal(files.read_image(path).pixels, expected)


def test_frame_stacks_are_read_as_in_training(tmp_path):
    for scene, frames in ("red/a[1]", 2), ("red/b", 3):
        for name in ["HR", *(f"LR{index}" for index in range(frames))]:
            saved(tmp_path / f"in/{scene}/{name}.png", 1, torch.uint16)
    model = stirred(models.HighResNet(3, features=4))
    dataset = LazyDataset(tmp_path / "in", {"lrs": "LR*.png"}, depth=1)
    predictor = on_cpu(model, dataset.specs())
    paths = predict(predictor, tmp_path / "in", tmp_path / "out")
    paths += predict(predictor, tmp_path / "in/red/a[1]", tmp_path / "one.png")
    assert [path.stem for path in paths] == ["red_a[1]", "red_b", "one"]
    for path, entry in zip(paths, [dataset[0], dataset[1], dataset[0]], strict=True):
        sharp = model(entry.lrs[None], entry.alphas[None])[0]
        assert_holds(path, files.to_stored(sharp, torch.uint16))


def test_bands_become_a_file_each(tmp_path):
    model, lrs = stirred(small_dsen2()), bands(7, 9)
    for band, image in lrs.items():
        files.write_image(tmp_path / f"in/scene/{band}.tif", image[0])
    paths = predict(on_cpu(model), tmp_path / "in", tmp_path / "out")
    assert paths == [tmp_path / "out/scene/B05.tif", tmp_path / "out/scene/B01.tif"]
    for path in paths:
        assert_holds(path, model(lrs)[path.stem][0])
    with pytest.raises(UserError, match="is an input"):
        predict(on_cpu(model), tmp_path / "in", tmp_path / "in")


@pytest.mark.parametrize(
    ("source", "destination", "message"),
    [
        ("in", "in", "holds the inputs"),
        ("in", "link", "holds the inputs"),
        ("in/a.png", "in", "holds the inputs"),
        ("in/a.png", "link/../in/a.png", "is an input"),
        ("in", "b.png", "need a folder"),
        ("absent", "out", "does not exist"),
    ],
)
def test_inputs_are_never_replaced(tmp_path, source, destination, message):
    pixels = saved(tmp_path / "in/a.png")
    (tmp_path / "link").symlink_to(tmp_path / "in")
    with pytest.raises(UserError, match=message):
        predict(on_cpu(models.Bicubic(2)), tmp_path / source, tmp_path / destination)
    assert torch.equal(files.read_image(tmp_path / "in/a.png").pixels, pixels)


def test_colliding_names_and_wrong_bands_are_refused(tmp_path):
    saved(tmp_path / "in/a.png")
    saved(tmp_path / "in/a.tif", 5)
    saved(tmp_path / "in/a.jpg", quality=90)
    with pytest.raises(UserError, match=r"a\.jpg and .*a\.png would both be saved as"):
        predict(on_cpu(models.Compact(2)), tmp_path / "in", tmp_path / "out")
    with pytest.raises(UserError, match=r"a\.tif has 5 channel"):
        predict(on_cpu(models.Compact(2)), tmp_path / "in/a.tif", tmp_path / "out")


def test_a_trained_range_holds_for_other_types_or_is_refused(tmp_path):
    class Square(torch.nn.Module):
        def forward(self, image):
            return image**2

    scaling = {"image": FieldSpec("image", torch.uint16, 10000)}
    predictor, path = on_cpu(Square(), scaling), tmp_path / "a.tif"
    for dtype, value in (torch.int16, 5000), (torch.int32, 5000), (torch.float32, 0.5):
        files.write_image(path, torch.full((1, 4, 4), value, dtype=dtype))
        (result,) = predict(predictor, path, tmp_path / "out")
        assert_holds(result, torch.full((1, 4, 4), value / 2).to(dtype))
    files.write_image(path, torch.full((1, 4, 4), 5000.0))
    with pytest.raises(UserError, match="floats divided by 10000"):
        predict(predictor, path, tmp_path / "out")


def test_a_format_that_cannot_be_written_is_not_taken_for_a_folder(tmp_path):
    saved(tmp_path / "a.png")
    with pytest.raises(UserError, match=r"one of \.png"):
        predict(on_cpu(models.Bicubic(2)), tmp_path / "a.png", tmp_path / "large.gif")

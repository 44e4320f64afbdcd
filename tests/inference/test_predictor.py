import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

from srforge import models, transform
from srforge.data import Entry
from srforge.errors import UserError
from srforge.inference import Predictor
from srforge.tiling import Tiling, stitched
from tests.models.networks import SMALL, bands, small_dsen2, stirred


@given(*[st.integers(1, 40)] * 2, st.integers(2, 12), st.integers(0, 7), st.booleans())
def test_pieces_cover_the_picture_once(height, width, tile, margin, blend):
    picture = torch.rand(1, 3 * height, 3 * width)
    total = torch.zeros_like(picture)

    def compute(window, count):
        return {("x",): picture[:, *window.slices(3 * window.height, 3 * window.width)]}

    tiling = Tiling(tile, margin, blend * min(tile, margin) // 2)
    for window, pieces in stitched(compute, height, width, tiling):
        total[:, *window.slices(3 * window.height, 3 * window.width)] += pieces["x",]
    assert_close(total, picture)


@pytest.mark.parametrize("name", SMALL)
@pytest.mark.parametrize("scale", [2, 3])
def test_tiles_equal_the_whole(name, scale, device):
    model, images = stirred(SMALL[name](scale)), torch.rand(2, 3, 45, 61)
    expected = model(images)
    tolerance = 1e-5 if device.type == "cpu" else 1 / 255
    actual = Predictor(model, tile=16, device=device)(images)
    assert_close(actual, expected, atol=tolerance, rtol=0)
    assert model.training


def test_a_deep_rrdbnet_has_margins_far_below_its_reach():
    model, image = models.RRDBNet(2, features=4, blocks=23, growth=2), torch.rand(1, 3, 3, 600)
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d):
            nn.init.kaiming_normal_(layer.weight, a=1)
    whole = model(image)
    assert whole.std() > 0.1
    widths = []
    model.head.register_forward_hook(lambda _, given, __: widths.append(given[0].shape[-1]))
    assert_close(Predictor(model, tile=256, device="cpu")(image), whole, atol=2e-5, rtol=0)
    assert widths[-1] < 300


@pytest.mark.parametrize(
    ("build", "fields"),
    [
        (
            lambda: models.ChangeUNet(features=2),
            lambda: dict(zip(["before", "after"], torch.rand(2, 1, 3, 19, 333), strict=True)),
        ),
        (
            lambda: models.HighResNet(3, features=4),
            lambda: {"lrs": torch.rand(1, 1, 3, 9, 99), "alphas": torch.tensor([[1, 0, 1]])},
        ),
        (small_dsen2, lambda: {"lrs": bands(15, 19)}),
        (lambda: small_dsen2(2), lambda: {"lrs": bands(15, 19)}),
        (lambda: models.Bicubic(2), lambda: {"image": bands(15, 19)}),
    ],
)
def test_pairs_stacks_and_bands_tile_exactly(build, fields):
    model, entry = stirred(build()).eval(), Entry(fields())
    assert_close(Predictor(model, tile=30, device="cpu")(entry), model(entry).output)


class TileMean(nn.Module):
    def forward(self, image):
        return image.mean().expand_as(image)


def test_a_model_that_sees_everything_leaves_no_seam():
    ramp = torch.linspace(0, 1, 256)
    result = Predictor(TileMean(), tile=64)((ramp + ramp[:, None])[None, None])
    assert result.max() - result.min() > 1
    # Neighbouring tiles differ by a quarter, spread over 32 pixels.
    assert max(result.diff(dim=axis).abs().max() for axis in (-1, -2)) < 0.26 / 32


def test_tiles_that_change_the_result_are_warned_of_once(caplog):
    image = torch.rand(1, 1, 600, 600).cumsum(-1)
    assert_close(Predictor(TileMean(), device="cpu")(image), image.mean().expand_as(image))
    assert not caplog.records
    predictor = Predictor(TileMean(), tile=300, device="cpu")
    assert predictor(image).std() > 1 and predictor(image).shape == image.shape
    assert caplog.text.count("Leave the tile size out") == 1


def test_self_ensemble_is_the_mean_of_eight_symmetries():
    model, image = stirred(SMALL["Compact"](2)), torch.rand(1, 3, 21, 30)
    turned = [model(image.rot90(k, (2, 3))).rot90(-k, (2, 3)) for k in range(4)]
    flipped = [model(image.flip(3).rot90(k, (2, 3))).rot90(-k, (2, 3)).flip(3) for k in range(4)]
    actual = Predictor(model, tile=8, self_ensemble=True, device="cpu")(image)
    assert_close(actual, torch.stack(turned + flipped).mean(0))


@pytest.mark.parametrize("step", [lambda: transform.Multiply(0.5), lambda: transform.CropBorder(2)])
def test_steps_before_and_after_the_model_match_the_untiled_pipeline(step):
    model, entry = stirred(SMALL["Compact"](2)), Entry(image=torch.rand(1, 3, 30, 41))
    before, after = step(), step().set_io({"inputs": {"image": "output"}, "outputs": "final"})
    predictor = Predictor(
        model, transforms=[before], postprocessing=[after], output="final", tile=8, device="cpu"
    )
    assert_close(predictor(entry), after(model(before(entry))).final)


def test_a_model_that_shrinks_images_cannot_be_tiled():
    model, image = nn.Conv2d(1, 1, 3), torch.rand(1, 1, 9, 99)
    assert Predictor(model, tile=0)(image).shape == (1, 1, 7, 97)
    with pytest.raises(UserError, match="tile size of 0"):
        Predictor(model, tile=16)(image)


def test_predicting_leaves_frozen_layers_frozen():
    network = nn.Sequential(nn.Conv2d(1, 1, 1), nn.BatchNorm2d(1).eval())
    Predictor(network, device="cpu")(torch.rand(1, 1, 4, 4))
    assert [layer.training for layer in network] == [True, False]

import io

import numpy as np
import pytest
import torch
from PIL import Image
from skimage.filters import gaussian
from torch.testing import assert_close

from srforge.errors import UserError
from srforge.transform import GaussianBlur, GaussianNoise, JpegCompression, Resize


@pytest.mark.parametrize("shape", [(3, 20, 17), (1, 2, 3)])
def test_blur_matches_scikit_image_even_under_autocast(shape, device):
    image = torch.rand(shape)
    expected = gaussian(image.numpy(), 2, mode="reflect", truncate=3, channel_axis=0)
    with torch.autocast(device.type, torch.bfloat16):
        assert_close(GaussianBlur(2)(image.to(device)).cpu(), torch.from_numpy(expected))
    batched = GaussianBlur(2).drawing_from(torch.Generator())
    assert_close(batched(image.to(device)).cpu(), torch.from_numpy(expected))


def test_each_image_draws_its_own_blur_from_the_range():
    points = torch.zeros(100, 2, 13, 13)
    points[..., 6, 6] = 1
    spread = (GaussianBlur([1, 2])(points).sum(-1) * torch.arange(-6, 7) ** 2).sum(-1).sqrt()
    assert torch.equal(spread[:, 0], spread[:, 1])
    assert 0.99 < spread.min() < 1.1 and 1.9 < spread.max() < 2


def test_noise_has_the_stated_strength():
    black = torch.zeros(40, 3, 32, 32)
    assert GaussianNoise(0.1)(black).std() == pytest.approx(0.1, rel=0.02)
    strengths = GaussianNoise([0.1, 0.3])(black).std((1, 2, 3))
    assert 0.09 < strengths.min() < 0.13 and 0.27 < strengths.max() < 0.32
    grey = GaussianNoise(0.1, grey=True)(black)
    assert grey.any() and torch.equal(grey[:, 0], grey[:, 2])


def test_probability_leaves_some_images_untouched():
    changed = GaussianNoise(1, probability=0.25)(torch.zeros(1000, 1, 2, 2)).any((1, 2, 3))
    assert 200 < changed.sum() < 300


def through_pillow(pixels, quality):
    file = io.BytesIO()
    Image.fromarray(pixels.permute(1, 2, 0).squeeze(2).numpy()).save(file, "jpeg", quality=quality)
    return torch.tensor(np.atleast_3d(Image.open(file))).permute(2, 0, 1) / 255


@pytest.mark.parametrize("channels", [1, 3])
def test_jpeg_matches_pillow_at_every_quality_of_its_range(channels):
    pixels = torch.randint(256, (channels, 19, 21), dtype=torch.uint8)
    expected = [through_pillow(pixels, quality) for quality in (30, 31, 32)]
    results = JpegCompression([30, 32])((pixels / 255).expand(30, -1, -1, -1))
    matches = torch.tensor([[torch.equal(r, e) for e in expected] for r in results])
    assert matches.any(1).all() and matches.any(0).all()


def test_a_pipeline_is_a_function_of_the_seed():
    steps = [
        GaussianBlur([0.2, 2]),
        Resize(0.5),
        GaussianNoise([0, 0.1]),
        JpegCompression([30, 95]),
    ]
    clean = torch.rand(2, 3, 16, 16)

    def degrade(seed, image=clean):
        torch.manual_seed(seed)
        for step in steps:
            image = step(image)
        return image

    assert torch.equal(degrade(1), degrade(1)) and not torch.equal(degrade(1), degrade(2))
    assert [step.random for step in steps] == [True, False, True, True]
    assert not GaussianBlur(1).random and GaussianBlur(1, probability=0.5).random
    degrade(1, clean.requires_grad_()).sum().backward()
    assert clean.grad.sum() == pytest.approx(2 * 3 * 8 * 8)


@pytest.mark.parametrize(
    ("image", "cause"),
    [
        (torch.zeros(4, 8, 8), "channels"),
        (torch.zeros(3, 8, 8).byte(), "ToFloat"),
        (torch.full((3, 8, 8), 200.0), r"\[0, 1\]"),
    ],
)
def test_jpeg_refuses_what_it_cannot_hold(image, cause):
    with pytest.raises(UserError, match=cause):
        JpegCompression(50)(image)

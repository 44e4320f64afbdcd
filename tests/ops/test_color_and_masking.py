import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.ndimage import minimum_filter
from skimage.color import rgb2ycbcr
from torch.testing import assert_close

from srforge.ops.color import luma, quantize
from srforge.ops.masking import erode_mask


def test_luma_is_that_of_scikit_image_on_any_scale():
    image = torch.rand(3, 9, 7, dtype=torch.float64)
    expected = torch.from_numpy(rgb2ycbcr(image.numpy(), channel_axis=0)[:1])
    for data_range in 1, 255, 10000:
        assert_close(luma(image * data_range, data_range), expected * data_range / 255)
    assert_close(luma(image, rounded=True), expected.round() / 255)


def test_luma_refuses_other_channel_counts():
    with pytest.raises(ValueError, match="1 or 3"):
        luma(torch.rand(4, 2, 2))


def test_rounding_passes_the_gradient_through_and_leaves_its_input():
    image = torch.tensor([0.301, 1.5], requires_grad=True)
    rounded = quantize(image, 10)
    assert_close(rounded, torch.tensor([0.3, 1.0]))
    assert torch.autograd.grad(rounded.sum(), image)[0].tolist() == [1, 0]
    assert image.tolist() == pytest.approx([0.301, 1.5])


@given(st.integers(1, 13), st.integers(1, 20), st.integers(1, 20))
def test_erosion_is_the_minimum_filter_of_scipy(size, height, width):
    mask = torch.rand(height, width)
    expected = minimum_filter(mask.numpy(), size, mode="constant", cval=1)
    assert_close(erode_mask(mask, size), torch.from_numpy(expected))
    assert erode_mask(mask > 0.1, size).tolist() == (expected > 0.1).tolist()


@pytest.mark.parametrize("rounded", [False, True])
def test_the_luma_of_a_large_image_is_that_of_its_rows(rounded):
    image = torch.randint(256, (701, 903, 3), dtype=torch.uint8).permute(2, 0, 1)
    rows = [luma(row, 255, rounded) for row in image.split(100, -2)]
    assert torch.equal(luma(image, 255, rounded), torch.cat(rows, -2))

"""What saving as a JPEG and reading it back does to pixels.

On a GPU, libjpeg's integer arithmetic is followed step by step, so the result is the same to the
bit. It is done in float64, which holds every sum exactly and which autocast and TF32 leave alone.
"""

import functools

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

# fmt: off
_STEPS = [  # For luma and for chroma at quality 50: tables K.1 and K.2 of ITU-T T.81.
    [[16, 11, 10, 16, 24, 40, 51, 61], [12, 12, 14, 19, 26, 58, 60, 55],
     [14, 13, 16, 24, 40, 57, 69, 56], [14, 17, 22, 29, 51, 87, 80, 62],
     [18, 22, 37, 56, 68, 109, 103, 77], [24, 35, 55, 64, 81, 104, 113, 92],
     [49, 64, 78, 87, 103, 121, 120, 101], [72, 92, 95, 98, 112, 100, 103, 99]],
    [[17, 18, 24, 47, *[99] * 4], [18, 21, 26, 66, *[99] * 4], [24, 26, 56, *[99] * 5],
     [47, 66, *[99] * 6], *[[99] * 8] * 4],
]
_HALF_DCT = [  # 2¹³ √8 times the orthonormal DCT, as libjpeg's factors multiply out.
    [8192, 8192, 8192, 8192], [11363, 9633, 6437, 2260], [10703, 4433, -4433, -10703],
    [9633, -2259, -11362, -6436], [8192, -8192, -8192, 8192], [6437, -11362, 2261, 9633],
    [4433, -10704, 10704, -4433], [2260, -6436, 9633, -11363],
]
_COLOURS = [  # 2¹⁶ times the matrices from RGB to YCbCr, and back.
    [[19595, 38470, 7471], [-11059, -21709, 32768], [32768, -27439, -5329]],
    [[65536, 0, 91881], [65536, -22554, -46802], [65536, 116130, 0]],
]
# fmt: on


def through_libjpeg(pixels: Tensor, qualities: list[int]) -> Tensor:
    """`[N, 1 or 3, H, W]` bytes after a real encoder, with chroma at half size."""
    import imagecodecs

    results = np.empty(pixels.shape, np.uint8)
    for planes, result, quality in zip(pixels.cpu().numpy(), results, qualities, strict=True):
        file = imagecodecs.jpeg8_encode(np.ascontiguousarray(np.dstack(planes)), level=quality)
        result[:] = np.atleast_3d(imagecodecs.jpeg8_decode(file)).transpose(2, 0, 1)
    return torch.from_numpy(results)


def like_libjpeg(pixels: Tensor, qualities: Tensor) -> Tensor:
    """The same, on the device of `pixels` and `qualities`."""
    tables, dct, colours = _constants(pixels.device)
    percent = torch.where(qualities < 50, 5000 // qualities, 200 - 2 * qualities)
    steps = ((tables * percent.view(-1, 1, 1, 1) + 50) // 100).clamp(1, 255)
    if pixels.shape[1] == 1:
        return _quantised(pixels.double(), steps[:, 0], dct).to(torch.uint8)
    planes = torch.einsum("oc,nchw->nohw", colours[0], pixels.double())
    luma = _quantised(_shifted(planes[:, :1], 16), steps[:, 0], dct)
    chroma = _halved(_shifted(planes[:, 1:] - 1, 16) + 128)
    height, width = pixels.shape[-2:]
    chroma = _quantised(chroma, steps[:, 1], dct)[..., : (width + 1) // 2]
    planes = torch.cat([luma, _doubled(chroma)[..., :height, :width] - 128], 1)
    rgb = _shifted(torch.einsum("oc,nchw->nohw", colours[1], planes), 16)
    return rgb.clamp(0, 255).to(torch.uint8)


@functools.cache
def _constants(device: torch.device) -> tuple[Tensor, ...]:
    dct = [[*row, *((-1) ** k * v for v in row[::-1])] for k, row in enumerate(_HALF_DCT)]
    return tuple(torch.tensor(v).to(device, torch.float64) for v in (_STEPS, dct, _COLOURS))


def _shifted(values: Tensor, bits: int) -> Tensor:
    return (values / 2**bits).add_(0.5).floor_()


def _filled(planes: Tensor, rows: int, columns: int) -> Tensor:
    """With the last row and column repeated up to multiples of these."""
    height, width = planes.shape[-2:]
    return functional.pad(planes, (0, -width % columns, 0, -height % rows), "replicate")


def _quantised(planes: Tensor, steps: Tensor, dct: Tensor) -> Tensor:
    """The planes after each block's DCT was rounded to multiples of `steps`, `[N, 8, 8]`."""
    blocks = _filled(planes - 128, 8, 8).unfold(2, 8, 8).unfold(3, 8, 8)
    steps = steps[:, None, None, None]
    eightfold = _shifted(dct @ _shifted(blocks @ dct.T, 11), 15)
    kept = _shifted(eightfold.abs() / steps, 3) * steps * eightfold.sign()
    blocks = (_shifted(_shifted(dct.T @ kept, 11) @ dct, 18) + 128).clamp(0, 255)
    height, width = planes.shape[-2:]
    return blocks.transpose(3, 4).flatten(4).flatten(2, 3)[..., :height, :width]


def _halved(planes: Tensor) -> Tensor:
    sums = functional.avg_pool2d(_filled(planes, 2, 16), 2, divisor_override=1)
    sums[..., ::2] -= 1  # Ties round down and up in turn.
    return _shifted(sums, 2)


def _doubled(planes: Tensor) -> Tensor:
    if planes.shape[-1] <= 2:  # Too narrow for libjpeg to interpolate.
        return functional.interpolate(planes, scale_factor=2)
    sums = functional.interpolate(planes, scale_factor=2, mode="bilinear") * 16
    sums[..., 1::2] -= 1
    return _shifted(sums, 4)

"""Small made-up data sets, so that each template trains before there is any real data."""

from collections.abc import Iterator

import numpy as np
import torch
from skimage import draw
from torch import Tensor

from srforge.files import to_stored
from srforge.ops.resize import resize

Files = Iterator[tuple[str, Tensor | str]]

_SPLITS = {"training": 16, "validation": 4}
_VEGETATION, _CLOUD = 4, 9


def _scene(rng: np.random.Generator, channels: int, size: int, materials: int = 0) -> Tensor:
    """Overlapping discs and triangles in [0, 1], drawn large and reduced for smooth edges."""
    side = 2 * size
    canvas = np.full((side, side, channels), 0.5, dtype=np.float32)
    # A few materials tie the channels to one another, as in a real spectrum.
    palette = np.random.default_rng(0).uniform(0.1, 0.9, (materials, channels))
    for _ in range(40):
        centre, radius = rng.uniform(0, side, 2), rng.uniform(side / 20, side / 4)
        if rng.random() < 0.5:
            shape = draw.disk(centre, radius, shape=(side, side))
        else:
            corners = centre + rng.uniform(-2 * radius, 2 * radius, (3, 2))
            shape = draw.polygon(corners[:, 0], corners[:, 1], shape=(side, side))
        canvas[shape] = rng.choice(palette) if materials else rng.uniform(0.1, 0.9, channels)
    return resize(torch.from_numpy(canvas).permute(2, 0, 1), 1 / 2)


def _noisy(rng: np.random.Generator, image: Tensor, sigma: float) -> Tensor:
    return image + torch.from_numpy(rng.normal(0, sigma, image.shape)).float()


def _samples() -> Iterator[tuple[str, str, np.random.Generator]]:
    rng = np.random.default_rng(1)
    for split, count in _SPLITS.items():
        for index in range(count):
            yield split, f"synthetic_{index:02d}", rng


def photographs() -> Files:
    for split, name, rng in _samples():
        yield f"{split}/{name}.png", to_stored(_scene(rng, 3, 96), torch.uint8)


def frame_stacks() -> Files:
    """Four to six shifted, noisy and partly clouded frames of each scene."""
    for split, name, rng in _samples():
        scene = _scene(rng, 1, 96 + 4)
        target_clear = torch.ones(1, 96, 96, dtype=torch.uint8) * 255
        target_clear[:, : rng.integers(12)] = 0
        yield f"{split}/{name}/HR.png", to_stored(scene[:, 2:-2, 2:-2], torch.uint16)
        yield f"{split}/{name}/SM.png", target_clear
        for frame in range(rng.integers(4, 7)):
            top, left = rng.integers(1, 4, 2)
            image = _noisy(rng, resize(scene[:, top : top + 96, left : left + 96], 1 / 3), 0.01)
            clear = np.full((32, 32), 255, dtype=np.uint8)
            if frame % 3 == 2:
                clear[draw.disk(rng.uniform(0, 32, 2), 7, shape=clear.shape)] = 0
            mask = torch.from_numpy(clear)[None]
            clouded = image.masked_fill(mask == 0, 0.95)
            yield f"{split}/{name}/LR{frame:03d}.png", to_stored(clouded, torch.uint16)
            yield f"{split}/{name}/QM{frame:03d}.png", mask


def sentinel2_products() -> Files:
    """Level-2A products with ten bands, of the baselines with and without an offset in turn."""
    fine, coarse = ["B02", "B03", "B04", "B08"], ["B05", "B06", "B07", "B8A", "B11", "B12"]
    for index, (split, name, rng) in enumerate(_samples()):
        product, offset = f"{split}/{name}", -1000 * (index % 2)
        offsets = (f'<BOA_ADD_OFFSET band_id="{k}">{offset}</BOA_ADD_OFFSET>' for k in range(13))
        steps = "<BOA_QUANTIFICATION_VALUE>10000</BOA_QUANTIFICATION_VALUE>"
        yield f"{product}/MTD_MSIL2A.xml", f"<Product>{steps}{''.join(offsets)}</Product>"
        scene = _scene(rng, len(fine + coarse), 96, materials=6) / 2 - offset / 10000
        images = f"{product}/GRANULE/L2A/IMG_DATA"
        for band, image in zip(fine + coarse, scene[:, None], strict=True):
            pixels, size = (image, "10m") if band in fine else (resize(image, 1 / 2), "20m")
            yield f"{images}/R{size}/T_{band}_{size}.jp2", to_stored(pixels, torch.uint16, 10000)
        classes = torch.full((1, 48, 48), _VEGETATION, dtype=torch.uint8)
        classes[:, : index % 5] = _CLOUD
        yield f"{images}/R20m/T_SCL_20m.jp2", classes


def image_pairs() -> Files:
    """A scene before and after some bright buildings appear, under other light."""
    for split, name, rng in _samples():
        before = _scene(rng, 3, 64) * 0.7
        after, label = before * rng.uniform(0.85, 1.15), torch.zeros(1, 64, 64, dtype=torch.uint8)
        for _ in range(3):
            (top, left), (height, width) = rng.integers(0, 52, 2), rng.integers(6, 16, 2)
            building = (slice(None), slice(top, top + height), slice(left, left + width))
            after[building], label[building] = rng.uniform(0.75, 1), 255
        yield f"{split}/A/{name}.png", to_stored(_noisy(rng, before, 0.02), torch.uint8)
        yield f"{split}/B/{name}.png", to_stored(_noisy(rng, after, 0.02), torch.uint8)
        yield f"{split}/label/{name}.png", label


def land_cover() -> Files:
    """Land with ponds, a road and a few small buildings, and labels in the colours of a map."""
    looks = torch.tensor([[0.6, 0.5, 0.3], [0.1, 0.3, 0.5], [0.3, 0.3, 0.3], [0.9, 0.8, 0.8]])
    colours = torch.tensor([[210, 180, 140], [30, 144, 255], [64, 64, 64], [220, 20, 60]]).byte()
    for split, name, rng in _samples():
        label = np.zeros((64, 64), np.int64)
        for _ in range(2):
            label[draw.disk(rng.uniform(0, 64, 2), rng.uniform(6, 16), shape=label.shape)] = 1
        rows, columns = np.indices(label.shape)
        label[abs(rows - rng.uniform(16, 48) - rng.uniform(-1, 1) * (columns - 32)) < 2.5] = 2
        for top, left in rng.integers(0, 58, (3, 2)):
            label[top : top + 6, left : left + 6] = 3
        image = looks[label].permute(2, 0, 1) * (0.85 + 0.3 * _scene(rng, 1, 64))
        yield f"{split}/images/{name}.png", to_stored(_noisy(rng, image, 0.05), torch.uint8)
        yield f"{split}/labels/{name}.png", colours[label].permute(2, 0, 1)

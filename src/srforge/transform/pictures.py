"""What every crop and flip does to each field of an entry.

Pictures are cut and turned together. A blur kernel stays whole, and turns with them. By shape
alone a `[1, 16, 16]` kernel is also a small picture: a field that may be either is refused.
"""

import functools
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from srforge.data import Entry, named_tensors
from srforge.errors import BadValueError
from srforge.transform.geometry import Sizes, crop, flip_rotate, grid_of, map_pictures

_KERNEL_WORD = re.compile(r"\b(kernel|psf)s?\b(?!.*\b(map|image)s?$)")
_KERNEL_ITSELF = re.compile(r"\b(kernel|psf)s?$")
_PICTURE_WORD = re.compile(
    r"\b([lhs]r|[lh]q|gt|x|y|(low|high|hi)(res)?|input|target|source|image|img|frame|band|mask|qm"
    r"|label|map|depth|guide|ref(erence)?|noisy|clean|blurr(ed|y)|sharp|degraded|pan|ms)s?\b"
)
LARGEST_KERNEL = 64
_LARGEST_MATRIX = 4  # A homography, or a camera's pose.


@functools.lru_cache(maxsize=1024)
def _says(word: re.Pattern[str], name: str) -> bool:
    words = re.findall(r"[A-Z]+s?(?![a-z])|[A-Z]?[a-z]+", name)
    return word.search(" ".join(words).lower()) is not None


def is_kernel(name: str) -> bool:
    """Whether a field is named as a blur kernel is.

    >>> [is_kernel(name) for name in ("kernel", "blurPSF", "kernel_map", "lr")]
    [True, True, False, False]
    """
    return _says(_KERNEL_WORD, name)


def sums_to_one(tensor: Tensor) -> bool:
    """Whether its values are those of a blur kernel, or of one for each channel or frame."""
    height, width = tensor.shape[-2:]
    if not tensor.is_floating_point() or not 0 < height == width <= LARGEST_KERNEL:
        return False
    totals = tensor.sum((-2, -1), dtype=torch.float32)
    error = torch.minimum((totals - 1).abs().max(), (totals.sum() - 1).abs())
    return bool(error < 1e-3 and tensor.max() < 1)  # A mask of one pixel sums to 1 too.


def sample_sizes(sample: Mapping[str, Any]) -> dict[str, tuple[int, int]]:
    """`spatial_sizes` of what is known to be no batch."""
    return {n: (t.shape[-2], t.shape[-1]) for n, t in named_tensors(sample) if t.ndim >= 2}


def without_kernels(sizes: Sizes) -> dict[str, tuple[int, int]]:
    return {name: size for name, size in sizes.items() if not is_kernel(name)}


def picture_sizes(entry: Mapping[str, Any], batch: bool = False) -> dict[str, tuple[int, int]]:
    """The height and width of each picture of a sample, or of a batch."""
    tensors = ((n, t) for n, t in named_tensors(entry) if t.ndim >= 2 + batch)
    return {n: (t.shape[-2], t.shape[-1]) for n, t in tensors if not is_kernel(n)}


def unclear_fields(
    entry: Mapping[str, Any], sizes: Sizes, images: Collection[str], batch: bool = False
) -> list[str]:
    """Those of `sizes` that are not known as `images`, and do not show that they are pictures."""
    height, width = max(sizes.values(), default=(0, 0))

    def shows_it(name: str, tensor: Tensor) -> bool:
        h, w = sizes[name]
        if _PICTURE_WORD.fullmatch(name.lower()) or min(h, w) > LARGEST_KERNEL:
            return True
        # Oblong as the finest is, but for a row or a column lost to rounding.
        oblong = h != w and abs(h * width - w * height) < max(height, width)
        axes = tensor.ndim - batch
        return not sums_to_one(tensor) and (
            (h, w) == (height, width)
            or tensor.dtype == torch.bool
            or name not in entry  # A band.
            or axes > 3  # A stack of frames.
            or (oblong and h > _LARGEST_MATRIX)
            or (_says(_PICTURE_WORD, name) and (axes > 2 or min(h, w) > _LARGEST_MATRIX))
        )

    unknown = {name for name in sizes if name not in images and name.split(".")[0] not in images}
    tensors = named_tensors(entry) if unknown else ()
    return [name for name, tensor in tensors if name in unknown and not shows_it(name, tensor)]


def sizes_to_cut(
    entry: Mapping[str, Any], images: Collection[str], batch: bool = False
) -> dict[str, tuple[int, int]]:
    """`picture_sizes`. A field that a cut or a flip might corrupt, or pass by, is refused."""
    sizes = picture_sizes(entry, batch)
    owner = f" of {entry['name']}" if not batch and entry.get("name") else ""
    for name in listed_images(entry):
        raise BadValueError(
            f"The field {name!r}{owner} is a list of images, which cannot be kept in line with "
            "the others. Stack them as [C, T, H, W], or put them in a dict."
        )
    for name in unclear_fields(entry, sizes, images, batch):
        shape = list(dict(named_tensors(entry))[name].shape)
        raise BadValueError(
            f"The field {name!r}{owner} has shape {shape}, so it may be a small image, to be cut "
            f"with the others, or a matrix. If it is an image, add image_fields = [{name!r}] to "
            f"your dataset's class. If it is a blur kernel, name it {name}_kernel. Flatten any "
            "other matrix to one axis."
        )
    return sizes


def listed_images(fields: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    """The fields that hold images in a list, where cutting and turning would pass them by."""
    for key, value in fields.items():
        if isinstance(value, Mapping):
            yield from listed_images(value, f"{prefix}{key}.")
        elif isinstance(value, list | tuple) and any(getattr(v, "ndim", 0) > 1 for v in value):
            yield f"{prefix}{key}"


def trimmed(sample: Entry, sizes: Sizes | None = None) -> Entry:
    """Without the last rows and columns that a coarser picture has no pixel for."""
    sizes = picture_sizes(sample) if sizes is None else without_kernels(sizes)
    if len(set(sizes.values())) < 2:
        return sample
    grid = grid_of(sizes, sample.get("name") or "the sample")
    return sample if grid.covers(sizes) else crop(sample, grid, 0, 0, grid.height, grid.width)


def turning(sizes: Sizes) -> dict[str, tuple[int, int]]:
    """What a flip moves: pictures and kernels, but no row of numbers such as a `kernel_code`."""
    return {
        name: size
        for name, size in sizes.items()
        if min(size) > 2 or not is_kernel(name) or _says(_KERNEL_ITSELF, name)
    }


def orientations(sizes: Sizes, keep_shape: bool = True) -> int:
    """How many of `flip_rotate`'s codes apply. Oblong kernels only flip, to share a batch."""
    return 4 if any(h != w and (keep_shape or is_kernel(n)) for n, (h, w) in sizes.items()) else 8


def turned(sample: Entry, sizes: Sizes, code: int, keep_shape: bool = True) -> Entry:
    """The pictures and kernels of `sizes` in one of their orientations."""
    sizes = turning(sizes)
    code %= orientations(sizes, keep_shape)
    return map_pictures(lambda _, tensor: flip_rotate(tensor, code), sample, sizes)

"""Which fields of an entry are pictures, and so are cut, flipped and tiled together.

By shape alone, a `[1, 16, 16]` blur kernel is also a small picture. Its name, its dataset or its
size must tell, or it is refused.
"""

import functools
import itertools
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch

from srforge.errors import BadValueError
from srforge.transform.geometry import is_batch, spatial_sizes

_KERNEL_WORD = re.compile(r"\b(kernel|psf)s?\b(?!.*\b(map|image)s?$)")
_PICTURE_WORD = re.compile(
    r"\b([lhs]r|[lh]q|gt|x|y|(low|high|hi)(res)?|input|target|source|image|img|frame|band|mask|qm"
    r"|label|map|depth|guide|ref(erence)?|noisy|clean|blurr(ed|y)|sharp|degraded|pan|ms)s?\b"
)
LARGEST_KERNEL = 64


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


def picture_sizes(entry: Mapping[str, Any]) -> dict[str, tuple[int, int]]:
    """`spatial_sizes`, without the kernels."""
    return {name: size for name, size in spatial_sizes(entry).items() if not is_kernel(name)}


def evident_pictures(entry: Mapping[str, Any], images: Collection[str] = ()) -> frozenset[str]:
    """The pictures that can be nothing else, given that the fields in `images` are such."""
    sizes, axes = picture_sizes(entry), 3 + is_batch(entry)
    height, width = max(sizes.values(), default=(0, 0))
    return frozenset(
        name
        for name, (h, w) in sizes.items()
        if name in images
        or _says(_PICTURE_WORD, name)
        or name not in entry  # A band.
        or entry[name].ndim > axes  # A stack of frames.
        or entry[name].dtype == torch.bool
        or (h, w) == (height, width)
        or min(h, w) > LARGEST_KERNEL
        # Oblong as the finest is, but for a row or a column lost to rounding.
        or (4 < h != w and abs(h * width - w * height) < max(height, width))
    )


def refuse_unclear_fields(entry: Mapping[str, Any], images: Collection[str] = ()) -> None:
    """Refuse a field that cutting and flipping might spoil, or might leave out of line."""
    owner = f" of {entry['name']}" if entry.get("name") and not is_batch(entry) else ""
    for name in itertools.filterfalse(is_kernel, listed_images(entry)):
        raise BadValueError(
            f"The field {name!r}{owner} is a list of images, which cannot be kept in line with "
            "the others. Stack them as [C, T, H, W], or put them in a dict."
        )
    for name in sorted(picture_sizes(entry).keys() - evident_pictures(entry, images)):
        raise BadValueError(
            f"The field {name!r}{owner} has shape {list(entry[name].shape)}. It may be a small "
            "image, to be cut and flipped with the others, or a matrix such as a blur kernel. If "
            f"it is an image, name it {name}_image, or add image_fields = [{name!r}] to your "
            f"dataset's class. If not, name it {name}_kernel, or flatten it to one axis."
        )


def listed_images(fields: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    """The fields that hold images in a list, where cutting and turning would pass them by."""
    for key, value in fields.items():
        if isinstance(value, Mapping):
            yield from listed_images(value, f"{prefix}{key}.")
        elif isinstance(value, list | tuple) and any(getattr(v, "ndim", 0) > 1 for v in value):
            yield f"{prefix}{key}"

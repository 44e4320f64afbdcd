"""Line up the images of one sample, allowing for pixels that a reduction left over."""

from collections.abc import Collection, Mapping
from typing import Any

from srforge.data import Entry
from srforge.errors import BadValueError
from srforge.transform.geometry import Grid, crop
from srforge.transform.pictures import picture_sizes, refuse_unclear_fields

# 100 and 49 pixels are a mistake, not a scale of 100/49.
_LARGEST_DENOMINATOR = 10


def image_sizes(sample: Mapping[str, Any]) -> dict[str, tuple[int, int]]:
    """The height and width of each image of a sample, which is never taken for a batch."""
    return picture_sizes({**sample, "name": ""})


def sizes_to_cut(sample: Mapping[str, Any], images: Collection[str]) -> dict[str, tuple[int, int]]:
    """`image_sizes`, refusing a field that may be no image, unless it is among `images`."""
    refuse_unclear_fields({**sample, "name": str(sample.get("name") or "")}, images)
    return image_sizes(sample)


def grid_of(sizes: Mapping[str, tuple[int, int]], owner: object = "the sample") -> Grid:
    """`Grid.of`, but an image `r` times finer than the coarsest may be `r - 1` pixels too large.

    >>> grid_of({"hr": (256, 512), "lr": (85, 170)})
    Grid(height=85, width=170, ratios={'hr': 3, 'lr': 1})
    """
    height, width = min(sizes.values(), default=(0, 0))
    if height and width:
        ratios = {name: min(h // height, w // width) for name, (h, w) in sizes.items()}
        if all(
            r and (sizes[n][0] // r, sizes[n][1] // r) == (height, width) for n, r in ratios.items()
        ):
            return Grid(height, width, ratios)
    grid = Grid.of(sizes, str(owner))
    if min(grid.ratios.values()) > _LARGEST_DENOMINATOR:
        listed = ", ".join(f"{name} is {w}×{h}" for name, (h, w) in sizes.items())
        raise BadValueError(
            f"In {owner}, {listed}, so their pixels do not line up. Crop them to sizes that differ "
            "by one scale."
        )
    return grid


def trimmed(sample: Entry) -> Entry:
    """Without the last rows and columns that a coarser field has no pixel for."""
    sizes = image_sizes(sample)
    if len(set(sizes.values())) < 2:
        return sample
    grid = grid_of(sizes, sample.get("name") or "the sample")
    return crop(sample, grid, 0, 0, grid.height, grid.width)

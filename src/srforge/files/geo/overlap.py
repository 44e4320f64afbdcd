"""Cut rasters that belong together to the ground that they all cover."""

import math
from collections.abc import Collection, Sequence
from fractions import Fraction
from typing import Any

from srforge.errors import BadFileError
from srforge.files.reader import ImageFile

_TOLERANCE = 0.1  # In pixels of the finest raster.
_LARGEST_DENOMINATOR = 10
_EARTH_DEGREE = 111_195  # Metres.


class FootprintError(BadFileError):
    """Rasters that belong together do not lie on one grid."""


def cut_to_overlap(
    images: Sequence[ImageFile], frames: Collection[ImageFile] = (), first_leads: bool = False
) -> None:
    """Compare footprints. Rasters on one grid are cut to their overlap, and others are refused.

    An image without coordinates is cut like those of its size; with `first_leads`, like the first.
    `frames` may lie less than a pixel off, since that is what a stack is made for.
    """
    for image in images[:-1]:
        if image.may_be_placed():
            break
    else:
        return
    extents = {image.extent for image in images}
    if len(extents) == 1 and None not in extents:
        return
    if len(placed := list(filter(_has_grid, images))) < 2:
        return
    finest = min(placed, key=lambda image: abs(_gdal(image).transform.determinant))
    boxes = [_box(image, finest, image in frames) for image in placed]
    if len(set(boxes)) == 1:
        return
    ratios = [_ratio(image, finest, box) for image, box in zip(placed, boxes, strict=True)]
    rows, columns = (_common_span(placed, boxes, ratios, axis, finest) for axis in (0, 1))
    windows = {
        image: (top, left, height, width)
        for image, (top, height), (left, width) in zip(placed, rows, columns, strict=True)
    }
    for image in (image for image in images if image not in placed):
        alike = [windows[each] for each in placed if each.info.shape[1:] == image.info.shape[1:]]
        if not alike or (len(set(alike)) > 1 and not first_leads):
            raise FootprintError(
                f"{placed[0].info.path} and its partners cover different ground, but "
                f"{image.info.path} has no coordinates by which to cut it to their overlap. Give "
                "it those of the raster that it belongs to, or crop them all alike."
            )
        windows[image] = alike[0]
    for image, window in windows.items():
        image.cut(window)


def _has_grid(image: ImageFile) -> bool:
    return image.place is not None and not _gdal(image).transform.is_identity


def _gdal(image: ImageFile) -> Any:
    assert image.place
    return image.place.dataset


def _box(image: ImageFile, finest: ImageFile, is_frame: bool) -> tuple[float, ...]:
    """Its top, left, bottom and right in pixels of `finest`, whole where they nearly are."""
    own, other = _gdal(image), _gdal(finest)
    both = own.crs and other.crs
    if both and own.crs != other.crs and (own.crs.to_epsg() or 0) != other.crs.to_epsg():
        names = " and ".join(each.crs.to_string()[:40] for each in (own, other))
        raise _refusal(image, finest, f"are in different coordinate systems, {names}")
    across, shear_x, left, shear_y, down, top = (~other.transform @ own.transform)[:6]
    if min(across, down) < 0 or abs(shear_x * own.height) + abs(shear_y * own.width) > _TOLERANCE:
        raise _refusal(image, finest, "have grids that are turned or flipped against each other")
    if is_frame and abs(top) < down and abs(left) < across:
        top = left = 0
    edges = top, left, top + down * own.height, left + across * own.width
    if min(edges[2:]) <= 0 or top >= other.height or left >= other.width:
        raise _refusal(image, finest, "do not overlap", "Check which files are paired")
    return tuple(round(e) if abs(e - round(e)) < _TOLERANCE else e for e in edges)


def _ratio(image: ImageFile, finest: ImageFile, box: Sequence[float]) -> Fraction:
    """The side of its pixels, in those of `finest`."""
    sides = image.info.shape[1:]
    ratio = Fraction((box[2] - box[0]) / sides[0]).limit_denominator(_LARGEST_DENOMINATOR)
    if any(abs(box[k + 2] - box[k] - ratio * side) > _TOLERANCE for k, side in enumerate(sides)):
        raise _refusal(image, finest, "have pixels whose sizes are in no simple ratio")
    return ratio


def _common_span(
    images: list[ImageFile],
    boxes: list[tuple[float, ...]],
    ratios: list[Fraction],
    axis: int,
    finest: ImageFile,
) -> list[tuple[int, int]]:
    """The first pixel and the length, in each image, of the whole pixels that all have."""
    cell = math.lcm(*(ratio.numerator for ratio in ratios))
    low = math.ceil(max(box[axis] for box in boxes))
    starts = list(range(low, low + cell))
    for image, box, ratio in zip(images, boxes, ratios, strict=True):
        starts = [s for s in starts if abs(math.remainder(s - box[axis], ratio)) < _TOLERANCE]
        if not starts:
            raise _refusal(image, finest, "are on grids that are shifted by part of a pixel")
    length = int(min(box[axis + 2] for box in boxes) + _TOLERANCE - starts[0]) // cell * cell
    if length <= 0:
        by_start = sorted(zip(boxes, images, strict=True), key=lambda each: each[0][axis])
        first, last = by_start[0][1], by_start[-1][1]
        raise _refusal(first, last, "do not overlap", "Check which files are paired")
    return [
        (round((starts[0] - box[axis]) / ratio), int(length / ratio))
        for box, ratio in zip(boxes, ratios, strict=True)
    ]


def _refusal(image: ImageFile, other: ImageFile, cause: str, remedy: str = "") -> BadFileError:
    path, like = image.info.path, other.info.path
    remedy = remedy or (
        "Resample the first onto a grid that starts at a pixel corner of the second, as by "
        "gdalwarp with -t_srs, -te and -tr"
    )
    return FootprintError(
        f"{path} and {like} {cause}: their centres are {_distance(image, other)} apart. {remedy}."
    )


def _distance(*images: ImageFile) -> str:
    from rasterio.warp import transform

    datasets = list(map(_gdal, images))
    centres = [each.transform @ (each.width / 2, each.height / 2) for each in datasets]
    first, second = (each.crs for each in datasets)
    if not all(crs and (crs.is_projected or crs.is_geographic) for crs in (first, second)):
        return f"{math.dist(*centres):.4g} map units"
    if first == second and first.is_projected:
        metres = math.dist(*centres) * first.linear_units_factor[1]
    else:
        ([x0], [y0]), ([x1], [y1]) = (
            transform(crs, "EPSG:4326", [x], [y])
            for crs, (x, y) in zip((first, second), centres, strict=True)
        )
        east = math.remainder(x1 - x0, 360) * math.cos(math.radians((y0 + y1) / 2))
        metres = _EARTH_DEGREE * math.hypot(east, y1 - y0)
    return f"{round(metres, 2):.3g} m" if metres < 999 else f"{metres / 1000:.5g} km"

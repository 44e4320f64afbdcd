"""What a place that is given to `score` holds, and under which names."""

import glob
from collections.abc import Collection
from pathlib import Path

from srforge.dataset.sources.finding import DEEPEST, Listing, holds_images, images_in, named_after
from srforge.errors import BadFileError
from srforge.files import is_image, list_folders
from srforge.files.geo.sentinel2 import is_product


def images_at(place: Path) -> Listing:
    """A file, the matches of a pattern, or a folder's images or else the folders of bands in it."""
    if place.is_file():
        return {place: place}
    if not place.exists() and "*" in str(place):
        matches = list(map(Path, glob.glob(str(place))))  # noqa: PTH207
        files = list(filter(is_image, matches))
        if not files and (folders := list(filter(holds_bands, matches))):
            return {named_after(folder): folder for folder in folders}
        if not files:
            raise BadFileError(f"No image matches {place}. Check the pattern.")
        alone = len({path.parent for path in files}) == len(files)
        by_folder = "*" not in place.name or (alone and len({p.stem for p in files}) < len(files))
        return {named_after(path.parent) if by_folder else path: path for path in files}
    if place.is_dir() and (is_product(place) or not holds_images(place)):
        folders = [place]
        while folders and not any(map(holds_bands, folders)):
            folders = [child for folder in folders for child in list_folders(folder)]
        if folders:
            return {named_after(folder): folder for folder in folders}
    return images_in(place)


def named_like(listing: Listing, names: Collection[str]) -> Listing:
    """With as many of the folders above in each name, as in `RED_imgset0000`, as suit `names`."""
    if holds_files(listing):
        return listing

    def at_depth(depth: int) -> Listing:
        keys = ((key, key.absolute().parts[1:][-depth:]) for key in listing)
        return {
            k.with_name("_".join((*parts[:-1], k.stem)) + ".dir"): listing[k] for k, parts in keys
        }

    def fit(each: Listing) -> tuple[bool, int]:
        stems = {key.stem for key in each}
        return len(stems) == len(each), len(stems.intersection(names))

    return max([listing, *map(at_depth, range(2, DEEPEST + 1))], key=fit)


def holds_files(listing: Listing) -> bool:
    """Whether it lists images under their own names, as all its entries do if the first does."""
    key, path = next(iter(listing.items()))
    return key == path and is_image(path)


def holds_bands(folder: Path) -> bool:
    return folder.is_dir() and (is_product(folder) or holds_images(folder))

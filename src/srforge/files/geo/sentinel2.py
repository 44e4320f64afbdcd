"""Sentinel-2's `.SAFE` products, whose metadata says what the numbers in their band files mean."""

import functools
import re
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from srforge.errors import BadFileError
from srforge.files.values import Units

# In the order of the metadata's `band_id`, each with its own resolution in metres.
BANDS = {"B01": 60, "B02": 10, "B03": 10, "B04": 10, "B05": 20, "B06": 20, "B07": 20}
BANDS |= {"B08": 10, "B8A": 20, "B09": 60, "B10": 60, "B11": 20, "B12": 20}

_METADATA = ("MTD_MSIL2A.xml", "MTD_MSIL1C.xml")
_BAND_FILE = re.compile(r".*_(B[0-9][0-9A]|SCL|AOT|WVP)(?:_([126]0)m)?\.(?:jp2|tif)")


def is_product(folder: Path) -> bool:
    return folder.suffix == ".SAFE" or _metadata(folder) is not None


def _metadata(folder: Path) -> Path | None:
    return next(filter(Path.is_file, (folder / name for name in _METADATA)), None)


def product_of(path: Path) -> Path | None:
    """The product that a band file lies in: `PRODUCT/GRANULE/*/IMG_DATA[/R10m]/FILE`."""
    if not _BAND_FILE.fullmatch(path.name):
        return None
    above = path.resolve().parents if path.is_symlink() else path.absolute().parents
    found = (f.parent for f in (*path.absolute().parents[2:4], *above[2:4]) if f.name == "GRANULE")
    return next(filter(_metadata, found), None)


def metadata_of(path: Path) -> Path | None:
    """The metadata of the product that a band file lies in."""
    return (product := product_of(path)) and _metadata(product)


def band_of(path: Path) -> str | None:
    """The band that a product's file of this name holds."""
    return match[1] if (match := _BAND_FILE.fullmatch(path.name)) else None


def band_files(product: Path) -> dict[str, Path]:
    """Each layer's file: at the band's own resolution, or else at the finest that there is."""
    if (inner := product / product.name).is_dir():  # As Windows unpacks NAME.SAFE.zip.
        product = inner
    if _metadata(product) is None:
        raise BadFileError(
            f"{product} has no {' or '.join(_METADATA)}, which says what its values mean. "
            "Unpack or download it again."
        )
    granules = sorted(product.glob("GRANULE/*/IMG_DATA"))
    if len(granules) != 1:
        raise BadFileError(
            f"{product} holds {len(granules)} folders GRANULE/*/IMG_DATA, where a product has one. "
            "Unpack or download it again."
        )
    ranked = []
    for path in granules[0].rglob("[!.]*"):
        if match := _BAND_FILE.fullmatch(path.name):
            metres = int(match[2] or 0)
            ranked.append((metres != BANDS.get(match[1]), metres, match[1], path))
    if not ranked:
        raise BadFileError(f"{product} holds no band files. Unpack or download it again.")
    best = {band: path for *_, band, path in sorted(ranked, reverse=True)}
    return {band: best[band] for band in (*BANDS, "SCL", "AOT", "WVP") if band in best}


def meaning_in_product(path: Path) -> dict[str, Any]:
    """The fields of a band file's `ImageInfo` that its product gives; none for any other file."""
    if (metadata := metadata_of(path)) is None or (band := band_of(path)) == "SCL":
        return {}
    try:
        numbers = _numbers(metadata, metadata.stat().st_ctime_ns)
        steps = numbers[f"{'BOA' if band in BANDS else band}_QUANTIFICATION_VALUE"]
        offset = numbers.get(f"offset {[*BANDS].index(band)}", 0) if band in BANDS else 0
        units = Units((1 / steps,), (offset / steps,))
    except (OSError, ElementTree.ParseError, KeyError, ValueError, ZeroDivisionError) as error:
        raise BadFileError(
            f"the metadata of {metadata.parent} does not say what its values mean ({error}). "
            "Unpack or download the product again."
        ) from error
    nodata, saturated = int(numbers.get("NODATA", 0)), int(numbers.get("SATURATED", 65535))
    return {"units": units, "nodata": nodata, "saturated": saturated}


@functools.lru_cache(maxsize=256)
def _numbers(metadata: Path, changed: int) -> dict[str, float]:
    numbers = {}
    for node in ElementTree.parse(metadata).iter():
        name = node.tag.removeprefix("L2A_")
        if name.endswith("QUANTIFICATION_VALUE"):  # Level-1C has only one, without a prefix.
            numbers[f"BOA_{name}" if name[0] == "Q" else name] = float(node.text or "")
        elif name in ("BOA_ADD_OFFSET", "RADIO_ADD_OFFSET"):
            numbers[f"offset {node.get('band_id')}"] = float(node.text or "")
        elif name == "Special_Values":
            value = float(node.findtext("SPECIAL_VALUE_INDEX", ""))
            numbers[node.findtext("SPECIAL_VALUE_TEXT", "")] = value
    return numbers

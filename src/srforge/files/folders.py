"""The image files of a folder, in an order that is the same on every machine."""

import os
import re
from pathlib import Path

from srforge.errors import BadFileError

SUFFIXES = {
    ".png": "PNG",
    ".jpg": "JPEG",
    ".jpeg": "JPEG",
    ".tif": "TIFF",
    ".tiff": "TIFF",
    ".bmp": "BMP",
    ".webp": "WebP",
    ".jp2": "JPEG 2000",
    ".j2k": "JPEG 2000",
    ".npy": "NumPy",
}

_DIGITS = re.compile(r"([0-9]+)")


def natural_key(name: str) -> tuple[list[str | int], str]:
    """A sort key that ignores letter case and puts 2 before 10.

    >>> sorted(["b1", "a10", "A2"], key=natural_key)
    ['A2', 'a10', 'b1']
    """
    parts: list = _DIGITS.split(name.casefold())
    parts[1::2] = map(int, parts[1::2])
    return parts, name


def is_image(path: str | Path) -> bool:
    """Whether the name has an image's suffix and is not hidden."""
    return _is_image_name(Path(path).name)


def _is_image_name(name: str) -> bool:
    return not name.startswith(".") and name[name.rfind(".") :].lower() in SUFFIXES


def list_images(folder: str | Path) -> list[Path]:
    """The images that lie directly in a folder, in natural order. There must be at least one."""
    folder = Path(folder)
    try:
        with os.scandir(folder) as entries:
            names = [e.name for e in entries if _is_image_name(e.name) and not e.is_dir()]
    except OSError as error:
        raise BadFileError(
            f"Cannot list the folder {folder}: {error.strerror}. Check the path; "
            f"a relative one starts at {Path.cwd()}."
        ) from error
    if not names:
        raise BadFileError(
            f"The folder {folder} holds no images ({', '.join(SUFFIXES)}). "
            "Subfolders are not searched: name the folder that holds the files."
        )
    return [folder / name for name in sorted(names, key=natural_key)]

"""The image files of a folder, in an order that is the same on every machine."""

import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from srforge.errors import BadFileError
from srforge.files.formats import FORMATS

SUFFIXES = {suffix: each for each in FORMATS for suffix in each.suffixes}
"""The suffixes that are both read and written, each with its format."""

_READ = [suffix for each in FORMATS for suffix in each.suffixes + each.read_suffixes]
# Images too, so that the reader refuses them by name, and no set loses them silently.
_UNREAD = (".gif", ".avif", ".heic", ".heif", ".jxl", ".exr", ".pfm", ".pam", ".tga", ".pcx")
_LISTED = {*_READ, *_UNREAD}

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
    return _is_image_name((path if isinstance(path, Path) else Path(path)).name)


def _is_image_name(name: str) -> bool:
    return not name.startswith(".") and _split(name)[1] in _LISTED


def _split(name: str) -> tuple[str, str]:
    dot = name.rfind(".")
    return name[:dot], name[dot:].lower()


def list_images(folder: str | Path) -> list[Path]:
    """The images that lie directly in a folder, in natural order. There must be at least one.

    An original such as `a.gif` is left out where its conversion, `a.png`, lies beside it.
    """
    folder = Path(folder)
    names = _names(folder, lambda entry: _is_image_name(entry.name) and not entry.is_dir())
    if not names:
        raise BadFileError(
            f"The folder {folder} holds no images ({', '.join(_READ)}). "
            "Subfolders are not searched: name the folder that holds the files."
        )
    parts = list(map(_split, names))
    converted = {stem for stem, suffix in parts if suffix in SUFFIXES}
    return [
        folder / name
        for name, (stem, suffix) in zip(names, parts, strict=True)
        if suffix in SUFFIXES or stem not in converted
    ]


def list_folders(folder: Path) -> list[Path]:
    """The subfolders in natural order, without hidden ones and such as `__MACOSX`."""
    names = _names(folder, lambda entry: entry.is_dir() and not entry.name.startswith((".", "__")))
    return [folder / name for name in names]


def image_folders(root: Path, skip: Path) -> Iterator[Path]:
    """The folders of a tree that hold images, relative to its root. `skip` is not entered."""
    seen, pending = {root.resolve(), skip.resolve()}, [root]
    while pending:
        folder = pending.pop()
        if _names(folder, lambda entry: _is_image_name(entry.name) and not entry.is_dir()):
            yield folder.relative_to(root)
        # A link may lead to a folder that is there already.
        names = _names(folder, lambda entry: entry.is_dir() and entry.name[0] != ".")
        children = (folder / name for name in names if name != "__MACOSX")
        for child in sorted(children, key=Path.is_symlink):
            if (place := child.resolve()) not in seen:
                seen.add(place)
                pending.insert(0, child)


def _names(folder: Path, wanted: Callable[[os.DirEntry[str]], bool]) -> list[str]:
    try:
        with os.scandir(folder) as entries:
            return sorted((entry.name for entry in entries if wanted(entry)), key=natural_key)
    except OSError as error:
        raise BadFileError(
            f"Cannot list the folder {folder}: {error.strerror}. Check the path; "
            f"a relative one starts at {Path.cwd()}."
        ) from error

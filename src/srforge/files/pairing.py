"""Which files of several folders show the same picture."""

import re
import unicodedata
from collections.abc import Collection, Iterable, Mapping
from itertools import product
from os.path import commonprefix
from pathlib import Path
from typing import NamedTuple

from srforge.errors import BadFileError
from srforge.files.folders import natural_key

_SEPARATOR = r"[-_. ]"
_SCALE = r"x[0-9]{1,2}"
_ROLE = (
    r"(?:hr|lr|sr|gt|hq|lq|lrbi|bicubic|target|input|output|pred|prediction|mask|label|labels"
    rf"|before|after|srf_[0-9]|{_SCALE}|[0-9]{{1,2}}x)"
)
_USUAL_PREFIX = re.compile(rf"(?:{_ROLE}{_SEPARATOR})*(?:hr|lr|sr|gt)?", re.IGNORECASE)
_USUAL_SUFFIX = re.compile(rf"(?:{_SEPARATOR}{_ROLE}|{_SCALE})*", re.IGNORECASE)
# Other affixes, such as a method's name, start with a letter: a number would tell pictures apart.
_ANY_PREFIX = re.compile(rf"[^\W\d_].*{_SEPARATOR}")
_ANY_SUFFIX = re.compile(rf"(?:{_SEPARATOR}[^\W\d_]|{_SCALE}(?![0-9])).*", re.IGNORECASE)


class NoPartnerError(BadFileError):
    """Some files of one folder have no partner in another."""


def pair_by_name(
    paths: Mapping[str, Iterable[str | Path]], allow_missing: bool = False
) -> dict[str, dict[str, Path]]:
    """Group the files of each key by stem, under the first key's stems, in natural order.

    Where two keys have no stem in common, a prefix and a suffix that all files of a key share may
    be set aside. One of the two keys may have any such affix, but the other only the usual ones
    (`_HR`, `x4`), so `train_1` never pairs with `val_1`. A file without a partner is an error,
    unless `allow_missing` leaves its group out.

    >>> pairs = pair_by_name({"hr": ["baby_HR.png"], "sr": ["baby_SwinIR.tif"]})
    >>> pairs["baby_HR"]["sr"].name
    'baby_SwinIR.tif'
    """
    files = {key: _by_stem(listed) for key, listed in paths.items()}
    if not files:
        return {}
    first, *others = files
    groups = {stem: {first: files[first][stem]} for stem in sorted(files[first], key=natural_key)}
    problems = []
    for key in others:
        partners = _partners(files[first].keys(), files[key].keys())
        for stem, partner in partners.items():
            groups[stem][key] = files[key][partner]
        problems += _unmatched(files[first], partners.keys(), first, key)
        problems += _unmatched(files[key], set(partners.values()), key, first)
    complete = {group[first].stem: group for group in groups.values() if len(group) == len(files)}
    if problems and not (allow_missing and complete):
        raise NoPartnerError(
            "\n".join(["Files pair by name, but some have no partner.", *problems])
            + "\nAdd, rename or remove them. Names may differ only by a prefix or suffix, such as "
            "_HR or x4, that all files of a folder share."
        )
    return complete


def _by_stem(paths: Iterable[str | Path]) -> dict[str, Path]:
    files: dict[str, Path] = {}
    for given in paths:
        path = given if isinstance(given, Path) else Path(given)
        # macOS spells accents with other code points than Linux and Windows do.
        stem = unicodedata.normalize("NFC", path.stem)
        if stem in files:
            raise BadFileError(
                f"{files[stem]} and {path} have the same name, so either could be meant. "
                "Rename or remove one."
            )
        files[stem] = path
    return files


def _unmatched(files: dict[str, Path], matched: Collection[str], key: str, other: str) -> list[str]:
    alone = sorted((stem for stem in files if stem not in matched), key=natural_key)
    shown = ", ".join(str(files[stem]) for stem in alone[:8])
    more = f" and {len(alone) - 8} more" if len(alone) > 8 else ""
    return [f"  In {key} but not in {other}: {shown}{more}"] if alone else []


class _Trim(NamedTuple):
    """A way to cut all stems of a folder, and how all that is left of them starts and ends."""

    prefix: str
    suffix: str
    usual: bool
    head: str
    tail: str

    def cores(self, stems: Iterable[str]) -> dict[str, str]:
        start, stop = len(self.prefix), -len(self.suffix) or None
        cores = {stem[start:stop]: stem for stem in stems}
        if self.prefix[-1:].isalpha():  # LR001 has a prefix; Sri_Lanka has none.
            return {core: stem for core, stem in cores.items() if core[:1].isdigit()}
        return cores

    def may_meet(self, other: "_Trim") -> bool:
        return (
            (self.usual or other.usual)
            and (self.head.startswith(other.head) or other.head.startswith(self.head))
            and (self.tail.endswith(other.tail) or other.tail.endswith(self.tail))
        )


def _trims(stems: Collection[str]) -> list[_Trim]:
    head = commonprefix(list(stems))  # noqa: RUF071 (characters are meant, not folders)
    tail = commonprefix([stem[::-1] for stem in stems])[::-1]  # noqa: RUF071
    prefixes = _affixes((head[:n] for n in range(len(head) + 1)), _USUAL_PREFIX, _ANY_PREFIX)
    suffixes = _affixes((tail[n:] for n in range(len(tail) + 1)), _USUAL_SUFFIX, _ANY_SUFFIX)
    shortest = min(map(len, stems), default=0)
    return [
        # Where stems are short, their common start and end overlap, so each is cut to what fits.
        _Trim(
            prefix,
            suffix,
            prefixes[prefix] and suffixes[suffix],
            head[len(prefix) : shortest - len(suffix)],
            tail[max(0, len(tail) - shortest + len(prefix)) : len(tail) - len(suffix)],
        )
        for prefix, suffix in product(prefixes, suffixes)
        if len(prefix) + len(suffix) < shortest
    ]


def _affixes(
    texts: Iterable[str], usual: re.Pattern[str], other: re.Pattern[str]
) -> dict[str, bool]:
    """Those of `texts` that can be affixes, and whether each is a usual one."""
    return {t: bool(usual.fullmatch(t)) for t in texts if usual.fullmatch(t) or other.fullmatch(t)}


def _partners(ours: Collection[str], theirs: Collection[str]) -> dict[str, str]:
    """Their stem for each of ours that has one. Nothing pairs if it could do so in two ways."""
    if same := {stem: stem for stem in ours if stem in theirs}:
        return same
    found: dict[str, str] = {}
    our_trims, their_trims = _trims(ours), _trims(theirs)
    usual = [trim for trim in their_trims if trim.usual]
    for our_trim in our_trims:
        for their_trim in filter(our_trim.may_meet, their_trims if our_trim.usual else usual):
            cores = their_trim.cores(theirs)
            pairs = {stem: cores[c] for c, stem in our_trim.cores(ours).items() if c in cores}
            if pairs and found and pairs != found:
                return {}
            found = pairs or found
    return found

"""`SampleGroups`: parts of a set, such as its spectral bands, whose scores are reported apart."""

import logging
import re
from collections.abc import Collection, Mapping, Sequence
from fnmatch import fnmatchcase

from srforge.errors import BadTypeError

log = logging.getLogger(__name__)

Groups = Sequence[str] | Mapping[str, str]


class SampleGroups:
    """A list of words in the samples' names, or a pattern for each group. Groups may overlap.

    >>> SampleGroups(["RED", "NIR"]).of("RED_imgset0007")
    ['RED']
    >>> SampleGroups({"first": "*000?", "second": "*001?"}).of("RED_imgset0007")
    ['first']
    """

    def __init__(self, groups: Groups) -> None:
        pairs: list[tuple[object, object]] = [(None, None)]
        if isinstance(groups, Mapping):
            pairs = list(groups.items())
        elif isinstance(groups, list | tuple):
            pairs = [(word, word) for word in groups]
        if not all(type(each) in (str, int) and each != "" for pair in pairs for each in pair):
            raise BadTypeError(
                "groups must be a list of words in the samples' names, as [RED, NIR] is, or a "
                f"pattern for each group, as {{urban: 'city*'}} is, not {groups!r}."
            ).at(None, "params.groups")
        self._patterns = {str(group): str(pattern) for group, pattern in pairs}
        self.names = list(self._patterns)
        self._reported: set[str] = set()

    def of(self, name: str, folder: str = "") -> list[str]:
        """The groups of a sample. A word may also stand in the path of its `folder`."""
        return [
            group
            for group, pattern in self._patterns.items()
            if fnmatchcase(name, pattern)
            or re.search(rf"(?<![^\W_]){re.escape(pattern)}(?![^\W_])", f"{folder}/{name}")
        ]

    def warn_of_empty(self, filled: Collection[str], where: str) -> None:
        """Once for each group. It is no error, since a config's groups serve all its sets."""
        if empty := [g for g in self.names if g not in filled and g not in self._reported]:
            self._reported.update(empty)
            log.warning(
                "No sample of %s is in the group %s, which has no figures. A group is a whole word "
                "in the samples' names, or a pattern that fits them.",
                *(where, " or ".join(empty)),
            )

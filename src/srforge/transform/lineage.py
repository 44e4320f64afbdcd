"""Follow a field back through transforms, by what they declare."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import accumulate, groupby
from typing import Any

from srforge.data import FieldSpec
from srforge.errors import BadValueError
from srforge.transform.base import Link, Transform


class UnknownUnitsError(BadValueError):
    """A step leaves a field in units from which no declared way leads back."""


class _Undeclared(Transform):
    """Stands for a plain function among transforms."""

    def __init__(self, step: object) -> None:
        self._name = getattr(step, "__name__", type(step).__name__)

    @property
    def label(self) -> str:
        return self._name


def declared(step: Any) -> Transform:
    """What a step says of itself, which for a plain function is nothing."""
    return step if isinstance(step, Transform) else _Undeclared(step)


def _calls(step: Transform) -> list[dict[str, Link]]:
    """The links of each call in turn, by their results."""
    groups = groupby(step.links() or (), lambda link: link.call)
    return [{link.result: link for link in links} for _, links in groups]


def links_of(steps: Iterable[Any]) -> list[Link]:
    return [link for step in steps for link in declared(step).links() or ()]


def images_after(links: Iterable[Link], images: frozenset[str]) -> frozenset[str]:
    """The fields that are known as images at some point of these links, given those before."""
    for link in links:
        if link.picture or (not link.changes and link.sources[0] in images):
            images |= {link.result}
    return images


@dataclass(frozen=True)
class Lineage:
    """The field that a field starts as, and the steps that may change it, in their order.

    `ancestors` are all the fields at the start that go into it.
    """

    source: str
    steps: tuple[Transform, ...]
    ancestors: frozenset[str]

    @classmethod
    def of(cls, field: str, steps: Iterable[Any]) -> "Lineage":
        passed, ancestors = list[Transform](), {field}
        for step in map(declared, reversed(list(steps))):
            unknown = step.links() is None
            for made in [{field: Link(field, (field,))}] if unknown else reversed(_calls(step)):
                ancestors = {f for a in ancestors for f in (made[a].sources if a in made else [a])}
                if link := made.get(field):
                    field = next(iter(link.sources), field)
                    passed += [step] * link.changes
        return cls(field, tuple(reversed(passed)), frozenset(ancestors))

    def specs(self, stored: FieldSpec) -> list[FieldSpec]:
        """What the field is at the start, and after each step."""
        return list(accumulate(self.steps, lambda spec, step: step.written(spec), initial=stored))

    def keeps_channels(self) -> bool:
        """Whether the channels at the start are known to arrive as they are."""
        known = all(step.role for step in self.steps)
        return known and self.specs(FieldSpec())[-1].channel_names is None

    def rescalings(self, lenient: bool = False) -> list[Transform]:
        """The steps that have changed its units and were not undone, each with an inverse.

        With `lenient`, a step that declares nothing of units is taken to keep them.
        """
        specs = self.specs(FieldSpec())
        if specs[-1].kind != "image":
            return []
        pending: list[Transform] = []
        for step, before, after in zip(self.steps, specs, specs[1:], strict=False):
            if before.channel_names != after.channel_names and not all(p.uniform for p in pending):
                raise UnknownUnitsError(f"{step.label} regroups standardised channels")
            if pending and step.same_as(pending[-1].inverse()):
                pending.pop()
            elif step.inverse():
                pending.append(step)
            elif not (lenient or step.keeps_units or step.role in ("degrade", "augment")):
                raise UnknownUnitsError(
                    f"{step.label} may rescale it (if it does not, add `keeps_units = True` to its "
                    "class; if it does, a method `inverse` that returns the reverse transform)"
                )
        return pending

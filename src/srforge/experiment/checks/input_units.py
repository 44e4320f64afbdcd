"""The rule that every dataset gives the model its input in the same units."""

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from srforge.config import ConfigResolver
from srforge.config.references import reached
from srforge.config.source import dotted
from srforge.config.tree import is_object
from srforge.data import FieldSpec
from srforge.dataset.base import specs_of, transforms_of
from srforge.errors import BadValueError
from srforge.experiment.build.parts import Split
from srforge.experiment.model_file.nodes import node_of
from srforge.transform.base import Transform


class Scaling(NamedTuple):
    """How a dataset's files of some inputs are read, and the steps that then scale their values."""

    name: str
    stored: Mapping[str, FieldSpec]
    steps: list[Transform]

    @classmethod
    def of(cls, split: Split, fields: list[str]) -> "Scaling":
        specs, lineages = specs_of(split.dataset), [split.lineage(field) for field in fields]
        stored = {each.source: specs.get(each.source, FieldSpec()) for each in lineages}
        steps = {id(step): step for each in lineages for step in each.steps if step.inverse()}
        return cls(dotted(split.path), stored, list(steps.values()))

    def __str__(self) -> str:
        peaks = {f"max_value {s.max_value:g}": None for s in self.stored.values() if s.max_value}
        steps = (Transform.__repr__(step)[:120] for step in self.steps)
        return f"{self.name} ({', '.join([*peaks, *steps]) or 'unscaled'})"

    def types(self) -> list[Any]:
        return [spec.dtype for spec in self.stored.values()]


def difference(expected: Scaling, found: Scaling) -> str | None:
    """The refusal of a dataset that scales inputs otherwise than the model is used to."""
    changes = [
        _lack(then)
        for then, now in zip(expected.stored.values(), found.stored.values(), strict=False)
        if then.dtype == now.dtype and then.max_value != now.max_value
        if not all(spec.units and spec.reads_units for spec in (then, now))
    ]
    # Files of another type have another full scale, and may need other factors.
    retyped = expected.types() != found.types()
    old, new = (
        [s for s in each.steps if not (retyped and s.uniform)] for each in (expected, found)
    )
    for verb, some, others in ("lacks", old, new), ("adds", new, old):
        for step in (step for step in some if not any(map(step.same_as, others))):
            options = {k: v for k, v in vars(step).items() if k[0] != "_" and k != "binding"}
            changes.append(f"{verb} the transform {step.label} with {options!s:.120}")
    if not changes and len(found.stored) == 1 and [s.label for s in old] != [s.label for s in new]:
        changes.append("has the transforms in another order")
    if not changes:
        return None
    return (
        f"The model's input is scaled differently in {expected} and in {found}: the latter "
        f"{' and '.join(dict.fromkeys(changes))}. Give both the same max_value and transforms."
    )


def _lack(then: FieldSpec) -> str:
    if then.units and then.reads_units:
        return "lacks value_scale: {} and value_offset: {}".format(*map(list, then.units))
    return f"lacks max_value: {then.max_value}" if then.max_value else "adds a max_value"


def refuse_other_units(
    resolver: ConfigResolver, test: Split, inputs: list[str], description: Mapping[str, Any]
) -> None:
    """Hold a test set to what the model file says, since the validation files may be elsewhere."""
    # A list of the config's own may have steps which only new images need.
    kinds, found = _validation_transforms(resolver), Scaling.of(test, inputs)
    nodes = [node for node in description.get("transforms", ()) if _name(node) in kinds]
    present = {getattr(step, "label", "") for step in transforms_of(test.dataset)}
    for name in kinds if "incomplete" in description else map(_name, nodes):
        kind = kinds[name]
        rescales = not kind.keeps_units and kind.role in (None, "prepare")
        # A plain factor that the model file gives is left to `difference`.
        if rescales and name not in present and not (kind.uniform and nodes):
            raise BadValueError(
                f"Unlike the validation set, {found.name} lacks the transform {name}, so the model "
                "would get its input in other units. Give both the same transforms."
            )
    # Statistics are worked out again, so they may differ in their last digits.
    again = {_rounded(node_of(resolver, s)): s for s in found.steps if resolver.path_of(s)}
    steps = [
        again.get(_rounded(node)) or resolver.resolve(node)
        for node in nodes
        if kinds[_name(node)].inverse is not Transform.inverse
    ]
    unknown = {*kinds, *map(_name, description.get("transforms", ()))} - {*map(_name, nodes)}
    steps += [step for step in found.steps if step.label in unknown]
    now, stored = {**found.stored, **specs_of(test.dataset)}, {}
    for field, spec in now.items():
        then = FieldSpec.from_json(description.get("scaling", {}).get(field, spec.to_json()))
        if field in found.stored or then.dtype == spec.dtype:
            stored[field] = replace(then, max_value=then.max_value or spec.max_value)
    expected = Scaling("dataset.validation", stored, [step for step in steps if step.inverse()])
    if refusal := difference(expected, found._replace(stored={f: now[f] for f in stored})):
        raise BadValueError(refusal)


def _validation_transforms(resolver: ConfigResolver) -> dict[str, type[Transform]]:
    """The classes of the transforms in the validation set's node, which is not built."""
    values = reached(resolver.tree, (*resolver.origin("dataset"), "validation"))
    targets = (resolver.find(value["_target"]) for _, value in values if is_object(value))
    return {t.__name__: t for t in targets if isinstance(t, type) and issubclass(t, Transform)}


def _name(node: Mapping[str, Any]) -> str:
    return node["_target"].rpartition(".")[2]


def _rounded(node: Mapping[str, Any]) -> str:
    """A node's class and params, without the digits in which machines differ."""
    params = json.loads(json.dumps(node.get("params")), parse_float=lambda x: f"{float(x):.5g}")
    return f"{_name(node)} {params}"

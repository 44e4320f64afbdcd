"""A test set that is given later easily lacks a step or a range that the model is used to."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from srforge.config.references import Reference
from srforge.config.source import KeyPath, dotted
from srforge.config.tree import at, is_object, walk
from srforge.dataset.base import specs_of, transforms_of
from srforge.errors import BadValueError
from srforge.experiment.build.experiment import Experiment
from srforge.experiment.model_file.nodes import node_of
from srforge.transform.base import Transform
from srforge.transform.lineage import Lineage


def refuse_other_units(
    experiment: Experiment, path: KeyPath, description: Mapping[str, Any]
) -> None:
    """Refuse a test set that gives the model its input in other units than validation did."""
    dataset, found = experiment.dataset(path), []
    specs, steps = specs_of(dataset), transforms_of(dataset)
    lineages = [Lineage.of(field, steps) for field in experiment.network.input_fields()]
    stored = {field: how for field, how in description.get("scaling", {}).items() if field in specs}
    alike = {f: how for f, how in stored.items() if how["dtype"] == specs[f].to_json()["dtype"]}
    for field, how in alike.items():
        if how.get("max_value") not in (None, specs[field].max_value):
            found.append(f"lacks max_value: {how['max_value']}")

    passed = list({id(s): s for each in lineages for s in each.steps if _may_rescale(s)}.values())
    validated = dict(_transforms_in(experiment, (*experiment.origin("dataset"), "validation")))
    if "incomplete" in description:  # Nothing but the config says what the model was given.
        used = [{"_target": name} for name in validated]
    else:  # A list of the config's own may have steps which only new images need.
        used = [node for node in description["transforms"] if _name(node) in validated]
    # Files of another type have another full scale, and may need other factors.
    retyped = any(each.source in stored.keys() - alike.keys() for each in lineages)
    # Statistics are worked out again, from whatever their files hold now.
    now = [_rounded(node_of(experiment, step)) for step in passed if experiment.path_of(step)]
    present = {getattr(step, "label", "") for step in steps}
    for node in used:
        name, kind = _name(node), validated[_name(node)]
        if not _may_rescale(kind) or (retyped and kind.uniform):
            continue
        if name not in present:
            found.append(f"lacks the transform {name}")
        elif (
            "params" in node and kind.inverse is not Transform.inverse and _rounded(node) not in now
        ):
            found.append(f"lacks the transform {name} with {_rounded(node)}")
    expected = {*validated, *map(_name, description.get("transforms", ()))}
    extra = [s for s in passed if s.inverse() and not (retyped and s.uniform)]
    found += [f"adds the transform {step.label}" for step in extra if step.label not in expected]
    if found:
        raise BadValueError(
            f"Unlike the validation set, {dotted(path)} {' and '.join(dict.fromkeys(found))}, so "
            "the model would get its input in other units. Give both the same max_value and "
            "transforms."
        )


def _may_rescale(step: Transform | type[Transform]) -> bool:
    return not step.keeps_units and step.role in (None, "prepare")


def _transforms_in(experiment: Experiment, path: KeyPath) -> Iterator[tuple[str, type[Transform]]]:
    """The transforms in a node. It is not built, since its files may be on another machine."""
    for _, value in walk(at(experiment.tree, path)):
        if isinstance(value, Reference):
            yield from _transforms_in(experiment, value.path)
        elif is_object(value):
            target = experiment.find(value["_target"])
            if isinstance(target, type) and issubclass(target, Transform):
                yield target.__name__, target


def _name(node: Mapping[str, Any]) -> str:
    return node["_target"].rpartition(".")[2]


def _rounded(node: Mapping[str, Any]) -> Any:
    """A node's params, without the digits in which machines differ."""
    return json.loads(
        json.dumps(node.get("params")), parse_float=lambda x: float(f"{float(x):.5g}")
    )

"""The rule that a class has one number, in every dataset and for as long as a model lives."""

from collections.abc import Iterable, Mapping
from typing import Any

from srforge.config.source import dotted
from srforge.config.tree import children
from srforge.data import FieldSpec
from srforge.dataset.base import pipelines, specs_of
from srforge.errors import BadValueError
from srforge.experiment.build.parts import Split


def refuse_renumbered_classes(splits: Iterable[Split], description: Mapping[str, Any]) -> None:
    """Refuse classes in another order than in a model file's `description`, or an earlier set."""
    stored = children(description.get("scaling"))
    found = [("the model file", field, FieldSpec.from_json(saved)) for field, saved in stored]
    for split in splits:
        for dataset, _ in pipelines(split.dataset):
            found += [(dotted(split.path), *each) for each in specs_of(dataset).items()]
    numbers: dict[tuple[Any, str], tuple[int, str]] = {}
    for place, field, spec in found:
        for number, name in enumerate(spec.classes or ()):
            first, where = numbers.setdefault((field, name), (number, place))
            if first != number:
                raise BadValueError(
                    f"{name} is class {number} in {place}, but class {first} in {where}. List "
                    "the classes in one order everywhere."
                )

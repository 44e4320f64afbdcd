"""What a model file says of its model, so that it is enough to predict with."""

import logging
from functools import partial
from pathlib import Path
from typing import Any

from srforge.config.tree import at, is_object
from srforge.dataset import Dataset
from srforge.dataset.base import View
from srforge.errors import UserError
from srforge.experiment.assembly import Experiment, listed
from srforge.experiment.input_steps import InputSteps, Node, bound_inputs
from srforge.experiment.nodes import node_of
from srforge.experiment.saved_config import modules_folder
from srforge.experiment.units import lineage, transforms_of, undoing
from srforge.models.model import PlainModel
from srforge.transform import DataTransform

log = logging.getLogger(__name__)


def describe(experiment: Experiment) -> dict[str, Any]:
    """The model's node, how its inputs are read and prepared, and what becomes of its output."""
    try:
        description = _describe(experiment)
    except UserError as error:
        log.warning("The model files will not be enough to predict with, since %s.", error)
        return {"incomplete": str(error)}
    if folder := modules_folder(experiment, description):
        description["modules"] = folder
    return description


def _describe(experiment: Experiment) -> dict[str, Any]:
    model, dataset = experiment.network, experiment.dataset(("dataset", "validation"))
    scored = [
        metric.binding.fields()
        for metric, _ in sorted(experiment.criteria()[1].terms(), key=lambda term: not term[1])
    ]
    targets = [fields["y"] for fields in scored if "y" in fields]
    inputs = model.input_fields()
    after, made = _postprocessing(experiment, [*inputs, *model.output_fields()])
    results = [f["x"] for f in scored if f.get("x") in made and f["x"] not in inputs]

    sources = {field: field for field in inputs}
    if "prediction_transforms" in experiment.tree:
        before = [node_of(experiment, t) for t in listed(experiment.get("prediction_transforms"))]
    else:
        steps = InputSteps(transforms_of(dataset), inputs, targets, partial(node_of, experiment))
        before, sources = steps.nodes, steps.sources
    reading, output = _reading(experiment, dataset), (results or model.output_fields())[0]
    if target := next((f["y"] for f in scored if "y" in f and f.get("x") == output), None):
        stored, passed = lineage(target, [*transforms_of(dataset), *experiment.postprocessors()[1]])
        if reading.get(stored, {}).get("kind", "image") == "image":
            after += undoing(passed, output, partial(node_of, experiment))
    return {
        "model": _model_node(experiment),
        "transforms": before,
        "postprocessing": after,
        "inputs": list(sources.values()),
        "output": output,
        "target": targets[0] if targets else None,
        "scaling": reading | {name: reading[f] for f, name in sources.items() if f in reading},
    }


def _model_node(experiment: Experiment) -> Node:
    model = experiment.network
    unbound = isinstance(model, PlainModel) and experiment.path_of(model.wrapped)
    node = node_of(experiment, model.wrapped if unbound else model)
    if experiment.model is not model:
        # The binding may have been written on the GANModel around this one.
        call = model.binding.calls[0]
        node["io"] = {"inputs": call.inputs, "outputs": list(call.outputs)}
    return node


def _postprocessing(experiment: Experiment, fields: list[str]) -> tuple[list[Node], set[str]]:
    """The steps after the model that need no target, and every field there is after them."""
    nodes, held = [], set(fields)
    for step in experiment.postprocessors()[1]:
        if not isinstance(step, DataTransform):
            nodes.append(node_of(experiment, step))
            held |= {getattr(step, "output", ""), *getattr(step, "mapping", {}).values()}
            continue
        for call in step.binding.calls:
            reads = bound_inputs(step, call)
            if held.issuperset(reads.values()):
                io = {"inputs": reads, "outputs": list(call.outputs)}
                nodes.append(node_of(experiment, step) | {"io": io})
                held.update(call.outputs)
    return nodes, held


def _reading(experiment: Experiment, dataset: Any) -> dict[str, dict[str, Any]]:
    """The scaling of each field, with the pattern of its files or the name of its folder."""
    reading = dataset.scaling() if isinstance(dataset, Dataset) else {}
    trained_on = experiment.dataset(("dataset", "training"))
    for field, how in trained_on.scaling().items() if isinstance(trained_on, Dataset) else ():
        if how.get("nodata") and field in reading:
            reading[field]["nodata"] = True
    while isinstance(dataset, View):
        dataset = dataset.datasets[0]
    path = experiment.path_of(dataset)
    node: Any = path and at(experiment.tree, path)
    params = (
        experiment.get(*path, "params") if path and is_object(node) and node.get("params") else {}
    )
    patterns, folders = params.get("mappings"), params.get("folders")
    for field, how in reading.items():
        if isinstance(patterns, dict) and field in patterns:
            how["pattern"] = patterns[field]
        if isinstance(folders, dict) and field in folders:
            how["folder"] = Path(folders[field]).name
    return reading

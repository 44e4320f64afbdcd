"""What a model file says of its model, so that it is enough to predict with."""

import json
import logging
import os
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

from srforge.config.tree import at, is_object, walk
from srforge.dataset.base import View, specs_of, transforms_of
from srforge.distributed import World
from srforge.errors import UserError
from srforge.experiment.build.defaults import PREDICTION_KEYS
from srforge.experiment.build.experiment import TRAINING, VALIDATION, Experiment, listed
from srforge.experiment.build.scored_units import Target
from srforge.experiment.model_file.input_steps import AGAIN, InputSteps, Node, UndecidedStepError
from srforge.experiment.model_file.nodes import node_of
from srforge.experiment.model_file.private_text import PrivateText
from srforge.experiment.run.saved_config import modules_folder
from srforge.files.weights import BEST_MODEL, LAST_MODEL, read_description, read_weights, save_model
from srforge.models.model import PlainModel
from srforge.transform import DataTransform
from srforge.transform.lineage import Lineage, UnknownUnitsError, declared

log = logging.getLogger(__name__)

_STEPS = ("transforms", "postprocessing", "incomplete")


def describe(experiment: Experiment) -> dict[str, Any]:
    """The model's node, how its inputs are read and prepared, and what becomes of its output."""
    private = PrivateText(experiment)
    try:
        description = _describe(experiment)
    except UserError as error:
        if experiment.probed_description and not experiment.gives("prediction_transforms"):
            return private.concealed(experiment.probed_description)
        reason = str(error)
        if not isinstance(error, UndecidedStepError):
            reason += (
                ". Build the model yourself and call srforge.files.weights.load_weights on it."
            )
        if World.current().is_main:
            log.warning("The model files will not be enough to predict with, since %s", reason)
        return {"incomplete": private.censored(reason)}
    for field, how in description["scaling"].items():
        # Predicting can do without these, so they need no placeholder.
        if "folder" in how and not private.is_written(how["folder"]):
            del how["folder"]
        if field not in description["inputs"] and private.holds(how.get("pattern")):
            del how["pattern"]
    if (folder := modules_folder(experiment, description)) and not private.holds(folder):
        description |= _ways_to(Path(folder), experiment.out)
    return private.concealed(description)


def _ways_to(modules: Path, run: Path) -> dict[str, str]:
    """The user's modules from the working directory and from the run, if that tells no secret."""
    ways = {} if modules.is_absolute() else {"modules": modules.as_posix()}
    modules, run = modules.resolve(), run.resolve()
    near = run.is_relative_to(modules.parent) or (ways and run.is_relative_to(Path.cwd()))
    if near and modules.anchor == run.anchor:
        ways["modules_from_run"] = Path(os.path.relpath(modules, run)).as_posix()
    return ways


def stale_model_files(experiment: Experiment) -> list[Path]:
    """The run's model files that have other steps for prediction than the config now lists."""

    def steps(description: dict[str, Any]) -> str:
        return json.dumps([description.get(key) for key in _STEPS])

    paths = [path for name in (BEST_MODEL, LAST_MODEL) if (path := experiment.out / name).exists()]
    stored = {path: read_description(path) for path in paths}
    listed_steps = any(map(experiment.gives, PREDICTION_KEYS))
    return [
        path
        for path, then in stored.items()
        if (listed_steps or "incomplete" in then) and steps(then) != steps(experiment.description)
    ]


def renew_description(experiment: Experiment, path: Path) -> None:
    save_model(path, read_weights(path), experiment.description)
    log.info("%s now has other steps around the model.", path)


def gains_statistics(experiment: Experiment, path: Path) -> bool:
    """Whether a model file would be given numbers that neither it nor the config has so far."""

    def numbers(*trees: Any) -> set[float]:
        return {value for _, value in walk(list(trees)) if isinstance(value, float)}

    wanted = numbers(*(experiment.description.get(key) for key in ("model", *_STEPS)))
    return bool(wanted - numbers(experiment.values, read_description(path)))


def _describe(experiment: Experiment) -> dict[str, Any]:
    model, dataset = experiment.network, experiment.dataset(VALIDATION)
    scored = [
        metric.binding.fields()
        for metric, _ in sorted(experiment.criteria()[1].terms(), key=lambda term: not term[1])
    ]
    targets = [fields["y"] for fields in scored if "y" in fields]
    inputs = model.input_fields()
    fields = [*inputs, *model.output_fields()]
    after, made = _runnable(experiment, experiment.postprocessors()[1], fields)
    results = [f["x"] for f in scored if f.get("x") in made and f["x"] not in inputs]

    chosen, applied = experiment.gives("prediction_transforms"), transforms_of(dataset)
    candidates = listed(experiment.get("prediction_transforms")) if chosen else applied
    steps = InputSteps(candidates, inputs, targets, partial(node_of, experiment), chosen)
    reading, output = _reading(experiment, dataset), (results or model.output_fields())[0]
    # An input that a transform made is read as the files that it was made from.
    files = {
        n: f if f in reading else Lineage.of(f, applied).source for f, n in steps.sources.items()
    }
    if experiment.gives("prediction_postprocessing"):
        after += _listed_after(experiment, made, output)
    elif target := next((f["y"] for f in scored if "y" in f and f.get("x") == output), None):
        after += _restoring(Target(experiment, VALIDATION, target), output)
    return {
        "edition": experiment.edition.number,
        "model": _model_node(experiment),
        "transforms": steps.nodes,
        "postprocessing": after,
        "inputs": list(steps.sources.values()),
        "output": output,
        "target": targets[0] if targets else None,
        "scaling": reading | {name: reading[f] for name, f in files.items() if f in reading},
    }


def _restoring(target: Target, output: str) -> list[Node]:
    """The steps that take `output` from the units of its target to those of the target's files."""
    try:
        rescalings = target.rescalings()
    except UnknownUnitsError as error:
        raise UndecidedStepError(
            f"predictions would be saved in unknown units: the target is {target.field!r}, and "
            f"{error}. Or list the transforms that take a prediction back to the units of the "
            f"target's files under prediction_postprocessing in the config ([] for none), {AGAIN}"
        ) from None
    io = {"inputs": {"image": output}}
    nodes = [node_of(target.experiment, step) for step in reversed(rescalings)]
    return [{"_target": "Inverse", "params": {"transform": node}, "io": io} for node in nodes]


def _listed_after(experiment: Experiment, fields: set[str], output: str) -> list[Node]:
    nodes = []
    for step in listed(experiment.get("prediction_postprocessing")):
        found, _ = _runnable(experiment, [step], fields)
        if isinstance(step, DataTransform) and not any(output in n["io"]["outputs"] for n in found):
            raise UndecidedStepError.about_idle(step, "prediction_postprocessing", [output])
        nodes += found
    return nodes


def _model_node(experiment: Experiment) -> Node:
    model = experiment.network
    unbound = isinstance(model, PlainModel) and experiment.path_of(model.wrapped)
    node = node_of(experiment, model.wrapped if unbound else model)
    if experiment.model is not model:
        # The binding may have been written on the GANModel around this one.
        call = model.binding.calls[0]
        node["io"] = {"inputs": call.inputs, "outputs": list(call.outputs)}
    return node


def _runnable(
    experiment: Experiment, steps: list[Any], fields: Iterable[str]
) -> tuple[list[Node], set[str]]:
    """The steps after the model that need only `fields`, and every field there is after them."""
    nodes, held = [], set(fields)
    for step in steps:
        if not isinstance(step, DataTransform):
            nodes.append(node_of(experiment, step))
            held |= {link.result for link in declared(step).links() or ()}
            continue
        for call in step.binding.calls:
            reads = step.required_inputs(call)
            if held.issuperset(reads.values()):
                io = {"inputs": reads, "outputs": list(call.outputs)}
                nodes.append(node_of(experiment, step) | {"io": io})
                held.update(call.outputs)
    return nodes, held


def _reading(experiment: Experiment, dataset: Any) -> dict[str, dict[str, Any]]:
    """The scaling of each field, with the pattern of its files or the name of its folder."""
    reading = {field: spec.to_json() for field, spec in specs_of(dataset).items()}
    for field, spec in specs_of(experiment.dataset(TRAINING)).items():
        if spec.nodata and field in reading:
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

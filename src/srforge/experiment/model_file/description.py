"""What a model file says of its model, so that it is enough to predict with."""

import json
import logging
import os
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

from srforge.config.tree import is_object, walk
from srforge.dataset.base import specs_of, transforms_of
from srforge.distributed import World
from srforge.errors import UserError
from srforge.experiment.build.defaults import PREDICTION_KEYS
from srforge.experiment.build.experiment import Experiment
from srforge.experiment.build.parts import TRAINING, VALIDATION, Parts
from srforge.experiment.build.resolver import ExperimentResolver, listed
from srforge.experiment.build.run_files import model_files
from srforge.experiment.build.scored_units import Target
from srforge.experiment.model_file.input_steps import AGAIN, InputSteps, Node, UndecidedStepError
from srforge.experiment.model_file.nodes import node_of
from srforge.experiment.model_file.private_text import LEFT_OUT, PrivateText
from srforge.experiment.model_file.threshold import CHOSEN, cutting
from srforge.experiment.run.saved_config import modules_folder
from srforge.files.weights import read_description, read_weights, save_model
from srforge.metrics import terms_in, traits_of
from srforge.metrics.wrappers.uncertainty import FAMILIES, LOG_VAR
from srforge.transform import DataTransform
from srforge.transform.lineage import Lineage, UnknownUnitsError, links_of

log = logging.getLogger(__name__)

STEPS = ("transforms", "postprocessing", "incomplete")


def describe(experiment: Experiment) -> dict[str, Any]:
    """The model's node, how its inputs are read and prepared, and what becomes of its output."""
    resolver = experiment.resolver
    private = PrivateText(resolver)
    try:
        description = _describe(experiment.parts([TRAINING, VALIDATION]), resolver)
    except UserError as error:
        if experiment.probed_description and not resolver.gives("prediction_transforms"):
            return private.concealed(experiment.probed_description)
        reason = str(error)
        if not isinstance(error, UndecidedStepError):
            reason += (
                ". Build the model yourself and call srforge.files.weights.load_weights on it."
            )
        if World.current().is_main:
            log.warning("The model files will not be enough to predict with, since %s", reason)
        return {"incomplete": private.censored(reason)}
    used = {str(n["_target"]).rpartition(".")[2] for _, n in walk(description) if is_object(n)}
    description["defaults"] = {
        name: each for name, each in resolver.defaults.items() if name in used
    }
    for field, how in description["scaling"].items():
        # Predicting can do without these, so they need no placeholder.
        if "folder" in how and not private.is_written(how["folder"]):
            del how["folder"]
        if field not in description["inputs"] and private.holds(how.get("pattern")):
            del how["pattern"]
    if (folder := modules_folder(resolver, description)) and not private.holds(folder):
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


def stale_model_files(resolver: ExperimentResolver) -> list[Path]:
    """The model files that have private text, or other steps or thresholds than the config."""
    now, listed_steps = resolver.description, any(map(resolver.gives, PREDICTION_KEYS))

    def is_stale(then: dict[str, Any]) -> bool:
        old, new = (json.dumps([each.get(key) for key in STEPS]) for each in (then, now))
        tells = LEFT_OUT in now and LEFT_OUT not in then
        cuts = "threshold" in now and now["threshold"] != then.get("threshold", 0.5)
        return tells or cuts or (old != new and (listed_steps or "incomplete" in then))

    return [path for path in model_files(resolver.out) if is_stale(read_description(path))]


def renew_description(resolver: ExperimentResolver, path: Path) -> None:
    chosen = {key: value for key, value in read_description(path).items() if key == CHOSEN}
    save_model(path, read_weights(path), resolver.description | chosen)
    log.info("%s now has a new description of its model, and the same weights.", path)


def gains_statistics(resolver: ExperimentResolver, path: Path) -> bool:
    """Whether a model file would be given numbers that neither it nor the config has so far."""

    def numbers(*trees: Any) -> set[float]:
        return {value for _, value in walk(list(trees)) if isinstance(value, float)}

    wanted = numbers(*(resolver.description.get(key) for key in ("model", *STEPS)))
    return bool(wanted - numbers(resolver.values, read_description(path)))


def _describe(parts: Parts, resolver: ExperimentResolver) -> dict[str, Any]:
    model, split = parts.network, parts.splits[VALIDATION]
    terms = sorted(terms_in(parts.validation_metrics), key=lambda term: not term[1])
    scored = [metric.binding.fields() for metric, _ in terms]
    targets = [fields["y"] for fields in scored if "y" in fields]
    inputs = model.input_fields()
    fields = [*inputs, *model.output_fields()]
    after, made = _runnable(resolver, split.postprocessing, fields)
    scored_steps = len(after)
    results = [f["x"] for f in scored if f.get("x") in made and f["x"] not in inputs]

    chosen, applied = resolver.gives("prediction_transforms"), transforms_of(split.dataset)
    candidates = listed(resolver.get("prediction_transforms")) if chosen else applied
    steps = InputSteps(
        candidates,
        inputs,
        targets,
        partial(node_of, resolver),
        chosen,
        resolver.edition.number == 1,
    )
    reading, output = _reading(parts), (results or model.output_fields())[0]
    # An input that a transform made is read as the files that it was made from.
    files = {
        n: f if f in reading else Lineage.of(f, applied).source for f, n in steps.sources.items()
    }
    # The map that validation cuts is the one to save, even if a loss reads its logits.
    cut = (metric.binding.fields() for metric in cutting(parts.validation_metrics))
    output = next((f["x"] for f in cut if f.get("x") in results and f["y"] == targets[0]), output)
    if resolver.gives("prediction_postprocessing"):
        after += _listed_after(resolver, made, output)
    elif target := next((f["y"] for f in scored if "y" in f and f.get("x") == output), None):
        after += _restoring(resolver, Target(parts, split, target), output)
    for field in reading.keys() & {*targets}:
        if not Lineage.of(field, applied).keeps_channels():
            reading[field].pop("legend", None)
    return {
        "edition": resolver.edition.number,
        "model": _model_node(resolver),
        "transforms": steps.nodes,
        "postprocessing": after,
        "inputs": list(steps.sources.values()),
        "output": output,
        "target": targets[0] if targets else None,
        **_meaning(parts, output, after[scored_steps:]),
        "scaling": reading | {name: reading[f] for name, f in files.items() if f in reading},
    }


def _meaning(parts: Parts, output: str, unscored_steps: list[Node]) -> dict[str, Any]:
    """What the metrics tell of the output: its threshold, if it is logits, and its uncertainty."""
    found: dict[str, Any] = {}
    for metric in cutting(parts.validation_metrics):
        if metric.binding.fields().get("x") == output:
            traits = traits_of(metric)
            found = {"threshold": traits.threshold, "threshold_of_logits": traits.logits}
            break
    for metric in (metric for split in parts.splits.values() for metric in split.metrics):
        reads, traits = metric.binding.fields(), traits_of(metric)
        if reads.get("x") == output and traits.logits and not unscored_steps:
            found["logits"] = True
        if traits.uncertainty and reads.get(LOG_VAR) in parts.network.output_fields():
            power = FAMILIES.get(getattr(metric, "family", ""), 1.0)
            found.setdefault("uncertainty", {"field": reads[LOG_VAR], "power": power})
    return found


def _restoring(resolver: ExperimentResolver, target: Target, output: str) -> list[Node]:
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
    nodes = [node_of(resolver, step) for step in reversed(rescalings)]
    return [{"_target": "Inverse", "params": {"transform": node}, "io": io} for node in nodes]


def _listed_after(resolver: ExperimentResolver, fields: set[str], output: str) -> list[Node]:
    nodes = []
    for step in listed(resolver.get("prediction_postprocessing")):
        found, _ = _runnable(resolver, [step], fields)
        if isinstance(step, DataTransform) and not any(output in n["io"]["outputs"] for n in found):
            raise UndecidedStepError.about_idle(step, "prediction_postprocessing", [output])
        nodes += found
    return nodes


def _model_node(resolver: ExperimentResolver) -> Node:
    model = resolver.model.predicting_part()
    plain = model.original_module()
    node = node_of(resolver, plain if resolver.path_of(plain) else model)
    if resolver.model is not model:
        # The binding may have been written on the GANModel around this one.
        call = model.binding.calls[0]
        node["io"] = {"inputs": call.inputs, "outputs": list(call.outputs)}
    return node


def _runnable(
    resolver: ExperimentResolver, steps: list[Any], fields: Iterable[str]
) -> tuple[list[Node], set[str]]:
    """The steps after the model that need only `fields`, and every field there is after them."""
    nodes, held = [], set(fields)
    for step in steps:
        if not isinstance(step, DataTransform):
            nodes.append(node_of(resolver, step))
            held |= {link.result for link in links_of([step])}
            continue
        for call in step.binding.calls:
            reads = step.binding.required(call)
            if held.issuperset(reads.values()):
                io = {"inputs": reads, "outputs": list(call.outputs)}
                nodes.append(node_of(resolver, step) | {"io": io})
                held.update(call.outputs)
    return nodes, held


def _reading(parts: Parts) -> dict[str, dict[str, Any]]:
    """How the files of each field are found and read."""
    training, validation = (specs_of(parts.splits[path].dataset) for path in (TRAINING, VALIDATION))
    gaps = {field: {"nodata": True} for field, spec in training.items() if spec.nodata}
    return {field: spec.to_json() | gaps.get(field, {}) for field, spec in validation.items()}

"""A run's best model on its test sets, and the run's report."""

import json
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from srforge.config.references import Reference
from srforge.config.source import KeyPath, dotted
from srforge.config.tree import at, is_object, walk
from srforge.dataset import Dataset
from srforge.errors import BadFileError, BadValueError, UserError
from srforge.evaluation import Evaluation, score_model, write_report
from srforge.experiment.assembly import VALIDATION, Experiment
from srforge.experiment.doubts import of_scored_units
from srforge.experiment.no_data import refuse_unmasked
from srforge.experiment.nodes import node_of
from srforge.experiment.run_files import CONFIG
from srforge.experiment.trust import UntrustedExperiment
from srforge.experiment.units import OPPOSITES, transforms_of
from srforge.files.weights import load_weights, model_file, read_description
from srforge.metrics import LossScheduler
from srforge.tracking import read_history
from srforge.training.hooks.saver import SUMMARY
from srforge.transform.base import Transform

log = logging.getLogger(__name__)

REPORT = "report.html"

Progress = Callable[[float, int], object] | None


def evaluate_run(
    run: str | Path, overrides: Iterable[str] = (), progress: Progress = None, trust: bool = False
) -> list[Evaluation]:
    """Score a run's best model on each of its test sets, with its validation metrics.

    The run's config is built again, with `overrides`. Without `trust` it may name only this
    package's components. Nothing in the folder changes.
    """
    run = Path(run).expanduser()
    if not (run / CONFIG).is_file() or not (run / SUMMARY).is_file():
        raise BadFileError(f"{run} is not a run with a finished epoch. Name the folder of one.")
    experiment = (Experiment if trust else UntrustedExperiment)(run / CONFIG, overrides, run)
    paths = experiment.dataset_paths()[2:]
    experiment.problems.raise_any()
    if not paths:
        raise BadValueError(
            f"The run in {run} has no dataset.test. Give one as an override, such as\n"
            "  'dataset.test={_target: ImageFolders, params: {folders: {hr: FOLDER}, scale: 2}}'"
        )
    with experiment.locating():
        _restore_best(experiment, _summary(run / SUMMARY))
        description = read_description(model_file(run))
        for path in paths:
            _warn_if_prepared_otherwise(experiment, path, description)
            for doubt in of_scored_units(experiment, path):
                log.warning("%s", doubt)
            for metric in experiment.criteria()[1].metrics():
                refuse_unmasked(metric, experiment, path)
        return [_scored(experiment, path, progress) for path in paths]


def report_run(experiment: Experiment, summary: Mapping[str, Any]) -> Path | None:
    """Write the report of a trained experiment, unless it is up to date. None if that failed."""
    path, best = experiment.out / REPORT, summary["best_epoch"]
    if path.exists() and path.stat().st_mtime_ns >= (experiment.out / SUMMARY).stat().st_mtime_ns:
        return path
    network = experiment.network
    size = sum(parameter.numel() for parameter in network.parameters())
    kept = "no epoch had a finite validation score" if best is None else f"epoch {best} kept"
    facts = [
        f"{type(getattr(network, 'wrapped', network)).__name__}, {size:,} parameters",
        f"epochs 0 to {summary['last_epoch']} trained",
        kept,
    ]
    try:
        evaluations = []
        if best is not None:
            _restore_best(experiment, summary)
            evaluations = [_scored(experiment, VALIDATION, None)]
        title, history = experiment.out.resolve().name, read_history(experiment.out)
        write_report(evaluations, path, title=title, history=history, kept_epoch=best, facts=facts)
    except UserError as error:
        log.warning("The run is saved, but its report could not be written. %s", error)
        path.unlink(missing_ok=True)
        return None
    return path


def _warn_if_prepared_otherwise(
    experiment: Experiment, path: KeyPath, description: Mapping[str, Any]
) -> None:
    """A test set that is given later easily lacks a step or a range that the model is used to."""
    dataset, lacking = experiment.dataset(path), []
    # Model files add copies of their own, to give each input one name.
    present = {"CopyFields", *(type(step).__name__ for step in transforms_of(dataset))}
    validated = list(_transforms_named(experiment, (*experiment.origin("dataset"), "validation")))
    nodes = description.get("transforms", ())
    if experiment.gives("prediction_transforms"):
        # That list may have steps which only new images need.
        nodes = [node for node in nodes if _name(node) in validated]
    used = validated if "incomplete" in description else map(_name, nodes)
    lacking += [f"the transform {name}" for name in used if name not in present]
    # Statistics are worked out again, from whatever their files hold now.
    steps = [step for step in transforms_of(dataset) if type(step) in OPPOSITES]
    now = [_rounded(node_of(experiment, s)) for s in steps if experiment.path_of(s)]
    for node in nodes:
        if _name(node) in {type(step).__name__ for step in steps} and _rounded(node) not in now:
            lacking.append(f"the transform {_name(node)} with {_rounded(node)}")
    for field, how in dataset.scaling().items() if isinstance(dataset, Dataset) else ():
        then = description.get("scaling", {}).get(field, {})
        peak = then.get("max_value")
        if then.get("dtype") == how["dtype"] and peak not in (None, how["max_value"]):
            lacking.append(f"max_value: {peak}")
    if lacking:
        log.warning(
            "%s lacks %s, with which the model was validated. Its scores may mislead.",
            dotted(path),
            " and ".join(dict.fromkeys(lacking)),
        )


def _transforms_named(experiment: Experiment, path: KeyPath) -> Iterator[str]:
    """The transforms in a node. It is not built, since its files may be on another machine."""
    for _, value in walk(at(experiment.tree, path)):
        if isinstance(value, Reference):
            yield from _transforms_named(experiment, value.path)
        elif is_object(value):
            target = experiment.find(value["_target"])
            if isinstance(target, type) and issubclass(target, Transform):
                yield target.__name__


def _name(node: Mapping[str, Any]) -> str:
    return node["_target"].rpartition(".")[2]


def _rounded(node: Mapping[str, Any]) -> Any:
    """A node's params, without the digits in which machines differ."""
    return json.loads(
        json.dumps(node.get("params")), parse_float=lambda x: float(f"{float(x):.5g}")
    )


def _summary(path: Path) -> dict[str, Any]:
    try:
        return {"best_epoch": json.loads(path.read_bytes())["best_epoch"]}
    except (ValueError, LookupError, TypeError) as error:
        raise BadFileError(f"{path} does not name the best epoch. Copy the run again.") from error


def _restore_best(experiment: Experiment, summary: Mapping[str, Any]) -> None:
    """The weights of the best epoch, and the validation criterion that judged it."""
    load_weights(experiment.network, experiment.out)
    for part in experiment.criteria()[1].modules():
        if isinstance(part, LossScheduler):
            part.update(summary["best_epoch"])


def _scored(experiment: Experiment, path: KeyPath, progress: Progress) -> Evaluation:
    return score_model(
        experiment.network,
        experiment.dataset(path),
        experiment.criteria()[1],
        postprocessing=experiment.postprocessors()[1],
        title=str(path[-1]),
        device=experiment.system.device,
        progress=progress,
    )

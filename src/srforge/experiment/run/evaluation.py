"""A run's best model on its test sets, and the run's report."""

import json
import logging
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from torch import nn

from srforge.errors import BadFileError, BadValueError, UserError
from srforge.evaluation import Evaluation, by_group, score_model, write_report
from srforge.experiment.build.experiment import Experiment
from srforge.experiment.build.parts import VALIDATION, Parts, Split
from srforge.experiment.build.run_files import CONFIG
from srforge.experiment.build.scored_units import (
    MixedUnitsError,
    Step,
    fit_protocols,
    scoring_steps,
    take_white_as_one,
    units_caption,
)
from srforge.experiment.checks.input_units import refuse_other_units
from srforge.experiment.checks.no_data import refuse_unmasked
from srforge.experiment.trust.run import UntrustedExperiment
from srforge.files.overwrite import is_foreign
from srforge.files.weights import load_weights, model_file, read_description
from srforge.tracking import read_history
from srforge.training.criteria import follow_schedules, own_parameters
from srforge.training.state.checkpoint import BEST_CHECKPOINT, read_checkpoint
from srforge.training.state.run_folder import SUMMARY

log = logging.getLogger(__name__)

REPORT, EARLIER_REPORT = "report.html", "report-earlier.html"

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
        _restore_best(experiment, _best_epoch(run / SUMMARY))
        parts, description = experiment.parts(paths), read_description(model_file(run))
        inputs, steps = parts.network.input_fields(), {}
        for path, split in parts.splits.items():
            with experiment.locating(*path):
                refuse_other_units(experiment.resolver, split, inputs, description)
            for metric in split.metrics:
                refuse_unmasked(metric, split)
            steps[path] = _test_steps(parts, split, experiment.resolver.edition.number)
        device = experiment.system.device
        groups = experiment.resolver.groups
        sets = [_scored(parts, s, steps[s.path], device, progress) for s in parts.splits.values()]
        return [part for each in sets for part in by_group(each, groups, f"{each.title} ")]


def report_run(experiment: Experiment, summary: Mapping[str, Any]) -> Path | None:
    """Write the report of a trained experiment, unless it is up to date. None if that failed."""
    path, best = experiment.out / REPORT, summary["best_epoch"]
    if path.exists() and path.stat().st_mtime_ns >= (experiment.out / SUMMARY).stat().st_mtime_ns:
        return path
    earlier = path.with_name(EARLIER_REPORT)
    if is_foreign(path) and experiment.resolver.edition.number == 1 and not earlier.exists():
        path.rename(earlier)  # That edition kept no record by which to tell an edited report.
        log.info("The run's earlier report is now %s.", earlier)
    if is_foreign(path):
        log.warning(
            "The run is saved, but %s may have been changed since it was written, so it is kept. "
            "Remove it and run the same command again for a new report.",
            path,
        )
        return None
    parts = experiment.parts([VALIDATION])
    size = sum(parameter.numel() for parameter in parts.network.parameters())
    kept = "no epoch had a finite validation score" if best is None else f"epoch {best} kept"
    facts = [
        f"{type(parts.network.original_module()).__name__}, {size:,} parameters",
        f"epochs 0 to {summary['last_epoch']} trained",
        kept,
    ]
    try:
        evaluations = []
        if best is not None:
            _restore_best(experiment, best)
            steps = experiment.trainer.validation_epoch_runner.to_file_units
            evaluations = [
                _scored(parts, parts.splits[VALIDATION], steps, experiment.system.device)
            ]
        title, history = experiment.out.resolve().name, read_history(experiment.out)
        write_report(evaluations, path, title=title, history=history, kept_epoch=best, facts=facts)
    except UserError as error:
        log.warning("The run is saved, but its report could not be written. %s", error)
        path.unlink(missing_ok=True)
        return None
    return path


def _test_steps(parts: Parts, split: Split, edition: int) -> list[Step]:
    try:
        return scoring_steps(parts, split, as_saved=True)
    except MixedUnitsError as error:
        if edition > 1:
            raise
        log.warning("This run is tested in normalised units, as it was validated. %s", error)
        take_white_as_one(parts.validation_metrics)
        return []


def _best_epoch(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())["best_epoch"]
    except (ValueError, LookupError, TypeError) as error:
        raise BadFileError(f"{path} does not name the best epoch. Copy the run again.") from error


def _restore_best(experiment: Experiment, epoch: int) -> None:
    """The weights of the best epoch, and the validation criterion that judged it."""
    load_weights(experiment.model.predicting_part(), experiment.out)
    criterion = experiment.scoring(VALIDATION)[1]
    follow_schedules([criterion], epoch)
    if any(own_parameters(criterion)):  # It may be a loss, and have learnt them.
        trainer = experiment.trainer
        trained = trainer.training_epoch_runner.criteria(trainer.training_criterion)
        state = read_checkpoint(experiment.out / BEST_CHECKPOINT)["criteria"]
        nn.ModuleList(trained).load_state_dict(state)


def _scored(
    parts: Parts, split: Split, steps: Iterable[Any], device: str, progress: Progress = None
) -> Evaluation:
    fit_protocols(parts, split)
    scored = score_model(
        parts.network,
        split.dataset,
        parts.validation_metrics,
        postprocessing=[*split.postprocessing, *steps],
        title=str(split.path[-1]),
        device=device,
        progress=progress,
    )
    scored.protocol["description"] += units_caption(parts, split)
    return scored

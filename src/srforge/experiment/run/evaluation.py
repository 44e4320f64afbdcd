"""A run made ready for its test sets, and the run's report."""

import json
import logging
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from srforge.config.references import reached
from srforge.config.tree import children
from srforge.dataset.base import specs_of
from srforge.distributed import pick_device
from srforge.errors import BadFileError, BadValueError, UserError
from srforge.evaluation import write_report
from srforge.evaluation.results import MODEL
from srforge.evaluation.scoring.networks import score_methods
from srforge.evaluation.scoring.trial import Trial, lead_of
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
from srforge.experiment.checks.classes import refuse_renumbered_classes
from srforge.experiment.checks.input_units import refuse_other_units
from srforge.experiment.checks.no_data import refuse_unmasked
from srforge.experiment.model_file.threshold import threshold_in, with_threshold
from srforge.experiment.trust.run import UntrustedExperiment
from srforge.files.overwrite import is_foreign
from srforge.files.weights import load_weights, model_file, read_description
from srforge.metrics import Criterion, Metric, metrics_in, traits_of
from srforge.tracking import read_history
from srforge.training.criteria import follow_schedules, own_parameters
from srforge.training.state.checkpoint import BEST_CHECKPOINT, LAST_CHECKPOINT, read_checkpoint
from srforge.training.state.run_folder import SUMMARY

log = logging.getLogger(__name__)

REPORT, EARLIER_REPORT = "report.html", "report-earlier.html"


class TestedRun:
    """A run's config, built again with `overrides`, and its network with the weights of a file.

    Without `trust` it may name only this package's components. Nothing in the folder changes.
    `sets` are the paths of other datasets than its test sets. `threshold` is the model file's,
    once that has replaced a metric's.
    """

    def __init__(
        self, run: Path, weights: Path, overrides: Iterable[str], trust: bool, sets: Any = None
    ) -> None:
        kind = Experiment if trust else UntrustedExperiment
        self.experiment = experiment = kind(run / CONFIG, overrides, run)
        paths = sets or experiment.dataset_paths()[2:]
        self.threshold: float | None = None
        experiment.problems.raise_any()
        if not paths:
            raise BadValueError(
                f"The run in {run} has no dataset.test. Name a set with --on Set5=FOLDER, or give "
                "an override such as\n"
                "  'dataset.test={_target: ImageFolders, params: {folders: {hr: DIR}, scale: 2}}'"
            )
        with experiment.locating():
            _restore(experiment, weights, best_epoch(run) if (run / SUMMARY).exists() else None)
            self.parts, self._description = experiment.parts(paths), read_description(weights)
            self.splits = {str(path[-1]): split for path, split in self.parts.splits.items()}
            for split in self.splits.values():
                with experiment.locating(*split.path):
                    refuse_renumbered_classes([split], self._description)
                    inputs = self.parts.network.input_fields()
                    refuse_other_units(experiment.resolver, split, inputs, self._description)

    @property
    def compared(self) -> dict[str, str]:
        """The field of the prediction and, if its metrics name them, of the target and mask."""
        fields = {"x": self.parts.network.output_fields()[0]}
        if lead := lead_of(self.parts.validation_metrics):
            named = lead.binding.required() | lead.binding.calls[0].inputs
            fields |= {key: named[key] for key in named.keys() & {"x", "y", "y_mask"}}
        return fields

    @property
    def reads_plain_images(self) -> bool:
        """Whether no step stands between one image, the network and its target."""
        steps = any(
            self._description.get(k) for k in ("transforms", "postprocessing", "incomplete")
        )
        steps |= any(split.postprocessing for split in self.splits.values())
        return len(self.parts.network.input_fields()) == 1 and "y" in self.compared and not steps

    def recipe(self, title: str) -> object:
        """All that decides the samples of a test set."""
        resolver, split = self.experiment.resolver, self.splits[title]
        node = reached(resolver.tree, (*resolver.origin(*split.path[:-1]), split.path[-1]))
        leaves = [(path, value) for path, value in node if not children(value)]
        named = [str(value).rpartition(".")[2] for path, value in leaves if path[-1] == "_target"]
        defaults = resolver.edition.number, [resolver.defaults.get(name) for name in named]
        return leaves, defaults, specs_of(split.dataset)

    def trial(
        self, title: str, dataset: Any, metrics: "Criterion | TestedRun", device: str
    ) -> tuple[Trial, str]:
        """The test on a set, for which an equal `dataset` stands in, and a caption on its units.

        A run, as `metrics`, stands for its validation metrics.
        """
        criterion = self._at_threshold(metrics)
        split = replace(self.splits[title], metrics=metrics_in(criterion))
        parts = replace(self.parts, validation_metrics=criterion)
        with self.experiment.locating():
            for metric in split.metrics:
                refuse_unmasked(metric, split)
            steps = _test_steps(parts, split, self.experiment.resolver.edition.number)
            return _trial(parts, replace(split, dataset=dataset), steps, device)

    def _at_threshold(self, metrics: "Criterion | TestedRun") -> Criterion:
        """The metrics at the model file's threshold, but for any that were given another."""
        known, value = self._description, threshold_in(self._description)
        if isinstance(metrics, TestedRun):
            criterion = metrics.parts.validation_metrics
            stands_for = {metrics._description.get("threshold", 0.5)}
        else:
            criterion, stands_for = metrics, {known.get("threshold"), 0.5}

        def moves(metric: Metric) -> bool:
            reads_output = metric.binding.fields().get("x") == known.get("output")
            return reads_output and traits_of(metric).threshold in stands_for - {value}

        if not isinstance(value, float) or not any(map(moves, metrics_in(criterion))):
            return criterion
        self.threshold = value
        return with_threshold(criterion, moves, value, bool(known.get("threshold_of_logits")))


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
            _restore(experiment, model_file(experiment.out), best)
            steps = experiment.trainer.validation_epoch_runner.to_file_units
            trial, caption = _trial(
                parts, parts.splits[VALIDATION], steps, experiment.system.device
            )
            evaluations = [score_methods({MODEL: {MODEL: trial}}, "validation")]
            evaluations[0].protocol["description"] += caption
        title, history = experiment.out.resolve().name, read_history(experiment.out)
        # Every run writes one, so it is kept small and quick: each image is predicted again.
        write = partial(write_report, megabytes=4, most_images=10)
        write(evaluations, path, title=title, history=history, kept_epoch=best, facts=facts)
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


def best_epoch(run: Path) -> Any:
    path = run / SUMMARY
    try:
        return json.loads(path.read_bytes())["best_epoch"]
    except (ValueError, LookupError, TypeError) as error:
        raise BadFileError(f"{path} does not name the best epoch. Copy the run again.") from error


def _restore(experiment: Experiment, weights: Path, best: int | None) -> None:
    """These weights, and the validation criterion that judged the best epoch, if there is one."""
    load_weights(experiment.model.predicting_part(), weights)
    criterion = experiment.scoring(VALIDATION)[1]
    follow_schedules([criterion], best or 0)
    if any(own_parameters(criterion)):  # It may be a loss, and have learnt them.
        trainer = experiment.trainer
        trained = trainer.training_epoch_runner.criteria(trainer.training_criterion)
        name = LAST_CHECKPOINT if best is None else BEST_CHECKPOINT
        state = read_checkpoint(experiment.out / name)["criteria"]
        nn.ModuleList(trained).load_state_dict(state)


def _trial(parts: Parts, split: Split, steps: Iterable[Any], device: str) -> tuple[Trial, str]:
    fit_protocols(parts, split)
    after = [*split.postprocessing, *steps]
    trial = Trial(
        parts.network, split.dataset, parts.validation_metrics, after, pick_device(device)
    )
    return trial, units_caption(parts, split)

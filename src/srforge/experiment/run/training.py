"""Train what a config describes, in a run folder."""

import json
import logging
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from srforge.distributed import World, join
from srforge.errors import DivergedError
from srforge.experiment.build.experiment import Experiment
from srforge.experiment.checks import check as checks
from srforge.experiment.checks.warnings import log_warnings
from srforge.experiment.model_file.description import (
    describe,
    gains_statistics,
    renew_description,
    stale_model_files,
)
from srforge.experiment.run.data_digests import data_digests
from srforge.experiment.run.evaluation import report_run
from srforge.experiment.run.saved_config import other_data, refuse_another_run, save_config
from srforge.experiment.run.skipped import SKIPPED, note_skipped, skipped_files
from srforge.training.state.run_folder import SUMMARY

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Run:
    """A run's folder and its `summary.json`. `epochs_trained` is 0 if it had already finished."""

    folder: Path
    epochs_trained: int
    summary: dict[str, Any]
    report: Path | None


def train(config: str | Path, overrides: Iterable[str] = (), out: str | Path | None = None) -> Run:
    """Check a config and train it in `out`, by default `runs/<name of the config>`.

    The same call again resumes the run or, if it has finished, leaves it alone. A folder that holds
    another run is refused. Under `torchrun` every process makes this call. A run that has
    diverged raises `DivergedError`, each time.
    """
    experiment = Experiment(config, overrides, out)
    experiment.on_damage = partial(note_skipped, experiment.out)
    with join(experiment.system.device) as world:
        finished = prepare(experiment, world)
        with experiment.resolver.folder, experiment.locating():
            world.on_main(lambda: _claim(experiment, finished))
            batches = experiment.training_batches, experiment.validation_batches
            try:
                trained = experiment.trainer.train(experiment.training.epochs, *batches)
            except DivergedError as error:
                _conclude(experiment, world)
                raise DivergedError(f"{error}\nEverything is saved in {experiment.out}.") from None
            summary, report = _conclude(experiment, world)
    return Run(experiment.out, trained, summary, report)


def _conclude(experiment: Experiment, world: World) -> tuple[dict[str, Any], Path | None]:
    if world.is_main and (count := len(skipped_files(experiment.out))):
        log.warning("Training did without %d damaged file(s): %s", count, experiment.out / SKIPPED)
    summary = world.on_main(lambda: json.loads((experiment.out / SUMMARY).read_bytes()))
    return summary, world.on_main(lambda: report_run(experiment, summary))


def _claim(experiment: Experiment, finished: bool) -> None:
    """Make sure that the locked folder is this run's, and write down what the run is."""
    resolver, data = experiment.resolver, data_digests(experiment)
    # Another run may have taken the folder before it was locked.
    earlier, stale = refuse_another_run(resolver, data), stale_model_files(resolver)
    if not earlier:
        (experiment.out / SKIPPED).unlink(missing_ok=True)
    elif other_data(resolver, earlier.data, data) and (skipped := skipped_files(experiment.out)):
        unrepaired = data_digests(experiment, skipped)
        if not other_data(resolver, earlier.data, unrepaired):
            log.info("A damaged file has been replaced, and is no longer skipped.")
            data = unrepaired
    if earlier and (refusal := other_data(resolver, earlier.data, data)):
        if not finished or any(gains_statistics(resolver, path) for path in stale):
            raise refusal
        log.warning(
            "The data has changed since the run ended. To train on it, start a new run with --out."
        )
        data = earlier.data
    if earlier and earlier.other_hooks and finished:
        log.warning("The run ended with other hooks. To train with these, choose a new --out.")
    elif earlier and earlier.other_hooks:
        log.info("The run goes on with other hooks than it has had so far.")
    if finished:
        log.info("The run in %s has already finished.", experiment.out)
    for path in stale:
        renew_description(resolver, path)
    if stale or not finished or (earlier and earlier.differs and not earlier.other_hooks):
        save_config(resolver, data)


def has_finished(state: dict[str, Any] | None, epochs: int) -> bool:
    """Whether a run of this checkpoint has nothing left to train."""
    return state is not None and (state["stopped"] or state["epochs_done"] >= epochs)


def prepare(experiment: Experiment, world: World) -> bool:
    """Build and check the experiment, writing nothing. True if its run has finished."""

    def progress() -> tuple[bool, bool]:
        refuse_another_run(experiment.resolver)
        state = experiment.resolver.folder.checkpoint()
        return state is not None, has_finished(state, experiment.training.epochs)

    checks.build(experiment)
    saved, finished = (False, False) if experiment.problems else world.on_main(progress)
    if not saved:
        checks.warm_start(experiment)
    if not finished:
        checks.examine(experiment, to_train=True)
    if not saved:
        checks.check_plan(experiment)
    experiment.problems.raise_any()
    if world.is_main and not finished:
        log_warnings(experiment.parts(experiment.dataset_paths()))
    experiment.resolver.description.update(describe(experiment))
    return finished

"""The trainer tries a batch. Failing that, each metric is tried, so no mistake hides another."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from srforge.config.builder import Builder
from srforge.config.source import KeyPath, dotted
from srforge.config.tree import at, children, is_object
from srforge.data import Entry, as_batch
from srforge.dataset.base import stage
from srforge.errors import BadValueError, UserError, is_out_of_memory
from srforge.experiment.build.experiment import Experiment
from srforge.experiment.build.parts import TRAINING, VALIDATION, Split
from srforge.experiment.build.resolver import listed
from srforge.experiment.build.scored_units import scoring_steps
from srforge.metrics import Criterion, LossCombiner, Metric, metrics_in
from srforge.training import ValidationEpochRunner
from srforge.training.criteria import refuse_undifferentiable
from srforge.training.runners.adversarial import SCORE_FIELDS
from srforge.transform.lineage import UnknownUnitsError, declared

_SAMPLES_TRIED = 20


def as_far_as_built(experiment: Experiment, path: KeyPath, dataset: Any) -> Split:
    """A dataset with all the steps up to its metrics; without a trainer, those that were built."""
    if not experiment.has_trainer:
        key, built = "loss" if path == TRAINING else "validation_metrics", experiment.resolver.built
        metrics = (
            _built_metrics(experiment.resolver, (key,)) if key in experiment.resolver.tree else ()
        )
        return Split(path, dataset, listed(built.get(("postprocessing",))), list(metrics))
    steps, criterion = experiment.scoring(path)
    split = Split(path, dataset, steps, metrics_in(criterion))
    with suppress(UnknownUnitsError):  # `build` reports that; of a test set, only a test does.
        if path != TRAINING and dataset is not None:
            return replace(
                split, postprocessing=[*steps, *scoring_steps(experiment.parts([]), split)]
            )
    return split


def try_batches(experiment: Experiment, splits: dict[KeyPath, Split]) -> None:
    """Note what fails on the way of a batch of each dataset through the model and the metrics."""
    problems, batch = experiment.problems, None
    if TRAINING in splits:
        with experiment.noting(*TRAINING):
            batch = _training_batch(experiment)
    failure = None if batch is None else _try_trainer(experiment)
    known, training = len(problems), as_far_as_built(experiment, TRAINING, None)
    for metric in () if experiment.has_trainer else training.metrics:
        with experiment.noting():
            refuse_undifferentiable(metric)
    # The trainer does not see the test sets.
    tried = list(splits.values())[0 if failure or problems else 2 :]
    if TRAINING not in splits and VALIDATION in splits:
        tried.append(replace(splits[VALIDATION], metrics=training.metrics))
    for split in tried:
        # A patch is much cheaper than a whole image.
        sample = (split.path == TRAINING and batch) or next(_samples(experiment, split), None)
        if sample is not None:
            _try_each_metric(experiment, split, sample)
    if isinstance(failure, UserError) and len(problems) == known:
        problems.add(failure)
    elif failure and not problems:
        raise failure


def _training_batch(experiment: Experiment) -> Entry:
    try:
        # A dataset that is read anew for each use shows its faults only in a batch.
        return next(iter(experiment.training_batches))
    except UserError as error:
        if error.component is None and error.key == "patch_size":
            experiment.resolver.source.place(error, ("training", "patch_size"))
        raise


def _try_trainer(experiment: Experiment) -> Exception | None:
    """What stops the trainer's own trial, which also makes sure that gradients flow."""
    try:
        trainer = experiment.trainer
        batches = experiment.training_batches, experiment.validation_batches
        with experiment.locating("loss" if "loss" in experiment.resolver.tree else "trainer"):
            trainer.check(*batches)
    except Exception as error:
        if is_out_of_memory(error):
            raise
        return error
    return None


def _samples(experiment: Experiment, split: Split) -> Iterator[Entry]:
    for index in range(min(len(split.dataset), _SAMPLES_TRIED)):
        with experiment.noting(*split.path):
            yield as_batch(Entry.collate([stage(split.dataset, index).finished()]))


@torch.no_grad()
def _try_each_metric(experiment: Experiment, split: Split, sample: Entry) -> None:
    runner, entry = ValidationEpochRunner(experiment.system.device), None

    def blaming(component: Any, call: Callable[[Entry], Any], entry: Entry) -> Any:
        try:
            return call(entry)
        except UserError as error:
            raise error.at(error.component or component, error.key) from error.__cause__
        except Exception as error:
            if is_out_of_memory(error):
                raise
            raise BadValueError(
                f"This failed on a sample of {dotted(split.path)}, {entry!r}:\n"
                f"{type(error).__name__}: {error}"
            ).at(component) from error

    with experiment.problems.collecting():
        with experiment.locating("model"):
            model = experiment.model.to(runner.device).eval()
            passing = blaming(model, partial(runner.predict, model), sample.to(runner.device))
        with experiment.locating("postprocessing"):
            if not experiment.has_trainer:
                experiment.resolver.optional("postprocessing")  # It may be what failed to build.
            for step in split.postprocessing:
                passing = blaming(step, step, passing)
        entry = passing
    fields = entry or _fields_if_run(experiment, split, sample)
    for metric in split.metrics if fields else ():
        if SCORE_FIELDS.isdisjoint(metric.binding.fields().values()):
            with experiment.noting(*split.path):
                metric.binding.read(fields, metric)
                if entry is not None:
                    blaming(metric, metric.to(runner.device), entry).as_raw_flat_dict()


def _fields_if_run(experiment: Experiment, split: Split, sample: Entry) -> dict[str, None]:
    """The fields that there would be if the model had run; none if that cannot be told."""
    resolver, outputs = experiment.resolver, []
    with suppress(UserError, LookupError, TypeError):
        resolver.optional("postprocessing")
        if ("model",) in resolver.built:
            outputs = experiment.model.output_fields()
        else:
            outputs = listed(resolver.node("model")["io"]["outputs"])
    links = [declared(step).links() for step in split.postprocessing]
    if not outputs or None in links:
        return {}
    after = [link.result for each in links for link in each or ()]
    return dict.fromkeys(map(str, [*sample, *outputs, *after]))


def _built_metrics(builder: Builder, path: KeyPath) -> Iterator[Metric]:
    """The metrics at a path; if their container failed to build, those that did not."""
    path = builder.origin(*path)
    if isinstance(built := builder.built.get(path), Criterion):
        yield from metrics_in(built)
        return
    node, io = at(builder.tree, path), builder.built.get((*path, "io"))
    keys = [key for key, _ in children(node)]
    for key in (k for k in keys if k in ("params", "losses", "schedule") or str(k).isdecimal()):
        for metric in _built_metrics(builder, (*path, key)):
            if not is_object(node) or node.get("io") is None:
                yield metric
            elif io:
                with suppress(UserError):  # The container had no chance to hand down its `io`.
                    LossCombiner([metric]).set_io(io)
                    yield metric

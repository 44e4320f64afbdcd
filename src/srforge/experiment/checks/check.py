"""Every mistake in a config and its data, found before anything is trained or written."""

import math
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from srforge.config import ConfigResolver
from srforge.config.loading import read
from srforge.config.source import KeyPath, Problems, dotted
from srforge.config.tree import is_object
from srforge.data import is_built_in
from srforge.dataset.base import specs_of
from srforge.distributed import World
from srforge.errors import BadValueError, UserError
from srforge.experiment.build.defaults import PARTS, PREDICTION_KEYS
from srforge.experiment.build.experiment import Experiment
from srforge.experiment.build.parts import TRAINING, VALIDATION, Split
from srforge.experiment.build.resolver import ExperimentResolver, listed
from srforge.experiment.build.run_files import FINGERPRINT
from srforge.experiment.build.scored_units import fit_protocols, scoring_steps, take_white_as_one
from srforge.experiment.checks.classes import refuse_renumbered_classes
from srforge.experiment.checks.data import FieldFacts, file_problems, read_all, stores_integers
from srforge.experiment.checks.no_data import refuse_unmasked
from srforge.experiment.checks.trial import as_far_as_built, try_batches
from srforge.experiment.checks.warnings import log_warnings, misleading
from srforge.experiment.model_file.description import describe
from srforge.metrics import metrics_in
from srforge.models.warm_start import start_from
from srforge.training import PyTorchTrainer
from srforge.training.criteria import fields_read
from srforge.training.runners.adversarial import SCORE_FIELDS
from srforge.training.state.checkpoint import LAST_CHECKPOINT
from srforge.transform.base import Transform
from srforge.transform.lineage import UnknownUnitsError


@dataclass(frozen=True)
class Checked:
    """What a sound config builds: each dataset's size and fields, and the model's size."""

    samples: dict[str, int]
    fields: dict[str, dict[str, FieldFacts]]
    model: str
    parameters: int
    steps_per_epoch: int
    epochs: int


def check(config: str | Path, overrides: Iterable[str] = ()) -> Checked:
    """Build everything, read every sample and try a batch. Raises all mistakes at once.

    With more than one, the error is a `ManyProblemsError`, whose `problems` lists them.
    """
    experiment = Experiment(config, overrides)
    build(experiment)
    warm_start(experiment)
    facts = examine(experiment)
    check_plan(experiment)
    experiment.problems.raise_any()
    parts = experiment.parts(facts)
    log_warnings(parts)
    describe(experiment)
    return Checked(
        {dotted(path[1:]): len(experiment.dataset(path)) for path in facts},
        {dotted(path[1:]): fields for path, fields in facts.items()},
        parts.network.binding.owner,
        sum(parameter.numel() for parameter in parts.network.parameters()),
        len(experiment.training_batches),
        experiment.training.epochs,
    )


def build(experiment: Experiment) -> None:
    """Build every part, and note what cannot be built or is given in vain."""
    resolver = experiment.resolver
    problems = resolver.typos = resolver.problems
    # The model comes first, so that its initial weights depend on the seed alone.
    with problems.collecting():
        experiment.model  # noqa: B018
    with problems.collecting():
        _refuse_idle_parts(resolver, experiment.trainer)
    for key in PARTS:
        if key in resolver.given_keys and key in resolver.tree:
            with problems.collecting():
                experiment.get(key)
    for key in PREDICTION_KEYS:
        with problems.collecting():
            for step in listed(resolver.optional(key)):
                if not isinstance(step, Transform):
                    message = f"This lists transforms, not a {type(step).__name__}."
                    raise resolver.source.error((key,), message)
    for path in experiment.dataset_paths():
        with problems.collecting():
            experiment.dataset(path)
    if not problems:
        with experiment.noting(*VALIDATION):
            _validate_in_file_units(experiment)


def warm_start(experiment: Experiment) -> None:
    """Give the model and its discriminator the weights that the `training` block names."""
    if (path := experiment.training.init_from) is not None:
        with experiment.noting("training", "init_from"):
            start_from(experiment.model.predicting_part(), path)
    if (path := experiment.training.discriminator_init_from) is not None:
        with experiment.noting("training", "discriminator_init_from"):
            if (discriminator := experiment.model.adversarial_part()) is None:
                raise BadValueError(
                    "The model has no discriminator. Use a GANModel, or remove this."
                )
            file = Path(path).expanduser()  # A run's model files hold only its generator.
            start_from(discriminator, file / LAST_CHECKPOINT if file.is_dir() else file)


def examine(experiment: Experiment, to_train: bool = False) -> dict[KeyPath, dict[str, FieldFacts]]:
    """Note the mistakes in the data, and in its way through the model and the metrics.

    With `to_train`, training samples are not read more than the run itself calls for, and of
    a large set only a few.
    """
    problems, inputs = experiment.problems, []
    splits = {p: split for p in experiment.dataset_paths() if (split := _opened(experiment, p))}
    with suppress(UserError):
        inputs = experiment.model.input_fields()

    def read(path: KeyPath, most: int | None = None) -> dict[str, FieldFacts]:
        facts, found = read_all(splits[path], inputs, most, to_train and path == TRAINING)
        experiment.note(found, path)
        return facts

    # The run decodes these anyway, and integers hide no NaN.
    spared = to_train and TRAINING in splits and stores_integers(splits[TRAINING].dataset)
    most: dict[KeyPath, int | None] = {TRAINING: _draws(experiment)} if to_train else {}
    facts = {p: read(p, most.get(p)) for p in splits if not (spared and p == TRAINING)}
    problems.add(*chain(*World.current().gather(list(problems))))  # Each has read its share.
    try_batches(experiment, splits)
    if spared and problems:
        read(TRAINING)
    with experiment.noting("dataset"):
        refuse_renumbered_classes(splits.values(), experiment.resolver.stored_description)
    for split in () if problems else splits.values():
        for error in misleading(experiment.parts([TRAINING]), split):
            with experiment.noting(*split.path):
                experiment.refuse_if_new(error)
    return facts


def check_plan(experiment: Experiment) -> None:
    """Note the settings with which a new run cannot work.

    Overrides that shorten the run make it a trial of the config, whose schedules need only fit the
    length that its file gives.
    """
    if not experiment.has_trainer:
        return
    trainer, settings, source = experiment.trainer, experiment.training, experiment.resolver.source
    with experiment.noting("system", "precision"):
        trainer.check_new_run()
    if experiment.problems or not trainer.check_schedules:  # Its length may not be known.
        return
    if FINGERPRINT in experiment.resolver.given_keys and source.overridden.isdisjoint(PARTS):
        trainer.check_schedules = False  # A run's own config reruns it, even if that was a trial.
        return
    epochs, batches = settings.epochs, len(experiment.training_batches)
    with suppress(UserError, KeyError, TypeError):  # The file may be incomplete without them.
        if source.overridden:
            later = Problems()
            written = ConfigResolver(read(source.name, [], later), later).values["training"]
            one_pass = math.ceil(len(experiment.dataset(TRAINING)) / settings.batch_size)
            epochs = max(epochs, written["epochs"])
            batches = max(batches, written.get("steps_per_epoch") or one_pass)
    with experiment.noting("trainer"):
        trainer.refuse_idle_schedules(epochs, batches)
    trainer.check_schedules = False  # It would judge by the shortened run.


def _draws(experiment: Experiment) -> int | None:
    """How many samples each process will train on; None if it goes through them all."""
    settings = experiment.training
    steps = settings.steps_per_epoch
    return steps and steps * settings.batch_size * settings.epochs


def _validate_in_file_units(experiment: Experiment) -> None:
    parts, resolver = experiment.parts([TRAINING, VALIDATION]), experiment.resolver
    training, validation = parts.splits.values()
    fit_protocols(parts, validation)
    unconverted = [experiment.trainer.training_criterion] if specs_of(training.dataset) else []
    try:
        experiment.trainer.validation_epoch_runner.to_file_units = scoring_steps(parts, validation)
    except UnknownUnitsError as error:
        experiment.refuse_if_new(error)
        unconverted.append(parts.validation_metrics)
    if resolver.resumes and resolver.edition.number == 1:
        for criterion in unconverted:
            take_white_as_one(criterion)


def _opened(experiment: Experiment, path: KeyPath) -> Split | None:
    """Note what is wrong with a dataset short of decoding it. None if it cannot be built."""
    resolver = experiment.resolver
    try:
        split = as_far_as_built(experiment, path, experiment.dataset(path))
    except UserError as error:
        found = [error]
        with suppress(UserError):
            # Files without a partner must not hide the faults of those that have one.
            if error.key == "params.folders" and is_object(resolver.node(*path)):
                node = (*resolver.origin(*path[:-1]), path[-1])
                found += file_problems(resolver.again(node, {"allow_missing": lambda: True}))
        experiment.note(found, path)
        return None
    with experiment.noting(*path):
        experiment.note(file_problems(split.dataset), path)
        for metric in split.metrics:
            with experiment.noting(*path):
                refuse_unmasked(metric, split)
    return split


def _refuse_idle_parts(resolver: ExperimentResolver, trainer: PyTorchTrainer) -> None:
    for key in PARTS:
        given = key in resolver.given_keys and resolver.gives(key)
        if given and resolver.origin(key) not in resolver.built and key not in resolver.mentioned():
            message = (
                f"Nothing uses {key}: the trainer or a runner has its own in params. Keep one."
            )
            resolver.problems.add(resolver.source.error((key,), message))
    runner = trainer.training_epoch_runner
    if runner.adversarial:
        *criteria, _ = runner.criteria(trainer.training_criterion)
        if SCORE_FIELDS.isdisjoint(fields_read(m for each in criteria for m in metrics_in(each))):
            message = (
                "No term of the generator reads the discriminator, so it is never trained. "
                "Add g_criterion: {_target: GANGeneratorLoss, params: {weight: 0.005}}."
            )
            raise resolver.locate(BadValueError(message).at(runner, "params"), ("training_runner",))
    elif is_built_in(runner):  # One's own may train a discriminator in its own way.
        if trainer.model.adversarial_part() is not None:
            raise resolver.source.error(
                ("model", "_target"),
                "A GANModel needs training_runner: {_target: GANTrainingRunner, params: ...}, or "
                "its discriminator is never trained. `srforge init gan` writes an example.",
            )
        for hook in (hook for hook in (*trainer.hooks, *runner.hooks) if hook.needs_discriminator):
            message = "This penalises a discriminator, which only a GANTrainingRunner trains."
            raise resolver.locate(BadValueError(message).at(hook), ("hooks",))

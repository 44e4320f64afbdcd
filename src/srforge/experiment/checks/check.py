"""Every mistake in a config and its data, found before anything is trained or written."""

import math
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from srforge.config import ConfigResolver
from srforge.config.loading import read
from srforge.config.source import KeyPath, Problems, dotted
from srforge.distributed import World
from srforge.errors import BadValueError, UserError, is_out_of_memory
from srforge.experiment.build.defaults import PARTS, PREDICTION_KEYS
from srforge.experiment.build.experiment import TRAINING, VALIDATION, Experiment, listed
from srforge.experiment.build.scored_units import fit_validation
from srforge.experiment.checks.data import FieldFacts, check_files, read_all, stores_integers
from srforge.experiment.checks.trial import diagnose, metrics_of
from srforge.experiment.checks.warnings import log_warnings, refuse_misleading
from srforge.experiment.model_file.description import describe
from srforge.files.weights import load_weights
from srforge.models import GANModel
from srforge.training import (
    GANTrainingRunner,
    PyTorchTrainer,
    R1GradientPenalty,
    TrainingEpochRunner,
)
from srforge.training.criteria import refuse_undifferentiable
from srforge.training.runners.adversarial import SCORE_FIELDS
from srforge.transform.base import Transform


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
    overrides = list(overrides)
    experiment = Experiment(config, overrides)
    build(experiment)
    warm_start(experiment)
    facts = examine(experiment)
    check_plan(experiment, config, overrides)
    experiment.problems.raise_any()
    log_warnings(experiment)
    describe(experiment)
    return Checked(
        {dotted(path[1:]): len(experiment.dataset(path)) for path in facts},
        {dotted(path[1:]): fields for path, fields in facts.items()},
        experiment.network.binding.owner,
        sum(parameter.numel() for parameter in experiment.network.parameters()),
        len(experiment.training_batches),
        experiment.training.epochs,
    )


def build(experiment: Experiment) -> None:
    """Build every part, and note what cannot be built or is given in vain."""
    problems = experiment.typos = experiment.problems
    # The model comes first, so that its initial weights depend on the seed alone.
    with problems.collecting():
        experiment.model  # noqa: B018
    with problems.collecting():
        _refuse_idle_parts(experiment)
    for key in PARTS:
        if key in experiment.given_keys and key in experiment.tree:
            with problems.collecting():
                experiment.get(key)
    for key in PREDICTION_KEYS:
        with problems.collecting():
            for step in listed(experiment.optional(key)):
                if not isinstance(step, Transform):
                    message = f"This lists transforms, not a {type(step).__name__}."
                    raise experiment.source.error((key,), message)
    for path in experiment.dataset_paths():
        with problems.collecting():
            experiment.dataset(path)
    if not problems:
        with problems.collecting(), experiment.locating(*VALIDATION):
            fit_validation(experiment)


def warm_start(experiment: Experiment) -> None:
    """Give the model the weights that `training.init_from` names."""
    if (path := experiment.training.init_from) is not None:
        with experiment.problems.collecting(), experiment.locating("training", "init_from"):
            load_weights(experiment.network, Path(path).expanduser())


def examine(experiment: Experiment, to_train: bool = False) -> dict[KeyPath, dict[str, FieldFacts]]:
    """Note the mistakes in the data, and in its way through the model and the metrics.

    With `to_train`, training samples are not read more than the run itself calls for.
    """
    built = [path for path in experiment.dataset_paths() if check_files(experiment, path)]
    # The trial decodes these for the run anyway, and integers hide no NaN.
    spared = to_train and TRAINING in built and stores_integers(experiment.dataset(TRAINING))
    most: dict[KeyPath, int | None] = {TRAINING: _draws(experiment)} if to_train else {}
    facts = {
        path: read_all(experiment, path, most.get(path))
        for path in built
        if not (spared and path == TRAINING)
    }
    # Each process has read its share.
    experiment.problems.add(*chain(*World.current().gather(list(experiment.problems))))
    _try_batches(experiment, built)
    if spared and experiment.problems:
        read_all(experiment, TRAINING)
    if not experiment.problems:
        refuse_misleading(experiment)
    return facts


def check_plan(experiment: Experiment, config: str | Path, overrides: Sequence[str]) -> None:
    """Note the settings with which a new run cannot work.

    Overrides that shorten the run make it a trial of the config, whose schedules need only fit the
    length that its file gives.
    """
    if not experiment.has_trainer:
        return
    trainer, settings = experiment.trainer, experiment.training
    with experiment.problems.collecting(), experiment.locating("system", "precision"):
        trainer.check_new_run()
    if experiment.problems or not trainer.check_schedules:  # Its length may not be known.
        return
    epochs, batches = settings.epochs, len(experiment.training_batches)
    with suppress(UserError, KeyError, TypeError):  # The file may be incomplete without them.
        if overrides:
            later = Problems()
            written = ConfigResolver(read(config, [], later), later).values["training"]
            one_pass = math.ceil(len(experiment.dataset(TRAINING)) / settings.batch_size)
            epochs = max(epochs, written["epochs"])
            batches = max(batches, written.get("steps_per_epoch") or one_pass)
    with experiment.problems.collecting(), experiment.locating("trainer"):
        trainer.refuse_idle_schedules(epochs, batches)
    trainer.check_schedules = False  # It would judge by the shortened run.


def _draws(experiment: Experiment) -> int | None:
    """How many samples each process will train on; None if it goes through them all."""
    settings = experiment.training
    steps = settings.steps_per_epoch
    return steps and steps * settings.batch_size * settings.epochs


def _try_batches(experiment: Experiment, datasets: list[KeyPath]) -> None:
    """Try a batch of each kind. If that fails or cannot be done, try each metric on its own."""
    problems, ready = experiment.problems, False
    if TRAINING in datasets:
        with problems.collecting(), experiment.locating(*TRAINING):
            _prepare(experiment)
            ready = True
    failure = _try_trainer(experiment) if ready else None
    known = len(problems)
    for metric in () if experiment.has_trainer else metrics_of(experiment, TRAINING):
        with problems.collecting(), experiment.locating():
            refuse_undifferentiable(metric)
    # The trainer does not see the test sets.
    for path in datasets if failure or problems else datasets[2:]:
        diagnose(experiment, path, metrics_of(experiment, path))
    if TRAINING not in datasets and VALIDATION in datasets:
        diagnose(experiment, VALIDATION, metrics_of(experiment, TRAINING))
    if isinstance(failure, UserError) and len(problems) == known:
        problems.add(failure)
    elif failure and not problems:
        raise failure


def _try_trainer(experiment: Experiment) -> Exception | None:
    """What stops the trainer's own trial, which also makes sure that gradients flow."""
    try:
        trainer = experiment.trainer
        batches = experiment.training_batches, experiment.validation_batches
        with experiment.locating("loss" if "loss" in experiment.tree else "trainer"):
            trainer.check(*batches)
    except Exception as error:
        if is_out_of_memory(error):
            raise
        return error
    return None


def _prepare(experiment: Experiment) -> None:
    try:
        # A dataset that is read anew for each use shows its faults only in a batch.
        next(iter(experiment.training_batches))
    except UserError as error:
        if error.component is None and error.key == "patch_size":
            experiment.source.place(error, ("training", "patch_size"))
        raise


def _refuse_idle_parts(experiment: Experiment) -> None:
    trainer, source = experiment.trainer, experiment.source
    for key in PARTS:
        given = key in experiment.given_keys and experiment.tree.get(key) is not None
        idle = given and experiment.origin(key) not in experiment.built
        if idle and key not in experiment.mentioned():
            message = (
                f"Nothing uses {key}: the trainer or a runner has its own in params. Keep one."
            )
            experiment.problems.add(source.error((key,), message))
    _refuse_idle_adversary(experiment, trainer)


def _refuse_idle_adversary(experiment: Experiment, trainer: PyTorchTrainer) -> None:
    runner, source = trainer.training_epoch_runner, experiment.source
    plain_runner = type(runner) is TrainingEpochRunner
    if isinstance(trainer.model, GANModel) and plain_runner:
        raise source.error(
            ("model", "_target"),
            "A GANModel needs training_runner: {_target: GANTrainingRunner, params: ...}, or its "
            "discriminator is never trained. `srforge init gan` writes an example.",
        )
    for hook in [*trainer.hooks, *runner.hooks] if plain_runner else ():
        if isinstance(hook, R1GradientPenalty):
            message = "This penalises a discriminator, which only a GANTrainingRunner trains."
            raise experiment.locate(BadValueError(message).at(hook), ("hooks",))
    if isinstance(runner, GANTrainingRunner):
        *criteria, _ = runner.criteria(trainer.training_criterion)
        read = {f for each in criteria for m in each.metrics() for f in m.binding.fields().values()}
        if SCORE_FIELDS.isdisjoint(read):
            message = (
                "No term of the generator reads the discriminator, so it is never trained. "
                "Add g_criterion: {_target: GANGeneratorLoss, params: {weight: 0.005}}."
            )
            error = BadValueError(message).at(runner, "params")
            raise experiment.locate(error, ("training_runner",))

"""`Experiment`: the model, the trainer and the data of a config."""

import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

from srforge.config.source import KeyPath
from srforge.config.tree import is_object
from srforge.dataset import Dataset, EvaluationBatches, TrainingBatches
from srforge.dataset.base import transforms_of
from srforge.dataset.batching.machine import local_ranks
from srforge.distributed import World, pick_device
from srforge.errors import BadFileError, BadTypeError, UserError, did_you_mean
from srforge.experiment.build.parts import TRAINING, VALIDATION, Parts, Split
from srforge.experiment.build.resolver import ExperimentResolver, listed
from srforge.metrics import Criterion, metrics_in
from srforge.models import Model
from srforge.training import PyTorchTrainer
from srforge.transform.lineage import Lineage

log = logging.getLogger(__name__)

DATASET_KEYS = ("training", "validation", "test", "groups")


class Experiment:
    """The objects of a config, built on first use. Building them writes nothing to `out`.

    Mistakes that are found while the config is read are kept in `problems`. `config`, `get`,
    `resolve` and `locating` are those of its `resolver`.
    """

    resolver_class = ExperimentResolver
    on_damage: Callable[[BadFileError], object] | None = None

    def __init__(
        self, config: str | Path, overrides: Iterable[str] = (), out: str | Path | None = None
    ) -> None:
        self.out = Path("runs", Path(config).stem) if out is None else Path(out).expanduser()
        self.resolver = resolver = self.resolver_class(config, overrides, self.out)
        self.config, self.problems = resolver.config, resolver.problems
        self.training, self.system = resolver.training, resolver.system
        self.get, self.resolve, self.locating = resolver.get, resolver.resolve, resolver.locating

    def __call__(self, node: Any) -> Any:
        return self.resolve(node)

    @property
    def model(self) -> Model:
        return self.resolver.model

    @property
    def trainer(self) -> PyTorchTrainer:
        if not isinstance(trainer := self.get("trainer"), PyTorchTrainer):
            message = "This must be {_target: PyTorchTrainer, params: ...}, or a subclass of it."
            raise self.resolver.source.error(("trainer",), message)
        return trainer

    @property
    def has_trainer(self) -> bool:
        """Whether the trainer has been built without a mistake."""
        return isinstance(self.resolver.built.get(("trainer",)), PyTorchTrainer)

    def scoring(self, path: KeyPath) -> tuple[list[Any], Criterion]:
        """What a dataset's batches meet after the model: postprocessing, and a criterion."""
        trainer = self.trainer
        if path == TRAINING:
            return trainer.training_epoch_runner.postprocessor, trainer.training_criterion
        return trainer.validation_epoch_runner.postprocessor, trainer.validation_criterion

    def split(self, path: KeyPath) -> Split:
        steps, criterion = self.scoring(path)
        return Split(path, self.dataset(path), steps, metrics_in(criterion))

    def parts(self, paths: Iterable[KeyPath]) -> Parts:
        """The record of what scores the model, with the datasets at these paths."""
        lists = self.resolver.gives(key := "prediction_postprocessing")
        return Parts(
            self.model.predicting_part(),
            self.scoring(VALIDATION)[1],
            {path: self.split(path) for path in paths},
            (lambda: listed(self.get(key))) if lists else None,
            own_steps_keep_units=bool(self.probed_description) and not lists,
        )

    def dataset_paths(self) -> list[KeyPath]:
        """The path of each dataset: training, validation and any test sets."""
        paths: list[KeyPath] = [TRAINING, VALIDATION]
        block = self.resolver.node("dataset") if "dataset" in self.resolver.tree else None
        if not isinstance(block, dict):
            return paths
        for key in block:
            if key == "_target" or not (key in DATASET_KEYS or str(key).startswith("_")):
                message = f"dataset takes {', '.join(DATASET_KEYS)}, not {key!r}."
                hint = did_you_mean(key, DATASET_KEYS)
                self.problems.add(self.resolver.source.error(("dataset", key), message + hint))
        tests = block.get("test")
        if isinstance(tests, dict) and not is_object(tests):
            return [*paths, *(("dataset", "test", name) for name in tests)]
        return paths if tests is None else [*paths, ("dataset", "test")]

    def dataset(self, path: KeyPath) -> Any:
        """The dataset at one of `dataset_paths`."""
        dataset = self.resolver.need(*path)  # type: ignore[arg-type]
        sized = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
        if not sized or isinstance(dataset, str | dict):
            message = (
                f"This must be a dataset, not a {type(dataset).__name__}. For example: "
                "{_target: ImageFolders, params: {folders: {hr: FOLDER}, scale: 2}}."
            )
            raise self.resolver.source.place(BadTypeError(message), path)
        if not len(dataset):
            raise self.resolver.source.error(path, "This dataset has no samples.")
        if isinstance(dataset, Dataset):
            traced = [Lineage.of(field, transforms_of(dataset)) for field in self._rgb_fields()]
            dataset.read_as_rgb({each.source for each in traced if each.keeps_channels()})
        return dataset

    @cached_property
    def training_batches(self) -> TrainingBatches:
        settings, dataset = self.training, self.dataset(TRAINING)
        with self.locating("training"):
            return TrainingBatches(
                dataset,
                settings.batch_size,
                steps_per_epoch=settings.steps_per_epoch,
                patch_size=settings.patch_size,
                augment=settings.augment,
                favour_rare=settings.favour_rare,
                seed=self.system.seed,
                num_workers=settings.num_workers,
                batched_transforms=settings.batched_transforms,
                image_fields=self.model.input_fields()[:1] if self.has_trainer else (),
                on_damage=self.on_damage,
                **self._loading(memory_share=0.8),
            )

    @cached_property
    def validation_batches(self) -> EvaluationBatches:
        dataset = self.dataset(VALIDATION)
        # Whole images take far more memory than the patches that batch_size was chosen for.
        size = 1 if self.training.patch_size else self.training.batch_size
        return EvaluationBatches(dataset, size, **self._loading(memory_share=0.2))

    @contextmanager
    def noting(self, *otherwise: Any) -> Iterator[None]:
        """Add a mistake made in the block to `problems`, with its place, and carry on after it."""
        with self.problems.collecting(), self.locating(*otherwise):
            yield

    def note(self, errors: Iterable[UserError], otherwise: KeyPath) -> None:
        self.problems.add(*(self.resolver.locate(error, otherwise) for error in errors))

    def refuse_if_new(self, error: UserError) -> None:
        """Refuse a config, unless its run has begun and so can no longer be given another."""
        if not self.resolver.resumes:
            raise error
        log.warning("%s", error)

    @property
    def probed_description(self) -> dict[str, Any]:
        """What a run of edition 1 found out by trying its own transforms, which declare nothing."""
        description = self.resolver.stored_description
        usable = self.resolver.edition.number == 1 and "incomplete" not in description
        return description if usable else {}

    def _rgb_fields(self) -> list[str]:
        """The inputs of a model of three channels and, if it enlarges them, its targets."""
        if not self.has_trainer or getattr(self.model.predicting_part(), "channels", None) != 3:
            return []
        network = self.model.predicting_part()
        criteria = (self.scoring(path)[1] for path in (TRAINING, VALIDATION))
        reads = [m.binding.fields() for each in criteria for m in metrics_in(each)]
        result = network.output_fields()[0]
        targets = [fields["y"] for fields in reads if "y" in fields and fields.get("x") == result]
        return network.input_fields() + targets * bool(getattr(network, "scale", None))

    def _loading(self, memory_share: float) -> dict[str, Any]:
        world = World.current()
        device = pick_device(self.system.device)
        options: dict[str, Any] = {"rank": world.rank, "world_size": world.size, "device": device}
        if (memory := self.system.memory_gb) is not None:
            options["memory_budget"] = memory * 1e9 * memory_share / local_ranks(world.size)
        if (scratch := self.system.scratch_gb) is not None:
            options["scratch_budget"] = scratch * 1e9
        return options

"""`Experiment`: a config whose parts are completed from one another."""

import logging
from collections.abc import Callable, Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from srforge import training
from srforge.config import ConfigResolver
from srforge.config.builder import Supplies
from srforge.config.loading import read
from srforge.config.source import KeyPath, Problems, dotted
from srforge.config.tree import at, is_object, walk
from srforge.dataset import Dataset, EvaluationBatches, TrainingBatches
from srforge.dataset.base import transforms_of
from srforge.distributed import World, pick_device
from srforge.errors import BadTypeError, BadValueError, UserError, did_you_mean
from srforge.experiment.build.defaults import DEFAULT_NODES, refuse_unknown_keys, with_defaults
from srforge.experiment.build.editions import Edition
from srforge.experiment.build.run_files import FINGERPRINT, plain, started_config
from srforge.experiment.build.settings import System, Training, read_settings
from srforge.files.weights import LAST_MODEL, read_description
from srforge.metrics import Criterion
from srforge.models import GANModel, Model, as_model
from srforge.tracking import LocalTracker
from srforge.training.hooks.hook import checked_hooks
from srforge.transform.lineage import Lineage

log = logging.getLogger(__name__)

SPLITS = ("training", "validation", "test")
TRAINING, VALIDATION = ("dataset", "training"), ("dataset", "validation")
_ADVERSARIAL_RATE = 2e-4  # Faster, and a generator outruns its discriminator.


class Experiment(ConfigResolver):
    """The objects of a config, built on first use. Building them writes nothing to `out`.

    Mistakes that are found while the config is read are kept in `problems`.
    """

    def __init__(
        self, config: str | Path, overrides: Iterable[str] = (), out: str | Path | None = None
    ) -> None:
        self.problems = Problems()
        given = read(config, overrides, self.problems)
        self.given_keys = set(given)
        self.out = Path("runs", Path(config).stem) if out is None else Path(out).expanduser()
        # A run's own config.yaml, and any config that resumes a run, keep that run's defaults.
        self.resumes = (earlier := started_config(self.out)) is not None
        earlier = plain(given) if FINGERPRINT in self.given_keys else earlier
        self.edition = Edition() if earlier is None else Edition.of_run(earlier)
        self.default_parts = self.edition.parts or DEFAULT_NODES
        super().__init__(with_defaults(given, self.default_parts), self.problems)
        self.description: dict[str, Any] = {}  # The saver holds this; `train` fills it in.
        refuse_unknown_keys(self, self.problems)
        # A setting may be worked out by a node, which is then built under the defaults.
        self.training, self.system = Training(epochs=1), System()
        self.system = read_settings(System, "system", self, self.problems, self.edition.system)
        training.seed_everything(self.system.seed)
        self.training = read_settings(
            Training, "training", self, self.problems, self.edition.training
        )

    def need(self, *path: str) -> Any:
        """The object for a key that must be given."""
        holder: Any = self.tree
        for depth, key in enumerate(path):
            if not isinstance(holder, dict) or holder.get(key) is None:
                message = f"The config needs {dotted(path)}, a node with a _target."
                raise self.source.error(path[: depth + 1], message)
            holder = holder[key] if depth == len(path) - 1 else self._node(path[: depth + 1])
        return self.get(*self.origin(*path[:-1]), path[-1])

    def refuse_if_new(self, message: str, component: object = None, key: str = "") -> None:
        """Refuse a config, unless its run has begun and so can no longer be given another."""
        if not self.resumes:
            raise BadValueError(message).at(component, key)
        log.warning("%s", message)

    @cached_property
    def probed_description(self) -> dict[str, Any] | None:
        """What a run of edition 1 found out by trying its own transforms, which declare nothing."""
        if self.edition.number > 1 or not (self.resumes and (self.out / LAST_MODEL).exists()):
            return None
        description = read_description(self.out / LAST_MODEL)
        return None if "incomplete" in description else description

    @property
    def own_steps_keep_units(self) -> bool:
        return bool(self.probed_description) and not self.gives("prediction_postprocessing")

    def optional(self, key: str) -> Any:
        return self.get(key) if key in self.tree else None

    @cached_property
    def model(self) -> Model:
        with self.locating("model"):
            return as_model(self.need("model"))

    @property
    def network(self) -> Model:
        """The part of the model that predicts: all of it, but for a discriminator."""
        return self.model.predicting_part()

    @property
    def learning_rate(self) -> float:
        own = self.network.learning_rate
        gentle = min(own, _ADVERSARIAL_RATE) if isinstance(self.model, GANModel) else own
        return self.training.lr or self.edition.lr or gentle

    @cached_property
    def folder(self) -> training.RunFolder:
        return training.RunFolder(self.out)

    def criterion(self, key: str) -> Criterion:
        criterion = self.need(key)
        if not isinstance(criterion, Criterion):
            message = (
                f"{key} must be one metric, such as {{_target: L1}}, not a "
                f"{type(criterion).__name__}. Put several in a LossCombiner; make a metric of "
                "your own by subclassing srforge.metrics.Metric."
            )
            raise self.source.place(BadTypeError(message), (key,))
        return criterion

    @property
    def trainer(self) -> training.PyTorchTrainer:
        trainer = self.get("trainer")
        if not isinstance(trainer, training.PyTorchTrainer):
            message = "This must be {_target: PyTorchTrainer, params: ...}, or a subclass of it."
            raise self.source.error(("trainer",), message)
        return trainer

    @property
    def has_trainer(self) -> bool:
        """Whether the trainer has been built without a mistake."""
        return isinstance(self.built.get(("trainer",)), training.PyTorchTrainer)

    def criteria(self) -> tuple[Criterion, Criterion]:
        """What the trainer trains on, and what it validates with."""
        return self.trainer.training_criterion, self.trainer.validation_criterion

    def postprocessors(self) -> tuple[list[Any], list[Any]]:
        """The steps between the model and the metrics, in training and in validation."""
        runners = self.trainer.training_epoch_runner, self.trainer.validation_epoch_runner
        first, second = (listed(getattr(runner, "postprocessor", None)) for runner in runners)
        return first, second

    def gives(self, key: str) -> bool:
        return self.tree.get(key) is not None

    def dataset_paths(self) -> list[KeyPath]:
        """The path of each dataset: training, validation and any test sets."""
        paths: list[KeyPath] = [TRAINING, VALIDATION]
        block = self._node(("dataset",)) if "dataset" in self.tree else None
        if not isinstance(block, dict):
            return paths
        for key in block:
            if key == "_target" or not (key in SPLITS or str(key).startswith("_")):
                message = f"dataset takes {', '.join(SPLITS)}, not {key!r}."
                hint = did_you_mean(key, SPLITS)
                self.problems.add(self.source.error(("dataset", key), message + hint))
        tests = block.get("test")
        if isinstance(tests, dict) and not is_object(tests):
            return [*paths, *(("dataset", "test", name) for name in tests)]
        return paths if tests is None else [*paths, ("dataset", "test")]

    def dataset(self, path: KeyPath) -> Any:
        """The dataset at one of `dataset_paths`."""
        dataset = self.need(*path)  # type: ignore[arg-type]
        sized = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
        if not sized or isinstance(dataset, str | dict):
            message = (
                f"This must be a dataset, not a {type(dataset).__name__}. For example: "
                "{_target: ImageFolders, params: {folders: {hr: FOLDER}, scale: 2}}."
            )
            raise self.source.place(BadTypeError(message), path)
        if not len(dataset):
            raise self.source.error(path, "This dataset has no samples.")
        if isinstance(dataset, Dataset):
            traced = [Lineage.of(field, transforms_of(dataset)) for field in self._rgb_fields()]
            dataset.read_as_rgb({each.source for each in traced if each.keeps_channels()})
        return dataset

    def _rgb_fields(self) -> list[str]:
        """The inputs of a model of three channels and, if it enlarges them, its targets."""
        if not self.has_trainer or getattr(self.network, "channels", None) != 3:
            return []
        reads = [m.binding.fields() for each in self.criteria() for m in each.metrics()]
        result = self.network.output_fields()[0]
        targets = [fields["y"] for fields in reads if "y" in fields and fields.get("x") == result]
        return self.network.input_fields() + targets * bool(getattr(self.network, "scale", None))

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
                seed=self.system.seed,
                num_workers=settings.num_workers,
                image_fields=self.network.input_fields()[:1] if self.has_trainer else (),
                **self._loading(),
            )

    @cached_property
    def validation_batches(self) -> EvaluationBatches:
        dataset = self.dataset(VALIDATION)
        # Whole images take far more memory than the patches that batch_size was chosen for.
        size = 1 if self.training.patch_size else self.training.batch_size
        return EvaluationBatches(dataset, size, **self._loading())

    def _loading(self) -> dict[str, Any]:
        world = World.current()
        device = pick_device(self.system.device)
        return {"rank": world.rank, "world_size": world.size, "device": device}

    def _node(self, path: KeyPath) -> Any:
        return at(self.tree, self.origin(*self.origin(*path[:-1]), path[-1]))

    def supplies(self, path: KeyPath, target: Callable[..., Any]) -> Supplies:
        return {**self.edition.supplies(target), **self._other_parts(path, target)}

    def _other_parts(self, path: KeyPath, target: Callable[..., Any]) -> Supplies:
        def makes(key: str | None, *kinds: type) -> bool:
            named = key in self.tree and path == self.origin(key)
            return named or (isinstance(target, type) and issubclass(target, kinds))

        if makes("optimizer", Optimizer) or target is training.default_optimizer:
            judges = any(
                p[-1:] == ("optimizer_D",) and self.origin(*p) == path for p, _ in walk(self.tree)
            )
            return self._optimizer_supplies(target, judges)
        if makes("lr_scheduler", LRScheduler, training.WarmupCosine):
            return {"optimizer": lambda: self._optimizers()[0]}
        if makes("training_runner", training.TrainingEpochRunner, training.GANTrainingRunner):
            return self._runner_supplies() | {
                "precision": lambda: self.system.precision,
                "compile": lambda: self.system.compile,
                "gradient_accumulation_steps": lambda: self.training.gradient_accumulation_steps,
                "optimizer": lambda: self.get("optimizer"),
                "optimizer_G": lambda: self.get("optimizer"),
                "optimizer_D": lambda: self.again(("optimizer",), {"params": self._judge_params}),
            }
        if makes("validation_runner", training.ValidationEpochRunner):
            return self._runner_supplies()
        if makes("trainer", training.PyTorchTrainer):
            return self._trainer_supplies()
        return {"directory": lambda: self.folder} if makes(None, training.PyTorchModelSaver) else {}

    def _optimizer_supplies(self, target: Callable[..., Any], judges: bool) -> Supplies:
        supplies: dict[str, Callable[[], Any]] = {
            "params": self._judge_params if judges else self._network_params
        }
        if self.training.lr or target is training.default_optimizer:
            supplies["lr"] = lambda: self.learning_rate
        return supplies

    def _network_params(self) -> list[Any]:
        if not (params := self.network.trainable_params()):
            message = f"{self.network.binding.owner} has no weights to train. Choose another model."
            raise self.source.error(("model", "_target"), message)
        return params

    def _judge_params(self) -> list[Any]:
        if not isinstance(self.model, GANModel):
            message = "Adversarial training needs a GANModel, with a generator and a discriminator."
            raise self.source.error(("model", "_target"), message)
        return self.model.discriminator.trainable_params()

    def _runner_supplies(self) -> dict[str, Callable[[], Any]]:
        return {
            "device": lambda: self.system.device,
            "postprocessor": lambda: self.optional("postprocessing"),
        }

    def _trainer_supplies(self) -> Supplies:
        return {
            "model": lambda: self.model,
            "training_epoch_runner": lambda: self.get("training_runner"),
            "validation_epoch_runner": lambda: self.get("validation_runner"),
            "training_criterion": lambda: self.criterion("loss"),
            "validation_criterion": self._validation_criterion,
            "lr_scheduler": self._schedulers,
            "stop_condition": lambda: self.optional("stop_condition"),
            "ema": lambda: self.training.ema,
            "hooks": list,
        }

    def _trainer_part(self, option: str, otherwise: str) -> Any:
        path = self.origin("trainer")
        node = at(self.tree, path)
        if is_object(node) and isinstance(node.get("params"), dict) and option in node["params"]:
            return self.get(*path, "params", option)
        return self.need(otherwise)

    def _validation_criterion(self) -> Criterion:
        if "validation_metrics" in self.tree:
            return self.criterion(
                "validation_metrics" if "validation_metrics" in self.given_keys else "loss"
            )
        return self._trainer_part("training_criterion", "loss")

    def _optimizers(self) -> list[Optimizer]:
        runner = self._trainer_part("training_epoch_runner", "training_runner")
        return getattr(runner, "optimizers", None) or [self.get("optimizer")]

    def _schedulers(self) -> Any:
        """The scheduler; each further optimizer of the runner gets one of the same kind."""
        first, node = self.get("lr_scheduler"), self._node(("lr_scheduler",))
        if not is_object(node) or "optimizer" in self._block(
            node, (*self.origin("lr_scheduler"), "params")
        ):
            return first
        others = [
            self.again(("lr_scheduler",), {"optimizer": lambda each=each: each})
            for each in self._optimizers()[1:]
        ]
        return [first, *others] if others else first

    def adjust(self, path: KeyPath, params: dict[str, Any]) -> None:
        if path == self.origin("trainer"):
            if params.get("model", self.model) not in (self.model, self.get("model")):
                message = "This is not the config's model. Write ${ref:model}, or leave it out."
                raise self.source.error((*path, "params", "model"), message)
            if "hooks" in params:
                params["hooks"] = self._hooks(listed(params["hooks"]))
        betas = params.get("betas")
        if isinstance(betas, list) and all(type(beta) in (int, float) for beta in betas):
            params["betas"] = tuple(map(float, betas))  # Adam refuses [0, 0.99].
        rate = self.training.lr
        if path == self.origin("optimizer") and rate and params.get("lr", rate) != rate:
            message = f"training.lr is {rate}, but this is {params['lr']}. Keep one of the two."
            raise self.source.error((*path, "params", "lr"), message)

    def _hooks(self, hooks: list[Any]) -> list[Any]:
        """Whatever hooks are given, a run shows progress, keeps its history and can resume."""
        try:
            hooks += [hook for hook in checked_hooks(self.optional("hooks")) if hook not in hooks]
        except UserError as error:
            raise self.source.place(error, ("hooks",)) from None
        for saver in [hook for hook in hooks if isinstance(hook, training.PyTorchModelSaver)]:
            if saver.folder.path.resolve() != self.out.resolve():
                raise BadValueError(
                    f"This run is saved in {self.out}. Leave this out, and choose with --out."
                ).at(saver, "params.directory")
            hooks.remove(saver)
        if not any(isinstance(hook, training.ProgressBar) for hook in hooks):
            hooks.append(training.ProgressBar())
        loggers = [hook for hook in hooks if isinstance(hook, training.LossLogger)]
        served = [tracker for logger in loggers for tracker in logger.tracker.trackers]
        trackers = [
            tracker for tracker in listed(self.optional("tracker")) if tracker not in served
        ]
        with self.locating("tracker"):
            logger = training.LossLogger([LocalTracker(), *trackers])
        return [*hooks, logger, training.PyTorchModelSaver(self.folder, self.description)]


def listed(value: Any) -> list[Any]:
    """An option that may be nothing, one thing or a list, as a list."""
    if isinstance(value, list | tuple):
        return list(value)
    return [] if value is None else [value]

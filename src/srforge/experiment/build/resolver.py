"""A resolver that completes the parts of an experiment from one another."""

from collections.abc import Callable, Iterable
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, MultiStepLR

from srforge import training
from srforge.config import ConfigResolver
from srforge.config.builder import Supplies
from srforge.config.loading import read
from srforge.config.source import KeyPath, Problems, dotted
from srforge.config.tree import at, children, is_object, walk
from srforge.data import FieldSpec
from srforge.dataset.sources.file_dataset import FileDataset
from srforge.errors import BadTypeError, BadValueError, UserError
from srforge.experiment.build.defaults import DEFAULT_NODES, refuse_unknown_keys, with_defaults
from srforge.experiment.build.editions import Edition
from srforge.experiment.build.run_files import FINGERPRINT, model_files, plain, started_config
from srforge.experiment.build.settings import System, Training, read_settings
from srforge.files.weights import read_description
from srforge.metrics import Criterion
from srforge.metrics.adapters import as_metric
from srforge.metrics.groups import Groups, SampleGroups
from srforge.models import Model, as_model
from srforge.models.model import suitable_rate
from srforge.tracking import LocalTracker
from srforge.training.hooks.hook import checked_hooks

# The settings that are options of the saver.
SAVING = ("checkpoint_minutes", "snapshot_every", "snapshots_kept")


class ExperimentResolver(ConfigResolver):
    """Gives an optimizer its parameters, a runner its optimizer, a trainer its runners, and so on.

    Attributes:
        problems: The mistakes found so far.
        resumes: Whether a run has begun in `out`.
        defaults: Those of each built-in that has been built, for the run's files to record.
    """

    def __init__(self, config: str | Path, overrides: Iterable[str], out: Path) -> None:
        self.problems, self.out = Problems(), out
        given = read(config, overrides, self.problems)
        self.given_keys = set(given)
        # A run's own config.yaml, and any config that resumes a run, keep that run's defaults.
        self.resumes = (earlier := started_config(out)) is not None
        self.has_weights |= self.resumes
        earlier = plain(given) if FINGERPRINT in self.given_keys else earlier
        self.stored = earlier is not None
        self.edition = Edition() if earlier is None else Edition.of_run(earlier)
        self.default_parts = self.edition.parts or DEFAULT_NODES
        super().__init__(with_defaults(given, self.default_parts), self.problems)
        self.defaults: dict[str, Any] = {}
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
            holder = self.node(*path[: depth + 1])
        return self.get(*self.origin(*path[:-1]), path[-1])

    def optional(self, key: str) -> Any:
        return self.get(key) if key in self.tree else None

    def gives(self, key: str) -> bool:
        return self.tree.get(key) is not None

    def node(self, *path: Any) -> Any:
        """What is written for a path, once references are followed."""
        return at(self.tree, self.origin(*self.origin(*path[:-1]), path[-1]))

    def option(self, part: KeyPath, name: str) -> KeyPath | None:
        """Where an option of a part is written, if it is."""
        part = self.origin(*part)
        if not (is_object(node := at(self.tree, part)) and "params" in node):
            return None
        params = self.origin(*part, "params")
        given = at(self.tree, params)
        return (*params, name) if isinstance(given, dict) and name in given else None

    @cached_property
    def model(self) -> Model:
        with self.locating("model"):
            return as_model(self.need("model"))

    @property
    def learning_rate(self) -> float:
        if rate := self.training.lr or self.edition.lr:
            return rate
        if self.training.init_from is None:
            return self.model.learning_rate
        gentle = suitable_rate(self.model.predicting_part().parameters(), fine_tuning=True)
        return min(self.model.learning_rate, gentle)

    @cached_property
    def stored_description(self) -> dict[str, Any]:
        """What the model files of the run in `out` say; nothing if it has none."""
        paths = model_files(self.out)
        return read_description(paths[0]) if self.resumes and paths else {}

    @cached_property
    def groups(self) -> Groups | None:
        """`dataset.groups`: the parts of the validation and test sets with their own figures."""
        block = self.node("dataset") if "dataset" in self.tree else None
        if not isinstance(block, dict) or block.get("groups") is None:
            return None
        groups = self.get(*(path := (*self.origin("dataset"), "groups")))
        try:
            SampleGroups(groups)
        except UserError as error:
            raise self.source.error(path, str(error)) from None
        return groups

    @cached_property
    def folder(self) -> training.RunFolder:
        return training.RunFolder(self.out)

    def criterion(self, key: str) -> Criterion:
        criterion = as_metric(self.need(key))
        if not isinstance(criterion, Criterion):
            message = (
                f"{key} must be one metric, such as {{_target: L1}}, not a "
                f"{type(criterion).__name__}. Put several in a LossCombiner; make a metric of "
                "your own by subclassing srforge.metrics.Metric."
            )
            raise self.source.place(BadTypeError(message), (key,))
        return criterion

    def validation_criterion(self) -> Criterion:
        """What validates, unless the trainer's params say otherwise."""
        if "validation_metrics" not in self.tree:
            return self._trainer_part("training_criterion", "loss")
        given = "validation_metrics" in self.given_keys
        return self.criterion("validation_metrics" if given else "loss")

    def supplies(self, path: KeyPath, target: Callable[..., Any]) -> Supplies:
        self.defaults |= self.edition.record_of(target)
        return {**self.edition.supplies(target), **self._other_parts(path, target)}

    def construct(self, path: KeyPath, target: Callable[..., Any], params: dict[str, Any]) -> Any:
        built = super().construct(path, target, params)
        if isinstance(built, FileDataset):  # A run keeps the units that it has learnt.
            scaling = children(self.stored_description.get("scaling"))
            trained = {str(f): FieldSpec.from_json(saved) for f, saved in scaling}
            built.read_as_trained(trained, reads_units=self.edition.number > 1)
        return built

    def _other_parts(self, path: KeyPath, target: Callable[..., Any]) -> Supplies:
        def makes(key: str | None, *kinds: type) -> bool:
            named = key in self.tree and path == self.origin(key)
            return named or (isinstance(target, type) and issubclass(target, kinds))

        if makes("optimizer", Optimizer) or target is training.default_optimizer:
            discriminates = any(
                p[-1:] == ("optimizer_D",) and self.origin(*p) == path for p, _ in walk(self.tree)
            )
            return self._optimizer_supplies(target is training.default_optimizer, discriminates)
        if makes("lr_scheduler", LRScheduler, training.WarmupCosine):
            return {"optimizer": lambda: self._optimizers()[0]}
        if makes("training_runner", training.TrainingEpochRunner, training.GANTrainingRunner):
            return self._runner_supplies() | {
                "precision": lambda: self.system.precision,
                "compile": lambda: self.system.compile,
                "gradient_accumulation_steps": lambda: self.training.gradient_accumulation_steps,
                "optimizer": lambda: self.get("optimizer"),
                "optimizer_G": lambda: self.get("optimizer"),
                "optimizer_D": lambda: self.again(
                    ("optimizer",), {"params": self._discriminator_params}
                ),
            }
        if makes("validation_runner", training.ValidationEpochRunner):
            return self._runner_supplies() | {"groups": lambda: self.groups}
        if makes("trainer", training.PyTorchTrainer):
            return self._trainer_supplies()
        return self._saver_supplies() if makes(None, training.PyTorchModelSaver) else {}

    def _saver_supplies(self) -> Supplies:
        settings = {name: partial(getattr, self.training, name) for name in SAVING}
        return settings | {"directory": lambda: self.folder}

    def _optimizer_supplies(self, is_default: bool, discriminates: bool) -> Supplies:
        supplies: dict[str, Callable[[], Any]] = {
            "params": self._discriminator_params if discriminates else self._network_params
        }
        if self.training.lr or is_default:
            supplies["lr"] = lambda: self.learning_rate
        if is_default and self.model.adversarial_part() is not None:
            supplies["kind"] = lambda: "adamw"
        return supplies

    def _network_params(self) -> list[Any]:
        network = self.model.predicting_part()
        if not (params := network.trainable_params()):
            message = f"{network.binding.owner} has no weights to train. Choose another model."
            raise self.source.error(("model", "_target"), message)
        return params

    def _discriminator_params(self) -> list[Any]:
        if (discriminator := self.model.adversarial_part()) is None:
            message = "Adversarial training needs a GANModel, with a generator and a discriminator."
            raise self.source.error(("model", "_target"), message)
        return discriminator.trainable_params()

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
            "validation_criterion": self.validation_criterion,
            "lr_scheduler": self._schedulers,
            **({"lr_scheduler_interval": lambda: "step"} if self.training.lr_milestones else {}),
            "stop_condition": lambda: self.optional("stop_condition"),
            "ema": lambda: self.training.ema,
            "hooks": list,
        }

    def _trainer_part(self, option: str, otherwise: str) -> Any:
        path = self.option(("trainer",), option)
        return self.get(*path) if path else self.need(otherwise)

    def _optimizers(self) -> list[Optimizer]:
        runner = self._trainer_part("training_epoch_runner", "training_runner")
        return getattr(runner, "optimizers", None) or [self.get("optimizer")]

    def _schedulers(self) -> Any:
        """The scheduler; each further optimizer of the runner gets one of the same kind."""
        if milestones := self.training.lr_milestones:
            return [MultiStepLR(each, milestones, gamma=0.5) for each in self._optimizers()]
        first = self.get("lr_scheduler")
        if not is_object(self.node("lr_scheduler")) or self.option(("lr_scheduler",), "optimizer"):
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
            if self.training.lr_milestones and (
                ("lr_scheduler" in self.given_keys and self.gives("lr_scheduler"))
                or self.option(path, "lr_scheduler")
                or params.get("lr_scheduler_interval") != "step"
            ):
                message = "This is a schedule of its own, by steps. Remove it or the lr_scheduler."
                raise self.source.error(("training", "lr_milestones"), message)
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
        savers = [hook for hook in hooks if isinstance(hook, training.PyTorchModelSaver)]
        for saver in savers:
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
        options = {name: supply() for name, supply in self._saver_supplies().items()}
        saver = savers[-1] if savers else training.PyTorchModelSaver(**options)
        saver.folder, saver.description = self.folder, self.description
        return [*hooks, logger, saver]


def listed(value: Any) -> list[Any]:
    """An option that may be nothing, one thing or a list, as a list."""
    if isinstance(value, list | tuple):
        return list(value)
    return [] if value is None else [value]

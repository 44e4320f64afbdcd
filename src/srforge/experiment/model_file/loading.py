"""From a model file back to a built model."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import Any

from srforge.config import ConfigResolver, load
from srforge.config.builder import Builder, Supplies
from srforge.config.document import MAX_DEPTH, MAX_VALUES
from srforge.config.source import KeyPath, Problems, Source
from srforge.config.tree import is_object, walk
from srforge.data import FieldSpec
from srforge.data.growth import MAX_CHANNELS, Size
from srforge.errors import BadFileError, UserError
from srforge.experiment.build.editions import Edition
from srforge.experiment.build.run_files import CONFIG
from srforge.experiment.model_file.private_text import LEFT_OUT, revealed
from srforge.experiment.trust.filter import TRUST, TrustFilter, UntrustedModelError
from srforge.experiment.trust.growth import Growth
from srforge.files.weights import load_weights, model_file, read_description
from srforge.models import Model, as_model


@dataclass(frozen=True)
class LoadedModel:
    """A trained model on the CPU in eval mode, with the steps before and after it.

    `specs` says how the files of each field were read, and `output` names the result.
    """

    path: Path
    model: Model
    transforms: list[Any]
    postprocessing: list[Any]
    specs: dict[str, FieldSpec]
    output: str
    description: dict[str, Any]


def load_model(path: str | Path, trust: bool = False) -> LoadedModel:
    """Build the model of a model file, or the best one of a run folder, and give it its weights.

    Without `trust`, only this package's own models and transforms are built, and nothing else is
    imported. `${...}` in a model file is plain text either way.
    """
    path = model_file(path)
    description = read_description(path)
    _check_form(description, path)
    builder = _trusted(description, path) if trust else _UntrustedFileBuilder(description, path)
    description = builder.tree
    with builder.locating("model"):
        model = as_model(builder.get("model"))
    load_weights(model, path)
    before, after = builder.get("transforms"), builder.get("postprocessing")
    scaling, output = description["scaling"], description["output"]
    if not trust:
        with builder.locating("model"):
            size = _checked_inputs(description.get("inputs") or model.input_fields(), scaling)
            Growth().through([*before, model, *after], size)
    specs = {field: FieldSpec.from_json(saved) for field, saved in scaling.items()}
    return LoadedModel(path, model.eval(), before, after, specs, output, description)


def _check_form(description: dict[str, Any], path: Path) -> None:
    for count, (keys, _) in enumerate(walk(description)):
        if len(keys) > MAX_DEPTH or count > MAX_VALUES:
            raise BadFileError(f"The description in {path} is past the limits of a config.")
    if reason := description.get("incomplete"):
        raise BadFileError(f"{path} is not enough to predict with, since {reason}")
    form = {"transforms": list, "postprocessing": list, "scaling": dict, "output": str}
    complete = all(isinstance(description.get(key), kind) for key, kind in form.items())
    if not complete or not is_object(description.get("model")):
        raise BadFileError(
            f"{path} does not describe its model. Use a file that `srforge train` wrote, or build "
            "the model yourself and call srforge.files.weights.load_weights on it."
        )


def _checked_inputs(fields: Any, scaling: dict[str, Any]) -> Size:
    """Refuse inputs that would be looked for outside the input folder, or are past the limits."""
    channels = 0
    for field in map(str, fields):
        how = scaling.get(field, {})
        for _, text in walk([field, how]):
            place = PureWindowsPath(text if isinstance(text, str) else "")
            if place.anchor or ".." in place.parts:
                raise UntrustedModelError(
                    f"This reads {text[:100]!a}, which leads out of the input folder. {TRUST}"
                )
        try:
            channels += abs(int(how.get("channels") or 1)) * len(how.get("bands") or [field])
        except (AttributeError, TypeError, ValueError, OverflowError) as error:
            raise BadFileError(
                f"The scaling of {field!a} is damaged. Copy the file again."
            ) from error
    if channels > MAX_CHANNELS:
        raise UntrustedModelError(f"This reads more than {MAX_CHANNELS} channels in all. {TRUST}")
    return Size(channels=channels)


class _FileBuilder(Builder):
    stored = has_weights = True

    def __init__(self, description: dict[str, Any], path: Path, folders: list[Path]) -> None:
        super().__init__(description, Source(str(path)), folders)
        self.weights = path
        self._edition = Edition.numbered(description.get("edition", 1), description.get("defaults"))

    def supplies(self, path: KeyPath, target: Callable[..., Any]) -> Supplies:
        return self._edition.supplies(target)

    def construct(self, path: KeyPath, target: Callable[..., Any], params: dict[str, Any]) -> Any:
        if getattr(target, "built_from_weights", False):
            params["path"] = self.weights
        return super().construct(path, target, params)


class _UntrustedFileBuilder(TrustFilter, _FileBuilder):
    def __init__(self, description: dict[str, Any], path: Path) -> None:
        super().__init__(description, path, [])
        if description.get(LEFT_OUT):
            raise UntrustedModelError(
                f"{path} takes options from its run's config or from your environment. {TRUST}"
            )
        for keys, node in walk(description):
            if is_object(node):
                with self.locating(*keys):
                    self.refuse_foreign(node["_target"])


def _trusted(description: dict[str, Any], path: Path) -> _FileBuilder:
    """The user's modules may lie where they did in training, or in the working directory."""
    config, folders = None, [Path(str(description.get("modules") or ".")), Path()]
    with suppress(UserError):  # The file may have left its run folder.
        config = ConfigResolver(load(path.with_name(CONFIG)), Problems())
        config.stored = True
        near = path.parent / str(description.get("modules_from_run") or ".")
        folders = config.folders = [near, *config.folders, *folders]
    return _FileBuilder(revealed(description, config), path, folders)

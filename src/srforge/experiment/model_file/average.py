"""One model file from the mean of several, such as a run's snapshots."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from srforge.config.tree import children
from srforge.errors import BadFileError, BadValueError, check_whole
from srforge.experiment.model_file.description import STEPS
from srforge.experiment.model_file.threshold import CHOSEN
from srforge.files.overwrite import InputFiles, writing_result
from srforge.files.weights import read_description, read_weights, save_model
from srforge.training.state.snapshots import snapshots

AVERAGE = "model_average.safetensors"
_UNITS = ("max_value", "units", "band_units", "bands")
_REMEDY = "Average the files of one run, or of runs that started from the same weights."
_LEAST_COSINE = 0.2  # Between weights from different random starts, it is about 0.


def average(
    models: str | Path | Iterable[str | Path],
    out: str | Path | None = None,
    *,
    last: int | None = None,
    overwrite: bool = False,
) -> tuple[Path, list[Path]]:
    """Write the mean of the weights of model files. Returns its path, and the files in it.

    A run folder stands for its snapshots, or the `last` of them. The result goes beside the first
    file unless `out` is given. Values that are not floats, such as counters, are the last file's.
    """
    if last is not None:
        check_whole("average", "last", last, 1)
    named = [models] if isinstance(models, str | Path) else list(models)
    paths = [file for each in named for file in _files(Path(each).expanduser(), last)]
    descriptions = list(map(read_description, paths))
    if len(paths) < 2:
        found = f"there is only {paths[0]}" if paths else "none was named"
        raise BadValueError(f"An average needs at least two model files, but {found}.")
    out = paths[0].with_name(AVERAGE) if out is None else Path(out).expanduser()
    if out.suffix != ".safetensors":
        raise BadValueError(f"The average is a model file, so {out} must end in .safetensors.")
    InputFiles(paths).refuse(out)
    totals: dict[str, Tensor] = {}
    first = read_weights(paths[0])
    for path, description in zip(paths, descriptions, strict=True):
        weights = read_weights(path)
        if _form(weights, description) != _form(first, descriptions[0]):
            raise BadFileError(
                f"{path} holds another model than {paths[0]}, or one for other inputs. {_REMEDY}"
            )
        if not path.parent.samefile(paths[0].parent) and _are_unrelated(first, weights):
            raise BadFileError(
                f"The weights of {path} are unrelated to those of {paths[0]}, as with another "
                f"seed, so their mean would be no working network. {_REMEDY}"
            )
        for name, weight in weights.items():
            if weight.is_floating_point() or weight.is_complex():
                exact = weight.to(torch.promote_types(weight.dtype, torch.float64))
                totals[name] = totals.get(name, 0) + exact
    weights |= {name: (total / len(paths)).to(weights[name]) for name, total in totals.items()}
    descriptions[0].pop(CHOSEN, None)  # It was chosen for other weights.
    with writing_result(out, overwrite) as temporary:
        save_model(temporary, weights, descriptions[0])
    return out, paths


def _files(path: Path, last: int | None) -> list[Path]:
    if not path.is_dir():
        if last is not None:
            raise BadValueError(f"--last chooses among a run's snapshots, but {path} is no folder.")
        return [path]
    if not (found := list(snapshots(path).values())):
        raise BadFileError(
            f"{path} holds no snapshots. Set training.snapshot_every, or name the model files."
        )
    return found[-(last or 0) :]


def _are_unrelated(first: dict[str, Tensor], other: dict[str, Tensor]) -> bool:
    cosines = [
        torch.cosine_similarity(weight.flatten().float(), other[name].flatten().float(), 0)
        for name, weight in first.items()
        if weight.ndim > 1 and weight.is_floating_point() and weight.any()
    ]
    return bool(cosines) and bool(torch.stack(cosines).nanmedian() < _LEAST_COSINE)


def _form(weights: dict[str, Tensor], description: dict[str, Any]) -> object:
    shapes = {name: weight.shape for name, weight in weights.items()}
    fields = dict(children(description.get("scaling")))
    units = {name: [dict(children(how)).get(key) for key in _UNITS] for name, how in fields.items()}
    return shapes, units, [description.get(key) for key in ("model", *STEPS)]

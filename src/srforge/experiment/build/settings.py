"""The `training` and `system` blocks of a config."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from srforge.config import ConfigResolver
from srforge.config.options import Options
from srforge.config.source import Problems
from srforge.distributed import pick_device
from srforge.errors import BadTypeError, BadValueError, UserError, one_of


@dataclass(frozen=True)
class Training:
    """How long to train, and on what batches.

    Without `lr` the model's own rate is used. Without `augment`, only patches are augmented.
    """

    epochs: int
    batch_size: int = 16
    steps_per_epoch: int | None = None
    patch_size: int | None = None
    augment: bool | None = None
    lr: float | None = None
    gradient_accumulation_steps: int = 1
    ema: float | None = None
    num_workers: int = 0
    batched_transforms: bool = True
    init_from: str | None = None
    discriminator_init_from: str | None = None
    lr_milestones: list[int] | None = None
    checkpoint_minutes: float = 10.0
    snapshot_every: int | None = None
    snapshots_kept: int | None = None
    favour_rare: str | None = None


@dataclass(frozen=True)
class System:
    """Where and in what number format to train, and the room that decoded images may take."""

    device: str = "auto"
    seed: int = 0
    precision: str = "fp32"
    compile: bool = False
    memory_gb: float | None = None
    scratch_gb: float | None = None


_LEAST = {
    **dict.fromkeys(["epochs", "batch_size", "steps_per_epoch", "patch_size"], 1),
    **dict.fromkeys(["gradient_accumulation_steps", "snapshot_every", "snapshots_kept"], 1),
    "checkpoint_minutes": 0,
    "num_workers": 0,
    "seed": 0,
}


def read_settings[Settings: (Training, System)](
    kind: type[Settings],
    key: str,
    resolver: ConfigResolver,
    problems: Problems,
    defaults: Mapping[str, Any] | None = None,
) -> Settings:
    """A block's settings. A bad one is added to `problems`, and its default stands in for it."""
    given: Any = {}
    with problems.collecting():
        given = resolver.get(key) if resolver.tree.get(key) is not None else {}
        if not isinstance(given, dict):
            names, given = ", ".join(field.name for field in fields(kind)), {}
            message = f"{key} must be a mapping, with some of: {names}."
            raise resolver.source.place(BadTypeError(message), (key,))
    options = Options.of(kind)
    unreadable = key in resolver.tree and resolver.tree[key] and not given
    errors = Options(key, options.parameters, options.required, False).problems(
        given, supplied=options.required if unreadable else ()
    )
    usable = {name: value for name, value in given.items() if name in options.parameters}
    for error in errors:
        usable.pop(error.key, None)
    for name, value in list(usable.items()):
        try:
            _check_value(key, name, value)
        except UserError as error:
            errors.append(error.at(None, name))
            del usable[name]
    problems.add(*(resolver.locate(error, (key,)) for error in errors))
    stand_ins: dict[str, Any] = dict.fromkeys(options.required, 1)
    return kind(**{**stand_ins, **(defaults or {}), **usable})


def _check_value(block: str, name: str, value: Any) -> None:
    if value is None:
        return
    if name == "lr_milestones":
        if not (isinstance(value, list) and value and all(type(v) is int and v > 0 for v in value)):
            raise BadValueError(
                f"lr_milestones lists the steps at which the rate is halved, as whole numbers "
                f"above 0, such as [200000, 400000], not {value!r}."
            )
        return
    if type(value) not in (bool, int, float, str):
        raise BadTypeError(f"{name} must be a plain value, not a {type(value).__name__}.")
    if name in _LEAST and not _LEAST[name] <= value < 2**32:
        raise BadValueError(f"{name} must be from {_LEAST[name]} to {2**32 - 1}, not {value}.")
    if name == "lr" and not 0 < value < math.inf:
        raise BadValueError(f"lr must be above 0, not {value}.")
    if name.endswith("_gb") and not 0 <= value < 1e6:
        raise BadValueError(f"{name} counts gigabytes, from 0 up, so it cannot be {value}.")
    if name == "ema" and not 0 < value < 1:
        raise BadValueError(f"ema is a decay between 0 and 1, such as 0.999, not {value}.")
    if name == "precision":
        one_of(block, name, value, ["fp32", "bf16", "fp16"])
    if name == "device":
        pick_device(value)

"""Start a model from whatever fits in anyone's checkpoint."""

import logging
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from srforge.distributed import World
from srforge.errors import BadFileError
from srforge.files.weights import model_file, read_any
from srforge.models.model import as_model

log = logging.getLogger(__name__)

_DEEPEST_WRAPPING = 5
_LISTED = 12


def start_from(module: nn.Module, path: str | Path) -> list[str]:
    """Give a module the weights that fit it, and return the names of those that start afresh.

    The weights may lie under keys and prefixes such as `params_ema` and `module.`. The part of
    the file that fits best is taken, and of equals the moving average. A file that fills no more
    than half of the module is refused, and nothing is changed.

    Args:
        path: A run folder, or a `.safetensors`, `.pth`, `.pt` or `.ckpt` file.
    """
    path, model = model_file(Path(path).expanduser()), as_model(module)
    wanted = model.state_dict()
    # Not buffers: masks and indices are many and large, but nothing was learnt in them.
    sizes = {n: 1 if nn.parameter.is_lazy(p) else p.numel() for n, p in model.named_parameters()}

    def fits(name: str, tensor: Tensor) -> bool:
        own = wanted.get(name)
        return own is not None and (nn.parameter.is_lazy(own) or own.shape == tensor.shape)

    def share(names: Collection[str]) -> float:
        """Of the tensors or of their values, since a tail alone may hold most of the values."""
        filled = [size for name, size in sizes.items() if name in names]
        return max(len(filled) / len(sizes), sum(filled) / sum(sizes.values())) if sizes else 1

    best: Any = (-1.0, False), "", {}, {}
    for prefix, part in _parts(read_any(path)).items():
        offered = model.renamed(part)
        fitting = {name: tensor for name, tensor in offered.items() if fits(name, tensor)}
        if (rank := (share(fitting), _is_average(prefix))) > best[0]:
            best = rank, prefix, offered, fitting
    (filled, _), prefix, offered, fitting = best
    fresh = [name for name in sizes if name not in fitting]
    if filled <= 0.5:
        raise BadFileError(
            f"The weights in {path} do not fit the model: they fill only {len(sizes) - len(fresh)} "
            f"of its {len(sizes)} tensors, and not {_listed(fresh, offered, wanted, 3)}. Build the "
            "model with the options that the file was trained with, or let Pretrained find them."
        )
    with torch.no_grad():
        model.load_state_dict(fitting, strict=False)
    if not World.current().is_main:
        return fresh
    source = f"{path} ({prefix[:-1]})" if prefix else path
    log.info("%s starts from the weights in %s.", model.binding.owner, source)
    if fresh:
        log.warning(
            "%d of %d tensors start afresh, since %s has none that fit: %s.",
            *(len(fresh), len(sizes), path, _listed(fresh, offered, wanted)),
        )
    if spare := [name for name in offered if name not in wanted]:
        log.warning("The model has no place for these tensors of %s: %s.", path, _listed(spare))
    return fresh


def _parts(contents: Mapping[Any, Any]) -> dict[str, dict[str, Tensor]]:
    """The tensors under each prefix, without it. A key of a nested dict counts as a prefix."""
    parts: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for name, tensor in _flattened(contents):
        words = name.split(".")
        for cut in range(min(len(words), _DEEPEST_WRAPPING + 1)):
            parts["".join(f"{word}." for word in words[:cut])][".".join(words[cut:])] = tensor
    return parts


def _flattened(tree: Mapping[Any, Any], depth: int = 0) -> Iterator[tuple[str, Tensor]]:
    for key, value in tree.items():
        if isinstance(value, Tensor):
            yield str(key), value
        elif isinstance(value, Mapping) and depth < _DEEPEST_WRAPPING:
            yield from ((f"{key}.{name}", each) for name, each in _flattened(value, depth + 1))


def _is_average(prefix: str) -> bool:
    return "ema" in prefix.lower().replace("_", ".").replace("-", ".").split(".")


def _listed(
    names: list[str],
    offered: Mapping[str, Tensor] | None = None,
    wanted: Any = None,
    most: int = _LISTED,
) -> str:
    """The first of some names, each with the shape that it has in the file if it has one."""
    shown = [
        f"{name} (it is {list(offered[name].shape)}, not {list(wanted[name].shape)})"
        if offered and name in offered
        else name
        for name in names[:most]
    ]
    return ", ".join(shown) + (f" and {len(names) - most} more" if len(names) > most else "")

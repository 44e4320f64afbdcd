"""Whether a step does the same every time, so that a CUDA graph may stand in for its Python."""

from collections.abc import Iterable, Sequence
from functools import partial

from torch import Tensor

from srforge.data import is_built_in
from srforge.distributed import World
from srforge.torch_internals import registered_hooks
from srforge.training.step.update import Update

# Their modules keep no Python state that changes from step to step, and cannot say so themselves.
_STATELESS_LIBRARIES = ("torch", "torchvision", "lpips", "builtins")


def obstacle(
    world: World,
    updates: Sequence[Update],
    hooks: Iterable[object],
    parts: Iterable[object],
    all_replayable: bool,
) -> str | None:
    """Why a step of these optimizers, hooks and other parts must run eagerly, if it must."""
    if world.size > 1:
        return "several processes share it"
    for update in updates:
        if not update.is_fused:
            return f"{type(update.optimizer).__name__} is not a fused optimizer"
    optimizers = [(type(each.optimizer), registered_hooks(each.optimizer)) for each in updates]
    names = (type(hook).__name__ for hook in hooks if not _is_replayable(hook))
    if not all_replayable and (name := next(names, None) or unknown_code([*parts, optimizers])):
        return (
            f"{name} may run Python that a graph would freeze. If it does the same tensor "
            "operations in every step, set replayable = True on it"
        )
    return None


def unknown_code(parts: Iterable[object], seen: set[int] | None = None) -> str | None:
    """The name of the first callable in `parts` whose Python a graph could freeze."""
    seen = set() if seen is None else seen
    for part in parts:
        if id(part) in seen or _declared(part):
            continue
        seen.add(id(part))
        inside: Iterable[object] = ()
        if isinstance(part, dict | list | tuple):
            inside = part.values() if isinstance(part, dict) else part
        elif isinstance(part, partial):
            inside = [part.func]
        elif isinstance(part, Tensor):
            inside = registered_hooks(part)
        elif callable(part) and not _is_replayable(part):
            return getattr(part, "__name__", type(part).__name__)
        elif (callable(part) or is_built_in(part)) and not isinstance(part, type):
            inside = getattr(part, "__dict__", {}).values()
        if name := unknown_code(inside, seen):
            return name
    return None


def _is_replayable(part: object) -> bool:
    """What it declares. Our own code is replayable unless it says otherwise; a user's is not."""
    if (declared := _declared(part)) is not None:
        return declared
    module = getattr(part, "__module__", None) or type(part).__module__
    return module.partition(".")[0] in ("srforge", *_STATELESS_LIBRARIES)


def _declared(part: object) -> bool | None:
    """The `replayable` of the object or of its very class. That of a base says nothing of it."""
    return getattr(part, "__dict__", {}).get("replayable", vars(type(part)).get("replayable"))

"""Find the class or function that a `_target` names."""

import importlib
import pkgutil
import sys
import sysconfig
from collections.abc import Callable, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from srforge.errors import BadTypeError, BadValueError, MissingLibraryError, did_you_mean

BUILT_IN = tuple(
    f"srforge.{package}"
    for package in (
        "metrics",
        "models",
        "transform",
        "dataset",
        "dataset.stats",
        "training",
        "tracking",
    )
)
_TORCH = ("torch.optim", "torch.optim.lr_scheduler")


def find_target(
    name: Any, folders: Sequence[Path] = (), stored: bool = False
) -> Callable[..., Any]:
    """Import a dotted path, looking in `folders` first, or look up a built-in's bare name.

    If the name was `stored` by an earlier version, a built-in is found although it has moved.
    """
    if not isinstance(name, str) or not all(part.isidentifier() for part in name.split(".")):
        raise BadTypeError(
            f"_target must name a class or a function, such as L1 or torch.optim.SGD, not {name!r}."
        )
    try:
        found = _import(name, folders) if "." in name else _bare(name)
    except BadValueError as error:
        if (found := built_in(name)) is None:
            raise
        if not stored:
            bare = name.rpartition(".")[2]
            raise BadValueError(f"{error} A built-in needs only its bare name: {bare}.") from None
    if not callable(found):
        kind = "a module" if isinstance(found, ModuleType) else "a value"
        raise BadTypeError(f"{name} is {kind}, not a class or a function.")
    return found


def folder_holding(name: str, folders: Sequence[Path]) -> Path | None:
    """The first of `folders` that holds the Python file of a dotted path."""
    modules = name.split(".")[:-1]
    for folder in folders:
        for depth in range(1, len(modules) + 1):
            stem = folder.joinpath(*modules[:depth])
            if stem.with_suffix(".py").is_file() or (stem / "__init__.py").is_file():
                return folder
    return None


def built_in(name: str) -> Any:
    """The built-in that a bare name, or the end of a path in this package, names; else None."""
    if "." in name and not name.startswith("srforge."):
        return None
    bare, packages = name.rpartition(".")[2], map(importlib.import_module, BUILT_IN)
    return next((getattr(each, bare) for each in packages if bare in each.__all__), None)


def _bare(name: str) -> Any:
    if (found := built_in(name)) is not None:
        return found
    known = [each for package in BUILT_IN for each in importlib.import_module(package).__all__]
    in_torch = [f"{m}.{name}" for m in _TORCH if hasattr(importlib.import_module(m), name)]
    near = f" Did you mean {in_torch[0]!r}?" if in_torch else did_you_mean(name, known)
    raise BadValueError(
        f"Nothing built in is called {name!r}.{near} "
        "Name anything else by its dotted path, such as my_module.MyClass."
    )


def _import(name: str, folders: Sequence[Path]) -> Any:
    root, *rest = name.split(".")
    if folder := folder_holding(name, folders):
        _prefer(folder.resolve(), root)
    found = _module(root)
    if found is None:
        near = did_you_mean(root, ["srforge", "torch", *_modules_in(folders)])
        raise MissingLibraryError(
            f"There is no module {root!r}, installed or beside the config."
            f"{near or f' If it is a library, install it: pip install {root}'}"
        )
    for part in rest:
        inner = getattr(found, part, None)
        if inner is None and hasattr(found, "__path__"):
            inner = _module(f"{found.__name__}.{part}")
        if inner is None:
            choices = [*dir(found), *_modules_in(getattr(found, "__path__", []))]
            near = did_you_mean(part, (choice for choice in choices if choice[0] != "_"))
            raise BadValueError(f"{getattr(found, '__name__', found)} has no {part!r}.{near}")
        found = inner
    return found


def _modules_in(folders: Sequence[Path | str]) -> list[str]:
    return [module.name for module in pkgutil.iter_modules(list(map(str, folders)))]


def _module(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and error.name == name:
            return None
        raise BadValueError(f"Importing {name} failed: {type(error).__name__}: {error}") from error


def _prefer(folder: Path, root: str) -> None:
    """Make `import root` find the module in `folder`, as it would for a script there."""
    loaded = getattr(sys.modules.get(root), "__file__", None)
    if loaded and Path(loaded).resolve() not in (
        folder / f"{root}.py",
        folder / root / "__init__.py",
    ):
        libraries = [sysconfig.get_path(kind) for kind in ("stdlib", "purelib", "platlib")]
        if root == "srforge" or any(Path(loaded).is_relative_to(lib) for lib in libraries):
            raise BadValueError(f"{folder / root} has the name of a library in use. Rename it.")
        # A module of this name came with another config, read earlier by this process.
        for stale in [name for name in sys.modules if name.partition(".")[0] == root]:
            del sys.modules[stale]
    # The folder stays on the path, for worker processes and for imports inside functions.
    if sys.path[:1] != [str(folder)]:
        sys.path.insert(0, str(folder))
    importlib.invalidate_caches()

"""The `config.yaml` of a run folder, and whether a config continues that run."""

import copy
import hashlib
import json
from dataclasses import asdict
from typing import Any, NamedTuple

from srforge.config import ConfigResolver, load
from srforge.config.document import to_yaml
from srforge.config.resolver import MODULES_KEY
from srforge.config.source import KeyPath, Problems, dotted
from srforge.config.targets import folder_holding
from srforge.config.tree import children, differences, mentions, names_in, walk
from srforge.errors import BadFileError, UserError
from srforge.experiment.build.defaults import KEYS, PREDICTION_KEYS
from srforge.experiment.build.editions import DEFAULTS, current_defaults
from srforge.experiment.build.parts import TRAINING
from srforge.experiment.build.resolver import SAVING, ExperimentResolver
from srforge.experiment.build.run_files import CONFIG, FINGERPRINT, has_started
from srforge.experiment.run.additions import hooks_in, without_additions
from srforge.experiment.run.data_digests import file_datasets
from srforge.experiment.run.skipped import SKIPPED
from srforge.files.atomic import replacing

PLACELESS = "_fingerprint_without_paths"
SEEDLESS = "_fingerprint_without_seed"
DATA = "_data"
_WRITTEN = (CONFIG, "summary.json", "metrics.jsonl", "report.html", SKIPPED)

MAY_CHANGE = (
    ("training", "epochs"),
    ("training", "num_workers"),
    *(("training", key) for key in SAVING),
    ("system", "device"),
    ("system", "compile"),
    ("system", "memory_gb"),
    ("system", "scratch_gb"),
    ("tracker",),
    *((key,) for key in PREDICTION_KEYS),
)
_RUNNER_OPTIONS_THAT_MAY_CHANGE = ("device", "compile", "cuda_graph")
_PLACES = ("root", "folders", "cache_dir")
_HEADING = (
    "# The config of this run, with overrides and defaults applied. It reruns the experiment.\n"
)


def save_config(resolver: ExperimentResolver, data: dict[str, Any]) -> None:
    """Write config.yaml. Interpolations stay, so nothing from the environment is written down."""
    tree = _completed(resolver, resolver.written)
    # With aliases copied and overrides applied, a key may have lost its use.
    used = resolver.source.mentioned | resolver.source.aliased
    while idle := (used & tree.keys()) - mentions(tree) - set(KEYS):
        tree = {key: value for key, value in tree.items() if key not in idle}
    values = _completed(resolver, resolver.values)
    tree[FINGERPRINT] = _fingerprint(_essence(values))
    tree[PLACELESS] = _fingerprint(_essence(_without_places(resolver, values)))
    tree[SEEDLESS] = _without_seed(resolver, values, data)
    tree[DATA] = data
    own_rate = _has_default_optimizer(resolver) and not resolver.training.lr
    rate = {"lr": resolver.learning_rate} if own_rate else {}
    tree[DEFAULTS] = {"edition": resolver.edition.number, **rate, "options": resolver.defaults}
    if folder := modules_folder(resolver, resolver.values):
        tree[MODULES_KEY] = folder
    with replacing(resolver.out / CONFIG) as temporary:
        temporary.write_bytes((_HEADING + to_yaml(tree)).encode())


def _without_seed(resolver: ExperimentResolver, values: dict[Any, Any], data: Any) -> str:
    """The same for all seeds of one experiment, wherever its data lies and whatever tests it."""
    placeless = _without_places(resolver, values)
    tree = _essence(without_additions(placeless, placeless)[0])
    if isinstance(tree.get("system"), dict):
        tree["system"].pop("seed", None)
    more = {"data": data, "epochs": resolver.training.epochs, "edition": resolver.edition.number}
    return _fingerprint({"config": tree, **more})


def modules_folder(resolver: ExperimentResolver, tree: Any) -> str | None:
    """The folder of the user's own modules, if a target in `tree` comes from one."""
    names = [name for path, name in walk(tree) if path[-1:] == ("_target",)]
    folders = (folder_holding(str(name), resolver.folders) for name in names)
    return next((folder.as_posix() for folder in folders if folder), None)


class Earlier(NamedTuple):
    """The digests of the data with which a run began, and how the config has changed since.

    `differs` is for new paths, test sets or hooks.
    """

    data: dict[str, Any]
    differs: bool
    other_hooks: bool


def refuse_another_run(
    resolver: ExperimentResolver, data: dict[str, Any] | None = None
) -> Earlier | None:
    """Refuse a folder that holds a different run, or files of the same names that no run wrote.

    Hooks and test sets may come and go, and datasets may have new paths. With `data`, from
    `data_digests`, they must then be the same data. Returns None if there is no run to continue.
    """
    out, path = resolver.out, resolver.out / CONFIG
    started = has_started(out)
    saved = ConfigResolver(load(path), Problems()).values if path.is_file() else {}
    if FINGERPRINT not in saved:
        if taken := ["model files"] * started + [f"a {n}" for n in _WRITTEN if (out / n).exists()]:
            raise BadFileError(
                f"{out} holds {taken[0]} that `srforge train` "
                "did not write, and would overwrite. Choose another folder with --out."
            )
        return None
    if not started:
        return None  # That run never saved a step, so there is nothing of it to keep.
    values, then = _completed(resolver, resolver.values), saved.get(DATA) or {}
    _drop_later_settings(resolver, values, saved)
    if _fingerprint(_essence(values)) == saved[FINGERPRINT]:
        return Earlier(then, differs=False, other_hooks=False)
    placeless = [_without_places(resolver, tree) for tree in (saved, values)]
    only_paths = _continues(saved.get(PLACELESS), *placeless)
    if _continues(saved[FINGERPRINT], saved, values) or (
        only_paths and not other_data(resolver, then, data or {})
    ):
        return Earlier(then, differs=True, other_hooks=hooks_in(saved) != hooks_in(values))
    old, new = map(_essence, without_additions(*((saved, values) if only_paths else placeless)))
    changes = [_change(*each) for each in differences(old, new)]
    listing = "\n".join(changes[:8]) or f"  an environment variable that it reads, or {path} itself"
    raise BadFileError(
        f"{out} holds a run with a different config. What has changed:\n{listing}\n"
        + "The new paths do not hold the same files as the old ones did. " * only_paths
        + "Choose a new folder with --out, or delete that one. To continue the run, change only "
        f"{', '.join(map(dotted, MAY_CHANGE))}, the test sets or the paths of data that has moved, "
        "and add or remove hooks."
    )


def _continues(fingerprint: str | None, saved: dict[Any, Any], values: dict[Any, Any]) -> bool:
    """The saved config stands for the run only while it gives the run's fingerprint."""
    trees = values, saved, *without_additions(saved, values)
    now, then, old, new = (_fingerprint(_essence(tree)) for tree in trees)
    return now == fingerprint or (then == fingerprint and old == new)


def _drop_later_settings(
    resolver: ExperimentResolver, values: dict[Any, Any], saved: dict[Any, Any]
) -> None:
    """A setting that the run did not know changes nothing, unless it is given another value."""
    for block in "training", "system":
        known, settings = saved.get(block), values[block]
        if isinstance(known, dict) and isinstance(settings, dict):
            defaults = current_defaults(type(getattr(resolver, block)))
            for name, default in (defaults | getattr(resolver.edition, block)).items():
                if name not in known and settings[name] == default:
                    del settings[name]


def other_data(
    resolver: ExperimentResolver, then: dict[str, Any], now: dict[str, Any]
) -> UserError | None:
    """The refusal of a dataset whose digest is not what it was, if there is one."""
    for key in (key for key in now if then.get(key, now[key]) != now[key]):
        before, after = then[key]["samples"], now[key]["samples"]
        change = "Its files differ" if before == after else f"It had {before} samples, not {after}"
        repaired = (
            f" If you have only repaired or removed bad files, delete the line {key} under {DATA} "
            f"in {resolver.out / CONFIG}, and the run goes on."
        )
        return resolver.source.error(
            names_in(key),
            f"This data has changed since the run in {resolver.out} began. {change}. Put it "
            "back, or start a new run with --out; to keep the weights, add "
            f"training.init_from={resolver.out}.{repaired if key == dotted(TRAINING) else ''}",
        )
    return None


def _without_places(resolver: ExperimentResolver, tree: dict[Any, Any]) -> dict[Any, Any]:
    """`tree` without the paths of its datasets. Their files are compared instead."""
    tree, datasets = copy.deepcopy(tree), file_datasets(resolver)
    for path, params in list(walk(tree)):
        if path[-1:] == ("params",) and path[:-1] in datasets and isinstance(params, dict):
            for key in params.keys() & _PLACES:
                params[key] = dict.fromkeys(params[key]) if isinstance(params[key], dict) else None
    return tree


def _completed(resolver: ExperimentResolver, values: dict[Any, Any]) -> dict[Any, Any]:
    """`values` with every setting spelt out, and without the default parts that went unused."""
    unused = [
        key
        for key in resolver.default_parts
        if key not in resolver.given_keys and (key,) not in resolver.built
    ]
    tree = {key: copy.deepcopy(value) for key, value in values.items() if key not in unused}
    settings = {"training": asdict(resolver.training), "system": asdict(resolver.system)}
    if _has_default_optimizer(resolver):
        settings["training"]["lr"] = resolver.learning_rate
    for key, defaults in settings.items():
        if isinstance(tree.get(key), dict | None):
            given = tree.get(key) or {}
            tree[key] = defaults | {name: v for name, v in given.items() if v is not None}
    return tree


def _has_default_optimizer(resolver: ExperimentResolver) -> bool:
    default = resolver.default_parts["optimizer"]
    return ("optimizer",) in resolver.built and resolver.values["optimizer"] == default


def _essence(tree: dict[Any, Any]) -> dict[Any, Any]:
    """What decides the result of a run: its parts, and the keys that they refer to."""
    tree = copy.deepcopy(tree)
    for *parents, key in MAY_CHANGE:
        holder = tree.get(parents[0]) if parents else tree
        if isinstance(holder, dict):
            holder.pop(key, None)
    for path, value in list(walk(tree)):
        if len(path) > 1 and str(path[-2]).endswith("_runner") and isinstance(value, dict):
            for option in _RUNNER_OPTIONS_THAT_MAY_CHANGE:
                value.pop(option, None)
    kept, keys = {}, {str(key): key for key in tree}
    wanted = [key for key in tree if key in KEYS]
    for key in wanted:  # The list grows as references are found.
        if key not in kept:
            kept[key] = tree[key]
            wanted += [keys[name] for name in sorted(mentions({key: tree[key]})) if name in keys]
    return kept


def _fingerprint(tree: dict[Any, Any]) -> str:
    leaves = sorted(f"{path} {_shown(value)}" for path, value in walk(tree) if not children(value))
    return "sha256:" + hashlib.sha256("\n".join(leaves).encode()).hexdigest()[:24]


def _shown(value: Any) -> str:
    whole = isinstance(value, float) and value.is_integer()
    return json.dumps(int(value) if whole else value, default=str, ensure_ascii=False)


def _change(path: KeyPath, *values: Any) -> str:
    was, now = ("left out" if value is ... else _shown(value)[:80] for value in values)
    return f"  {dotted(path)}: was {was}, now {now}"

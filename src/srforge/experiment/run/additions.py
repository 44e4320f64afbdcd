"""What a config may gain or lose, and still continue its run: hooks and test sets."""

import copy
from typing import Any

from srforge.config.source import KeyPath
from srforge.config.tree import at, walk
from srforge.experiment.build.resolver import listed

Tree = dict[Any, Any]


def hooks_in(tree: Tree) -> dict[KeyPath, list[Any]]:
    """Each list of hooks that is not empty: the config's, the trainer's and the runners'."""
    return {
        path: listed(value)
        for path, value in walk(tree)
        if value and (path == ("hooks",) or (path[-2:] == ("params", "hooks") and _runs(path[-3])))
    }


def without_additions(old: Tree, new: Tree) -> tuple[Tree, Tree]:
    """Both configs without their test sets, and without the hooks that only one of them has.

    A hook whose options have changed stays, since it makes another experiment.
    """
    trees = copy.deepcopy(old), copy.deepcopy(new)
    before, after = map(hooks_in, trees)
    for path in before.keys() | after.keys():
        lists = before.get(path, []), after.get(path, [])
        shared = [hook for hook in lists[0] if hook in lists[1]]
        gone, added = ({_kind(hook) for hook in each if hook not in shared} for each in lists)
        if gone.isdisjoint(added):
            for each in lists:
                each[:] = [hook for hook in each if hook in shared]
    for tree, hooks in zip(trees, (before, after), strict=True):
        for path, kept in hooks.items():
            at(tree, path[:-1])[path[-1]] = kept
        _drop_empty(tree)
        if isinstance(datasets := tree.get("dataset"), dict):
            tests = datasets.pop("test", None)
            if any(str(v).startswith("${ref:dataset.test") for _, v in walk(tree)):
                datasets["test"] = tests  # The run itself uses it.
    return trees


def _drop_empty(tree: Tree) -> None:
    for _, node in reversed(list(walk(tree))):
        for key in ("hooks", "params") if isinstance(node, dict) else ():
            if not node.get(key, True):
                del node[key]


def _runs(key: object) -> bool:
    return key == "trainer" or str(key).endswith("_runner")


def _kind(hook: Any) -> str:
    return str(hook.get("_target") if isinstance(hook, dict) else hook).rpartition(".")[2]

"""`ConfigResolver`: from a loaded config to its objects."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf

from srforge.config.builder import Builder
from srforge.config.interpolation import Broken, Interpolation, ResolverCall
from srforge.config.loading import create, keep_references, source_of
from srforge.config.references import link
from srforge.config.source import KeyPath, Problems, Source
from srforge.config.tree import at, mentions, walk
from srforge.errors import UserError

MODULES_KEY = "_modules"  # Another folder in which to look for the modules that targets name.


class ConfigResolver(Builder):
    """Builds the nodes of a config, sharing the objects that `${ref:...}` names.

    Dangling and circular references are refused at once, or added to `problems` if it is given.

    >>> cfg = OmegaConf.create({"n": 3, "half": {
    ...     "_target": "fractions.Fraction", "params": {"numerator": "${n}", "denominator": 6}}})
    >>> ConfigResolver(cfg).resolve(cfg.half)
    Fraction(1, 2)
    """

    def __init__(self, config: Mapping[Any, Any], problems: Problems | None = None) -> None:
        keep_references()
        self.config = config if isinstance(config, DictConfig) else create(dict(config), Source())
        source = self.source = source_of(self.config)
        expanded = Interpolation(self.config, source, self.withheld)
        self.written: dict[Any, Any] = expanded.written
        self.values = expanded.tree
        # A copy is reported at the lines of its original.
        for copy, original in expanded.copies.items():
            for below, _ in list(walk(at(self.values, copy)))[1:]:
                if (line := source.line((*original, *below))) is not None:
                    source.record((*copy, *below), line)
        extra = self.values.get(MODULES_KEY)
        folders = [source.folder, Path(extra) if isinstance(extra, str) else None]
        super().__init__(link(self.values, source), source, [f for f in folders if f])
        found = Problems() if problems is None else problems
        found.add(*(value.error for _, value in walk(self.tree) if isinstance(value, Broken)))
        if problems is None:
            found.raise_any()

    def withheld(self, call: ResolverCall) -> UserError | None:
        """Why a resolver such as `oc.env` must not be called, if a subclass has a reason."""
        return None

    def resolve(self, node: Any) -> Any:
        """The object for a node of the config, such as `cfg.loss`. Other nodes are built anew."""
        path = self._path_to(node, self.config, ()) if OmegaConf.is_config(node) else None
        if path is None:
            if OmegaConf.is_config(node):
                node = OmegaConf.to_container(node, resolve=True)
            path = (f"<node {len(self.tree)}>",)
            self.tree[path[0]] = link({**self.values, path[0]: node}, self.source)[path[0]]
        return self.get(*path)

    __call__ = resolve

    def mentioned(self) -> set[str]:
        """The top-level keys that something under another top-level key refers to."""
        return mentions(self.written) | mentions(self.values)

    def _path_to(self, node: Any, container: Any, path: KeyPath) -> KeyPath | None:
        if node is container:
            return path
        written = at(self.written, path)
        for key in written if isinstance(written, dict) else range(len(written)):
            if isinstance(written[key], dict | list | tuple) and (
                found := self._path_to(node, container[key], (*path, key))
            ):
                return found
        return None

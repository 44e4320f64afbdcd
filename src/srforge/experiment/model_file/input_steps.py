"""Which of a dataset's transforms a new image needs on its way to the model.

Those that prepare an input (standardise it, choose its bands) are kept. Those that make a training
input out of a good image (reduce it, add noise, flip it), or concern only the target, are left out.
"""

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

from srforge.data import Call
from srforge.errors import BadValueError
from srforge.transform.base import DataTransform, Link, Transform, Use
from srforge.transform.lineage import declared

Node = dict[str, Any]

AGAIN = "and run `srforge train` again. The run is kept."


class UndecidedStepError(BadValueError):
    """Only the user knows what a new image needs before the model, or a prediction after it."""

    @classmethod
    def about_idle(cls, step: Transform, key: str, fields: Iterable[str]) -> "UndecidedStepError":
        names = " or ".join(fields)
        return cls(f"{step.label} in {key} does not write {names}. Bind it with io, {AGAIN}")


class InputSteps:
    """Walks the transforms backwards from the model's inputs.

    `nodes` are the steps to run. `sources` maps each field of the dataset that they start from to
    the name under which a new image takes its place. With `chosen`, the user has listed the
    transforms, so none is left out for its role. With `alike_prepares`, a step without a role is
    kept if the target passes it too.
    """

    def __init__(
        self,
        transforms: Sequence[Any],
        inputs: Iterable[str],
        targets: Collection[str],
        node_of: Callable[[Any], Node],
        chosen: bool = False,
        alike_prepares: bool = False,
    ) -> None:
        self.sources = {field: field for field in inputs}
        self.nodes: list[Node] = []
        self._targets, self._node_of, self._chosen = targets, node_of, chosen
        self._alike_prepares, self._degraded = alike_prepares, False
        for step in reversed(transforms):
            if isinstance(step, DataTransform):
                self._data(step)
            else:
                self._entry(step, declared(step).links())
        self.nodes.reverse()

    def _prepares(self, step: Transform, source: str = "", result: str = "") -> bool:
        if self._chosen:
            return True
        written = {link.result for link in step.links() or ()} - {result}
        from_target = source in self._targets and source != result
        use = Use(from_target, not written.isdisjoint(self._targets), self._degraded)
        role = step.role_in(use) or (
            "prepare" if self._alike_prepares and use.also_on_target else None
        )
        if role is None:
            raise UndecidedStepError(
                f"{step.label} may prepare the model's input, as a normalisation does, or degrade "
                'it for training. Add `role = "prepare"`, `"degrade"` or `"augment"` to its class, '
                "or list the transforms that a new image needs under prediction_transforms in the "
                f"config ([] for none), {AGAIN}"
            )
        self._degraded |= role == "degrade"
        return role == "prepare"

    def _data(self, step: DataTransform) -> None:
        needed = False
        for call in reversed(step.binding.calls):
            if self.sources.keys() & call.outputs:
                self._call(step, call)
                needed = True
        if self._chosen and not needed:
            raise UndecidedStepError.about_idle(step, "prediction_transforms", self.sources)

    def _call(self, step: DataTransform, call: Call) -> None:
        reads = step.binding.required(call)
        source = next(iter(reads.values()), "")
        result = next(field for field in call.outputs if field in self.sources)
        if not self._prepares(step, source, result):
            self._move({source or result: result})
        elif len(reads) == len(call.outputs) == 1:
            name = self.sources[result]
            io = {"inputs": dict.fromkeys(reads, name), "outputs": name}
            self.nodes.append(self._node_of(step) | {"io": io})
            self._move({source: result})
        else:
            self._use_own_names()
            io = {"inputs": reads, "outputs": list(call.outputs)}
            self.nodes.append(self._node_of(step) | {"io": io})
            kept = [field for field in self.sources if field not in call.outputs]
            self.sources = {field: field for field in [*kept, *reads.values()]}

    def _entry(self, step: Any, links: Sequence[Link] | None) -> None:
        if links is None:
            if self._prepares(declared(step)):
                self._use_own_names()
                self.nodes.append(self._node_of(step))
            return
        needed = [link for link in links if link.result in self.sources]
        others = [field for link in needed for field in link.sources[1:]]
        if any(link.changes for link in needed):
            if others or needed[1:]:
                self._use_own_names()
            node = self._node_of(step)
            options = step.options_for({link.result: self.sources[link.result] for link in needed})
            self.nodes.append(node | {"params": node.get("params", {}) | options})
        # A field that is made beside its source, as shifts are beside frames, needs no image.
        in_place = {link.result for link in needed if link.result == link.sources[0]}
        for link in [link for link in needed if link.changes and link.result not in in_place]:
            if link.sources[0] in in_place:
                needed.remove(link)
                del self.sources[link.result]
        self._move({link.sources[0]: link.result for link in needed})
        self.sources |= {field: field for field in others}

    def _move(self, results: dict[str, str]) -> None:
        """Note that each `{source: result}` is one image under two names."""
        names = {source: self.sources.pop(result) for source, result in results.items()}
        for source, name in names.items():
            if self.sources.setdefault(source, name) != name:
                self._copy({self.sources[source]: name})

    def _use_own_names(self) -> None:
        if renamed := {field: name for field, name in self.sources.items() if field != name}:
            self._copy(renamed)
        self.sources = {field: field for field in self.sources}

    def _copy(self, mapping: dict[str, str]) -> None:
        self.nodes.append({"_target": "CopyFields", "params": {"mapping": mapping}})

"""Which of a dataset's transforms a new image needs on its way to the model.

Some transforms prepare an input (standardise it, choose its bands). Others make a training input
out of a good image (reduce it, add noise) or concern only the target; those are left out.
"""

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

from srforge import transform
from srforge.data import Call

Node = dict[str, Any]

_SPOILING = (transform.GaussianBlur, transform.GaussianNoise, transform.JpegCompression)
_CROPPING = (transform.CropBorder, transform.MakeShapeDivisibleBy)
_IRRELEVANT = (transform.RandomCrop, transform.RandomFlipRotate, transform.RemoveFields)


class InputSteps:
    """Walks the transforms backwards from the model's inputs.

    `nodes` are the steps to run. `sources` maps each field of the dataset that they start from to
    the name under which a new image takes its place.
    """

    def __init__(
        self,
        transforms: Sequence[Any],
        inputs: Iterable[str],
        targets: Collection[str],
        node_of: Callable[[Any], Node],
    ) -> None:
        self.sources = {field: field for field in inputs}
        self.nodes: list[Node] = []
        self._targets, self._node_of, self._spoilt = targets, node_of, False
        for step in reversed(transforms):
            if isinstance(step, transform.DataTransform):
                for call in reversed(step.binding.calls):
                    if self.sources.keys() & call.outputs:
                        self._data(step, call)
            elif not isinstance(step, _IRRELEVANT):
                self._entry(step)
        self.nodes.reverse()

    def _data(self, step: transform.DataTransform, call: Call) -> None:
        reads = bound_inputs(step, call)
        first = next(iter(reads.values()), None)
        single = first is not None and len(call.outputs) == 1
        if single and self._spoils(step, first, call.outputs[0]):
            self._spoilt = True
            self._move({str(first): call.outputs[0]})
            return
        if single and len(reads) == 1:
            name = self.sources[call.outputs[0]]
            io = {"inputs": dict.fromkeys(reads, name), "outputs": name}
            self.nodes.append(self._node_of(step) | {"io": io})
            self._move({str(first): call.outputs[0]})
            return
        self._use_own_names()
        io = {"inputs": reads, "outputs": list(call.outputs)}
        self.nodes.append(self._node_of(step) | {"io": io})
        kept = [field for field in self.sources if field not in call.outputs]
        self.sources = {field: field for field in [*kept, *reads.values()]}

    def _spoils(self, step: transform.DataTransform, source: str | None, result: str) -> bool:
        if isinstance(step, transform.Resize):
            written = {field for call in step.binding.calls for field in call.outputs}
            same_for_target = bool(written & set(self._targets) - {result})
            return (step.scale or 1) < 1 and not same_for_target
        if isinstance(step, _CROPPING):
            return self._spoilt
        own = type(step).__module__.startswith("srforge.")
        return isinstance(step, _SPOILING) or (
            not own and source in self._targets and source != result
        )

    def _entry(self, step: Any) -> None:
        if isinstance(step, transform.RenameFields | transform.CopyFields):
            self._move({old: new for old, new in step.mapping.items() if new in self.sources})
        elif isinstance(step, transform.SelectBands):
            if step.output in self.sources:
                params = {"field": self.sources[step.output], "bands": step.bands}
                self.nodes.append(self._node_of(step) | {"params": params})
                self._move({step.field: step.output})
        elif isinstance(step, transform.ChooseClearestImages):
            self._use_own_names()
            node = self._node_of(step)
            frames = [field for field in step.frames if field in self.sources]
            self.nodes.append(node | {"params": node["params"] | {"frames": frames}})
            self.sources[step.masks] = step.masks
        else:
            self._use_own_names()
            self.nodes.append(self._node_of(step))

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


def bound_inputs(step: transform.DataTransform, call: Call) -> dict[str, str]:
    """The field of each parameter that one call of a transform cannot do without."""
    optional = step.binding.parameters.defaults.keys() - call.inputs.keys()
    return {
        name: field for name, field in step.binding.fields(call).items() if name not in optional
    }

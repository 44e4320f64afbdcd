"""Which of a dataset's transforms a new image needs on its way to the model.

Some transforms prepare an input (standardise it, choose its bands). Others make a training input
out of a good image (reduce it, add noise) or concern only the target; those are left out.
A user's own transform may be either, and is not guessed at.
"""

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

from srforge import transform
from srforge.data import Call, is_built_in
from srforge.errors import BadValueError

Node = dict[str, Any]

_SPOILING = (transform.GaussianBlur, transform.GaussianNoise, transform.JpegCompression)
_CROPPING = (transform.CropBorder, transform.MakeShapeDivisibleBy)
_IRRELEVANT = (transform.RandomCrop, transform.RandomFlipRotate, transform.RemoveFields)
_AGAIN = "and run `srforge train` again. The run is kept."


class UndecidedStepError(BadValueError):
    """Only the user knows what a new image needs before the model, or a prediction after it."""

    @classmethod
    def about(cls, step: object) -> "UndecidedStepError":
        return cls(
            f"{name_of(step)} may prepare the model's input, as a normalisation does, or degrade "
            "it for training. List the transforms that a new image needs under "
            f"prediction_transforms in the config ([] for none), {_AGAIN}"
        )

    @classmethod
    def about_target(cls, step: object, output: str, reverse: str = "") -> "UndecidedStepError":
        cause = "regroups standardised channels" if reverse else "may rescale the target"
        node = f"{{_target: {reverse or 'my_steps.Reverse'}, io: {{inputs: {{image: {output}}}}}}}"
        return cls(
            f"{name_of(step)} {cause}, so predictions would be saved in the wrong units. List the "
            "transforms that take them back to the units of the target's files under "
            f"prediction_postprocessing in the config, such as [{node}] ([] for none), {_AGAIN}"
        )

    @classmethod
    def about_idle(cls, step: object, key: str, fields: Iterable[str]) -> "UndecidedStepError":
        names = " or ".join(fields)
        return cls(f"{name_of(step)} in {key} does not write {names}. Bind it with io, {_AGAIN}")


class InputSteps:
    """Walks the transforms backwards from the model's inputs.

    `nodes` are the steps to run. `sources` maps each field of the dataset that they start from to
    the name under which a new image takes its place. With `chosen`, the user has listed the
    transforms, so none is left out for what it does.
    """

    def __init__(
        self,
        transforms: Sequence[Any],
        inputs: Iterable[str],
        targets: Collection[str],
        node_of: Callable[[Any], Node],
        chosen: bool = False,
    ) -> None:
        self.sources = {field: field for field in inputs}
        self.nodes: list[Node] = []
        self._targets, self._node_of, self._spoilt = targets, node_of, False
        self._chosen = chosen
        for step in reversed(transforms):
            if isinstance(step, transform.DataTransform):
                needed = False
                for call in reversed(step.binding.calls):
                    if self.sources.keys() & call.outputs:
                        self._data(step, call)
                        needed = True
                if chosen and not needed:
                    raise UndecidedStepError.about_idle(step, "prediction_transforms", self.sources)
            elif not (chosen or is_built_in(step)):
                raise UndecidedStepError.about(step)
            elif not isinstance(step, _IRRELEVANT):
                self._entry(step)
        self.nodes.reverse()

    def _data(self, step: transform.DataTransform, call: Call) -> None:
        reads = bound_inputs(step, call)
        first = next(iter(reads.values()), None)
        single = first is not None and len(call.outputs) == 1
        if single and not self._chosen and self._spoils(step, first, call.outputs[0]):
            self._spoilt = True
            self._move({str(first): call.outputs[0]})
            return
        # What is done to the target as well cannot be what makes an input worse than it.
        if not (self._chosen or is_built_in(step) or self._targets_written(step)):
            raise UndecidedStepError.about(step)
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
        from_target = source in self._targets and source != result
        if isinstance(step, transform.Resize):
            reduces = from_target if step.scale is None else step.scale < 1
            return reduces and not self._targets_written(step) - {result}
        if isinstance(step, _CROPPING):
            return self._spoilt
        return isinstance(step, _SPOILING) or (
            from_target and not is_built_in(step) and not self._targets_written(step)
        )

    def _targets_written(self, step: transform.DataTransform) -> set[str]:
        """The targets that a step changes in a call of their own."""
        return {
            call.outputs[0]
            for call in step.binding.calls
            if len(call.outputs) == 1 and call.outputs[0] in self._targets
        }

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


def name_of(step: object) -> str:
    return getattr(step, "__name__", type(step).__name__)


def bound_inputs(step: transform.DataTransform, call: Call) -> dict[str, str]:
    """The field of each parameter that one call of a transform cannot do without."""
    optional = step.binding.parameters.defaults.keys() - call.inputs.keys()
    return {
        name: field for name, field in step.binding.fields(call).items() if name not in optional
    }

"""`Model`: a module that can be called on tensors or on an Entry."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from srforge.data import Bindable, Binding, Entry, FieldSpec, Parameters, map_tensors
from srforge.data.growth import Size
from srforge.errors import BadTypeError
from srforge.ops.precision import full_precision
from srforge.torch_internals import TransparentWrapper


class Model(Bindable, nn.Module):
    """A network whose inputs are the parameters of its `forward`.

    Given tensors it returns its result. Given an Entry it returns a new one with the outputs added.

    >>> import torch
    >>> class Double(Model):
    ...     def forward(self, image):
    ...         return 2 * image
    >>> model = Double().set_io({"inputs": {"image": "lr"}, "outputs": "sr"})
    >>> model(torch.ones(1)), model(Entry(lr=torch.ones(1))).sr
    (tensor([2.]), tensor([2.]))

    A subclass may also set `scale`, `channels` (of its input) and these:

    Attributes:
        learning_rate: The peak rate of the default optimizer. Unset, `suitable_rate` gives it.
        reach: How many input pixels away a pixel can still affect the output, if that is known.
            Tiles that overlap by this much give the same result as the whole image.
        size_multiple: The stride of the coarsest feature map, to which tiles are aligned.
        any_layout: True takes channels-last batches as they come, which is faster. Otherwise they
            are made contiguous first, as `Tensor.view` needs.
        output_kinds: For each result in turn, `image` (the default) or `logits`, which `predict`
            saves as classes.
        supports_half, supports_bfloat16: False refuses the precision `fp16`, or `bf16`.
        counts_in_python: True says that `forward` calls `int()` on sizes, which only PyTorch's
            slower tracer keeps free in an ONNX export.
    """

    reach: int | None = None
    size_multiple: int = 1
    any_layout: bool = False
    output_kinds: tuple[str, ...] = ()
    supports_half: bool = True
    supports_bfloat16: bool = True
    counts_in_python: bool = False

    def __init__(self) -> None:
        super().__init__()
        self.binding = Binding(type(self).__name__, "model", Parameters.of(self.forward))

    @cached_property
    def learning_rate(self) -> float:
        return suitable_rate(self.parameters())

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and not kwargs and isinstance(args[0], Entry):
            return self.run(args[0])
        return self._on_tensors(*args, **kwargs)

    def _on_tensors(self, /, *args: Any, **kwargs: Any) -> Any:
        if not self.any_layout:
            args, kwargs = map_tensors(Tensor.contiguous, (args, kwargs))
        # What is scored or saved must not depend on the batch, the tile or the card.
        with full_precision(not self.training and not torch.is_grad_enabled()):
            return super().__call__(*args, **kwargs)

    def run(self, entry: Entry) -> Entry:
        """A new entry with the outputs added."""
        return self.binding.apply(self._on_tensors, entry, self)

    def input_fields(self) -> list[str]:
        """The fields without which the model cannot run."""
        return list(dict.fromkeys(self.binding.required().values()))

    def output_fields(self) -> list[str]:
        """The fields that the model adds, its main result first."""
        return list(self.binding.calls[0].outputs)

    def input_spec(self, parameter: str) -> FieldSpec:
        """What a parameter of `forward` takes: its channels, and whether frames or which bands."""
        return FieldSpec(channels=getattr(self, "channels", None))

    def for_files(self, dtypes: Collection[torch.dtype]) -> "Model":
        """The model that predicts from files of these types: itself, unless it says so."""
        return self

    def predicting_part(self) -> "Model":
        """The network that predicts, and that model files hold: all of it, unless it says so."""
        return self

    def adversarial_part(self) -> "Model | None":
        """The discriminator that an adversarial runner trains beside it, if it has one."""
        return None

    def original_module(self) -> nn.Module:
        """The module that the user built: this one, unless it only stands for a plain one."""
        return self

    def renamed(self, weights: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        """Weights that other code has saved for this network, under this model's names."""
        return weights

    def spandrel_weights(self) -> dict[str, Tensor] | None:
        """Its weights as spandrel names them, if it is one of spandrel's networks."""
        return None

    @contextmanager
    def weights_fixed(self) -> Iterator[None]:
        """A block in which no weight changes, so that what follows from them is worked out once."""
        with ExitStack() as stack:
            for part in self.modules():
                if part is not self and isinstance(part, Model):
                    stack.enter_context(part.weights_fixed())
            yield

    def bound_steps(self) -> list[tuple[Any, Binding | None]]:
        """The models and transforms that it only wires together, each with its fields."""
        return []

    def grown(self, size: Size) -> Size:
        """The largest that it can make a picture. By default `scale` and `channels` tell."""
        scale, channels = (getattr(self, trait, None) or 1 for trait in ("scale", "channels"))
        return Size(size.side * scale, max(size.channels, channels))

    def trainable_params(self) -> list[nn.Parameter]:
        """What to optimise: the parameters that are not frozen."""
        return [parameter for parameter in self.parameters() if parameter.requires_grad]


class PlainModel(Model, TransparentWrapper):
    """A plain module as a `Model`, under the module's own names for parameters and buffers."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.binding = Binding(type(module).__name__, "model", Parameters.of(module.forward))
        self.wrap(module)
        for trait in ("scale", "channels", "learning_rate", *Model.__annotations__):
            kind = tuple if trait == "output_kinds" else int | float
            if isinstance(value := getattr(module, trait, None), kind):
                vars(self)[trait] = value
        if hasattr(module, "input_spec"):
            vars(self)["input_spec"] = module.input_spec

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.wrapped(*args, **kwargs)

    def original_module(self) -> nn.Module:
        return self.wrapped


def suitable_rate(weights: Iterable[Tensor], fine_tuning: bool = False) -> float:
    """The default optimizer's peak rate. Large networks get less, and trained ones a tenth."""
    count = sum(weight.numel() for weight in weights if not nn.parameter.is_lazy(weight))
    rate = (4e-4 if fine_tuning else 4e-3) / max(count / 3e5, 1) ** 0.4
    return float(f"{rate:.2g}")


def as_model(module: nn.Module) -> Model:
    """The module itself if it is a `Model`, otherwise a `Model` that shares its weights."""
    if not isinstance(module, nn.Module):
        raise BadTypeError(
            f"A model must be a torch.nn.Module, but this is a {type(module).__name__}."
        ).at(module, "_target")
    return module if isinstance(module, Model) else PlainModel(module)

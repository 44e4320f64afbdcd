"""ONNX files, whose batch and image sizes are free unless a size is given."""

import copy
import logging
import os
import warnings
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from srforge.data import Entry
from srforge.dataset.staged import leaves, nested
from srforge.errors import BadFileError, BadValueError, UserError, check_whole, require
from srforge.files.overwrite import refuse_overwriting, writing_result
from srforge.inference.predictor import Predictor, Step, evaluating, through
from srforge.tiling import Pictures
from srforge.transform.pictures import is_kernel

log = logging.getLogger(__name__)

_LIBRARIES = ("onnx", "onnxscript", "onnxruntime")

LARGEST_SIDE = 16384
TOLERANCE = 1e-3
"""The largest difference from PyTorch that is accepted, relative to values above 1."""


def export_onnx(
    model: Predictor | nn.Module,
    path: str | Path,
    frames: int = 8,
    *,
    size: tuple[int, int] | None = None,
    overwrite: bool = False,
) -> float:
    """Save a model as ONNX, and return its largest difference from PyTorch in onnxruntime.

    A predictor's transforms and postprocessing are part of the graph, which takes scaled floats.
    If a transform is not `traceable`, the graph begins with the network instead.
    Inputs and outputs are named `field` or `field.band`. The file is kept only if it agrees with
    PyTorch on other batch and image sizes than the one it was traced with.

    Args:
        model: A model, or a predictor that holds one. It is moved to the CPU for the export.
        path: The file to write.
        frames: The length of frame stacks. Shorter ones are padded, with `alphas` of 0.
        size: The height and width of the one image that the graph takes, in its coarsest band,
            for a network that cannot be traced with free sizes.
        overwrite: Replace even a file that SR-Forge did not write, or that has changed since.
    """
    # Unless this is set when it is loaded, onnxruntime reports its use to Microsoft.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    for library in _LIBRARIES:
        require(library, "Exporting to ONNX", " ".join(_LIBRARIES))
    if not isinstance(frames, int) or frames < 1:
        raise BadValueError(f"frames must be a whole number of at least 1, not {frames!r}.")
    if size is not None:
        if not isinstance(size, tuple | list) or len(size) != 2:
            raise BadValueError(f"size must be a height and a width, not {size!r}.")
        for side in size:
            check_whole("export", "size", side, 1, LARGEST_SIDE)
    path = Path(path).expanduser()
    if path.suffix.lower() != ".onnx":
        raise BadFileError(f"Cannot export to {path}: its name must end in .onnx.")
    refuse_overwriting([path], overwrite)
    predictor = model if isinstance(model, Predictor) else Predictor(model, device="cpu")
    part = _traceable_part(predictor)
    try:
        with evaluating(network := predictor.model.cpu()), torch.no_grad(), network.weights_fixed():
            graph = _Graph(part, frames, size)
            program = _traced(graph)
            with writing_result(path, overwrite) as temporary:
                program.save(temporary, external_data=False)
                return _checked(graph, temporary)
    finally:
        predictor.model.to(predictor.device)


def _traceable_part(predictor: Predictor) -> Predictor:
    if all(getattr(step, "traceable", True) for step in predictor.transforms):
        return predictor
    part, model = copy.copy(predictor), predictor.model
    links = (step.links() for step in predictor.transforms if hasattr(step, "links"))
    made = [link.result for each in links for link in each or ()]
    given = {*model.input_fields(), *predictor.inputs, *made}
    bound = {field: name for name, field in model.binding.fields().items() if field in given}
    part.transforms, part.inputs = [], list(bound)
    # The steps may have made a stack of other bands than the files hold.
    stacks = [field for field, name in bound.items() if model.input_spec(name).frames]
    part.specs = {field: spec for field, spec in part.specs.items() if field not in stacks}
    log.warning(
        "The graph begins with the network, since not all of the steps before it can be traced: "
        "%s. Apply these yourself, and feed it %s. In Python they are "
        "load_predictor(model).transforms.",
        ", ".join(type(step).__name__ for step in predictor.transforms),
        ", ".join(part.inputs),
    )
    return part


class _Graph(nn.Module):
    """The predictor as a function from tensors to tensors."""

    def __init__(self, predictor: Predictor, frames: int, size: tuple[int, int] | None) -> None:
        super().__init__()
        self.is_free = size is None
        # It fits no window, so that a network's own padding is traced too.
        self.traced_size = (1, *size) if size else (2, 50, 77)
        self.model, self.predictor, self.frames = predictor.model, predictor, frames
        self.training = False
        self.steps: list[Step] = [*predictor.transforms, self.model, *predictor.postprocessing]
        self.inputs = list(self.example(2, 48, 64))

    def example(self, batch: int, height: int, width: int, seed: int = 0) -> Pictures:
        """Random inputs, with the given size in their coarsest band."""
        generator = torch.Generator().manual_seed(seed)
        pictures: Pictures = {}
        declared = map(self.model.input_spec, self.model.binding.fields())
        ratios = {band: r for spec in declared for band, r in (spec.band_ratios or {}).items()}
        for field, spec in self.predictor.input_specs().items():
            lead = [batch, spec.channels or 3, *([self.frames] if spec.frames else [])]
            keys: list[tuple[str, ...]] = [(field, band) for band in spec.bands or ()]
            for key in keys or [(field,)]:
                fine = ratios.get(key[-1]) or max(ratios.values(), default=1)
                values = torch.rand(*lead, height * fine, width * fine, generator=generator)
                kind = spec.kind
                pictures[key] = {"mask": values > 0.2, "labels": values.round().long()}.get(
                    kind, values
                )
            if spec.frames:
                pictures["alphas",] = torch.ones(batch, self.frames)
        return pictures

    def results(self, tensors: Sequence[Tensor]) -> Pictures:
        fields = nested(zip(self.inputs, tensors, strict=True))
        entry = through(self.steps, Entry({"name": [""]} | fields))
        wanted = [self.predictor.output, *self.model.output_fields()]
        kept = wanted[:1] if self.predictor.postprocessing else wanted
        return dict(leaves({field: entry[field] for field in kept}))

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(self.results(tensors).values())


def _traced(graph: _Graph) -> "torch.onnx.ONNXProgram":
    from onnx_ir.passes.common import ClearMetadataAndDocStringPass, NameFixPass

    example = tuple(graph.example(*graph.traced_size).values())
    outputs = graph.results(example)
    free = torch.export.Dim.DYNAMIC
    axes: list[tuple[int, ...]]
    axes = [(0, t.ndim - 2, t.ndim - 1) if t.ndim > 2 else (0,) for t in example]
    if not graph.is_free:  # A kernel does not have the size of the image.
        pairs = zip(graph.inputs, axes, strict=True)
        axes = [each[1:] if is_kernel(key[0]) else () for key, each in pairs]
    shapes = (tuple(dict.fromkeys(each, free) for each in axes),) if any(axes) else None
    traced: Any = graph
    if graph.is_free and any(getattr(part, "counts_in_python", False) for part in graph.modules()):
        log.info(
            "Tracing with free sizes. For a transformer this takes minutes, with no more output. "
            "A fixed size, such as --size 256x256, is much faster."
        )
        with suppress(Exception):  # Of many kinds. The other tracer then has its turn.
            traced = torch.export.export(graph, example, dynamic_shapes=shapes, strict=True)
    try:
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            program = torch.onnx.export(
                traced,
                example,
                input_names=[".".join(key) for key in graph.inputs],
                output_names=[".".join(key) for key in outputs],
                dynamic_shapes=shapes,
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0][:300]
        raise _unexportable(graph, f"PyTorch cannot trace it ({cause})") from error
    assert program is not None
    # PyTorch notes on every node the paths and the lines of the code that it came from.
    ClearMetadataAndDocStringPass()(program.model)
    NameFixPass()(program.model)  # A field may be named like an operation, such as `mean`.
    return program


def _checked(graph: _Graph, path: Path) -> float:
    """The largest difference. At other sizes it must be like the rounding at the traced one."""
    rounding = _difference(graph, path, TOLERANCE, graph.traced_size)
    # A graph that mixes up the images of a batch can stay within TOLERANCE for young weights.
    limit = min(TOLERANCE, max(20 * rounding, TOLERANCE / 20))
    others = [(1, 67, 45), (3, 32, 80)] if graph.is_free else []
    return max([rounding, *(_difference(graph, path, limit, size) for size in others)])


def _difference(graph: _Graph, path: Path, limit: float, size: tuple[int, int, int]) -> float:
    import onnxruntime

    example = graph.example(*size, seed=1)
    expected = graph(*example.values())
    try:
        session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
        feed = {".".join(key): tensor.numpy() for key, tensor in example.items()}
        actual = session.run(None, {each.name: feed[each.name] for each in session.get_inputs()})
    except Exception as error:  # onnxruntime's errors share no base class.
        raise _unexportable(graph, f"onnxruntime cannot run it ({str(error)[:300]})") from error
    worst = 0.0
    for ours, theirs in zip(expected, map(torch.from_numpy, actual), strict=True):
        if ours.shape != theirs.shape:
            raise _unexportable(graph, "the size of its result was fixed by tracing")
        gap = (ours.double() - theirs.double()).abs() / ours.double().abs().clamp(min=1)
        # A threshold may fall either way on a stray pixel.
        strays = gap.numel() // 1000 if graph.predictor.postprocessing else 0
        largest = gap.flatten().topk(strays + 1).values[-1].item()
        if not largest <= limit:
            raise _unexportable(graph, f"onnxruntime's result differs by {largest:.2g}")
        worst = max(worst, largest)
    return worst


def _unexportable(graph: _Graph, reason: str) -> UserError:
    message = f"{graph.model.binding.owner} was not exported, because {reason}. "
    if graph.is_free:
        message += "Give it a fixed input size, such as --size 256x256 (size= in Python). Or else "
        message += "its forward must not branch on sizes or values, or make Python numbers of them."
    else:
        message += (
            "Its forward must not draw noise, branch on values or make Python numbers of them."
        )
    if steps := [type(step).__name__ for step in graph.steps if step is not graph.model]:
        message += (
            f" Nor must the steps around it: {', '.join(steps)}. To apply those yourself, export "
            "the network alone: export_onnx(load_predictor(model).model, path) in Python."
        )
    return BadValueError(message)

"""A model run by PyTorch, in half precision where the hardware and the model allow it."""

import logging
from contextlib import nullcontext

import torch

from srforge.data import Entry
from srforge.models import Model
from srforge.ops.precision import PRECISIONS
from srforge.tiling import Pictures
from srforge.tiling.probe import pictures_from

log = logging.getLogger(__name__)

_INSTRUCTIONS = {"bf16": ("avx512_bf16", "amx_bf16", "bf16"), "fp16": ("amx_fp16", "fp16_arith")}


def run(model: Model, batch: Entry, device: torch.device, precision: str = "fp32") -> Pictures:
    """The model's pictures, with floats of half precision back in float32."""
    dtype = PRECISIONS[precision]
    with model.weights_fixed(), torch.autocast(device.type, dtype) if dtype else nullcontext():
        pictures = pictures_from(model, batch)
    return {key: each.float() if each.dtype == dtype else each for key, each in pictures.items()}


def usable_precision(model: Model, device: torch.device, precision: str) -> str:
    """`precision`, or else float32, which is then the faster or the only one that works."""
    if precision == "fp32":
        return precision
    trait = "supports_half" if precision == "fp16" else "supports_bfloat16"
    if not all(getattr(part, trait, True) for part in model.modules()):
        log.warning("This model does not work in %s, so it is run in float32.", precision)
    elif not has_hardware(device, precision):
        log.warning("This %s has no fast %s, so float32 is used.", device.type.upper(), precision)
    else:
        return precision
    return "fp32"


def has_hardware(device: torch.device, precision: str) -> bool:
    """Whether the device computes in this half precision, rather than emulating it."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8 if precision == "bf16" else 7, 0)
    if device.type != "cpu":
        return precision == "fp16"
    found = torch.cpu.get_capabilities() if hasattr(torch.cpu, "get_capabilities") else {}
    return any(found.get(name) for name in _INSTRUCTIONS[precision])

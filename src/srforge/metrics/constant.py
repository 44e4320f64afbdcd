"""A metric's fixed numbers, on whichever device its inputs are."""

from typing import Any

import torch
from torch import Tensor


class Constant:
    """Numbers that are copied to a device once, so that later calls can be recorded in a graph.

    Unlike a buffer it is in no `state_dict`, and casting the metric does not round it.
    """

    def __init__(self, values: Any) -> None:
        self._values = torch.as_tensor(values, dtype=torch.float64)
        self._copies: dict[tuple[torch.device, torch.dtype], Tensor] = {}

    def like(self, tensor: Tensor) -> Tensor:
        """The numbers in the type and on the device of `tensor`."""
        key = (tensor.device, tensor.dtype)
        if key not in self._copies:
            if torch.compiler.is_compiling():
                return self._values.to(*key)
            with torch.inference_mode(False):  # A copy made while validating must train later.
                self._copies[key] = self._values.to(*key)
        return self._copies[key]

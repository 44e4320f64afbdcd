"""How blurred an image is, without a reference."""

import math
from typing import Any

import torch
from torch import Tensor

from srforge.errors import BadValueError, check_whole
from srforge.files import to_grey
from srforge.metrics.core.inputs import check_size
from srforge.metrics.core.metric import Metric


class TBE(Metric):
    """The blur effect (Crété-Roffet et al. 2007) of grey or RGB images: 0 is sharp, 1 is blurred.

    It is scikit-image's `blur_effect`, which asks how little a further blur of `h_size` pixels
    changes the edges. RGB is made grey first. It runs on the CPU and has no gradient.
    """

    best_min = True
    differentiable = False

    def __init__(self, h_size: int = 11, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        check_whole("TBE", "h_size", h_size, minimum=1, maximum=1024)
        self.h_size = h_size

    def needs_batch_axis(self, inputs: dict[str, Any]) -> bool:
        return True

    def calculate_score(self, x: Tensor) -> Tensor:
        from skimage.measure import blur_effect

        check_size(self.name, x, 4)
        x = to_grey(x) if x.shape[1:-2] == (3,) else x
        if math.prod(x.shape[1:-2]) != 1:
            raise BadValueError(
                f"{self.name} takes one channel or RGB, but x has shape {list(x.shape)}. Select a "
                "channel."
            ).at(self, "io")
        images = x.detach().reshape(-1, *x.shape[-2:]).cpu().double().numpy()
        scores = [float(blur_effect(image, h_size=self.h_size)) for image in images]
        return torch.tensor(scores, dtype=x.dtype, device=x.device)

"""Pictures of a few samples, epoch after epoch."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from srforge.data import Entry, named_tensors
from srforge.errors import BadValueError, check_whole, did_you_mean
from srforge.tracking import LocalTracker, NullTracker, Tracker
from srforge.training.context import RunnerContext, TrainerContext
from srforge.training.hooks.hook import Hook

GAP = 4


class BatchImageLogger(Hook):
    """Sends the trackers a picture of each of the first validation samples, fields side by side.

    Args:
        fields: Fields or `field.band`s; the model's first input and output and `hr` unless given.
        samples: How many samples to show.
        every: The number of epochs between pictures.
        value_range: The values that are shown as black and as white.
    """

    def __init__(
        self,
        fields: Sequence[str] | None = None,
        samples: int = 4,
        every: int = 1,
        value_range: Sequence[float] = (0.0, 1.0),
    ) -> None:
        owner = type(self).__name__
        check_whole(owner, "samples", samples, 0)
        check_whole(owner, "every", every, 1)
        if len(value_range) != 2 or not value_range[0] < value_range[1]:
            raise BadValueError(
                f"{owner} needs value_range to be [low, high], not {list(value_range)}."
            ).at(None, "params.value_range")
        self.fields = [fields] if isinstance(fields, str) else fields
        self.samples, self.every, self.value_range = samples, every, value_range
        self._tracker: Tracker = NullTracker()

    def on_training_began(self, ctx: TrainerContext) -> None:
        self._tracker = ctx.tracker

    def on_post_step(self, ctx: RunnerContext) -> None:
        if ctx.training or ctx.epoch % self.every or not ctx.world.is_main:
            return
        before = ctx.samples - ctx.entry.batch_size
        if before >= self.samples:
            return
        usual = [*ctx.model.input_fields()[:1], *ctx.model.output_fields()[:1], "hr"]
        fields = self.fields or [field for field in usual if field in ctx.entry]
        for index, sample in enumerate(ctx.entry.unbatch()[: self.samples - before], before):
            picture = self._picture([self._field(sample, field) for field in fields])
            self._tracker.log_image(str(sample.name or f"sample_{index}"), picture, ctx.epoch)

    def _field(self, sample: Entry, field: str) -> Tensor:
        """The field as `[3, H, W]`: its first band, first frame and first three channels."""
        images = {name: tensor for name, tensor in named_tensors(sample) if tensor.ndim >= 2}
        found = [t for name, t in images.items() if name == field or name.startswith(f"{field}.")]
        if not found:
            raise BadValueError(
                f"{type(self).__name__} finds no image {field!r} among {', '.join(images)}."
                f"{did_you_mean(field, images)}"
            ).at(self, "params.fields")
        image = found[0].detach().float().cpu()
        image = image.reshape(len(image) if image.ndim > 2 else 1, -1, *image.shape[-2:])[:, 0]
        return image[:3] if len(image) >= 3 else image[:1].expand(3, -1, -1)

    def _picture(self, images: list[Tensor]) -> np.ndarray:
        low, high = self.value_range
        height = max(image.shape[1] for image in images)
        panels = []
        for image in images:
            size = height, round(image.shape[2] * height / image.shape[1])
            shown = F.interpolate(image[None], size, mode="nearest-exact")[0]
            panels += [(shown - low) / (high - low), torch.ones(3, height, GAP)]
        strip = torch.cat(panels[:-1], 2).nan_to_num(0).clamp(0, 1)
        return (strip * 255).round().byte().permute(1, 2, 0).contiguous().numpy()


class BatchImageSaver(BatchImageLogger):
    """Saves the pictures of `BatchImageLogger` as `images/epoch_NNNN/<name>.png`.

    Args:
        directory: Where `images` goes; the run folder unless given.
    """

    def __init__(
        self,
        directory: str | Path | None = None,
        fields: Sequence[str] | None = None,
        samples: int = 4,
        every: int = 1,
        value_range: Sequence[float] = (0.0, 1.0),
    ) -> None:
        super().__init__(fields, samples, every, value_range)
        self._tracker = self._files = LocalTracker(directory)

    def on_training_began(self, ctx: TrainerContext) -> None:
        self._files.directory = self._files.directory or ctx.run_folder

"""A small network that fuses registered frames by regression on their sub-pixel shifts."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from srforge.data import FieldSpec
from srforge.errors import BadValueError, check_whole
from srforge.models.checks import check_images, check_sizes
from srforge.models.frames import median, real_frames
from srforge.models.model import Model
from srforge.models.networks.compact import GatedBlocks
from srforge.models.networks.layers import conv, zeroed
from srforge.ops.masking import plane_sum
from srforge.ops.precision import working_dtype
from srforge.ops.resize import filtered, lanczos_taps, resize

_STATISTICS, _TERMS, _CODE, _LOBES = 6, 9, 16, 3
_STRIP = 96
_LEAST_CONTRAST = 2e-4
_TINY = 1e-9


class FrameFusion(Model):
    """Fuses any number of frames, in any order, by where they are clear and how they were shifted.

    1. Each frame is rated by its brightness, contrast, sharpness and clouds beside the others.
    2. A small encoder weighs each pixel of each frame.
    3. Aliasing goes with the sine and cosine of a frame's shift. At each pixel, a weighted ridge
       regression on these recovers it.
    4. Gated blocks turn the coefficients into detail, which is added to the weighted mean.
    5. The result moves, by about half of its own pixels at most, onto the grid of the best-rated
       frames, since a real target was usually taken together with one of them.

    `lrs` is `[B, C, T, H, W]`. `masks` are non-zero where it is clear, and what is not clear counts
    only where no frame is. Frames whose `alphas` are 0 are padding, and so are wholly clouded ones
    unless all are. `shift_kernels` come from `RegisterFrames`. Before training, the result is the
    bicubic enlargement of a mean of the frames.

    Args:
        scale: The factor of enlargement.
        channels: Channels of each frame and of the output.
        features: The width of the gated blocks.
        blocks: Their number.
        frame_features: The width of the encoder, which runs on every frame.
        training_frames: In training, only this many are fused, drawn by their ratings.
    """

    any_layout = True

    def __init__(
        self,
        scale: int,
        channels: int = 1,
        features: int = 32,
        blocks: int = 4,
        frame_features: int = 16,
        training_frames: int = 10,
    ) -> None:
        super().__init__()
        check_sizes("FrameFusion", scale=scale, channels=channels, features=features, blocks=blocks)
        check_sizes("FrameFusion", frame_features=frame_features)
        check_whole("FrameFusion", "training_frames", training_frames, 1)
        self.scale, self.channels, self.training_frames = scale, channels, training_frames
        self.describe = nn.Sequential(nn.Linear(_STATISTICS, _CODE), nn.SiLU())
        self.rate = zeroed(nn.Linear(_CODE, 1, bias=False))
        self.condition = zeroed(nn.Linear(_CODE + _TERMS, frame_features))
        self.encode = conv(2 * channels + 3, frame_features)
        last = conv(frame_features, 2 + channels, 1, bias=False)
        nn.init.normal_(last.weight, std=0.015)
        self.weigh = nn.Sequential(
            nn.ReLU(inplace=True), conv(frame_features, frame_features, 1), nn.ReLU(True), last
        )
        self.log_ridge = nn.Parameter(torch.tensor([0.01] + [0.3] * (_TERMS - 1)).log())
        self.refine = nn.Sequential(
            conv((3 + _TERMS) * channels + _TERMS, features),
            GatedBlocks(features, blocks),
            zeroed(conv(features, channels * scale**2)),
        )
        self.to(memory_format=torch.channels_last)

    def input_spec(self, parameter: str) -> FieldSpec:
        if parameter == "lrs":
            return FieldSpec(channels=self.channels, frames=True)
        return FieldSpec("mask" if parameter == "masks" else "image", channels=1, frames=True)

    def forward(
        self,
        lrs: Tensor,
        masks: Tensor | None = None,
        shift_kernels: Tensor | None = None,
        alphas: Tensor | None = None,
    ) -> Tensor:
        check_images(self, lrs, self.channels, "BCTHW")
        kind = lrs.device.type
        narrow = torch.autocast(
            kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
        )
        # Half precision suits the convolutions, but not the faint differences between frames.
        with torch.autocast(kind, enabled=False):
            return self._fused(*self._settled(lrs, masks, shift_kernels, alphas), narrow)

    def _settled(
        self, lrs: Tensor, masks: Tensor | None, kernels: Tensor | None, alphas: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """`[B, T, C, H, W]` frames, 1 where they count, and `[B, T, 2]` shifts."""
        batch, _, count, height, width = lrs.shape
        wrong = {
            "masks": masks is not None and masks.shape[2:] != (count, height, width),
            "shift_kernels": kernels is not None and kernels.shape[2:-2] != (count,),
        }
        for name in filter(wrong.get, wrong):
            raise BadValueError(
                f"The {name} of FrameFusion must be a stack of {count}, one for each frame, and "
                f"masks must be {width}×{height} as the frames are."
            ).at(self, f"io.inputs.{name}")
        frames = lrs.transpose(1, 2).to(working_dtype(lrs)).contiguous()
        valid = real_frames(self, frames, alphas) & frames.isfinite().all(2, True)
        if masks is not None:
            clear = valid & (masks.transpose(1, 2) != 0).all(2, True)
            # Filling a gap would give a wholly clouded frame a say in how all others are rated.
            useful = clear.flatten(2).any(2)[..., None, None, None]
            valid = clear | (valid & ~clear.any(1, True) & (useful | ~useful.any(1, True)))
        shifts = frames.new_zeros(batch, count, 2) if kernels is None else _centres(kernels[:, 0])
        return torch.where(valid, frames, 0), valid.to(frames), shifts.to(frames)

    def _fused(
        self, frames: Tensor, clear: Tensor, shifts: Tensor, narrow: torch.autocast
    ) -> Tensor:
        mean, changes, levels = _mean_and_changes(frames, clear)
        detail = mean - _blur(mean, 4)
        contrast = 2 * _blur(detail.abs(), 8) + _LEAST_CONTRAST
        codes = self.describe(_statistics(mean, changes, levels, clear))
        ratings = 2 * self.rate(codes)[..., 0] + (clear.mean((2, 3, 4)) + _TINY**2).log()
        if self.training and self.training_frames < frames.shape[1]:
            luck = -torch.empty_like(ratings).exponential_().log()
            kept = (ratings + luck).topk(self.training_frames).indices
            rows = torch.arange(len(kept), device=kept.device)[:, None]
            changes, clear, shifts, levels, codes, ratings = (
                each[rows, kept] for each in (changes, clear, shifts, levels, codes, ratings)
            )
        ratings, detail = ratings.log_softmax(1)[..., None, None, None], detail / contrast
        angles = 2 * math.pi * shifts
        waves = torch.stack([torch.ones_like(angles), angles.sin(), angles.cos() - 0.5], 3)
        terms = (waves[:, :, 0, :, None] * waves[:, :, 1, None]).flatten(2)

        fine = changes / contrast
        fine = (fine - _blur(fine, 4) / _blur(clear, 4).clamp(min=_TINY)) * clear
        fine = fine * (1 + fine.square() / 9).rsqrt()  # An unmasked cloud must not dominate.
        unrest = (_blur(fine.square().mean(2, True), 3) + 1e-3).log() / 2 + 1.5
        inputs = fine, detail, clear - 1, unrest, contrast.mean(2, True).log() / 2 + 2.75
        with narrow:
            states = self.encode(_stacked(inputs))
            states += self.condition(torch.cat([codes, terms], 2)).flatten(0, 1)[..., None, None]
            weighed = self.weigh(states)
        weighed = weighed.unflatten(0, fine.shape[:2]).to(fine).contiguous()
        share, trust, corrections = weighed.split([1, 1, self.channels], 2)
        share = (2 * share + (ratings + 1000 * (clear - 1))).softmax(1)
        trust = (2 * trust).clamp(-8, 8).exp() * clear
        fit, support = _regression(fine + corrections, trust, terms, self.log_ridge.exp())

        aliasing = (_over_frames(terms, share) * fit).sum(1, True)
        fused = detail / 4, (fine * share).sum(1, True) / 2, aliasing / 2
        with narrow:
            sharp = self.refine(_stacked([*fused, fit.flatten(1, 2)[:, None], support.log() / 12]))
        sharp = sharp.unflatten(1, (self.channels, -1)) * contrast[:, 0, :, None]
        base = mean[:, 0] + (changes * share).sum(1) + (levels * ratings.exp()).sum(1)
        sharp = functional.pixel_shuffle(sharp.flatten(1, 2), self.scale) + resize(base, self.scale)
        return _onto_grid(sharp, self.scale * shifts, ratings.exp()[..., 0, 0])


def _centres(kernels: Tensor) -> Tensor:
    """`[..., 2]`: the centre of mass of each kernel, in rows and columns from its middle."""
    moments = []
    for masses in kernels.sum(-1), kernels.sum(-2):
        places = torch.arange(masses.shape[-1], device=masses.device).to(masses)
        moments.append((masses * (places - places.mean())).sum(-1, True))
    return torch.cat(moments, -1) / plane_sum(kernels)[..., 0].clamp(min=_TINY)


def _blur(pictures: Tensor, radius: int) -> Tensor:
    """By a triangle. Products with banded matrices are far faster than convolving thin planes."""
    for _ in range(2):
        rows, side = pictures.mT, pictures.shape[-2]
        if torch.compiler.is_compiling() or side <= 2 * _STRIP:
            pictures = rows @ _triangles(rows, radius)
            continue
        strips = []  # One matrix for a whole side would cost its cube.
        for start in range(0, side, _STRIP):
            before = min(start, radius)
            near = rows[..., start - before : start + _STRIP + radius]
            strips.append(near @ _triangles(near, radius)[:, before : before + _STRIP])
        pictures = torch.cat(strips, -1)
    return pictures


def _triangles(rows: Tensor, radius: int) -> Tensor:
    places = torch.arange(rows.shape[-1], device=rows.device, dtype=rows.dtype)
    taps = (radius + 1 - (places[:, None] - places).abs()).relu()
    return taps / taps.sum(0)


def _stacked(parts: Sequence[Tensor]) -> Tensor:
    """Stacks of one frame or of all, as one batch of frames with all their channels last."""
    count = parts[0].shape[1]
    whole = torch.cat([part.expand(-1, count, -1, -1, -1) for part in parts], 2)
    return whole.flatten(0, 1).contiguous(memory_format=torch.channels_last)


def _mean_and_changes(frames: Tensor, clear: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Frames as `mean + changes + levels`, with one level for each frame and channel."""
    shares, area = clear / clear.sum(1, True).clamp(min=1), plane_sum(clear).clamp(min=1)
    levels = plane_sum(frames) / area
    # Frames are clear over different ground, so levels are taken again beside the mean.
    levels = levels - plane_sum(((frames - levels) * shares).sum(1, True) * clear) / area
    mean = ((frames := frames - levels) * shares).sum(1, True)
    return mean, (frames - mean) * clear, levels


def _statistics(mean: Tensor, changes: Tensor, levels: Tensor, clear: Tensor) -> Tensor:
    """`[B, T, 6]`: how each frame differs from the median frame, and how much of it is clouded."""
    away = clear * _blur(clear, 3) ** 8  # From clouds.
    shares = away / away.sum(1, True).clamp(min=_TINY)

    def strength(band: Tensor) -> Tensor:
        band = band.abs()
        usual = (band * shares).sum(1, True)
        return ((plane_sum(band * away) + _TINY) / (plane_sum(usual * away) + _TINY)).log()

    frames, used = mean + changes, plane_sum(clear) > 0
    smooth, slow_changes = _blur(frames, 1), _blur(changes, 3)
    coarse, fine = strength(smooth - slow_changes - _blur(mean, 3)), frames - smooth
    unit = median(levels, used).abs() + mean.abs().mean((3, 4), True) + _TINY
    sharpness = strength(fine - _blur(fine, 1)) - coarse
    measures = [5 * levels / unit, 2.5 * coarse, 5 * sharpness]
    measures += [strength(changes), strength(changes - slow_changes)]
    found = 2 * torch.cat([each.mean(2, True) for each in measures], 2)
    clouds = (1.001 - clear.mean((3, 4), True)).log() + 5
    return torch.cat([2 * (found - median(found, used)).asinh(), clouds], 2).flatten(2)


def _over_frames(factors: Tensor, pictures: Tensor) -> Tensor:
    """`[B, K, ...]`: sums of `[B, T, ...]` pictures with each column of `[B, T, K]` factors."""
    return (factors.mT @ pictures.flatten(2)).unflatten(2, pictures.shape[2:])


def _regression(
    values: Tensor, weights: Tensor, terms: Tensor, ridge: Tensor
) -> tuple[Tensor, Tensor]:
    """Each pixel's coefficients for the terms, `[B, K, C, H, W]`, and how much supports each."""
    identity = torch.eye(_TERMS, device=terms.device, dtype=terms.dtype)[..., None, None]
    normal = _over_frames((terms[..., None] * terms[:, :, None]).flatten(2), weights)
    normal = normal[:, :, 0].unflatten(1, (_TERMS, _TERMS)) + identity * ridge[:, None, None]
    system = torch.cat([normal, _over_frames(terms, weights * values)], 2)
    # Gauss-Jordan elimination on whole pictures, where a solver would go pixel by pixel.
    for k in range(_TERMS):
        column, rest = system.split([1, system.shape[2] - 1], 2)
        row = rest[:, k, None] / column[:, k, None]
        system = torch.addcmul(rest, identity[k, :, None] - column, row)
    support = _over_frames(terms.square(), weights).transpose(1, 2) + ridge[:, None, None]
    return system, support


def _onto_grid(image: Tensor, shifts: Tensor, chances: Tensor) -> Tensor:
    """The mean of the image as each frame would place it, whole pixels apart."""
    angles = 2 * math.pi * shifts
    usual = torch.atan2(*((chances * part).sum(1, True) for part in (angles.sin(), angles.cos())))
    shifts = shifts - (shifts - usual.detach() / (2 * math.pi)).round()
    return filtered(image, (lanczos_taps(-shifts, _LOBES) * chances[..., None]).sum(1))

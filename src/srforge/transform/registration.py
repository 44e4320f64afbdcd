"""Find how far the frames of a stack lie apart, to a fraction of a pixel."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor, fft

# The band that is compared, as two blurs. Finer detail is aliased, and coarser is haze and light.
_FINE, _COARSE = 1.0, 1.6
_PADDING = 8
_STEPS, _SETTLED = 12, 0.005
# The clearest frame may be under a cloud that no mask shows, so the best of a few is taken.
_CANDIDATES = 3
_LEAST, _SURE = 0.1, 0.3  # Correlations.
_TINY = 1e-12


def find_shifts(frames: Tensor, clear: Tensor, max_shift: int = 8) -> Tensor:
    """`[T, 2]`: the rows and columns by which each frame's content lies beyond their median.

    Cross-correlation finds whole pixels, and Gauss-Newton steps the rest. Both compare band-passed
    images over clear pixels, with a gain for each band. A frame that matches none gets NaN.

    Args:
        frames: `[T, C, H, W]`.
        clear: Boolean, `[T, C, H, W]` or `[T, 1, H, W]`.
    """
    height, width = frames.shape[-2:]
    if min(height, width) < 3:
        return torch.full((len(frames), 2), math.nan, device=frames.device)
    margin = max(_PADDING, max_shift)  # Keeps the transforms from wrapping around.
    size = [-(-(side + margin) // 16) * 16 for side in (height, width)]
    down = 2 * math.pi * fft.fftfreq(size[0], device=frames.device)[:, None]
    across = 2 * math.pi * fft.rfftfreq(size[1], device=frames.device)
    detail, trust = _band_passed(frames, clear, size, down**2 + across**2)
    spectra = fft.rfft2(detail, size)
    # Bounded values keep a bright cloud that no mask shows from deciding the peak.
    bounded = detail.tanh() * trust
    clearest = trust.sum((1, 2, 3)).argsort(descending=True, stable=True)[:_CANDIDATES]
    trials = _peaks(bounded, bounded[clearest], size, max_shift)
    likeness, shifts = max(trials, key=lambda trial: trial[0].sum())
    if (unsure := likeness < _SURE).any() and not unsure.all():
        # These may share more clear ground with the other frames than with the clearest.
        mosaic = moved(bounded[~unsure], shifts[~unsure]).sum(0, True).tanh()
        likeness[unsure], shifts[unsure] = next(_peaks(bounded[unsure], mosaic, size, max_shift))
    found = likeness > _LEAST
    start, trust = shifts.clone(), moved(trust, shifts) * found.view(-1, 1, 1, 1)
    shared, gains = trust * (trust.sum(0) > 1), torch.ones_like(trust[..., :1, :1])
    for _ in range(_STEPS):
        rows, columns = (1j * shifts)[:, :, None, None, None].unbind(1)
        aligned = fft.irfft2(spectra * ((rows * down).exp() * (columns * across).exp()), size)
        aligned, weights = aligned[..., :height, :width], trust * gains
        template = (aligned * weights).sum(0) / (weights * gains).sum(0).clamp(min=_TINY)
        weights = shared * template
        gains = (_total(weights * aligned) / _total(weights * template).clamp(min=_TINY)).relu()
        step = _step(aligned, template, gains, shared)
        shifts = (shifts + step.clamp(-0.75, 0.75)).clamp(start - 1.5, start + 1.5)
        if step.abs().max() < _SETTLED:
            break
    shifts[~found] = math.nan
    return shifts - shifts.nanmedian(0).values


def moved(frames: Tensor, shifts: Tensor, repeat_edges: bool = False) -> Tensor:
    """`[T, C, H, W]` frames, each moved back by its whole shift. Zeros come in, or the edge."""
    results = []
    for frame, shift in zip(frames, shifts.long().tolist(), strict=True):
        for axis, by in zip((-2, -1), shift, strict=True):
            if by:
                wanted = torch.arange(frame.shape[axis], device=frame.device) + by
                taken = wanted.clamp(0, frame.shape[axis] - 1)
                frame = frame.index_select(axis, taken)
                if not repeat_edges:
                    frame = frame * (taken == wanted).view(-1, *[1] * (-1 - axis))
        results.append(frame)
    return torch.stack(results)


def _total(pictures: Tensor) -> Tensor:
    return pictures.sum((-2, -1), keepdim=True)


def _band_passed(
    frames: Tensor, clear: Tensor, size: list[int], frequencies: Tensor
) -> tuple[Tensor, Tensor]:
    """The detail of each band at a typical size of 1, and 1 where no cloud or edge is near."""
    height, width = frames.shape[-2:]
    weights = clear.float()
    values = torch.where(clear, frames.float(), 0)
    level = _total(values) / _total(weights).clamp(min=1)
    spectra = fft.rfft2((values - level) * weights, size), fft.rfft2(weights, size)
    blurs = []
    for sigma in _COARSE, _FINE:
        gain = torch.exp(-0.5 * sigma**2 * frequencies)
        total, share = (fft.irfft2(each * gain, size)[..., :height, :width] for each in spectra)
        blurs.append(total / share.clamp(min=0.01))
    # It fades out before a gap, where an edge would ring once it is shifted.
    detail, trust = (blurs[1] - blurs[0]) * (4 * share - 2.8).clamp(0, 1), (share > 0.98).float()
    typical = _total(detail.abs() * trust) / _total(trust).clamp(min=1)
    varies = typical > 1e-6 * level.abs()
    return detail * varies / typical.clamp(min=_TINY), trust * varies


def _peaks(
    frames: Tensor, references: Tensor, size: list[int], max_shift: int
) -> Iterator[tuple[Tensor, Tensor]]:
    """For each reference, the best correlation of each frame with it, and at which whole shift."""
    lags = torch.arange(-max_shift, max_shift + 1, device=frames.device)
    spectra, norms = fft.rfft2(frames, size), frames.flatten(1).norm(dim=1)
    for reference in references:
        products = (spectra * fft.rfft2(reference, size).conj()).sum(1)
        peak, best = fft.irfft2(products, size)[:, lags][:, :, lags].flatten(1).max(1)
        shifts = torch.stack([lags[best // len(lags)], lags[best % len(lags)]], 1)
        yield peak / (norms * reference.norm()).clamp(min=_TINY), shifts.float()


def _step(aligned: Tensor, template: Tensor, gain: Tensor, weight: Tensor) -> Tensor:
    """Solves `aligned = gain × (template − step · gradient)`, with little weight on outliers."""
    slopes = torch.stack(torch.gradient(template, dim=(-2, -1))).flatten(1)
    error = gain * template - aligned
    typical = _total(error.abs() * weight) / _total(weight).clamp(min=1)
    weight = weight * gain / (1 + (error / (2 * typical + 1e-3)).square())
    products = (slopes[:, None] * slopes).flatten(0, 1)
    normal = ((weight * gain).flatten(1) @ products.T).view(-1, 2, 2)
    damping = 1e-3 * torch.eye(2, device=normal.device)
    return torch.linalg.solve(normal + damping, (weight * error).flatten(1) @ slopes.T)

"""Find how far the frames of a stack, `[T, C, H, W]`, lie apart, to a fraction of a pixel."""

import math

import torch
from torch import Tensor, fft
from torch.nn import functional

from srforge.ops.masking import plane_sum
from srforge.ops.resize import lanczos_taps

LOBES = 4
# The band that is compared, as two blurs. Finer detail is aliased, and coarser is haze and light.
_FINE, _COARSE = 1.0, 1.6
_STEPS, _SETTLED = 30, 0.002
_CANDIDATES, _PLENTY = 3, 10_000
_LEAST, _SURE = 0.1, 0.3  # Correlations.
_TINY = 1e-12


def find_shifts(frames: Tensor, clear: Tensor, max_shift: int = 16) -> Tensor:
    """`[T, 2]`: the rows and columns by which each frame's content lies beyond their median.

    Cross-correlation finds whole pixels, and Gauss-Newton steps the rest. Both compare band-passed
    images where they are `clear`, with a gain for each band. A frame that matches none gets NaN.
    """
    if min(frames.shape[-2:]) < 3:
        return torch.full((len(frames), 2), math.nan, device=frames.device)
    with torch.autocast(frames.device.type, enabled=False):
        detail, trust = _band_passed(frames.float(), clear.expand_as(frames))
        # Bounded values keep a bright cloud that no mask shows from deciding the peak.
        likeness, whole = _whole_shifts(detail.clamp(-1, 1).mul_(trust), trust, max_shift)
        found = likeness > _LEAST
        trust = moved(trust, whole) * found.view(-1, 1, 1, 1)
        shifts = whole + _fractions(moved(detail, whole), trust)
    shifts[~found] = math.nan
    return shifts - shifts.nanmedian(0).values


def moved(frames: Tensor, shifts: Tensor, edges: str = "constant") -> Tensor:
    """Each frame moved back by its whole shift. Zeros come in, or with `replicate` its edge."""
    result, (height, width) = frames.clone(), frames.shape[-2:]
    for index, (down, across) in enumerate(shifts.long().tolist()):
        if reach := max(abs(down), abs(across)):
            padded = functional.pad(frames[index], [reach] * 4, mode=edges)
            result[index] = padded.narrow(1, reach + down, height).narrow(2, reach + across, width)
    return result


def blurred(values: Tensor, weights: Tensor, sigma: float = _FINE) -> tuple[Tensor, Tensor]:
    """The Gaussian mean of values that are 0 where their weights are, and that of the weights."""
    taps = torch.arange(-LOBES, LOBES + 1, device=values.device).div(sigma).square().div(-2)
    taps = taps.softmax(0).expand(len(values), 2, -1)
    share = _convolved(weights, taps)
    return _convolved(values, taps).div_(share.clamp(min=_TINY)), share


def _convolved(frames: Tensor, taps: Tensor, stride: int = 1) -> Tensor:
    """Each frame through its `[2, K]` taps. With frames as the last axis, this is vectorised."""
    down, across = taps.to(frames).repeat_interleave(frames.shape[1], 0).unbind(1)
    planes = frames.flatten(0, 1)[None].contiguous(memory_format=torch.channels_last)
    planes = functional.conv2d(
        planes, down[:, None, :, None], None, (stride, 1), (LOBES, 0), 1, len(down)
    )
    planes = functional.conv2d(
        planes, across[:, None, None], None, (1, stride), (0, LOBES), 1, len(down)
    )
    return planes[0].unflatten(0, frames.shape[:2])


def _band_passed(frames: Tensor, clear: Tensor) -> tuple[Tensor, Tensor]:
    """The detail of each band at a typical size of 1, and 1 where no cloud or edge is near."""
    weights = clear.float()
    values = frames.nan_to_num(0, 0, 0) * weights
    level = plane_sum(values) / plane_sum(weights).clamp(min=1)
    values.addcmul_(level, weights, value=-1)
    detail, share = blurred(values, weights)
    detail -= blurred(values, weights, _COARSE)[0]
    # It fades out before a gap, where an edge would ring once it is shifted.
    detail = detail.mul_(share.mul(4).sub_(2.8).clamp_(0, 1)).contiguous()
    trust = share.add_(0.02).floor_().contiguous()
    typical = plane_sum(detail.abs().mul_(trust)) / plane_sum(trust).clamp(min=1)
    varies = typical > 1e-6 * level.abs()
    return detail.mul_(varies / typical.clamp(min=_TINY)), trust.mul_(varies.float())


def _whole_shifts(frames: Tensor, trust: Tensor, max_shift: int) -> tuple[Tensor, Tensor]:
    """How well each frame correlates with a clear one, and at which whole shift."""
    size = frames.shape[-2:]
    reaches = (min(max_shift, (side - 1) // 2) for side in size)
    rows, columns = (torch.arange(-reach, reach + 1, device=frames.device) for reach in reaches)
    spectra, norms = fft.rfft2(frames), frames.flatten(1).norm(dim=1)

    def peaks(reference: Tensor, of: Tensor | slice = slice(None)) -> tuple[Tensor, Tensor]:
        scores = fft.irfft2((spectra[of] * fft.rfft2(reference).conj()).sum(1), size)
        peak, best = scores[:, rows[:, None], columns].flatten(1).max(1)
        shifts = torch.cartesian_prod(rows, columns)[best].float()
        return peak / (norms[of] * reference.norm()).clamp(min=_TINY), shifts

    trials = []
    # The clearest frame may be under a cloud that no mask shows.
    for index in trust.sum((1, 2, 3)).argsort(descending=True, stable=True)[:_CANDIDATES]:
        trials.append(peaks(frames[index]))
        if trials[-1][0].median() > _SURE:
            break
    likeness, shifts = max(trials, key=lambda trial: trial[0].sum())
    if (unsure := likeness < _SURE).any() and not unsure.all():
        # These may share more clear ground with the other frames than with the clearest.
        mosaic = moved(frames[~unsure], shifts[~unsure]).sum(0).tanh()
        likeness[unsure], shifts[unsure] = peaks(mosaic, unsure)
    return likeness, shifts


def _fractions(detail: Tensor, trust: Tensor) -> Tensor:
    """Solves `frame = gain × (mean − step · gradient)` in turns, with little weight on outliers."""
    cover = trust.sum(0)
    gradient = torch.gradient((detail * trust).sum(0) / cover.clamp(min=1), dim=(1, 2))
    # Where pixels are plenty, every second row and column holds enough of this band.
    stride = 2 if cover[0].numel() > _PLENTY else 1
    slopes = torch.stack(gradient)[..., ::stride, ::stride].flatten(1)
    trust, products = (
        trust[..., ::stride, ::stride].contiguous(),
        (slopes[:, None] * slopes).flatten(0, 1),
    )
    shared, gains = trust * (cover[:, ::stride, ::stride] > 1), torch.ones_like(trust[..., :1, :1])
    shifts, area = detail.new_zeros(len(detail), 2), plane_sum(shared).clamp(min=1)
    detail = detail.permute(2, 3, 0, 1).contiguous().permute(2, 3, 0, 1)
    inliers = torch.ones_like(trust)
    for _ in range(_STEPS):
        aligned = _convolved(detail, lanczos_taps(shifts, LOBES), stride).contiguous()
        weights = trust * gains * inliers
        mean = (aligned * weights).sum(0) / (weights * gains).sum(0).clamp(min=_TINY)
        weights = shared * mean * inliers
        gains = (plane_sum(weights * aligned) / plane_sum(weights * mean).clamp(min=_TINY)).relu()
        error = gains * mean - aligned
        typical = 2 * plane_sum(error.abs() * shared) / area + 1e-3
        inliers = 1 / (1 + (error / typical).square())
        weights = shared * gains * inliers
        normal = ((weights * gains).flatten(1) @ products.T).view(-1, 2, 2)
        normal += 1e-3 * torch.eye(2, device=normal.device)
        step = torch.linalg.solve(normal, (weights * error).flatten(1) @ slopes.T)
        shifts = (shifts + step.clamp(-0.75, 0.75)).clamp(-1.5, 1.5)
        if step.abs().max() < _SETTLED:
            break
    return shifts

"""Every built-in metric, and a user's metric of each kind, with inputs that suit it."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from srforge import metrics as m
from srforge.ops.precision import divide_or_zero

BATCH = 3


class Cubic(m.Metric):
    best_min = True

    def pointwise(self, x, y):
        return (x - y).abs() ** 3


class RootError(m.Metric):
    best_min = True

    def calculate_score(self, x, y, y_mask=None):
        return (self.reduce((x - y).square(), y_mask) + 1e-6).sqrt()


class PooledRoot(m.Metric):
    best_min, differentiable = True, False

    def pointwise(self, x, y):
        return (x - y).square()

    def finalize(self, raw):
        return divide_or_zero(raw["sum"].sum(), raw["count"].sum()).sqrt()


class Worst(m.Metric):
    best_min, differentiable = True, False
    reductions = "max"

    def calculate_score(self, x, y, y_mask=None):
        return {"worst": self.reduce((x - y).abs(), y_mask)}

    def finalize(self, raw):
        return raw["worst"]


class RelativeError(m.Metric):
    best_min = True
    aggregations = ("macro", "micro")
    reductions = "sum"

    def calculate_score(self, x, y, y_mask=None):
        sums = {"error": (x - y).abs(), "size": y.abs()}
        parts = {name: m.sum_and_count(each, y_mask)["sum"] for name, each in sums.items()}
        return parts if self.aggregate == "micro" else self.finalize(parts)

    def finalize(self, raw):
        return divide_or_zero(raw["error"], raw["size"])


class LogError(m.Metric):
    best_min = True

    def pointwise(self, x, y):
        return (x - y).square()

    def calculate_score(self, x, y, y_mask=None):
        return self.reduce(self.pointwise(x, y), y_mask).log1p()


class ChannelSum(m.Metric):
    best_min = True

    def pointwise(self, x: Tensor | dict[str, Tensor], y: Tensor | dict[str, Tensor]):
        x, y = (torch.cat(list(v.values()), 1) if isinstance(v, dict) else v for v in (x, y))
        return (x - y).sum(1, keepdim=True).square()


class Specificity(m.ConfusionRatio):
    def ratio(self, c):
        return self.share(c.tn, c.fp)


class Disagreements(m.ConfusionCount):
    best_min = True

    def indicator(self, x, y):
        return self.predicted(x) != self.actual(y)


class StrictF1(m.F1Score):
    def actual(self, y):
        return y > 0.9


def images(shape):
    y = torch.rand(shape) * 0.6 + 0.2
    return {"x": y + (torch.rand(shape) - 0.5) * 0.3, "y": y}


def _yes_no(shape):
    return {"x": torch.rand(shape) * 0.9 + 0.05, "y": (torch.rand(shape) > 0.5).float()}


def _logits(shape):
    return _yes_no(shape) | {"x": torch.randn(shape)}


def _indices(shape):
    return {
        "x": torch.randn(shape).softmax(1),
        "y": torch.randint(shape[1], (shape[0], *shape[2:])),
    }


def _distributions(shape):
    return {"x": torch.randn(shape), "y": torch.randn(shape).softmax(1)}


def _with_log_var(make):
    return lambda shape: make(shape) | {"log_var": torch.randn(shape[0], 1, *shape[2:])}


def _with_average(shape):
    return (drawn := images(shape)) | {"x_ema": drawn["y"] + (torch.rand(shape) - 0.5) * 0.3}


def _discriminated(shape):
    return {"real_score": torch.randn(shape), "fake_score": torch.randn(shape)}


@dataclass
class Case:
    """A metric under contract. The flags name what its definition exempts it from."""

    kind: type
    options: Callable[[Callable], dict] = lambda _: {}
    data: Callable[[tuple], dict] = images
    shape: tuple = (3, 6, 7)
    label: str = ""
    couples_samples: bool = False
    counts: bool = False
    """The value depends on the sum of the mask, being a count or smoothed by one."""
    moves_mask: bool = False
    unit_range: bool = False
    """Stored integers stand for values from 0 to 1."""
    detaches: bool = False
    """Part of it is defined to pass no gradient."""

    def __str__(self):
        return self.kind.__name__ + self.label

    def inputs(self, metric, device="cpu"):
        drawn = self.data((BATCH, *self.shape))
        return {n: v.to(device) for n, v in drawn.items() if n in metric.binding.parameters.names}

    def mask(self, device="cpu"):
        """Samples that hide different parts of a corner."""
        mask = torch.ones(BATCH, 1, *self.shape[1:], dtype=torch.bool, device=device)
        for sample in range(BATCH):
            mask[sample, :, : sample + 1, :2] = False
        return mask


def _given(**options):
    return lambda _: options


def _around(base, base_options=None, **options):
    return lambda _: {"base_metric": base(**base_options or {}), **options}


def _alex(backbone):
    return {"weights": backbone("alexnet")}


def _vgg(backbone):
    return {"weights": backbone("vgg19"), "layers": {"relu1_2": 1, "conv2_1": 0.5}}


def _vgg16(backbone):
    return {"weights": backbone("vgg16")}


class SquaredMap(torch.nn.Module):
    def forward(self, prediction, truth):
        return (prediction - truth).square()


_WINDOWED, _ONE_CHANNEL = (3, 16, 17), (1, 12, 13)
_RATIOS = (m.Precision, m.Recall, m.F1Score, m.IoU, m.TverskyIndex, m.MCC, m.Accuracy, m.Kappa)
_COUNTS = (m.TruePositives, m.FalsePositives, m.FalseNegatives, m.TrueNegatives)
_SHIFTED = {"shape": _WINDOWED, "moves_mask": True}

BUILT_IN = [
    *(Case(kind) for kind in (m.L1, m.MSE, m.Charbonnier, m.MGE, m.TotalVariation, m.SAM, m.ERGAS)),
    Case(m.MGE, _given(per_channel=False, square_diff=False), label="-grey"),
    Case(m.TotalVariation, _given(anisotropic=True), label="-anisotropic"),
    Case(m.PSNR, unit_range=True),
    Case(m.PSNR, _given(luma="bt601", crop_border=1), label="-luma", unit_range=True),
    Case(m.SSIM, shape=_WINDOWED, unit_range=True),
    Case(m.MSSSIM, shape=(1, 177, 179), unit_range=True),
    Case(m.LPIPS, _alex, shape=(3, 33, 35), unit_range=True),
    Case(m.VGGFeatureLoss, _vgg, unit_range=True),
    Case(m.DISTS, _vgg16, unit_range=True),
    Case(m.FFTLoss),
    Case(m.FocalFrequencyLoss, detaches=True),
    Case(m.LDL, _given(window_size=3)),
    Case(m.LDL, _given(window_size=3), _with_average, label="-averaged"),
    Case(m.LossAdapter, _given(inner=torch.nn.SmoothL1Loss(beta=0.1))),
    Case(m.LossAdapter, _given(inner=SquaredMap()), label="-own"),
    Case(m.TBE, shape=_ONE_CHANNEL),
    Case(m.Regularizer, _given(penalty="entropy")),
    *(Case(kind, data=_yes_no, counts=True) for kind in _COUNTS),
    *(Case(kind, data=_yes_no) for kind in (*_RATIOS, m.BinaryCrossEntropy)),
    *(Case(kind, data=_yes_no, counts=True) for kind in (m.DiceLoss, m.JaccardLoss, m.TverskyLoss)),
    Case(m.MCC, _given(soft=True), _yes_no, label="-soft"),
    Case(m.IoU, _given(from_logits=True, threshold=0.6), _logits, label="-logits"),
    Case(m.DiceLoss, _given(from_logits=True, smooth=0), _logits, label="-logits"),
    Case(m.BinaryCrossEntropy, _given(from_logits=True), _logits, label="-logits"),
    Case(m.CrossEntropy, _given(class_weights=[1, 2, 3]), _indices),
    Case(m.CrossEntropy, _given(from_logits=True), _indices, label="-logits"),
    Case(m.CrossEntropy, _given(from_logits=True), _distributions, label="-soft"),
    Case(m.CrossEntropy, _given(ignore=3), _indices, label="-ignoring"),
    *(Case(kind, _given(classes=3), _indices, label="-classes") for kind in (m.IoU, m.Accuracy)),
    Case(m.DiceLoss, _given(classes=3, smooth=0), _indices, label="-classes"),
    Case(m.DiceLoss, _given(classes=3, from_logits=True), _indices, label="-softmax", counts=True),
    *(Case(kind, data=_with_log_var(images)) for kind in (m.Coverage, m.AUSE)),
    Case(m.GANDiscriminatorLoss, data=_discriminated),
    Case(m.GANGeneratorLoss, data=_discriminated),
    Case(m.RaGANDiscriminatorLoss, data=_discriminated, couples_samples=True),
    Case(m.RaGANGeneratorLoss, data=_discriminated, couples_samples=True),
    Case(m.UncertaintyLoss, _around(m.MSE, family="gauss"), _with_log_var(images)),
    Case(m.UncertaintyLoss, _around(m.SAM), _with_log_var(images), label="-SAM"),
    Case(m.UncertaintyLoss, _around(m.CrossEntropy), _with_log_var(_indices), label="-classes"),
    Case(m.CorrectedLoss, _around(m.L1, border=1), label="-L1", **_SHIFTED),
    Case(m.CorrectedLoss, _around(m.PSNR, border=2), label="-PSNR", unit_range=True, **_SHIFTED),
    Case(m.CorrectedLoss, _around(m.SSIM, border=1), label="-SSIM", unit_range=True, **_SHIFTED),
    Case(m.CorrectedLoss, _around(m.SAM, border=1), label="-SAM", **_SHIFTED),
]
USER_WRITTEN = [
    *(Case(kind) for kind in (Cubic, RootError, PooledRoot, Worst, RelativeError, LogError)),
    Case(ChannelSum),
    Case(Specificity, _given(soft=True, smooth=0), _yes_no),
    Case(Disagreements, data=_yes_no, counts=True),
    Case(StrictF1, data=_yes_no),
    Case(m.CorrectedLoss, _around(Cubic, border=1), label="-Cubic", **_SHIFTED),
]


def _torchmetrics(_):
    import torchmetrics

    return {"inner": torchmetrics.MeanSquaredError()}


def _pyiqa(_):
    import pytest

    return {"inner": pytest.importorskip("pyiqa").create_metric("psnr", as_loss=True, device="cpu")}


ADAPTED = [
    Case(m.TorchMetricAdapter, _torchmetrics),
    Case(m.PyIQAAdapter, _pyiqa, unit_range=True),
]
CASES = BUILT_IN + USER_WRITTEN + ADAPTED

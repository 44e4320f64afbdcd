"""The work that `benchmarks.metrics` times: our metrics, and the same numbers from others."""

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from unittest import mock

import frame_analytics as fa
import pytorch_msssim
import torch
import torch.nn.functional as F
import torchmetrics
from torchmetrics.functional import image as tm

from srforge import metrics as m


@dataclass
class Case:
    """Functions without arguments, each returning the same tuple of tensors."""

    work: str
    shape: tuple[int, ...]
    ours: Callable
    peers: dict[str, Callable]
    masked: Callable | None
    image_bytes: int
    tolerance: float


@dataclass
class Sizes:
    device: str
    patches: tuple[int, ...]
    odd: tuple[int, ...]
    photos: tuple[int, ...]
    scenes: tuple[int, ...]

    @classmethod
    def on(cls, device, quick):
        if quick:
            return cls(device, *[(2, 3, 176, 176)] * 3, (2, 1, 24, 24))
        many = 4 if device == "cuda" else 1
        photos, scenes = (2 * many, 3, 1080, 1920), (8 * many, 1, 384, 384)
        return cls(device, (16, 3, 192, 192), (3 * many, 3, 509, 767), photos, scenes)

    def images(self, shape):
        """A prediction, a target and a mask with a fifth of its area in clouds."""
        y = torch.rand(shape, device=self.device)
        clouds = torch.rand(shape[0], 1, *(-(-side // 24) for side in shape[2:]), device=y.device)
        mask = F.interpolate(clouds, shape[2:]) > 0.2
        return (y + 0.1 * torch.randn_like(y)).clamp(0, 1), y, mask


def compare(work, metric, peers, x, y, mask=None, *, backward=False, always_mask=None, tol=2e-3):
    """A case from a metric and peers that are functions of `x` and `y`.

    Forward, each gives its own form of the scores. With `backward`, it is their mean's gradient.
    """
    first = next(iter(x.values())) if isinstance(x, dict) else x
    if backward:
        x = x.detach().requires_grad_()

    def timed(function):
        if backward:
            return lambda: torch.autograd.grad(function(x, y), x)
        return lambda: (function(x, y),)

    def ours(mask):
        def score(x, y):
            scores = metric(x=x, y=y, y_mask=mask)
            if backward:
                return scores.total_weighted().mean()
            entry = scores[metric.name]
            return entry.raw_batch() if entry.aggregate == "macro" else entry.final_value()

        return timed(score)

    return Case(
        f"{work}, with backward" if backward else work,
        tuple(first.shape),
        ours(always_mask),
        {name: timed(peer) for name, peer in peers.items()},
        None if mask is None else ours(mask),
        first.numel() * 4,
        tol,
    )


def each(backward):
    """Peers give a score per image forward, and their own mean for a gradient."""
    return "mean" if backward else "none"


def negated(peers):
    return {name: lambda x, y, peer=peer: -peer(x, y) for name, peer in peers.items()}


def ssim(sizes):
    for shape, backward in itertools.product([sizes.patches, sizes.odd, sizes.photos], [0, 1]):
        r = each(backward)
        peers = {"frame-analytics": lambda x, y, r=r: fa.ssim(x, y, data_range=1.0, reduction=r)}
        if shape != sizes.photos or sizes.device == "cuda":
            peers["pytorch-msssim"] = lambda x, y, b=backward: pytorch_msssim.ssim(x, y, 1.0, b)
            peers["torchmetrics"] = lambda x, y, b=backward: inner_torchmetrics_ssim(x, y, b)
        peers = negated(peers) if backward else peers
        yield compare("SSIM", m.SSIM(), peers, *sizes.images(shape), backward=backward)


def inner_torchmetrics_ssim(x, y, mean):
    """torchmetrics pads the image, so its map is cropped to the windows that the others score."""
    _, full = tm.structural_similarity_index_measure(x, y, data_range=1.0, return_full_image=True)
    return full[..., 5:-5, 5:-5].mean(None if mean else (1, 2, 3))


def criterion(sizes):
    def peer(x, y):
        fa.psnr(x.detach(), y, data_range=1.0)
        return fa.l1(x, y) - 0.1 * fa.ssim(x, y, data_range=1.0)

    ours = m.LossCombiner([m.L1(), m.SSIM(weight=0.1), m.PSNR(weight=0)])
    images = sizes.images(sizes.patches)
    yield compare("L1 + SSIM + PSNR", ours, {"frame-analytics": peer}, *images, backward=True)


def errors(sizes):
    for shape in sizes.odd, sizes.photos:
        x, y, mask = sizes.images(shape)
        yield compare("L1", m.L1(), {
            "frame-analytics": lambda x, y: fa.l1(x, y, reduction="none"),
            "PyTorch": lambda x, y: (x - y).abs_().mean((1, 2, 3)),
        }, x, y, mask)  # fmt: skip
        peers = {"frame-analytics": lambda x, y: fa.mse(x, y, reduction="none")}
        yield compare("MSE", m.MSE(), peers, x, y, mask)
        peers = {"frame-analytics": lambda x, y: fa.psnr(x, y, data_range=1.0, reduction="none")}
        yield compare("PSNR", m.PSNR(), peers, x, y, mask)
    peers = {"frame-analytics": fa.l1, "PyTorch": F.l1_loss}
    yield compare("L1", m.L1(), peers, x, y, mask, backward=True)
    count = lambda: 3 * mask.sum((1, 2, 3))  # noqa: E731
    peers = {"PyTorch": lambda x, y: ((x - y).abs() * mask).sum((1, 2, 3)) / count()}
    yield compare("L1, masked", m.L1(), peers, x, y, always_mask=mask)


def formats(sizes):
    x, y, _ = sizes.images(sizes.photos)
    forms = {
        "uint8": lambda t: (t * 255).byte(),
        "float16": lambda t: t.half(),
        "channels-last": lambda t: t.contiguous(memory_format=torch.channels_last),
        "sliced": lambda t: t[..., 4:-4, 3:-4],
    }
    for (form, convert), name in itertools.product(forms.items(), ["SSIM", "PSNR"]):
        function, peak = getattr(fa, name.lower()), 255.0 if form == "uint8" else 1.0
        peer = lambda x, y, f=function, p=peak: f(x, y, data_range=p, reduction="none")  # noqa: E731
        peers = {"frame-analytics": peer}
        yield compare(f"{name}, {form}", getattr(m, name)(), peers, convert(x), convert(y))


def shift_loop(x, y, mask, squared):
    """The usual code for a corrected error: a loop over the 49 shifts."""
    x, (height, width), costs = x[..., 3:-3, 3:-3], x.shape[-2:], []
    for top, left in itertools.product(range(7), repeat=2):
        window = (..., slice(top, height - 6 + top), slice(left, width - 6 + left))
        weight, difference = mask[window], y[window] - x
        count = weight.sum((1, 2, 3), keepdim=True)
        difference = difference - (difference * weight).sum((1, 2, 3), keepdim=True) / count
        error = difference.square() if squared else difference.abs()
        costs.append((error * weight).sum((1, 2, 3)) / count.flatten())
    return torch.stack(costs).amin(0)


def corrected(sizes):
    x, y, mask = sizes.images(sizes.scenes)
    x, weights = x.roll((1, -2), (2, 3)) + 0.05, mask.float()
    for squared, backward in itertools.product([True, False], [False, True]):

        def peer(x, y, squared=squared, backward=backward):
            cost = shift_loop(x, y, weights, squared)
            if not backward:
                return -10 * cost.log10() if squared else cost
            return (10 * cost.log10() if squared else cost).mean()

        work, base = ("cPSNR", m.PSNR()) if squared else ("Corrected L1", m.L1())
        options = {"backward": backward, "always_mask": mask}
        yield compare(
            f"{work}, masked", m.CorrectedLoss(base), {"PyTorch loop": peer}, x, y, **options
        )


def confusion(sizes):
    ours = m.LossCombiner([m.F1Score(), m.IoU(), m.Precision(), m.Recall(), m.MCC()])
    names = "F1Score", "JaccardIndex", "Precision", "Recall", "MatthewsCorrCoef"
    members = [getattr(torchmetrics.classification, f"Binary{name}") for name in names]
    collection = torchmetrics.MetricCollection([each(validate_args=False) for each in members])
    collection.to(sizes.device)
    for samples, _, *area in sizes.patches, sizes.photos:
        x, y, mask = sizes.images((samples, 1, *area))
        y = (y > 0.7).long()

        def peer(x=x, y=y):
            collection.reset()
            collection.update(x, y)
            values = collection.compute()
            return tuple(values[f"Binary{name}"] for name in names)

        def score(mask, x=x, y=y):
            return lambda: tuple(ours(x=x, y=y, y_mask=mask).mean_raw().values())

        work, peers = "F1, IoU, precision, recall, MCC", {"torchmetrics": peer}
        yield Case(work, tuple(x.shape), score(None), peers, score(mask), x.numel() * 4, 1e-5)


def sobel_error(x, y):
    kernel = x.new_tensor([[1.0, 0, -1], [2, 0, -2], [1, 0, -1]])
    kernels = torch.stack([kernel, kernel.T])[:, None].repeat(x.shape[1], 1, 1, 1)

    def edges(image):
        slopes = F.conv2d(F.pad(image, (1,) * 4, "reflect"), kernels, groups=image.shape[1])
        return (slopes[:, ::2].square() + slopes[:, 1::2].square() + 1e-6).sqrt()

    return (edges(x) - edges(y)).square().mean((1, 2, 3))


def others(sizes):
    x, y, _ = sizes.images(sizes.patches)
    differences = x[0, :, 1:].numel() + x[0, :, :, 1:].numel()
    ergas = tm.error_relative_global_dimensionless_synthesis

    def per_image(loss):
        return {"PyTorch": lambda x, y: loss(x, y, reduction="none").flatten(1).mean(1)}

    ms_ssim = {
        "frame-analytics": lambda x, y: fa.ms_ssim(x, y, data_range=1.0, reduction="none"),
        "pytorch-msssim": lambda x, y: pytorch_msssim.ms_ssim(x, y, 1.0, False),
    }
    sam = {"torchmetrics": lambda x, y: tm.spectral_angle_mapper(x, y, "none").mean((1, 2))}
    variation = {"torchmetrics": lambda x, y: tm.total_variation(x, "none") / differences}
    bce, bce_of_logits = m.BinaryCrossEntropy(), m.BinaryCrossEntropy(from_logits=True)
    entropy = m.CrossEntropy(from_logits=True)
    table = [
        ("MS-SSIM", m.MSSSIM(), ms_ssim, x, y),
        ("MGE", m.MGE(), {"PyTorch": sobel_error}, x, y),
        ("SAM", m.SAM(), sam, x + 0.1, y.flip(1)),
        ("ERGAS", m.ERGAS(4), {"torchmetrics": lambda x, y: ergas(x, y, 4, "none")}, x, y),
        ("TotalVariation", m.TotalVariation(anisotropic=True), variation, x, y),
        ("BinaryCrossEntropy", bce, per_image(F.binary_cross_entropy), x.softmax(1), y),
        (
            "BinaryCrossEntropy of logits",
            bce_of_logits,
            per_image(F.binary_cross_entropy_with_logits),
            x,
            y,
        ),
        ("CrossEntropy of logits", entropy, per_image(F.cross_entropy), x, y.argmax(1)),
    ]
    for work, metric, peers, *images in table:
        yield compare(work, metric, peers, *images, tol=2e-2)
        means = {name: lambda x, y, f=peer: f(x, y).mean() for name, peer in peers.items()}
        means = means if metric.best_min else negated(means)
        yield compare(work, metric, means, *images, backward=True, tol=5e-2)

    sides = [120] * 4 + [60] * 6 + [20] * 2
    pairs = [sizes.images((sizes.patches[0], 1, side, side)) for side in sides]
    x, y = ({f"B{band}": pair[i] for band, pair in enumerate(pairs)} for i in (0, 1))

    def by_band(x, y):
        return torch.stack([fa.l1(x[b], y[b], reduction="none") for b in x]).mean(0)

    yield compare("L1, 12 bands in a dict", m.L1(), {"frame-analytics": by_band}, x, y)


def perceptual(sizes):
    import tempfile

    import lpips
    import torchvision

    with mock.patch("torch.load", functools.partial(torch.load, weights_only=False)):
        peer = lpips.LPIPS(net="alex", pnet_rand=True, verbose=False)  # Its file is an old one.
    backbone = torchvision.models.alexnet().features
    layers = [layer for part in peer.net.children() for layer in part]
    backbone[: len(layers)].load_state_dict(torch.nn.Sequential(*layers).state_dict())
    with tempfile.TemporaryDirectory() as folder:
        weights = {f"features.{key}": value for key, value in backbone.state_dict().items()}
        torch.save(weights, f"{folder}/alexnet.pth")
        ours = m.LPIPS(weights=f"{folder}/alexnet.pth").to(sizes.device)
    peer.to(sizes.device).requires_grad_(False)
    x, y, _ = sizes.images(sizes.patches)
    peers = {"lpips": lambda x, y: peer(x, y, normalize=True).flatten()}
    yield compare("LPIPS", ours, peers, x, y)
    peers = {"lpips": lambda x, y: peer(x, y, normalize=True).mean()}
    yield compare("LPIPS", ours, peers, x, y, backward=True, tol=2e-2)


GROUPS = {
    group.__name__: group
    for group in (ssim, criterion, errors, formats, corrected, confusion, others, perceptual)
}

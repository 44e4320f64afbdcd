"""Time the protocol `classes` beside torchmetrics, after checking that they agree.

python -m benchmarks.classes [--device cuda] [--quick]
"""

import argparse
from functools import partial

import torch
from torch.nn.functional import interpolate
from torchmetrics import MetricCollection, classification

from benchmarks.timing import hardware, print_table, race
from srforge.metrics import MetricScores, protocol

IGNORE = 255
SHAPES = [(8, 6, 512, 512), (2, 19, 512, 1024)]
PEERS = {
    "mIoU": classification.MulticlassJaccardIndex,
    "OA": partial(classification.MulticlassAccuracy, average="micro"),
    "Kappa": classification.MulticlassCohenKappa,
    "mF1": classification.MulticlassF1Score,
    "mPrecision": classification.MulticlassPrecision,
    "mRecall": classification.MulticlassRecall,
}


def maps(shape, device):
    """Logits and labels in patches, with a twentieth ignored and most of the rest right."""
    batch, classes, height, width = shape
    coarse = torch.randint(classes, (batch, 1, height // 16, width // 16))
    coarse[torch.rand(coarse.shape) < 0.05] = IGNORE
    y = interpolate(coarse.float(), scale_factor=16).long()
    x = torch.randn(shape) + 3 * (y == torch.arange(classes).view(-1, 1, 1))
    return x.to(device), y[:, 0].to(device)


def row(label, x, y, classes, seconds):
    """Each side adds one batch to its epoch. torchmetrics shares what states it can."""
    ours, epoch = protocol("classes", classes=classes, ignore=IGNORE), MetricScores()
    options = {"num_classes": classes, "ignore_index": IGNORE}
    peers = [
        MetricCollection({n: kind(**options, validate_args=checks) for n, kind in PEERS.items()})
        for checks in (True, False)
    ]
    peers.append(classification.MulticlassConfusionMatrix(**options, validate_args=False))
    rivals = {"ours": lambda: epoch.add_scores(ours(x=x, y=y))}
    rivals |= {str(n): partial(peer.to(x.device).update, x, y) for n, peer in enumerate(peers)}
    own, *others = race(rivals, seconds, 3, x.device.type).values()
    for name, value in peers[0].compute().items():
        assert abs(epoch[name].final_value() - value) < 1e-5, name
    return [label, 1e3 * own, *(f"{1e3 * each:.3g} ({each / own:.1f}×)" for each in others)]


def rows(shapes, device, seconds):
    for shape in shapes:
        x, y = maps(shape, device)
        forms = {
            "logits": x,
            "logits, channels last": x.contiguous(memory_format=torch.channels_last),
            "indices": x.argmax(1),
        }
        for form, prediction in forms.items():
            yield row(f"{'×'.join(map(str, shape))} {form}", prediction, y, shape[1], seconds)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--quick", action="store_true")
    options = parser.parse_args()
    torch.manual_seed(0)
    print(hardware(options.device))
    shapes, seconds = ([(4, 6, 256, 256)], 0.1) if options.quick else (SHAPES, 1.0)
    header = "Milliseconds a batch", "SR-Forge", "torchmetrics", "Unchecked", "Matrix alone"
    print_table(header, rows(shapes, options.device, seconds))


if __name__ == "__main__":
    main()

"""Two real gloo processes on loopback run every case once; the tests read what they found."""

import json
import math
import os
import socket
import sys

import pytest
import torch

from srforge import metrics
from srforge.data import Entry
from srforge.distributed import join
from srforge.errors import UserError
from srforge.metrics import L1, LossCombiner, Metric
from srforge.models import as_model
from srforge.tracking import read_history
from srforge.training import PyTorchModelSaver, TrainingEpochRunner, ValidationEpochRunner
from tests.training.toys import (
    Crash,
    Scale,
    assert_same_run,
    batch,
    exit_code,
    scale_trainer,
    start,
    train_everything,
)

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="names the loopback interface")


class Median(Metric):
    best_min = True
    reductions = "cat"

    def calculate_score(self, x, y):
        return (x - y).abs().flatten(1).mean(1)

    def finalize(self, raw):
        return raw.median()


def validate(samples, criterion, rank=0, size=1, groups=None):
    runner = ValidationEpochRunner("cpu", groups=groups)
    scores = runner.run_epoch(Scale(), samples[rank::size], 0, criterion)
    return {name: value.item() for name, value in scores.as_raw_flat_dict().items()}


def every_kind_of_metric(count, rank=0, size=1):
    from torchmetrics.regression import MeanSquaredError

    generator, samples = torch.Generator().manual_seed(0), []
    for side in range(3, 3 + count):
        a, b, c = torch.rand(3, 1, 1, side, side, generator=generator)
        bands = {"a": {"red": a, "nir": b}, "b": {"red": c, "nir": a}}
        name = f"{'odd' if side % 2 else 'even'}_{side}"
        # Class 3 is in the second sample only, and so in one process.
        label = (b * (4 if side == 4 else 3)).long().masked_fill(c > 0.9, 255)
        bands |= {"guess": (a * 3).long(), "label": label}
        samples.append(Entry([name], input=a, y=b, y_mask=c > 0.3, **bands))
    banded = {"inputs": {"x": "a", "y": "b"}}
    labelled = {"inputs": {"x": "guess", "y": "label", "y_mask": "y_mask"}}
    members = [
        L1(),
        metrics.PSNR(aggregate="micro"),
        metrics.F1Score(),
        metrics.TruePositives(),
        Median(),
        L1(name="bands").set_io(banded),
        L1(name="pooled bands", aggregate="micro").set_io(banded),
        metrics.adapt(MeanSquaredError(), name="adapted"),
        metrics.adapt(MeanSquaredError(squared=False), name="pooled adapted", aggregate="micro"),
        metrics.protocol("classes", classes=5, ignore=255).set_io(labelled),
    ]
    # Only one process has samples of the first group, and both have some of the second.
    return validate(samples, LossCombiner(members), rank, size, {"odd": "odd", "small": "*[3-6]"})


class WithSpareWeight(Scale):
    def __init__(self):
        super().__init__()
        self.spare = torch.nn.Parameter(torch.ones(()))


def trained(training, **options):
    trainer = scale_trainer(**options)
    trainer.train(1, training, [batch(1)])
    return [trainer.model.w.item(), trainer.history[0]["training"]["L1"]]


class Gained(Metric):
    best_min = True

    def __init__(self):
        super().__init__()
        self.gain = torch.nn.Parameter(torch.ones(()))

    def pointwise(self, x, y):
        return (x - y).abs() * self.gain


def learnt(training):
    scale_trainer(loss := Gained()).train(1, training, [batch(1)])
    return loss.gain.item()


def step_on_a_mix(sizes, rank=None):
    """The weights after one step on batches of these sizes, or on all of them joined."""
    torch.manual_seed(0)
    shape = sum(sizes), 1, 4, 4
    mask = torch.rand(shape) < torch.rand(shape[0], 1, 1, 1)
    mask[:2] = False
    joined = Entry(input=torch.rand(shape), y=torch.rand(shape).round(), y_mask=mask)
    model = as_model(torch.nn.Sequential(torch.nn.Conv2d(1, 1, 1), torch.nn.Sigmoid()))
    model.set_io({"outputs": "x"})
    pooled = [metrics.PSNR(aggregate="micro", weight=0.1), metrics.F1Score(soft=True)]
    loss, optimizer = LossCombiner([L1(), *pooled]), torch.optim.SGD(model.parameters(), 1.0)
    if rank is None:
        loss(model(joined)).total_weighted().mean().backward()
        optimizer.step()
    else:
        count = len(sizes) // 2
        own = range(rank * count, (rank + 1) * count)
        parts = [Entry({k: v.split(sizes)[i] for k, v in joined.items()}) for i in own]
        runner = TrainingEpochRunner(optimizer, "cpu", gradient_accumulation_steps=count)
        runner.run_epoch(model, parts, 0, loss)
    return [parameter.item() for parameter in model.parameters()]


# The first two samples have nothing valid to score.
MIXES = [(3, 3), (2, 2), (3, 6), (1, 3, 2, 4)]


def refusal(function):
    with pytest.raises(UserError) as caught:
        function()
    return str(caught.value)


def run_cases(rank, port, folder):
    os.environ.update(RANK=str(rank), WORLD_SIZE="2", GLOO_SOCKET_IFNAME="lo")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    masked = batch(7, y_mask=torch.zeros(1, 1, 1, 1))
    uneven = [[batch(1), batch(1)], [batch(1)]][rank]
    padded = torch.utils.data.DistributedSampler(range(3), 2, rank)
    padding = torch.utils.data.DataLoader(range(3), sampler=padded)
    unwritable = [PyTorchModelSaver(folder / "file" / "run")]
    accumulating = {"runner": {"gradient_accumulation_steps": 2}, "kind": WithSpareWeight}
    with join("cpu"):
        found = {
            "three samples": validate([batch(10), batch(1), batch(1)], L1(), rank, 2)["L1"],
            "one sample": validate([batch(10)], L1(), rank, 2)["L1"],
            "one masked": validate([batch(10), masked], L1(), rank, 2)["L1"],
            "kinds": {count: every_kind_of_metric(count, rank, 2) for count in (1, 5)},
            "averaged": trained([batch(1 + 2 * rank)]),
            "accumulated": trained([batch(1), batch(1 + 4 * rank)] * 2, **accumulating),
            "learnt": learnt([batch(1 + 2 * rank)]),
            "masked": trained([[batch(2), masked][rank]]),
            "skipped": trained([batch(1), batch([1, math.inf][rank]), batch(1)]),
            "mixes": [step_on_a_mix(sizes, rank) for sizes in MIXES],
            "uneven": refusal(lambda: trained(uneven)),
            "padded": refusal(
                lambda: scale_trainer().validation_epoch_runner.run_epoch(Scale(), padding, 0, L1())
            ),
            "unwritable": refusal(lambda: trained([batch(1)], hooks=unwritable)),
        }
        for name, options in RUNS.items():
            trainer = train_everything(folder / name / "whole", 4, rank=rank, **options)
            found[name] = [tensor.tolist() for tensor in trainer.model.state_dict().values()]
            found[f"{name} draw"] = torch.rand(()).item()
            with pytest.raises(KeyboardInterrupt):
                train_everything(folder / name / "broken", 4, [Crash(2)], rank=rank, **options)
            train_everything(folder / name / "broken", 4, rank=rank, **options)
    (folder / f"{rank}.json").write_text(json.dumps(found))


RUNS = {"plain": {}, "adversarial": {"adversarial": True, "precision": "bf16"}}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    (folder / "file").touch()
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    processes = [start(run_cases, rank, port, folder) for rank in range(2)]
    try:
        assert [exit_code(process, timeout=240) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    return folder


@pytest.fixture(scope="module")
def ranks(folder):
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]


@pytest.mark.parametrize(
    ("case", "expected"),
    [
        ("three samples", 4),
        ("one sample", 10),
        ("one masked", 10),
        ("averaged", [0.8, 2]),
        ("accumulated", [0.6, 1.8]),
        ("learnt", 0.8),
        ("masked", [0.9, 2]),
        ("skipped", [0.8, 0.95]),
    ],
)
def test_both_processes_find_the_value_worked_out_by_hand(ranks, case, expected):
    assert ranks[0][case] == ranks[1][case] == pytest.approx(expected)


@pytest.mark.parametrize("sizes", MIXES)
def test_two_processes_step_as_one_does_on_the_joined_batch(ranks, sizes):
    for found in ranks:
        assert found["mixes"][MIXES.index(sizes)] == pytest.approx(step_on_a_mix(sizes), abs=1e-6)


@pytest.mark.parametrize("count", [1, 5])
def test_two_processes_validate_as_one_does(ranks, count):
    alone = every_kind_of_metric(count)
    assert {"Median", "bands.nir", "F1Score.tp", "pooled adapted", "Kappa"} <= alone.keys()
    assert ("mIoU.3" in alone, "mIoU.4" in alone) == (count > 1, False)
    for found in ranks:
        assert found["kinds"][str(count)] == pytest.approx(alone, rel=1e-6)


@pytest.mark.parametrize(
    ("case", "message"),
    [("uneven", "wait for ever"), ("padded", "repeats"), ("unwritable", "cannot be written")],
)
def test_both_processes_refuse_instead_of_hanging(ranks, case, message):
    assert all(message in found[case] for found in ranks)


@pytest.mark.parametrize("name", RUNS)
def test_the_processes_share_weights_but_not_draws_and_resume_exactly(ranks, folder, name):
    assert ranks[0][name] == ranks[1][name]
    assert ranks[0][f"{name} draw"] != ranks[1][f"{name} draw"]
    assert_same_run(folder / name / "broken", folder / name / "whole")
    assert [record["epoch"] for record in read_history(folder / name / "broken")] == [0, 1, 2, 3]


def test_one_process_can_go_on_from_the_checkpoint_of_two(folder, tmp_path):
    for name in ("checkpoint_last.pth", "checkpoint_history.jsonl"):
        (tmp_path / name).write_bytes((folder / "plain" / "whole" / name).read_bytes())
    train_everything(tmp_path, 5)
    assert read_history(tmp_path)[:4] == read_history(folder / "plain" / "whole")

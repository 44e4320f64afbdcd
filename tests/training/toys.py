"""Models and runs that are small enough to work out by hand, or to repeat many times."""

import json
import multiprocessing
import os
import random
import signal

import numpy as np
import torch
from torch import nn

from srforge import metrics
from srforge.data import Entry
from srforge.files.weights import read_weights
from srforge.metrics import L1, PSNR, LossCombiner, LossScheduler, MetricEntry
from srforge.models import GANModel, Model, as_model
from srforge.tracking import read_history
from srforge.training import (
    GANTrainingRunner,
    GradientClip,
    Hook,
    LossLogger,
    PyTorchModelSaver,
    PyTorchTrainer,
    R1GradientPenalty,
    TrainingEpochRunner,
    ValidationEpochRunner,
    ValidationLossDidNotImprove,
    WarmupCosine,
    default_optimizer,
    read_checkpoint,
    seed_everything,
)

SCORED = {"inputs": {"x": "sr", "y": "hr"}}
ENLARGED = {"inputs": {"input": "lr"}, "outputs": "sr"}


class Scale(Model):
    """`x = w * input`, with `w` starting at 1."""

    def __init__(self):
        super().__init__()
        self.w = nn.Parameter(torch.ones(()))
        self.set_io({"outputs": "x"})

    def forward(self, input):
        return self.w * input


def batch(*inputs, **fields):
    """One one-pixel sample for each input, with a target of 0."""
    values = torch.tensor(inputs, dtype=torch.float32).view(-1, 1, 1, 1)
    return Entry(input=values, y=torch.zeros_like(values), **fields)


def scale_trainer(
    loss=None, judge=None, schedule=None, lr=0.1, device="cpu", runner=(), kind=Scale, **options
):
    """`Scale` under plain SGD on L1."""
    model = kind()
    optimizer = torch.optim.SGD(model.parameters(), lr)
    return PyTorchTrainer(
        model,
        TrainingEpochRunner(optimizer, device, **dict(runner)),
        ValidationEpochRunner(device),
        L1() if loss is None else loss,
        L1() if judge is None else judge,
        schedule and schedule(optimizer),
        **options,
    )


class ByEpoch(list):
    """A loader that gives its `n`th batch in epoch `n`."""

    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        yield self[self.epoch]


def totals(*values):
    """A validation loader on which L1 has these values, whatever the model."""
    return ByEpoch(Entry(batch(0), y=torch.full((1, 1, 1, 1), float(v))) for v in values)


def network(dropout=0.2):
    """Enlarges by two, with running statistics and random draws."""
    layers = nn.Conv2d(1, 4, 3, padding=1), nn.BatchNorm2d(4), nn.Dropout(dropout), nn.ReLU()
    return as_model(nn.Sequential(*layers, nn.Conv2d(4, 4, 1), nn.PixelShuffle(2))).set_io(ENLARGED)


def critic():
    layers = nn.utils.parametrizations.spectral_norm(nn.Conv2d(1, 4, 3)), nn.Softplus()
    return nn.Sequential(*layers, nn.Conv2d(4, 1, 3))


def pictures(count, seed=0):
    hr = torch.rand(count, 1, 8, 8, generator=torch.Generator().manual_seed(seed))
    return [{"name": f"p{i}", "hr": h, "lr": h[:, ::2, ::2]} for i, h in enumerate(hr)]


def picture_batches(count, size=2, seed=0):
    samples = pictures(count * size, seed)
    return [Entry.collate(samples[i : i + size]) for i in range(0, len(samples), size)]


class Jitter(Hook):
    """Has state, and lets every global generator reach the weights."""

    def __init__(self):
        self.steps = 0

    def on_post_forward(self, ctx):
        self.steps += 1
        factor = random.random() + np.random.rand() + torch.rand(()).item() + 1 / self.steps
        ctx.scores["jitter"] = MetricEntry(factor * ctx.entry.sr.square().mean(), True, 0.01)

    def on_training_began(self, ctx):
        random.random()

    def on_trainer_epoch_finished(self, ctx):
        self.steps += 100

    def state_dict(self):
        return {"steps": np.int64(self.steps)}

    def load_state_dict(self, state):
        self.steps = state["steps"]


def train_everything(
    folder, epochs, hooks=(), adversarial=False, precision="fp32", rank=0, loader=None, **saving
):
    """A run in which everything that can have state has some. Returns the trainer."""
    seed_everything(0)
    model = network()
    loss = LossScheduler({0: L1(), 2: LossCombiner([L1(), metrics.MSE(weight=3)])}).set_io(SCORED)
    optimizer = default_optimizer(model.parameters(), 0.01)
    options = {"device": "cpu", "precision": precision, "gradient_accumulation_steps": 2}
    runner = TrainingEpochRunner(optimizer, **options)
    if adversarial:
        model = GANModel(model, critic())
        term = metrics.RaGANGeneratorLoss
        runner = GANTrainingRunner(
            optimizer,
            default_optimizer(model.discriminator.parameters(), 0.01),
            metrics.RaGANDiscriminatorLoss(),
            LossScheduler({0: term(weight=0), 1: term(weight=0.1)}),
            hooks=[R1GradientPenalty(1.0)],
            **options,
        )
    # The saver stands first to show that it nevertheless saves last.
    hooks = [PyTorchModelSaver(folder, **saving), LossLogger(), Jitter(), GradientClip(1), *hooks]
    trainer = PyTorchTrainer(
        model,
        runner,
        ValidationEpochRunner("cpu"),
        loss,
        LossCombiner([PSNR(), L1(weight=0)]).set_io(SCORED),
        [WarmupCosine(each) for each in runner.optimizers],
        ValidationLossDidNotImprove(1000),
        hooks,
        ema=0.9,
    )
    training = torch.utils.data.DataLoader(
        pictures(7, seed=rank),
        batch_size=2,
        shuffle=True,
        collate_fn=Entry.collate,
        generator=torch.Generator().manual_seed(rank),
    )
    trainer.train(epochs, loader or training, picture_batches(1, seed=9 + rank))
    return trainer


class Crash(Hook):
    """Interrupts the first step of an epoch."""

    def __init__(self, epoch):
        self.epoch = epoch

    def on_post_step(self, ctx):
        if ctx.epoch == self.epoch:
            raise KeyboardInterrupt


class Send(Hook):
    """Sends signals to its own process, at a point of a batch of an epoch."""

    def __init__(self, *numbers, epoch=0, batch=0, point="on_post_forward", training=True):
        self.numbers, self.place = numbers, (epoch, batch, training)
        setattr(self, point, self.send)

    def send(self, ctx):
        if (ctx.epoch, ctx.batch_index, ctx.training) == self.place:
            for number in self.numbers:
                signal.raise_signal(number)


class Steps(Hook):
    """Notes the epoch and the last batch of each step."""

    def __init__(self):
        self.taken = []

    def on_post_step(self, ctx):
        if ctx.training:
            self.taken.append((ctx.epoch, ctx.batch_index))


class Noisy(torch.utils.data.Dataset):
    """Pictures with noise from the global generator, of which one may be unreadable."""

    def __init__(self, count, bad=None, seed=0):
        self.samples, self.bad = pictures(count, seed), bad

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        sample = self.samples[index]
        noisy = Entry(sample, lr=sample["lr"] + torch.rand(()) / 10)
        if index == self.bad:
            raise OSError(f"p{index} cannot be read")
        return noisy


def assert_same_run(folder, expected):
    """The two folders hold the same state, bit for bit, apart from the time taken."""

    def contents(run):
        found = {"history": read_history(run), "summary": (run / "summary.json").read_text()}
        lines = (run / "checkpoint_history.jsonl").read_text().splitlines()
        found["own history"] = list(map(json.loads, lines))
        for kind in ("last", "best"):
            found[f"{kind} model"] = read_weights(run / f"model_{kind}.safetensors")
            found[kind] = state = read_checkpoint(run / f"checkpoint_{kind}.pth")
            state["hooks"] = {name: own for name, own in state["hooks"].items() if own}
        return comparable(found)

    assert contents(folder) == contents(expected)


def comparable(value):
    if isinstance(value, dict):
        return {key: comparable(item) for key, item in value.items() if key != "seconds"}
    if isinstance(value, list | tuple):
        return [comparable(item) for item in value]
    return value.tolist() if isinstance(value, torch.Tensor) else value


def start(function, *arguments):
    """Run a function in a process forked from one that has imported everything already."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["pytest", "hypothesis", "torch._dynamo", "srforge.training"])
    process = context.Process(target=_on_one_thread, args=(function, arguments))
    process.start()
    return process


def exit_code(process, timeout=120):
    process.join(timeout)
    if process.is_alive():
        process.kill()
        raise TimeoutError("The process hangs")
    return process.exitcode


def _on_one_thread(function, arguments):
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # A process that has touched a GPU cannot fork.
    torch.set_num_threads(1)
    function(*arguments)

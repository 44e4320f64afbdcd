"""The parameters of a loss are trained, saved and resumed, and those of a fixed judge are not."""

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

from srforge.errors import BadValueError
from srforge.metrics import L1, CorrectedLoss, GANGeneratorLoss, LossCombiner, LossScheduler, Metric
from srforge.metrics.adapters import adapt
from srforge.models import GANModel
from srforge.training import (
    GANTrainingRunner,
    PyTorchModelSaver,
    PyTorchTrainer,
    TrainingEpochRunner,
    ValidationEpochRunner,
    WarmupCosine,
)
from tests.training.toys import (
    SCORED,
    Scale,
    batch,
    critic,
    network,
    picture_batches,
    scale_trainer,
)

STEP = [batch(1)]


class Learnt(Metric):
    """`|x - y| + s²`, with `s` starting at 1."""

    best_min = True

    def __init__(self):
        super().__init__()
        self.s = nn.Parameter(torch.ones(()))

    def pointwise(self, x, y):
        return (x - y).abs() + self.s**2


@pytest.mark.parametrize(
    "wrap",
    [
        lambda loss: loss,
        lambda loss: LossScheduler({0: LossCombiner([loss, L1(weight=0)]), 1: loss}),
        lambda loss: CorrectedLoss(loss, border=0, do_correction=False),
    ],
)
def test_a_parameter_of_the_loss_follows_its_gradient_and_the_schedule(wrap):
    loss = Learnt()
    trainer = scale_trainer(
        wrap(loss), schedule=lambda o: lr_scheduler.LambdaLR(o, lambda e: 2**-e)
    )
    trainer.train(2, STEP, STEP)
    assert (trainer.model.w.item(), loss.s.item()) == pytest.approx((0.85, 0.8 * 0.9))


def adam_trainer(folder, loss):
    model = Scale()
    optimizer = torch.optim.Adam(model.named_parameters(), 0.1)
    runners = TrainingEpochRunner(optimizer, "cpu"), ValidationEpochRunner("cpu")
    return PyTorchTrainer(model, *runners, loss, L1(), hooks=[PyTorchModelSaver(folder)])


def test_it_resumes_with_its_optimizer_state(tmp_path):
    unbroken, resumed = Learnt(), Learnt()
    adam_trainer(tmp_path / "a", unbroken).train(4, STEP, STEP)
    adam_trainer(tmp_path / "b", Learnt()).train(2, STEP, STEP)
    adam_trainer(tmp_path / "b", resumed).train(4, STEP, STEP)
    assert resumed.s.item() == unbroken.s.item() < 0.7


def test_a_checkpoint_whose_optimizer_lacks_it_resumes_as_it_was_made(tmp_path):
    adam_trainer(tmp_path, L1()).train(1, STEP, STEP)
    state = torch.load(tmp_path / "checkpoint_last.pth") | {"criteria": {"0.s": torch.ones(())}}
    torch.save(state, tmp_path / "checkpoint_last.pth")
    for epochs, loss in ((2, Learnt()), (3, Learnt())):
        trainer = adam_trainer(tmp_path, loss)
        assert trainer.train(epochs, STEP, STEP) == 1
        assert (trainer.model.w.item(), loss.s.item()) == pytest.approx((1 - epochs / 10, 1))


class Features(Metric):
    best_min = True

    def __init__(self):
        super().__init__()
        self.net = nn.Conv2d(1, 1, 1, bias=False)
        self.gains = nn.ParameterList([torch.ones(())])
        nn.init.ones_(self.net.weight)

    def pointwise(self, x, y):
        return self.gains[0] * (self.net(x) - self.net(y)).abs()


@pytest.mark.parametrize("wrap", [lambda loss: loss, lambda loss: LossCombiner([L1(), loss])])
def test_a_network_in_a_loss_must_be_frozen_or_declared_to_learn(wrap):
    with pytest.raises(BadValueError, match=r"Features\.net\.weight.*trains_networks = True"):
        scale_trainer(wrap(Features())).train(1, STEP, STEP)
    frozen, learning = Features(), Features()
    frozen.net.requires_grad_(False)
    learning.trains_networks = True
    for loss, weight in ((frozen, 1), (learning, 0.9)):
        scale_trainer(wrap(loss)).train(1, STEP, STEP)
        assert (loss.net.weight.item(), loss.gains[0].item()) == pytest.approx((weight, 0.9))


def test_a_run_that_began_with_an_unfrozen_network_goes_on_without_training_it(tmp_path):
    earlier, loss = Features(), Features()
    earlier.net.requires_grad_(False)
    adam_trainer(tmp_path, earlier).train(1, STEP, STEP)
    assert adam_trainer(tmp_path, loss).train(2, STEP, STEP) == 1
    assert loss.net.weight.item() == 1


def test_a_group_that_the_user_made_for_it_is_kept():
    model, loss = Scale(), Learnt()
    optimizer = torch.optim.SGD([{"params": [model.w]}, {"params": [loss.s], "lr": 0.25}], 0.1)
    runners = TrainingEpochRunner(optimizer, "cpu"), ValidationEpochRunner("cpu")
    PyTorchTrainer(model, *runners, loss, L1(), WarmupCosine(optimizer)).train(1, STEP, STEP)
    assert loss.s.item() == pytest.approx(0.5)


def test_fixed_judges_are_not_trained():
    torchmetrics = pytest.importorskip("torchmetrics")

    class Perceptual(Metric):
        best_min = True

        def __init__(self):
            super().__init__()
            self.resting = nn.Conv2d(1, 1, 1).eval()
            self.frozen = nn.Conv2d(1, 1, 1).requires_grad_(False)

        def pointwise(self, x, y):
            return self.frozen(self.resting(x - y)).abs()

    class Foreign(torchmetrics.MeanAbsoluteError):
        def __init__(self):
            super().__init__()
            self.gain = nn.Parameter(torch.ones(()))

        def update(self, preds, target):
            super().update(self.gain * preds, target)

    loss = LossCombiner([Perceptual(), adapt(Foreign())])
    before = [parameter.clone() for parameter in loss.parameters()]
    scale_trainer(loss).train(1, STEP, STEP)
    assert len(before) == 5 and all(map(torch.equal, before, loss.parameters()))


def test_each_criterion_of_a_gan_is_trained_by_its_own_optimizer():
    pair, own = GANModel(network(), critic()), Learnt().set_io(SCORED)
    judging = Learnt().set_io({"inputs": {"x": "real_score", "y": "fake_score"}})
    judging.name = "Judging"
    rates = zip(pair.children(), (0.1, 0.01), strict=True)
    optimizers = [torch.optim.SGD(part.parameters(), rate) for part, rate in rates]
    runner = GANTrainingRunner(*optimizers, judging, GANGeneratorLoss(), device="cpu")
    trainer = PyTorchTrainer(pair, runner, ValidationEpochRunner("cpu"), own, own)
    trainer.train(1, picture_batches(1), picture_batches(1))
    assert (own.s.item(), judging.s.item()) == pytest.approx((0.8, 0.98))

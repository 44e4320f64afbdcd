"""The adversarial runner, beside the loop that one would write by hand."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from srforge import metrics
from srforge.data import Entry
from srforge.errors import UserError
from srforge.files.weights import load_weights, read_weights
from srforge.metrics import L1, LossCombiner, LossScheduler
from srforge.models import GANModel
from srforge.training import (
    GANTrainingRunner,
    PyTorchTrainer,
    R1GradientPenalty,
    ValidationEpochRunner,
)
from tests.training.toys import SCORED, critic, network, picture_batches, train_everything


def pair():
    return GANModel(network(dropout=0), critic())


def optimizers(model):
    return [torch.optim.SGD(part.parameters(), 0.1) for part in model.children()]


def trainer_of(model, g_criterion, loss=None, **options):
    d_criterion, judge = metrics.GANDiscriminatorLoss(), L1().set_io(SCORED)
    runner = GANTrainingRunner(
        *optimizers(model), d_criterion, g_criterion, device="cpu", **options
    )
    return PyTorchTrainer(model, runner, ValidationEpochRunner("cpu"), loss or judge, judge)


def test_a_step_with_r1_equals_a_hand_written_one():
    model, batches = pair(), picture_batches(3)
    plain = copy.deepcopy(model)
    generator, discriminator = plain.children()
    for_generator, for_discriminator = optimizers(plain)
    for batch in batches:
        fake = generator(batch.lr)
        for_generator.zero_grad()
        (F.l1_loss(fake, batch.hr) + 0.5 * F.softplus(-discriminator(fake)).mean()).backward()
        for_generator.step()
        real = batch.hr.clone().requires_grad_()
        on_real, on_fake = discriminator(real), discriminator(fake.detach())
        (slope,) = torch.autograd.grad(on_real.mean((1, 2, 3)).sum(), real, create_graph=True)
        loss = (F.softplus(-on_real).mean() + F.softplus(on_fake).mean()) / 2
        for_discriminator.zero_grad()
        (loss + 100 / 2 * slope.square().sum((1, 2, 3)).mean()).backward()
        for_discriminator.step()

    trainer = trainer_of(model, metrics.GANGeneratorLoss(weight=0.5), hooks=R1GradientPenalty(100))
    trainer.train(1, batches, batches)

    assert_close(model.state_dict(), plain.state_dict())
    names = ["L1", "GANGeneratorLoss", "GANDiscriminatorLoss", "R1"]
    assert list(trainer.history[0]["training"]) == names


@pytest.mark.parametrize("inside_the_loss", [False, True])
def test_the_discriminator_rests_until_a_schedule_calls_on_it(inside_the_loss):
    model, batches, term, l1 = pair(), picture_batches(2), metrics.GANGeneratorLoss, L1()
    l1.set_io(SCORED)
    if inside_the_loss:
        trainer = trainer_of(model, None, LossScheduler({0: l1, 1: LossCombiner([l1, term()])}))
    else:
        trainer = trainer_of(model, LossScheduler({0: term(weight=0), 1: term()}))
    untrained = copy.deepcopy(model.discriminator.state_dict())

    trainer.train(1, batches, batches)
    assert_close(model.discriminator.state_dict(), untrained, rtol=0, atol=0)
    trainer.train(2, batches, batches)

    assert not torch.equal(model.discriminator.state_dict()["2.weight"], untrained["2.weight"])
    logged = [list(record["training"]) for record in trainer.history]
    assert logged == [["L1"], ["L1", "GANGeneratorLoss", "GANDiscriminatorLoss"]]


def test_a_nan_reaches_neither_network(caplog):
    model, batches = pair(), picture_batches(2)
    batches[0] = Entry(batches[0], lr=batches[0].lr * math.nan)
    trainer_of(model, metrics.RaGANGeneratorLoss()).train(1, batches, batches[1:])
    assert all(tensor.isfinite().all() for tensor in model.state_dict().values())
    assert "is nan in batch 0" in caplog.text


def test_the_model_file_holds_the_generator_alone(tmp_path):
    train_everything(tmp_path, 2, adversarial=True)
    assert read_weights(tmp_path).keys() == network().state_dict().keys()
    load_weights(network(), tmp_path)


def test_mistakes_are_named():
    model, batches, term = pair(), picture_batches(1), metrics.GANGeneratorLoss()
    with pytest.raises(UserError, match="Set real_field"):
        trainer_of(model, term, real_field="gt").train(1, batches, batches)
    both = torch.optim.SGD(model.parameters(), 0.1)
    runner = GANTrainingRunner(both, both, metrics.GANDiscriminatorLoss(), term, device="cpu")
    with pytest.raises(UserError, match="optimizer_G holds parameters of the other network"):
        runner.run_epoch(model, batches, 0, L1())
    with pytest.raises(UserError, match="trains a GANModel"):
        runner.run_epoch(network(), batches, 0, L1())

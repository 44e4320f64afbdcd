import copy
import io
import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

from srforge.errors import UserError
from srforge.models import EDSR, Compact, as_model
from srforge.torch_internals import step_unless
from srforge.training import SOAP, default_optimizer

SHAPES = [(4, 3, 3, 3), (4, 3, 3, 3), (3, 20, 3, 3), (5,), (1, 4, 1, 1), (), (6, 2)]


def weights(dtype=torch.float32, device="cpu", shapes=SHAPES):
    generator = torch.Generator().manual_seed(0)
    drawn = [torch.randn(shape, generator=generator, dtype=dtype) for shape in shapes]
    return [nn.Parameter(each.to(device)) for each in drawn]


def take_steps(optimizer, steps):
    for step in steps:
        generator = torch.Generator().manual_seed(step)
        for weight in optimizer.param_groups[0]["params"]:
            noise = torch.randn(weight.shape, generator=generator, dtype=weight.dtype)
            weight.grad = weight.detach() + noise.to(weight.device)
        optimizer.step()
    return optimizer.param_groups[0]["params"]


def reference(weight, gradients, lr):
    """One matrix in NumPy, with its mean and covariances kept in the original basis."""
    mean, square = np.zeros_like(weight), np.zeros_like(weight)
    left, right = (np.eye(side) for side in weight.shape)
    rows, columns = 0 * left, 0 * right

    def inverse(covariance, basis):
        variances = np.maximum(np.diag(basis.T @ covariance @ basis), 1e-30)
        return basis @ np.diag(1 / (variances / variances.mean() + 1e-6)) @ basis.T

    for n, g in enumerate(gradients, 1):
        rows, columns = (
            0.95 * rows + 0.05 * g @ inverse(columns, right) @ g.T,
            0.95 * columns + 0.05 * g.T @ inverse(rows, left) @ g,
        )
        mean, square = 0.9 * mean + 0.1 * g, 0.95 * square + 0.05 * (left.T @ g @ right) ** 2
        ahead = 0.9 * mean + 0.1 * g
        adam = left.T @ ahead @ right / (1 - 0.9**n) / (np.sqrt(square / (1 - 0.95**n)) + 1e-10)
        weight = weight * (1 - 0.01 * lr) - lr * math.sqrt(576 / 32) * left @ adam @ right.T
        if int(2 * math.sqrt(n)) > int(2 * math.sqrt(n - 1)):
            new_left, new_right = np.linalg.eigh(rows)[1], np.linalg.eigh(columns)[1]
            square = (new_left.T @ left) ** 2 @ square @ (right.T @ new_right) ** 2
            left, right = new_left, new_right
    return weight


@settings(max_examples=10, deadline=None, derandomize=True)
@given(st.integers(0, 1000), st.integers(2, 6))
def test_it_is_adam_in_the_eigenbasis(seed, side):
    start, *gradients = np.random.default_rng(seed).normal(size=(41, side, side))
    weight = nn.Parameter(torch.tensor(start))
    optimizer = SOAP([weight], lr=0.01)
    for gradient in gradients:
        weight.grad = torch.tensor(gradient)
        optimizer.step()
    assert_close(weight.detach().numpy(), reference(start, gradients, 0.01), rtol=0, atol=1e-5)


def test_without_rotations_it_is_adamw_and_takes_its_state(device):
    options = {"lr": 0.01, "betas": (0.8, 0.99), "eps": 1e-8}
    expected = take_steps(torch.optim.AdamW(weights(device=device), **options), range(12))
    plain = SOAP(weights(device=device), **options, largest_axis=0)
    assert_close(take_steps(plain, range(12)), expected)
    begun = torch.optim.AdamW(weights(device=device), **options)
    resumed = default_optimizer(take_steps(begun, range(5)))
    resumed.load_state_dict(begun.state_dict())
    assert_close(take_steps(resumed, range(5, 12)), expected)


def test_it_solves_what_is_badly_conditioned_far_better_than_adamw(device):
    def least_loss(kind):
        torch.manual_seed(0)
        inputs = torch.randn(256, 24) * torch.logspace(0, -3, 24) @ torch.randn(24, 24)
        inputs, truth = inputs.to(device), torch.randn(24, 24).to(device)
        losses = []
        for lr in 0.01, 0.03, 0.1:
            weight = nn.Parameter(torch.zeros_like(truth))
            optimizer = kind([weight], lr=lr, weight_decay=0)
            for step in range(150):
                optimizer.param_groups[0]["lr"], weight.grad = lr * (1 - step / 150), None
                (loss := (inputs @ (weight - truth).T).square().mean()).backward()
                optimizer.step()
            losses.append(loss.item())
        return min(losses)

    assert 10 * least_loss(SOAP) < least_loss(torch.optim.AdamW)


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
def test_a_saved_or_copied_optimizer_goes_on_exactly(dtype, device):
    first = SOAP(weights(dtype, device))
    take_steps(first, range(17))
    torch.save(first.state_dict(), saved := io.BytesIO())
    loaded = SOAP(copy.deepcopy(first.param_groups[0]["params"]))
    loaded.load_state_dict(torch.load(io.BytesIO(saved.getvalue()), "cpu", weights_only=True))
    copied, expected = copy.deepcopy(first), take_steps(first, range(17, 30))
    for other in loaded, copied:
        assert_close(take_steps(other, range(17, 30)), expected, rtol=0, atol=0)


def test_the_flag_of_an_overflow_skips_a_step_and_its_absence_does_not(device):
    optimizer = SOAP(weights(device=device))
    params = take_steps(optimizer, range(101))
    before = copy.deepcopy(optimizer)
    for weight in params:
        weight.grad.fill_(math.nan)
    step_unless(optimizer, torch.ones((), device=device))
    assert_close(params, before.param_groups[0]["params"], rtol=0, atol=0)
    assert_close(optimizer.state_dict()["state"], before.state_dict()["state"], rtol=0, atol=0)
    for weight in *params, *before.param_groups[0]["params"]:
        weight.grad = torch.ones_like(weight)
    step_unless(optimizer, torch.zeros((), device=device))
    before.step()
    assert_close(params, before.param_groups[0]["params"])


def test_a_weight_without_a_gradient_rests_and_zero_gradients_do_no_harm():
    used, resting, dead = params = weights(shapes=[(4, 4)] * 3)
    optimizer, start = SOAP(params, weight_decay=0), copy.deepcopy(params)
    for _ in range(10):
        used.grad, dead.grad = used.detach().clone(), torch.zeros(4, 4)
        optimizer.step()
    assert_close([resting, dead], start[1:], rtol=0, atol=0)
    assert used.norm() < start[0].norm()
    take_steps(optimizer, range(1))
    assert [int(optimizer.state[each]["step"]) for each in params] == [11, 1, 11]


def test_larger_networks_get_a_lower_rate_unless_they_declare_one():
    assert (Compact(2).learning_rate, EDSR(4).learning_rate) == (4e-3, 2.1e-3)
    assert default_optimizer(EDSR(4).parameters()).param_groups[0]["lr"] == 2.1e-3
    assert as_model(nn.LazyLinear(3)).learning_rate == 4e-3


def test_bad_options_are_refused():
    with pytest.raises(UserError, match="betas from 0 to below 1"):
        SOAP(weights(), betas=(0.9, 1))
    with pytest.raises(UserError, match="adamw"):
        default_optimizer(weights(), kind="adam")

"""Small inputs and readers that the tests of metrics share."""

import torch

_i, _j = torch.arange(16)[:, None], torch.arange(16)[None]
A = ((3 * _i + 5 * _j) % 17 / 16)[None, None]
P = A + ((7 * _i + 2 * _j) % 5 - 2) / 32
NAN = float("nan")


def row(*values, dtype=torch.float32):
    """One single-channel image, one row high."""
    return torch.tensor(values, dtype=dtype).view(1, 1, 1, -1)


def pixel(*channels, dtype=torch.float32):
    """One image of one pixel."""
    return torch.tensor(channels, dtype=dtype).view(1, -1, 1, 1)


def value(metric, x=None, y=None, y_mask=None, **fields):
    """The one number that a metric reports."""
    given = {n: v for n, v in {"x": x, "y": y, "y_mask": y_mask}.items() if v is not None}
    return metric(**given, **fields)[metric.name].final_value().item()


def gradient(metric, x, y=None, y_mask=None, **fields):
    """The gradient of the training total with respect to `x`."""
    x = x.clone().requires_grad_()
    given = {n: v for n, v in {"x": x, "y": y, "y_mask": y_mask}.items() if v is not None}
    return torch.autograd.grad(metric(**given, **fields).total_weighted().mean(), x)[0]


def numbers(flat):
    return {key: number.item() for key, number in flat.items()}

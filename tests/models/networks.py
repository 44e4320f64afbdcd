"""Small networks and inputs for the tests of models and of inference."""

import torch

from srforge import models

SMALL = {
    "Bicubic": models.Bicubic,
    "Compact": lambda scale: models.Compact(scale, features=8, depth=2),
    "FSRCNN": lambda scale: models.FSRCNN(scale, features=8, shrunk=4, depth=2),
    "EDSR": lambda scale: models.EDSR(scale, features=4, blocks=2),
    "RRDBNet": lambda scale: models.RRDBNet(scale, features=4, blocks=1, growth=2),
}


@torch.no_grad()
def stirred(model, amount=0.03):
    """The model with noise on its weights, so that layers that start at zero take part."""
    for parameter in model.parameters():
        parameter += amount * torch.randn_like(parameter)
    return model


def small_dsen2(scale=None):
    return models.DSen2(["B02", "B03"], ["B05"], ["B01"], scale, features=4, blocks=1)


def bands(height, width):
    """A batch of one, with the given size in the 60 m band."""
    ratios = {"B02": 6, "B03": 6, "B05": 3, "B01": 1}
    return {band: torch.rand(1, 1, height * r, width * r) for band, r in ratios.items()}

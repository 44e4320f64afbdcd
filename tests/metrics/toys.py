"""A dataset and a model whose every field can be worked out by hand."""

import torch
from torch import nn

from tests.metrics.examples import A

HR = A[0].repeat(3, 2, 2)
SR = HR + 0.1 + 0.1 * (torch.arange(32) < 8)
VALID = (torch.arange(32) >= 8).expand(1, 32, 32).float()
LABEL = (torch.arange(32) < 8).expand(32, 32).long()


class Scenes:
    def __len__(self):
        return 2

    def __getitem__(self, index):
        return {"lr": SR, "hr": HR, "hr_edges": 3 * HR, "valid_mask": VALID, "label": LABEL}


class Model(nn.Module):
    """Returns sr, sr_edges, log_var, attention_map and the probabilities of two classes."""

    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(()))

    def forward(self, image):
        sr, ones = image * self.gain, torch.ones_like(image[:, :1]) * self.gain
        return sr, 3 * sr, -ones, -2 * ones, torch.cat([ones, 0 * ones], 1).softmax(1)

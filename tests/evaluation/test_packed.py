import gc

import pytest
import torch

from srforge.evaluation.results import Result
from srforge.metrics import L1


def live_tensors():
    gc.collect()
    return sum(type(each) is torch.Tensor for each in gc.get_objects())


def test_a_result_keeps_no_tensor_for_each_image_and_still_gives_any_part():
    result, metric, before = Result(), L1(), live_tensors()
    for index in range(1000):
        x = torch.full((1, 1, 2, 2), index / 1000)
        result.add(str(index), metric(x=x, y=torch.zeros_like(x)))
    assert live_tensors() - before < 500
    assert result.only(["100", "600"]).summary["L1"] == pytest.approx(0.35)

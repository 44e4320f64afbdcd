import os

import pytest
import torch

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # Tests import onnxruntime themselves.


@pytest.fixture(autouse=True)
def _torch_in_doctests(doctest_namespace):
    doctest_namespace["torch"] = torch

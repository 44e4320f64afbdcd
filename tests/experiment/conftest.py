import sys
from pathlib import Path

import pytest
import torch

from srforge.files import write_image
from srforge.ops.resize import resize

CONFIG = """\
model:
  _target: Compact
  params: {scale: 2, features: 4, depth: 0}
  io: {inputs: {image: lr}, outputs: sr}
dataset:
  training:
    _target: ImageFolders
    params: {folders: {hr: data/train}, scale: 2}
  validation:
    _target: ImageFolders
    params: {folders: {hr: data/hr, lr: data/lr}}
loss:
  _target: L1
  io: {inputs: {x: sr, y: hr}}
training: {epochs: 2, steps_per_epoch: 2, batch_size: 2, patch_size: 16}
"""


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A working directory with small data. Call it to write train.yaml, with lines added."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    for name in "abc":
        for folder in ("train", "hr"):
            image = resize(torch.randint(256, (3, 6, 6), dtype=torch.uint8), 4)
            write_image(f"data/{folder}/{name}.png", image)
        write_image(f"data/lr/{name}.png", resize(image, 1 / 2))

    def write(more="", replace=None):
        text = CONFIG
        for old, new in (replace or {}).items():
            assert old in text
            text = text.replace(old, new)
        Path("train.yaml").write_text(text + more)
        return "train.yaml"

    return write

import sys
import textwrap
from pathlib import Path

import pytest

from srforge.config import ConfigResolver, load


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Writes train.yaml in an empty working directory."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def write(text):
        data = text if isinstance(text, bytes) else textwrap.dedent(text).lstrip("\n").encode()
        Path("train.yaml").write_bytes(data)
        return "train.yaml"

    return write


@pytest.fixture
def resolver(write):
    return lambda text, *overrides: ConfigResolver(load(write(text), overrides))

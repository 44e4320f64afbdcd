import numpy as np
import pytest
from PIL import Image


@pytest.fixture
def png(tmp_path):
    """Write an array `[H, W(, C)]`, or noise of that shape, under `tmp_path`; return the pixels."""
    generator = np.random.default_rng(0)

    def write(name, pixels, dtype=np.uint8):
        if isinstance(pixels, tuple):
            pixels = generator.integers(0, np.iinfo(dtype).max, pixels, dtype, endpoint=True)
        pixels = np.asarray(pixels, dtype)
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(path)
        return pixels

    return write

import json
import re
from pathlib import Path

import pytest
import torch

from srforge.files import write_image
from srforge.ops.resize import resize


def photograph(channels=3, side=24):
    return resize(torch.randint(30, 220, (channels, side // 4, side // 4), dtype=torch.uint8), 4)


def held(report):
    """For each set, the images that a report's viewer holds, by name."""
    data = re.search('application/json">(.*?)</script>', Path(report).read_text("utf-8"))[1]
    return [{image["name"]: image for image in each["images"]} for each in json.loads(data)]


@pytest.fixture
def folders(tmp_path, monkeypatch):
    """Call it to write targets to hr, and copies that are 1, 2, ... levels off to near and far."""
    monkeypatch.chdir(tmp_path)

    def write(names="abcd"):
        for offset, name in enumerate(names, 1):
            image = photograph().clamp(0, 200)
            write_image(f"hr/{name}.png", image)
            write_image(f"near/{name}.png", image + offset)
            write_image(f"far/{name}.png", image + 2 * offset)
            write_image(f"lr/{name}.png", resize(image, 1 / 2))

    return write

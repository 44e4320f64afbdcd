"""Model files that a run writes every so many steps."""

import re
from pathlib import Path

_NAME = re.compile(r"model_step_([0-9]{8,})\.safetensors")


def snapshot_path(folder: Path, step: int) -> Path:
    return folder / f"model_step_{step:08}.safetensors"


def snapshots(folder: Path) -> dict[int, Path]:
    """Those in a run folder by their steps, the earliest first."""
    found = filter(None, (_NAME.fullmatch(path.name) for path in folder.glob("model_step_*")))
    return dict(sorted((int(name[1]), folder / name[0]) for name in found))

"""What a run folder already holds, read without building or resolving anything."""

from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf

from srforge.config import load
from srforge.files.weights import BEST_MODEL, LAST_MODEL
from srforge.training.state.snapshots import snapshots

CONFIG = "config.yaml"
FINGERPRINT = "_fingerprint"


def has_started(folder: Path) -> bool:
    """Whether any training has been saved in it."""
    return any(folder.glob("checkpoint_*.pth")) or any(folder.glob("model_*.safetensors"))


def model_files(folder: Path) -> list[Path]:
    """Those that it holds, the best first."""
    paths = [folder / BEST_MODEL, folder / LAST_MODEL, *snapshots(folder).values()]
    return [path for path in paths if path.exists()]


def started_config(folder: Path) -> dict[str, Any] | None:
    """The config, as written, of the run that has been started in a folder."""
    if not (has_started(folder) and (folder / CONFIG).is_file()):
        return None
    saved = plain(load(folder / CONFIG))
    return saved if FINGERPRINT in saved else None


def plain(config: DictConfig) -> Any:
    return OmegaConf.to_container(config, resolve=False)

"""Templates: a config for each task, with made-up data on which it trains as written."""

import json
from importlib import resources
from pathlib import Path

from srforge.errors import BadFileError, BadValueError, did_you_mean
from srforge.files import write_image
from srforge.files.atomic import creating, replacing
from srforge.files.overwrite import OverwriteError

TEMPLATES = {
    "sisr": "photographs",
    "multiframe": "frame_stacks",
    "multispectral": "sentinel2_products",
    "change": "image_pairs",
    "segmentation": "land_cover",
    "uncertainty": "photographs",
    "gan": "photographs",
    "realworld": "photographs",
}
"""Each template, and the function in `synthetic` that makes its data."""

_NOTE = """\
This data is synthetic: `srforge init` drew it from random shapes, so that the template can train
at once. Scores on it say nothing about real images. Delete it when you have data of your own.
"""


def init(template: str = "sisr", directory: str | Path = ".", *, overwrite: bool = False) -> Path:
    """Write `<template>.yaml` and its synthetic data in `directory`. Returns the config's path.

    Nothing is replaced without `overwrite`.
    """
    from srforge.experiment.templates import synthetic

    if template not in TEMPLATES:
        raise BadValueError(
            f"There is no template {template!r}.{did_you_mean(template, TEMPLATES)} "
            f"The templates are {', '.join(TEMPLATES)}."
        )
    directory = Path(directory).expanduser()
    config, data = directory / f"{template}.yaml", directory / "synthetic_data" / template
    for path in (config, data):
        if not overwrite and (path.exists() or path.is_symlink()):
            raise OverwriteError(
                f"{path} already exists. Name another folder, or replace it with --overwrite "
                "(overwrite=True in Python)."
            )
    try:
        data.mkdir(parents=True, exist_ok=overwrite)
    except OSError as error:
        raise BadFileError(f"Cannot make {data}: {error.strerror}. Name another folder.") from error
    with replacing(data / "README.txt") as temporary:
        temporary.write_text(_NOTE)
    for name, content in getattr(synthetic, TEMPLATES[template])():
        if isinstance(content, str):
            with creating(data / name) as temporary:
                temporary.write_text(content)
        else:
            write_image(data / name, content)
    # Paths in a config start at the working directory; a full one works from inside and outside.
    location = data if directory.resolve() == Path.cwd() else data.resolve()
    text = (resources.files(__package__) / config.name).read_text(encoding="utf-8")
    with replacing(config) as temporary:
        temporary.write_text(text.replace("<data>", quoted(location)), encoding="utf-8")
    return config


def quoted(path: Path) -> str:
    """A path as a YAML value that stays plain text."""
    return json.dumps(path.as_posix().replace("${", r"\${"), ensure_ascii=False)

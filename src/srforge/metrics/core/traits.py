"""`Traits`: what a metric declares about itself, for tables, readers and trainers."""

from dataclasses import dataclass
from typing import Any, Literal

MASK = "y_mask"
AVERAGED = "x_ema"
"""The optional input in which a trainer supplies `x` as its averaged weights would make it."""
TASKS = ("image", "binary", "classes")


@dataclass(frozen=True)
class Traits:
    """A class declares these as keywords, as in `class Mine(Metric, unit="dB", decimals=2)`.

    Attributes:
        task: What it scores: an `image`, a `binary` map, or a map of `classes`.
        classes: The names of the classes that it tells apart, if it has been given them.
        unit: Of the score, if it has one of its own.
        decimals: How many a table prints.
        cap: The score that stands in for infinity at a perfect match.
        white: The span from black to white in float images, if the score takes one for granted.
        assumes_range: Whether `white` is only assumed, and its `data_range` could state another.
        border: How many pixels along each edge it leaves out.
        aligns: Whether it forgives a shift within that border, and a difference in brightness.
        logits: Whether `x` holds logits.
        threshold: From where `x`, or the probability of its logits, counts as yes, if it is cut.
        ignore: The label whose pixels it leaves out.
        uncertainty: Whether a model can lower the score at will by raising `log_var`.
        network: Whether it runs a pretrained network.
        foreign: Another library's metric that does the maths. It is never trained.
    """

    task: Literal["image", "binary", "classes"] = "image"
    classes: tuple[str, ...] = ()
    unit: str = ""
    decimals: int = 4
    cap: float | None = None
    white: float | None = None
    assumes_range: bool = False
    border: int = 0
    aligns: bool = False
    logits: bool = False
    threshold: float | None = None
    ignore: int | None = None
    uncertainty: bool = False
    network: bool = False
    foreign: Any = None

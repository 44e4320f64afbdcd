"""The pictures that the page's viewer holds, within a budget of bytes."""

import base64
import io
from collections.abc import Sequence
from typing import Any, NamedTuple

from jinja2.utils import htmlsafe_json_dumps
from PIL import Image

from srforge.evaluation.report.numbers import column
from srforge.evaluation.report.scenes import Box, Scene, scenes_of
from srforge.evaluation.report.styles import printable
from srforge.evaluation.results import Evaluation

_MOST_PIXELS = 2048**2  # A browser holds every layer unpacked.
_FEATURED, _FEATURED_WEIGHT = 3, 8  # Of the worst images, and of the best.
_OVERVIEW = 200

Data = dict[str, Any]


class _Wanted(NamedTuple):
    turn: int
    section: int
    image: str
    featured: str

    @property
    def weight(self) -> int:
        return _FEATURED_WEIGHT if self.featured else 1


def pictures(evaluations: Sequence[Evaluation], budget: float, most: int) -> list[list[Data]]:
    """For each set, its images from worst to best, as JSON of at most `budget` bytes in all.

    Images share the budget, and pass on what they leave. One that its share does not hold whole
    is cut to a window around its first crop, and never reduced. When the budget is spent, or
    there are more than `most`, the images in the middle of the ranking are left out.
    """
    orders = [_order(evaluation, section) for section, evaluation in enumerate(evaluations)]
    waiting = sorted(each for order in orders for each in order)[:most]
    found = {}
    while waiting:
        share = budget * waiting[0].weight / sum(each.weight for each in waiting)
        each = waiting.pop(0)
        image = _image(evaluations[each.section], each, share)
        if image is None or _size(image) > budget:  # The set's others would fare no better.
            waiting = [other for other in waiting if other.section != each.section]
        else:
            found[each], budget = image, budget - _size(image)
    return [[found[each] for each in order if each in found] for order in orders]


def _order(evaluation: Evaluation, section: int) -> list[_Wanted]:
    """From worst to best, and then those without a rank. The two ends have the first turns."""
    ranked = evaluation.ranked_images(evaluation.contenders()[0])[::-1]
    order = []
    for index, name in enumerate(ranked):
        turn = min(2 * index, 2 * (len(ranked) - index) - 1)
        featured = ("Worst", "Best")[turn % 2] if turn < 2 * _FEATURED else ""
        order.append(_Wanted(turn, section, name, featured))
    placed = set(ranked)
    rest = (name for name in evaluation.names if name not in placed)
    return order + [_Wanted(turn, section, name, "") for turn, name in enumerate(rest, len(order))]


def _image(evaluation: Evaluation, wanted: _Wanted, share: float) -> Data | None:
    if not (scenes := list(scenes_of(evaluation, wanted.image))):
        return None
    first, sheets = scenes[0].hardest(), []
    for scene in scenes:
        # Every band opens on the same ground.
        scale = scene.width / scenes[0].width
        side = min(max(1, round(first.width * scale)), scene.width, scene.height)
        x, y = min(round(first.x * scale), scene.width - side), round(first.y * scale)
        sheet = _sheet(scene, Box(x, min(y, scene.height - side), side, side), share / len(scenes))
        sheet["scores"] = [
            " / ".join(captions(evaluation, wanted.image, method, scene.name).values())
            for method in evaluation.ranking()
        ]
        sheets.append(sheet)
    return {
        "name": printable(wanted.image),
        "row": evaluation.names.index(wanted.image),
        "featured": wanted.featured,
        "sheets": sheets,
    }


def captions(evaluation: Evaluation, image: str, method: str, band: str) -> dict[str, str]:
    """The first two scores of a picture: of its band if given by band, and of the seed it shows."""
    scores = evaluation.results[method].seeds[0].images[image]
    return {
        metric: column(evaluation, metric, [scores.get(f"{metric}.{band}", scores.get(metric))])[0]
        for metric in list(evaluation.metrics)[:2]
    }


def _sheet(scene: Scene, crop: Box, share: float) -> Data:
    def encoded(window: Box) -> list[Data]:
        return [
            {"role": role, "name": printable(name), "place": place, "url": _url(picture, "PNG")}
            for role, name, picture, place in scene.layers(window)
        ]

    scene.fit_errors(crop)
    overview = _url(scene.overview(_OVERVIEW), "WEBP")
    window, layers, room = crop, encoded(crop), max(share - len(overview), 0)
    # The crop is the busiest part, so the first guess at a larger window is seldom too large.
    pixels = min(crop.width * crop.height * room / _size(layers), _MOST_PIXELS)
    if 1.5 * pixels >= scene.width * scene.height:
        pixels = scene.width * scene.height
    while (larger := scene.around(crop, pixels)) != crop:
        if _size(tried := encoded(larger)) <= room:
            window, layers = larger, tried
            break
        pixels = 0.95 * larger.width * larger.height * room / _size(tried)
    painter, masked = scene.painter, scene.valid is not None and not scene.valid.all()
    masked |= any(bool(image.isnan().any()) for image, _, _ in scene.inputs.values())
    hidden = ["masked or no data"] * masked + ["border, not scored"] * bool(scene.border)
    return {
        "band": printable(scene.name),
        "size": (scene.width, scene.height),
        "window": window,
        "crop": crop,
        "overview": overview,
        "layers": layers,
        "opensOnErrors": painter.opens_on_errors,
        "legend": painter.legend() + painter.error_legend() * (scene.target is not None),
        "hatched": "; ".join(hidden),
        "aligned": scene.aligned,
    }


def _size(data: Any) -> int:
    return len(htmlsafe_json_dumps(data)) + len(", ")


def _url(picture: Image.Image, kind: str) -> str:
    picture.save(file := io.BytesIO(), kind)
    return f"data:image/{kind.lower()};base64,{base64.b64encode(file.getvalue()).decode()}"

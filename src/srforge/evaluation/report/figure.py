"""The paper's figure: an image with a box, beside that crop from each method."""

import math
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image

from srforge.errors import BadFileError, BadValueError, one_of
from srforge.evaluation.names import shortened
from srforge.evaluation.report.pictures import captions
from srforge.evaluation.report.records import Evaluations, several
from srforge.evaluation.report.scenes import Box, Scene, scenes_of
from srforge.evaluation.report.styles import printable
from srforge.evaluation.results import Evaluation
from srforge.files import is_image
from srforge.files.overwrite import refuse_overwriting, writing_result

_CROP = re.compile(
    r"(?P<name>.+):(?P<x>\d+),(?P<y>\d+),(?P<w>\d+)(?:x(?P<h>\d+))?(?:,(?P<band>.+))?"
)
_MAKER = "SR-Forge's figure of crops"
_INCHES, _POINTS = 7, 8  # The width of a page's text, and the size of the labels.
_CELL = 384  # The fewest dots across a crop.
_ACROSS, _SWATCHES = 5, 6  # The most in a line.
_MASKED = "#6f86a8"


class _Tile(NamedTuple):
    picture: Image.Image
    name: str
    notes: Sequence[tuple[str, bool]] = ()
    """Up to two, each with whether it is bold."""


class _Row(NamedTuple):
    whole: _Tile
    size: tuple[int, int]
    box: Box
    tiles: list[_Tile]
    legend: list[tuple[str, str]]


def write_figure(
    evaluations: Evaluations,
    path: str | Path,
    crops: Sequence[str] = (),
    *,
    overwrite: bool = False,
) -> None:
    """Write zoomed crops of the target and of every method, as PDF or PNG.

    Each of `crops` is a row: `IMAGE`, where its errors are largest, or `IMAGE:X,Y,SIZE[,BAND]`.
    `SIZE` may be `WIDTHxHEIGHT`, and `IMAGE` may be `SET/IMAGE`. Without any, each set shows the
    image on which the best method scores worst.
    """
    path = checked_figure(path, overwrite)
    with writing_result(path, overwrite) as temporary:
        draw_figure(several(evaluations), temporary, crops)


def checked_figure(path: str | Path, overwrite: bool) -> Path:
    """A figure takes the place of no other image, which may be one that was scored."""
    path = Path(path).expanduser()
    if path.suffix.lower() not in (".pdf", ".png"):
        raise BadValueError(
            f"A figure is a PDF or a PNG, but {path} ends in neither .pdf nor .png."
        )
    if path.is_file() and is_image(path):
        with path.open("rb") as file:
            if _MAKER.encode() not in file.read(256):
                raise BadFileError(
                    f"{path} is an image, which a figure never replaces. Name another."
                )
    refuse_overwriting([path], overwrite)
    return path


def draw_figure(evaluations: Sequence[Evaluation], path: Path, crops: Sequence[str]) -> None:
    """`write_figure`, with no care for what lies at `path`."""
    from matplotlib import style

    evaluations = list(map(shortened, evaluations))
    chosen = [_chosen(evaluations, crop) for crop in crops]
    for each in () if crops else evaluations:
        ranked = each.ranked_images(each.contenders()[0]) or each.names
        chosen.append((each, ranked[-1], None))
    rows = [_row(*each, evaluations) for each in chosen]
    # Not the user's own settings, which could crop or resample. Type 42 keeps text as text.
    with style.context(["default", {"pdf.fonttype": 42, "text.parse_math": False}]):
        is_pdf = path.suffix.lower() == ".pdf"
        made = {"Creator": _MAKER, "CreationDate": None} if is_pdf else {"Software": _MAKER}
        _laid_out(rows).savefig(path, metadata=made)


def _chosen(
    evaluations: Sequence[Evaluation], crop: str
) -> tuple[Evaluation, str, re.Match[str] | None]:
    images = {
        printable(key): (each, name)
        for each in reversed(evaluations)
        for name in each.names
        for key in (name, f"{each.title}/{name}")
    }
    place = None if crop in images else _CROP.fullmatch(crop)
    if (name := place["name"] if place else crop) not in images:
        some = ", ".join(map(printable, evaluations[0].names[:5]))
        raise BadValueError(
            f"The crop {crop!r} names no image that was scored, such as {some}. Write IMAGE or "
            "IMAGE:X,Y,SIZE, with the name as in the table of images."
        )
    return *images[name], place


def _row(
    evaluation: Evaluation, name: str, place: re.Match[str] | None, sets: Sequence[Evaluation]
) -> _Row:
    if not (scenes := {scene.name: scene for scene in scenes_of(evaluation, name)}):
        raise BadValueError(f"The scored fields of {name} are no pictures. Leave the figure out.")
    band = place["band"] if place and place["band"] else next(iter(scenes))
    one_of(f"The crop of {name}", "band", band, scenes)
    scene = scenes[band]
    box = _box(scene, place) if place else scene.hardest()
    layers = {(str(layer.role), layer.name): layer for layer in scene.layers(box)}
    is_map = scene.painter.opens_on_errors
    # Inputs of a map's own size show what was looked at. Others only repeat the baseline.
    tiles = [
        _Tile(layer.picture, layer.name)
        for layer in layers.values()
        if is_map and layer.role == "input" and layer.place == box
    ]
    scores = {method: captions(evaluation, name, method, band) for method in evaluation.results}
    metrics = [(metric, False) for metric in next(iter(scores.values()))]
    if scene.target is not None:
        tiles.append(_Tile(layers["target", "target"].picture, "Target", metrics))
    role = "errors" if is_map and scene.target is not None else "method"
    # In all rows alike: the baseline, and then from worst to best.
    order = {method: rank for rank, method in enumerate(sets[0].ranking())}
    for method in sorted(scores, key=lambda m: (m != evaluation.baseline, -order.get(m, 0))):
        notes = [
            (
                text,
                _is_best(
                    text, [s[metric] for s in scores.values()], evaluation.metrics[metric].loss
                ),
            )
            for metric, text in scores[method].items()
        ]
        tiles.append(_Tile(layers[role, method].picture, method, notes))
    swatches = scene.painter.legend() + scene.painter.error_legend() if is_map else []
    legend = [(colours[0], label) for colours, label in swatches]
    legend += [(_MASKED, "masked or no data")] * (scene.valid is not None and not scene.valid.all())
    title = ", ".join(filter(None, [name, band]))
    notes = metrics if scene.target is None else [(evaluation.title, False)] * (len(sets) > 1)
    whole = _Tile(scene.overview(3 * _CELL), title, notes)
    return _Row(whole, (scene.width, scene.height), box, tiles, legend)


def _is_best(score: str, scores: list[str], loss: Callable[[float], float]) -> bool:
    losses = {each: loss(float(each)) for each in scores if each not in ("n/a", "nan")}
    return len(losses) > 1 and losses.get(score) == min(losses.values())


def _box(scene: Scene, place: re.Match[str]) -> Box:
    box = Box(*(int(place[key] or place["w"]) for key in "xywh"))
    fits = box.x + box.width <= scene.width and box.y + box.height <= scene.height
    if not (fits and box.width and box.height):
        raise BadValueError(
            f"The crop {place[0]} is empty or leaves the image, which is {scene.width} pixels wide "
            f"and {scene.height} high. X and Y are its top left corner."
        )
    return box


def _laid_out(rows: Sequence[_Row]) -> Any:
    """In whole dots from the top left, so that each pixel of a crop is a square of equal dots."""
    from matplotlib.figure import Figure
    from matplotlib.patches import Patch, Rectangle

    sides = [max(row.box[2:]) for row in rows]
    # The width that crops of several sizes fill best.
    cells = range(max(sides) * math.ceil(_CELL / max(sides)), 2 * _CELL + max(sides), max(sides))
    cell = min(cells, key=lambda cell: max(cell % side for side in sides) / cell)
    zooms = [cell // side for side in sides]
    most = max(len(row.tiles) for row in rows)
    lines = math.ceil(most / _ACROSS)
    across, gap = math.ceil(most / lines), cell // 24
    side = cell if lines == 1 else 9 * cell // 4  # Of the whole image's place.
    width = side + across * (cell + gap)
    dpi = width / _INCHES
    points = min(_POINTS, 72 * cell / dpi / 10)
    line = math.ceil(1.3 * points * dpi / 72)
    below = 2 * line + 2 * gap
    pitches = [z * row.box.height + below for z, row in zip(zooms, rows, strict=True)]
    legend = dict.fromkeys(entry for row in rows for entry in row.legend)
    height = lines * sum(pitches) + 2 * line * math.ceil(len(legend) / _SWATCHES)
    figure = Figure(figsize=(_INCHES + 1e-6, height / dpi + 1e-6), dpi=dpi)

    def put(tile: _Tile, left: int, top: int, size: tuple[int, int], room: tuple[int, int]) -> Any:
        x, y = left + (room[0] - size[0]) // 2, top + room[1] - size[1]
        axes = figure.add_axes(
            (x / width, 1 - (y + size[1]) / height, size[0] / width, size[1] / height)
        )
        flat = Image.new("RGBA", tile.picture.size, _MASKED)
        flat.alpha_composite(tile.picture.convert("RGBA"))
        # Enlarged here, since some readers of PDF blur a small image whatever it asks for.
        how = Image.Resampling.NEAREST if size[0] >= flat.width else Image.Resampling.LANCZOS
        axes.imshow(flat.convert("RGB").resize(size, how), interpolation="none", aspect="auto")
        axes.set_axis_off()
        for down, texts in enumerate([[(tile.name, False)], tile.notes], 1):
            at = (left + room[0] / 2) / width, 1 - (top + room[1] + down * line) / height
            _label(figure, at, texts, points, 72 * room[0] / dpi)
        return axes

    top = 0
    for row, zoom, pitch in zip(rows, zooms, pitches, strict=True):
        crop, room = (zoom * row.box.width, zoom * row.box.height), (side, lines * pitch - below)
        scale = min(room[0] / row.size[0], room[1] / row.size[1])
        size = max(1, round(scale * row.size[0])), max(1, round(scale * row.size[1]))
        x, y, *extent = (scale * length for length in row.box)
        frame = Rectangle((x - 0.5, y - 0.5), *extent, fill=False, color="#ff2a2a", linewidth=1)
        frame.set_visible(row.box[2:] != row.size)
        put(row.whole, 0, top, size, room).add_artist(frame)
        for index, tile in enumerate(row.tiles):
            down, along = divmod(index, across)
            put(tile, side + gap + along * (cell + gap), top + down * pitch, crop, (cell, crop[1]))
        top += lines * pitch
    if legend:
        patches = [Patch(facecolor=c, edgecolor="grey", label=label) for c, label in legend]
        figure.legend(
            handles=patches,
            loc="lower center",
            ncols=_SWATCHES,
            fontsize=points,
            frameon=False,
            borderaxespad=0,
        )
    return figure


def _label(
    figure: Any,
    at: tuple[float, float],
    texts: Sequence[tuple[str, bool]],
    points: float,
    room: float,
) -> None:
    """One text, or two either side of a slash, made smaller if `room` points do not hold them."""
    from matplotlib.font_manager import FontProperties
    from matplotlib.textpath import TextPath

    pieces = [(printable(text), "bold" if bold else "normal", "center") for text, bold in texts]
    if len(pieces) == 2:
        (first, weight, _), (second, other, _) = pieces
        pieces = [(f"{first}  ", weight, "right"), ("/", "normal", "center")]
        pieces.append((f"  {second}", other, "left"))
    lengths = (
        TextPath((0, 0), text.replace("$", "S") + "l", points, FontProperties(weight=weight))
        .get_extents()
        .x1
        for text, weight, _ in pieces
    )
    size = points * min(1, room / max(len(texts) * max(lengths, default=0), 1))
    for text, weight, side in pieces:
        figure.text(*at, text, size=size, weight=weight, ha=side)

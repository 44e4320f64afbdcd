"""Evaluations as tables."""

import math
from collections.abc import Iterable

from srforge.errors import one_of
from srforge.evaluation.comparison import RESAMPLES, difference, differences
from srforge.evaluation.names import distinct_ends
from srforge.evaluation.report.numbers import column, notation, score_column, written
from srforge.evaluation.report.paper import on_seeds, paper_table, placed, with_direction
from srforge.evaluation.report.records import Evaluations, several
from srforge.evaluation.report.styles import STYLES, Table, printable
from srforge.evaluation.results import MODEL, Evaluation


def summary_table(evaluation: Evaluation) -> Table:
    """A row for each method, best first."""
    methods, metrics, count = evaluation.ranking(), evaluation.metrics, len(evaluation.names)
    header, columns, best = ["Method"], [methods], set()
    for metric, entry in metrics.items():
        best |= {(methods.index(method), len(header)) for method in placed(evaluation, metric, 0)}
        found = _score_columns(evaluation, metric, [(metric, method) for method in methods])
        first, *more = (metric + ending for ending in found)
        header += [with_direction(first, entry), *more]
        columns += found.values()
    caption = f"{count} image{'s' * (count != 1)} of {evaluation.title}. {evaluation.statement}"
    if empty := next(iter(metrics.values())).left_out:
        caption += f" {empty} had nothing valid to score."
    caption += on_seeds(evaluation) + _on_caps(evaluation)
    return Table(caption, header, _rows(columns), best=best)


def band_table(evaluation: Evaluation) -> Table | None:
    """A row for each band, if any metric scores bands apart, with the best method's gain."""
    banded = {name: entry for name, entry in evaluation.metrics.items() if entry.bands}
    if not banded:
        return None
    bands = list(dict.fromkeys(str(band) for entry in banded.values() for band in entry.raw))
    columns = {"Band": bands}
    for heading, (metric, method) in _columns(evaluation, banded).items():
        found = _score_columns(evaluation, metric, [(f"{metric}.{b}", method) for b in bands])
        columns |= {heading + ending: cells for ending, cells in found.items()}
    (method, rival), lead = evaluation.contenders(), next(iter(banded))
    if rival is not None:
        gaps = [_gap(*evaluation.compared(f"{lead}.{band}", method, rival)) for band in bands]
        columns[_gain(evaluation, lead)] = column(evaluation, lead, gaps, "+")
    return Table(f"Each band of {evaluation.title}.", list(columns), _rows(columns.values()))


def class_table(evaluation: Evaluation) -> Table | None:
    """A row for each class, if any metric is a mean over classes."""
    named = {name: list(entry.class_values()) for name, entry in evaluation.metrics.items()}
    metrics = [name for name in named if named[name]]
    if not metrics:
        return None
    # Several methods side by side leave room for one metric.
    shown = _columns(evaluation, metrics[:1] if len(evaluation.results) > 1 else metrics)
    classes = list(dict.fromkeys(each for metric, _ in shown.values() for each in named[metric]))
    columns = [
        score_column(evaluation, metric, [(f"{metric}.{each}", method) for each in classes])
        for metric, method in shown.values()
    ]
    caption = f"Each class of {evaluation.title}: the scores of which the means are taken."
    return Table(caption, ["Class", *shown], _rows([classes, *columns]))


def difference_table(evaluation: Evaluation) -> Table | None:
    """The paired differences, if there is more than one method."""
    found, short, rows = differences(evaluation), short_names(evaluation), []
    values = {m: [d.value for d in found if d.metric == m] for m in evaluation.metrics}
    fixed = any(notation(evaluation, m, values[m], "+").endswith("f") for m in values)
    for each in found:
        form = notation(evaluation, each.metric, values[each.metric], "+", fixed)
        capped = evaluation.capped.get(each.metric)
        nothing_left = capped and not capped.kept(each.method, each.reference).any()
        rows.append(
            [
                *(short[each.method], short[each.reference], each.metric),
                written(None if nothing_left else each.value, form),
                " to ".join(written(end, form) for end in each.interval or ()) or "n/a",
                *(str(each.wins), str(each.losses)),
            ]
        )
    header = ["Method", "Against", "Metric", "Difference", "95% interval", "Better on", "Worse on"]
    caption = f"Paired differences, with intervals from {RESAMPLES} resamples of the images"
    caption += " and from the spread of the seeds" * any(d.seed_interval for d in found) + "."
    if evaluation.capped:
        caption += " Images at the cap count only under Better on and Worse on."
    return Table(caption, header, rows, labels=3) if rows else None


def image_table(evaluation: Evaluation) -> Table:
    """Every metric of every method, and what the best method gains on the first metric."""
    lead, names = next(iter(evaluation.metrics)), evaluation.names

    def scores(metric: str, method: str) -> list[float | None]:
        return [evaluation.results[method].images[name].get(metric) for name in names]

    columns = {
        heading: column(evaluation, metric, scores(metric, method))
        for heading, (metric, method) in _columns(evaluation, evaluation.metrics).items()
    }
    method, rival = evaluation.contenders()
    if rival is not None:
        hits = capped.hits if (capped := evaluation.capped.get(lead)) else {}
        pair = [hits[each] for each in (method, rival) if each in hits]
        exact = [any(each[index].any() for each in pair) for index in range(len(names))]
        gaps = column(evaluation, lead, map(_gap, scores(lead, method), scores(lead, rival)), "+")
        columns[_gain(evaluation, lead)] = [
            "at cap" if hit else gap for hit, gap in zip(exact, gaps, strict=True)
        ]
    rows = _rows([names, *columns.values()])
    return Table(f"Each image of {evaluation.title}.", ["Image", *columns], rows)


def is_comparison(evaluations: Evaluations) -> bool:
    """Whether `paper_table` says more than the summary of a single set."""
    listed = several(evaluations)
    return len(listed) > 1 or any(each.titled for each in listed)


def short_names(evaluation: Evaluation) -> dict[str, str]:
    """Each method by as much of the end of its path as tells it from the others."""
    return dict(zip(evaluation.results, distinct_ends(list(evaluation.results)), strict=True))


def verdicts(evaluation: Evaluation) -> list[tuple[bool, str]]:
    """For each method, whether it beats the baseline on the first metric, and a sentence."""
    if evaluation.baseline is None:
        return []
    metric, entry = next(iter(evaluation.metrics.items()))
    found = []
    for each in differences(evaluation):
        if (each.reference, each.metric) != (evaluation.baseline, metric):
            continue
        ours, base = evaluation.compared(metric, each.method, each.reference)
        if ours is None or base is None or math.isnan(base):
            continue
        wins = entry.loss(ours) < entry.loss(base)
        subject = "The model" if each.method == MODEL else each.method
        verb = "beats" if wins else "only ties with" if ours == base else "loses to"
        figures = f"{metric} " + " against ".join(column(evaluation, metric, (ours, base)))
        if metric in evaluation.capped and not math.isnan(each.value):
            figures += ", without the images at the cap"
        unsure = each.interval is not None and each.interval[0] < 0 < each.interval[1]
        doubt = " The 95% interval of the difference includes 0." * unsure
        found.append((wins, f"{subject} {verb} {each.reference}: {figures}.{doubt}"))
    return found


def as_table(evaluations: Evaluations, style: str = "text", per_image: bool = False) -> str:
    """The summary, bands, classes and differences as `text`, `markdown` or `latex`."""
    one_of("A table", "style", style, STYLES)
    parts = []
    for each in several(evaluations):
        images = image_table(each) if per_image else None
        parted = band_table(each), class_table(each)
        tables = images, summary_table(each), *parted, difference_table(each)
        parts += [STYLES[style](table) for table in tables if table]
        if style == "text":
            parts += [printable(sentence) for wins, sentence in verdicts(each) if not wins]
    return "\n\n".join(parts)


def as_paper_table(evaluations: Evaluations, style: str = "text") -> str:
    """All sets in one table. As text, a sentence for each set says how sure its first place is."""
    one_of("A table", "style", style, STYLES)
    listed, notes = several(evaluations), []
    for each in listed if style == "text" else ():
        losers = [sentence for wins, sentence in verdicts(each) if not wins]
        notes += [printable(f"{each.title}: {note}") for note in [*_lead(each), *losers]]
    return "\n\n".join(filter(None, [STYLES[style](paper_table(listed)), "\n".join(notes)]))


def _lead(evaluation: Evaluation) -> list[str]:
    """What the best method has over the second, on the first metric."""
    metric, ranking = next(iter(evaluation.metrics)), evaluation.ranking()
    if len(ranking) < 2 or ranking[0] == evaluation.baseline:
        return []
    gap = difference(evaluation, ranking[0], ranking[1], metric)
    if not gap.value or not math.isfinite(gap.value):
        return []
    form = notation(evaluation, metric, [gap.value], "+", fixed=True)
    value, *ends = (written(each, form) for each in (gap.value, *(gap.interval or ())))
    seeded = [name for name in ranking[:2] if evaluation.results[name].runs]
    over = f"images and the seeds of {' and '.join(seeded)}" if seeded else "images"
    interval = f" (95% interval over {over}: {' to '.join(ends)})" * bool(ends)
    return [f"{gap.method} leads {gap.reference}, {metric} {value}{interval}."]


def _score_columns(
    evaluation: Evaluation, metric: str, cells: list[tuple[str, str]]
) -> dict[str, list[str]]:
    """The columns for a key and a method in each row, by the ends of their headings.

    The one that ranks comes first.
    """
    plain = score_column(evaluation, metric, cells)
    capped = [(evaluation.capped.get(key), method) for key, method in cells]
    counts = {" at cap": [str(each.count(method) if each else 0) for each, method in capped]}
    if not any(each and each.ranks_on_rest for each, _ in capped):
        return {"": plain} | (counts if any(each for each, _ in capped) else {})
    rest = score_column(evaluation, metric, cells, rest=True)
    rest = ["n/a" if c and not c.rests(m) else r for r, (c, m) in zip(rest, capped, strict=True)]
    return {" of the rest": rest, " of all": plain} | counts


def _rows(columns: Iterable[list[str]]) -> list[list[str]]:
    return [list(row) for row in zip(*columns, strict=True)]


def _gap(ours: float | None, theirs: float | None) -> float | None:
    return None if ours is None or theirs is None else ours - theirs


def _gain(evaluation: Evaluation, metric: str) -> str:
    short = short_names(evaluation)
    return f"{metric} " + " - ".join(short[name] for name in evaluation.contenders() if name)


def _on_caps(evaluation: Evaluation) -> str:
    """What the columns about caps mean, and what the order of the rows then follows."""
    text = ""
    for metric, entry in evaluation.metrics.items():
        if capped := evaluation.capped.get(metric):
            unit = "bands of images" if entry.bands else "images"
            text += (
                f" An exact match has a {metric} of {capped.cap:g}; 'at cap' counts the images"
                f"{' with such a band' * entry.bands or ' that have it'}."
            )
            if capped.ranks_on_rest:
                text += f" Methods are ranked on the rest: the {unit} where no method is at the cap"
                always = any(not capped.kept(method).any() for method in capped.scores)
                text += ", except one that always is." if always else "."
            elif len(capped.scores) > 1:
                text += (
                    f" Two methods are ranked on the {unit} where neither is at the cap or, if"
                    " there are none, on all."
                )
    return text


def _columns(evaluation: Evaluation, metrics: Iterable[str]) -> dict[str, tuple[str, str]]:
    """The metric and the method under each heading."""
    methods, short = evaluation.ranking(), short_names(evaluation)
    return {
        f"{m} {short[name]}" if methods[1:] else m: (m, name) for m in metrics for name in methods
    }

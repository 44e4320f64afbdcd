"""The one table of a paper: a row for each method, and columns for each set."""

import math
from collections.abc import Sequence

from srforge.evaluation.report.numbers import score_column
from srforge.evaluation.report.styles import Table
from srforge.evaluation.results import Evaluation
from srforge.metrics import MetricEntry


def paper_table(evaluations: Sequence[Evaluation]) -> Table:
    """The methods in the order in which they were given, with the baseline first."""
    baselines = [each.baseline for each in evaluations if each.baseline]
    methods = list(dict.fromkeys([*baselines, *(m for e in evaluations for m in e.results)]))
    costs = _cost_columns(evaluations[0], methods)
    header, columns = ["Method", *costs], [methods, *costs.values()]
    above, best, second = [""] * len(header), set(), set()
    for each in evaluations:
        for metric, entry in each.metrics.items():
            best |= {(methods.index(m), len(header)) for m in placed(each, metric, 0)}
            second |= {(methods.index(m), len(header)) for m in placed(each, metric, 1)}
            above.append(each.title)
            header.append(with_direction(metric, entry))
            columns.append(score_column(each, metric, [(metric, m) for m in methods], rest=True))
    rows = [list(row) for row in zip(*columns, strict=True)]
    return Table(_caption(evaluations), header, rows, best=best, second=second, above=above)


def with_direction(heading: str, entry: MetricEntry) -> str:
    """A heading that shows which way is better."""
    if entry.ideal is not None:
        return f"{heading} → {entry.ideal:g}"
    return f"{heading} {'↓' if entry.best_min else '↑'}"


def placed(evaluation: Evaluation, metric: str, place: int) -> list[str]:
    """The methods that are best, for 0, or second, for 1. To be last is neither."""
    scores = {method: summary.get(metric) for method, summary in evaluation.summaries.items()}
    rivals = [method for method, v in scores.items() if v is not None and not math.isnan(v)]
    defeats = evaluation.defeats(metric)
    return [method for method in rivals if defeats[method] == place < len(rivals) - 1]


def on_seeds(evaluation: Evaluation) -> str:
    """A sentence, with a leading space, if any row is of several runs."""
    counts = {name: len(r.runs) for name, r in evaluation.results.items() if r.runs}
    if not counts:
        return ""
    if len(alike := set(counts.values())) == 1:
        return f" ± is the standard deviation over {alike.pop()} seeds."
    listed = ", ".join(f"{count} of {name}" for name, count in counts.items())
    return f" ± is the standard deviation over seeds: {listed}."


def _cost_columns(evaluation: Evaluation, methods: list[str]) -> dict[str, list[str]]:
    headings = "Parameters", "GFLOPs", "Time, ms"
    rows = [
        (f"{cost.parameters:,}", f"{cost.flops / 1e9:,.2f}", f"{cost.seconds * 1e3:,.1f}")
        if (cost := evaluation.costs.get(method))
        else ("n/a",) * len(headings)
        for method in methods
    ]
    columns = map(list, zip(*rows, strict=True))
    return dict(zip(headings, columns, strict=True)) if evaluation.costs else {}


def _caption(evaluations: Sequence[Evaluation]) -> str:
    stated: dict[str, list[str]] = {}
    remarks = ""
    for each in evaluations:
        count = len(each.names)
        stated.setdefault(each.statement, []).append(
            f"{each.title} ({count} image{'s' * (count != 1)})"
        )
        if empty := next(iter(each.metrics.values())).left_out:
            remarks += f" {empty} of {each.title} had nothing valid to score."
        for metric in (metric for metric in each.metrics if metric in each.capped):
            capped = each.capped[metric]
            verb = "leaves out" if capped.ranks_on_rest else "includes"
            remarks += (
                f" {metric} on {each.title} {verb} exact matches, which score {capped.cap:g}."
            )
    first = evaluations[0]
    measured: dict[str, list[str]] = {}
    for method, cost in first.costs.items():
        measured.setdefault(cost.conditions, []).append(method)
    if measured:
        whose = (f"{c} ({', '.join(m)})" if len(measured) > 1 else c for c, m in measured.items())
        remarks += f" FLOPs (two for a multiply-add) and time are for {' or '.join(whose)}."
    sets = " ".join(f"{', '.join(names)}. {statement}" for statement, names in stated.items())
    return sets + on_seeds(first) + remarks

"""The confusion matrix of each method, as the page draws it."""

from typing import Any

from srforge.evaluation.results import Evaluation

_MOST_CLASSES = 64  # More cells than that are read from the JSON.


def matrices(evaluation: Evaluation) -> list[dict[str, Any]]:
    """For each method, the pixels of each actual class by predicted class, with their shares."""
    found = []
    for method in evaluation.ranking():
        matrix = evaluation.results[method].matrix
        if matrix is None or len(matrix) > _MOST_CLASSES:
            continue
        named = (list(entry.class_values()) for entry in evaluation.metrics.values())
        names = next(
            (n for n in named if len(n) == len(matrix)), list(map(str, range(len(matrix))))
        )
        rows = [
            (name, sum(counts), [(count, count / (sum(counts) or 1)) for count in counts])
            for name, counts in zip(names, matrix.tolist(), strict=True)
        ]
        found.append({"method": method, "names": names, "rows": rows})
    return found

"""Groups of an evaluation's images, as evaluations of their own."""

from dataclasses import replace

from srforge.evaluation.results import Evaluation
from srforge.metrics.groups import Groups, SampleGroups


def by_group(evaluation: Evaluation, groups: Groups | None, prefix: str = "") -> list[Evaluation]:
    """The evaluation, and one for each group that has images, titled `prefix` and its name.

    `groups` are words in the images' names or folders, or a pattern for each group. A group's
    figures, pooled ones too, are those that its images would get if they were scored alone.
    """
    if groups is None:
        return [evaluation]
    sorter = SampleGroups(groups)
    images: dict[str, list[str]] = {group: [] for group in sorter.names}
    for name in evaluation.names:
        for group in sorter.of(name, evaluation.folders.get(name, "")):
            images[group].append(name)
    filled = {group: names for group, names in images.items() if names}
    sorter.warn_of_empty(filled, evaluation.title)
    return [evaluation] + [
        replace(
            evaluation,
            title=prefix + group,
            results={method: result.only(names) for method, result in evaluation.results.items()},
        )
        for group, names in filled.items()
    ]

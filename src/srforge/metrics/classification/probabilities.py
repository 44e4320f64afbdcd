"""The refusal of predictions that are not probabilities."""

from torch import Tensor

from srforge.metrics.core.checks import Check, check_range


def check_probabilities(values: Tensor | tuple[float, ...], owner: str) -> tuple[Check, ...]:
    """Refuse predictions whose extremes lie outside [0, 1]."""
    if type(values) is tuple and min(values) >= 0 and max(values) <= 1:
        return ()
    message = (
        f"{owner} takes probabilities, but x has values outside [0, 1]. If they are logits, set "
        "from_logits: true."
    )
    return check_range(values, 0, 1, message)

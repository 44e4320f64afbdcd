"""`srforge check` and `srforge train`."""

from pathlib import Path
from typing import TYPE_CHECKING

from srforge.cli.arguments import Overrides
from srforge.cli.output import is_main_process, show, table

if TYPE_CHECKING:
    from srforge.experiment import Checked, Run


def check(config: Path, /, *overrides: Overrides) -> None:
    """Report every problem of a config and its data, without training.

    Args:
        config: A YAML file.
        overrides: Changes to the config, such as training.epochs=10.
    """
    from srforge import experiment

    show(_findings(experiment.check(config, overrides)))


def train(config: Path, /, *overrides: Overrides, out: Path | None = None) -> None:
    """Train a model. The same command again resumes the run.

    Args:
        config: A YAML file.
        overrides: Changes to the config, such as training.epochs=10.
        out: The run folder; runs/<name of the config> unless given.
    """
    from srforge import experiment

    run = experiment.train(config, overrides, out)
    if is_main_process():
        show(_outcome(run))
        if run.report:
            show(f"Report: {run.report}")


def _findings(checked: "Checked") -> str:
    rows = [["Dataset", "Field", "Type", "Shape", "Lowest", "Highest"]]
    for name, fields in checked.fields.items():
        label = f"{name} ({checked.samples[name]})"
        for field, facts in fields.items():
            shape = "x".join(
                str(min(axis)) if min(axis) == max(axis) else f"({min(axis)}-{max(axis)})"
                for axis in zip(*facts.shapes, strict=False)
            )
            rows.append([label, field, facts.dtype, shape, f"{facts.low:.4g}", f"{facts.high:.4g}"])
            label = ""
    return (
        f"{table(rows, labels=4)}\n\n{checked.model} has {checked.parameters:,} parameters, and "
        f"would train for {checked.epochs} x {checked.steps_per_epoch} batches.\nNo problems found."
    )


def _outcome(run: "Run") -> str:
    best = run.summary["best_epoch"]
    scores = run.summary["best_losses"]["raw"]
    rows = [
        [f"  {name}", "not finite" if scores[name] is None else f"{scores[name]:.6g}"]
        for name in scores
        # Pooled metrics also list their parts, such as F1Score.tp, which have no best.
        if name in run.summary["best_losses"]
    ]
    heading = f"Validation at epoch {best}, the best of 0 to {run.summary['last_epoch']}:"
    return f"{heading}\n{table(rows)}\nRun folder: {run.folder}"

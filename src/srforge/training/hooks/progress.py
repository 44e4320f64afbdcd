"""The progress display."""

import math
import time

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar as Bar
from rich.table import Table
from rich.text import Text

from srforge.metrics import MetricScores
from srforge.training.context import RunnerContext, TrainerContext
from srforge.training.hooks.hook import Hook

REFRESH_SECONDS = 0.4


class ProgressBar(Hook):
    """Shows true values, throughput and the time left, on standard error.

    A terminal gets a live bar. Every epoch leaves a plain line, terminal or not.

    Args:
        interval: Off a terminal, the seconds between the lines within a long epoch.
    """

    def __init__(self, interval: float = 30.0) -> None:
        self.interval = interval
        self._console = Console(stderr=True)
        self._live: Live | None = None
        self._epochs: int | None = None
        self._epoch_seconds: float | None = None
        self._training_rate = ""

    def on_training_began(self, ctx: TrainerContext) -> None:
        self._epochs, self._epoch_began = ctx.epochs, time.monotonic()

    def on_epoch_start(self, ctx: RunnerContext) -> None:
        self._began, self._live = time.monotonic(), None
        # A resumed epoch has these behind it.
        self._earlier_batches, self._earlier_samples = ctx.batch_index, ctx.samples
        self._pause = self.interval if ctx.world.is_main else math.inf
        if ctx.world.is_main and self._console.is_interactive:
            self._pause = REFRESH_SECONDS
            live = Live(
                console=self._console, auto_refresh=False, transient=True, redirect_stdout=False
            )
            self._live = ctx.cleanup.enter_context(live)
        self._due = self._began + self._pause

    def on_post_step(self, ctx: RunnerContext) -> None:
        if time.monotonic() < self._due:
            return
        values, done = _show(ctx.epoch_scores), ctx.batch_index + 1
        head = f"{self._name(ctx.epoch)} {'training' if ctx.training else 'validation'}"
        facts = [f"{done}/{ctx.batches or '?'}", self._rate(ctx)]
        if ctx.training and ctx.batches:
            spent = self._pace(ctx) * done
            whole = spent * ctx.batches / done
            later = (self._epochs or ctx.epoch + 1) - ctx.epoch - 1
            facts.append(_left(whole - spent + later * (self._epoch_seconds or whole)))
        if self._live is None:
            self._print("  ".join([head, *facts, values]))
        else:
            line = Table.grid(padding=(0, 2))
            line.add_row(Text(head), Bar(ctx.batches, done, width=16), Text("  ".join(facts)))
            self._live.update(Group(line, Text(values)), refresh=True)
        self._due = time.monotonic() + self._pause

    def on_epoch_end(self, ctx: RunnerContext) -> None:
        if ctx.training:
            self._training_rate = self._rate(ctx)
            if self._earlier_batches:  # Later epochs will take as long as all of this one.
                self._epoch_began -= self._pace(ctx) * self._earlier_batches
        if self._epochs is None and ctx.world.is_main:  # A runner without a trainer.
            self._print(f"{self._name(ctx.epoch)}  {_show(ctx.epoch_scores)}")

    def on_trainer_epoch_finished(self, ctx: TrainerContext) -> None:
        now = time.monotonic()
        self._epoch_seconds, self._epoch_began = now - self._epoch_began, now
        if not ctx.world.is_main:
            return
        later = 0 if ctx.trainer.stopped else ctx.epochs - ctx.epoch - 1
        pace = [self._training_rate, _left(later * self._epoch_seconds) if later else ""]
        parts = [
            f"{self._name(ctx.epoch)}  {_show(ctx.training_scores)}",
            f"val {_show(ctx.validation_scores)}{' (best)' if ctx.is_best else ''}",
            ", ".join(filter(None, pace)),
        ]
        self._print(" | ".join(filter(None, parts)))

    def _name(self, epoch: int) -> str:
        return f"epoch {epoch}" + ("" if self._epochs is None else f" [{epoch + 1}/{self._epochs}]")

    def _pace(self, ctx: RunnerContext) -> float:
        """Seconds for a batch."""
        return (time.monotonic() - self._began) / (ctx.batch_index + 1 - self._earlier_batches)

    def _rate(self, ctx: RunnerContext) -> str:
        samples = (ctx.samples - self._earlier_samples) * ctx.world.size
        rate = samples / max(time.monotonic() - self._began, 1e-9)
        return f"{rate:.{0 if rate >= 10 else 2}f} samples/s"

    def _print(self, line: str) -> None:
        self._console.print(Text(line), soft_wrap=True)


def _show(scores: MetricScores) -> str:
    values = scores.mean_raw().items()
    return "  ".join(f"{name} {value.item():#.4g}".rstrip(".") for name, value in values)


def _left(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}:{minutes:02}:{rest:02} left" if hours else f"{minutes}:{rest:02} left"

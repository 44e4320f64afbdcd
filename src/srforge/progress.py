"""How far a long piece of work has come, on standard error."""

import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager

QUIET_SECONDS, LINE_SECONDS = 2.0, 10.0


@contextmanager
def progress_bar(label: str) -> Iterator[Callable[[float, int], object] | None]:
    """Yield a callback for `(done, total)`, or None if standard error is not a terminal."""
    if not sys.stderr.isatty() or os.environ.get("RANK", "0") != "0":
        yield None
        return
    from rich import progress
    from rich.console import Console

    columns = label, progress.BarColumn(), progress.MofNCompleteColumn()
    with progress.Progress(
        *columns,
        progress.TimeRemainingColumn(),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
    ) as bar:
        task = bar.add_task(label, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)


def with_progress[Item](items: Iterable[Item], label: str, total: int) -> Iterator[Item]:
    """The items. Once they take long, a terminal gets a bar, and a log gets a line now and then."""
    if os.environ.get("RANK", "0") != "0":
        yield from items
        return
    due, show = time.monotonic() + QUIET_SECONDS, None
    with ExitStack() as stack:
        for done, item in enumerate(items, 1):
            if show is None and done < total and time.monotonic() >= due:
                if (show := stack.enter_context(progress_bar(label))) is None:
                    print(f"{label}: {done}/{total}", file=sys.stderr, flush=True)
                due = time.monotonic() + LINE_SECONDS
            if show is not None:
                show(done, total)
            yield item

"""What commands print: notices on standard error, results on standard output."""

import io
import logging
import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager


def is_main_process() -> bool:
    """False for all but the first of the processes that torchrun starts."""
    return os.environ.get("RANK", "0") == "0"


def show(text: str) -> None:
    """Print a result. Files and pipes get UTF-8, which Windows would not give them."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        encoding = None if sys.stdout.isatty() else "utf-8"
        sys.stdout.reconfigure(encoding=encoding, errors="backslashreplace")
    try:
        print(text, flush=True)
    except BrokenPipeError:
        # A reader such as `head` has had enough. The command still has its files to write.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


class _Notices(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # A progress display swaps sys.stderr while it runs, so it is looked up each time.
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        print(prefix + record.getMessage(), file=sys.stderr, flush=True)


@contextmanager
def notices() -> Iterator[None]:
    """Print warnings, and what the package logs, inside the block."""
    logger, handler = logging.getLogger("srforge"), _Notices()
    level = logger.level
    logger.setLevel(logging.INFO if is_main_process() else logging.WARNING)
    logger.addHandler(handler)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: logger.warning("%s", message)
            yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)


def table(rows: Sequence[Sequence[str]], labels: int = 1) -> str:
    """Aligned columns: the first `labels` to the left and the rest to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join(
            cell.ljust(width) if index < labels else cell.rjust(width)
            for index, (cell, width) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in rows
    )

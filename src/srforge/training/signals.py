"""Leaving in good order when a scheduler or the user asks the process to end."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any, NoReturn

_STOPS = [getattr(signal, n) for n in ("SIGINT", "SIGTERM", "SIGUSR1") if hasattr(signal, n)]
_NOTICE = b"\nSaving at the end of this step. Press Ctrl-C again to stop at once.\n"


def leave(number: int, _: object = None) -> NoReturn:
    """End the program as this signal asks, through every `finally`."""
    raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)


@contextmanager
def _handling(number: int, handler: Callable[[int, Any], object]) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, before)


def _is_unclaimed(number: int) -> bool:
    return signal.getsignal(number) in (signal.SIG_DFL, signal.default_int_handler, leave)


@contextmanager
def sigterm_as_exit() -> Iterator[None]:
    """Inside the block SIGTERM raises `SystemExit`, unless the program handles it itself."""
    with ExitStack() as stack:
        if _is_unclaimed(signal.SIGTERM):
            stack.enter_context(_handling(signal.SIGTERM, leave))
        yield


class Signals:
    """Holds back requests to stop, and the deaths of loader workers, so that a step stays whole.

    Attributes:
        received: The number of the first signal that asked to stop, or 0.
    """

    def __init__(self) -> None:
        self.received, self._process = 0, os.getpid()
        self._interruptible = self._reading = False
        self._death: Exception | None = None
        self._handlers, self._holds_deaths = ExitStack(), False

    @contextmanager
    def held(self) -> Iterator[None]:
        """Take over the signals that the program does not handle or ignore itself."""
        with self._handlers:
            for number in filter(_is_unclaimed, _STOPS):
                self._handlers.enter_context(_handling(number, self._on_stop))
            yield

    @contextmanager
    def reading(self, interruptible: bool = False) -> Iterator[None]:
        """A block that may wait for workers, so their death is raised. So may a stop be."""
        try:
            self._reading, self._interruptible = True, interruptible
            if self._death:
                raise self._death
            yield
        finally:
            self._reading = self._interruptible = False
            self._hold_deaths()

    def _hold_deaths(self) -> None:
        """Once it has workers, PyTorch raises at their death, wherever the program is."""
        number = getattr(signal, "SIGCHLD", 0)
        if number and not self._holds_deaths and callable(usual := signal.getsignal(number)):
            self._holds_deaths = True
            held = partial(self._on_child, usual)
            self._handlers.callback(self._excuse_late_deaths, held)
            self._handlers.enter_context(_handling(number, held))

    def _excuse_late_deaths(self, held: Callable[[int, Any], object]) -> None:
        """A program that is ending needs no traceback for workers that its signal also ended."""
        if self.received not in (0, signal.SIGINT):
            signal.signal(signal.SIGCHLD, held)

    def _on_stop(self, number: int, _: object) -> None:
        # Schedulers and launchers may each send SIGTERM, so only Ctrl-C can insist.
        insists = self.received and number == signal.SIGINT
        self.received = self.received or number
        if insists or self._interruptible or os.getpid() != self._process:
            self._interruptible = False
            leave(number)
        if number == signal.SIGINT:
            with suppress(OSError):
                os.write(2, _NOTICE)  # The signal may have broken into a call of `logging`.

    def _on_child(self, usual: Callable[[int, Any], object], number: int, frame: object) -> None:
        try:
            usual(number, frame)
        except RuntimeError as error:
            self._death = error
            if self._reading:
                raise

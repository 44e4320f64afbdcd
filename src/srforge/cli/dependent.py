"""The `srforge` command for a sweep's runs: it ends with the process that started it."""

import os
import signal
import threading

from srforge.cli import main


def _end_with_parent() -> None:
    """The parent holds the other end of standard input, which closes however it dies."""
    os.read(0, 1)
    os.kill(os.getpid(), signal.SIGTERM)


if __name__ == "__main__":
    threading.Thread(target=_end_with_parent, daemon=True).start()
    raise SystemExit(main())

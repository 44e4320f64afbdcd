"""`skipped.jsonl`: the damaged files that a run has done without, as they were at the time."""

import hashlib
import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from srforge.errors import BadFileError
from srforge.experiment.build.run_files import CONFIG

SKIPPED = "skipped.jsonl"


def sha256(path: str | Path) -> str:
    with Path(path).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def note_skipped(out: Path, error: BadFileError) -> None:
    """Add a file, once the folder is a run's. Any process may call this, and often."""
    assert error.damaged is not None
    file = error.damaged.absolute()
    with suppress(OSError):  # The log has it too.
        if (out / CONFIG).exists() and str(file) not in skipped_files(out):
            facts = {"file": str(file), "size": file.stat().st_size, "sha256": sha256(file)}
            with (out / SKIPPED).open("a") as listing:
                listing.write(json.dumps(facts | {"error": str(error)}) + "\n")


def skipped_files(out: Path) -> dict[str, Any]:
    """What was noted of each file, by its absolute path."""
    found = {}
    for line in (out / SKIPPED).read_bytes().splitlines() if (out / SKIPPED).is_file() else ():
        with suppress(ValueError, LookupError, TypeError):  # A full disk may have cut it off.
            facts = json.loads(line)
            found[facts["file"]] = {"size": facts["size"], "sha256": facts["sha256"]}
    return found

"""The samples that an earlier call has finished, with the same model and from the same files."""

import json
import uuid
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from srforge.data import FieldSpec
from srforge.dataset.fingerprint import fingerprint
from srforge.dataset.sources.finding import Files
from srforge.dataset.sources.reading import companions
from srforge.files.overwrite import append_record, content_digest, read_record


class Finished:
    """Notes in a folder's record which results a `recipe` has made from which inputs."""

    def __init__(self, folder: Path, recipe: object) -> None:
        self._folder, self._recipe = folder, uuid.uuid4().hex
        with suppress(RuntimeError, ValueError):  # A model that cannot be described is always run.
            self._recipe = fingerprint(recipe, watch_paths=False)
        self._made: dict[str, list[dict[str, str]]] = {}
        for line in read_record(folder):
            with suppress(ValueError, TypeError, KeyError):  # Another kind of line, or half of one.
                noted = json.loads(line)
                self._made.setdefault(noted["from"], []).append(dict(noted["results"]))

    def key(self, name: str, inputs: Files, fields: Mapping[str, FieldSpec]) -> str:
        """Changes with the recipe, and with anything in or beside the sample's files."""
        paths = [path for frames in inputs.values() for path in frames]
        beside = (companions(path, fields[key[0]]) for key in inputs for path in inputs[key])
        paths += dict.fromkeys(path for each in beside for path in each)
        contents = [(path.name, content_digest(path)) for path in paths]
        return fingerprint(self._recipe, name, contents, watch_paths=False)[:32]

    def results(self, key: str) -> list[Path]:
        """The results under this key, if all of them are still as they were written."""
        for results in self._made.get(key, ()):
            paths = {self._folder / name: digest for name, digest in results.items()}
            if all(path.is_file() and content_digest(path) == paths[path] for path in paths):
                return list(paths)
        return []

    def add(self, key: str, results: Sequence[Path]) -> None:
        made = {path.relative_to(self._folder).as_posix(): content_digest(path) for path in results}
        append_record(self._folder, json.dumps({"from": key, "results": made}).encode())

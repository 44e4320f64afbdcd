"""Results in one zip file, as challenges want them submitted."""

import zipfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from srforge.dataset.sources.finding import Files
from srforge.errors import BadFileError
from srforge.files.overwrite import writing_result


def is_archive(path: Path) -> bool:
    return path.suffix.lower() == ".zip" and not path.is_dir()


def by_own_folders(samples: Mapping[str, Files]) -> dict[str, Files]:
    """`RED_imgset1160` as `imgset1160`, unless two samples would then have one name."""

    def own_name(name: str, files: Files) -> str:
        first = next(iter(files.values()))[0]
        folders = [] if name.endswith(first.stem) else [folder.name for folder in first.parents]
        return next((folder for folder in folders if name.endswith(f"_{folder}")), name)

    renamed = {own_name(name, files): files for name, files in samples.items()}
    return renamed if len(renamed) == len(samples) else dict(samples)


def write_archive(path: Path, fill: Callable[[Path], Sequence[Path]], overwrite: bool) -> None:
    """Pack the results that `fill` saves in a folder. Nothing is left if it fails."""
    with (
        writing_result(path, overwrite) as temporary,
        TemporaryDirectory(prefix=".partial-", dir=path.parent) as folder,
        zipfile.ZipFile(temporary, "w") as archive,  # Images are compressed already.
    ):
        try:
            results = fill(Path(folder))
        except BadFileError as error:
            if not (failures := getattr(error, "failures", None)):
                raise
            causes = "".join(f"\n  {name}: {cause}" for name, cause in failures.items())
            raise BadFileError(f"{path} was not written. Mend these samples:{causes}") from error
        for result in results:
            archive.write(result, result.relative_to(folder))

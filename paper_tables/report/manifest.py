"""Writes a report's files together with a list of their checksums, and finds the files that no longer fit it."""

import hashlib
import os
import re
from pathlib import Path

# Lists the files that we wrote, in the format of `sha256sum`. No other file is ever removed, as the folder may
# hold the user's own figures.
MANIFEST = ".generated"
PAGE = "report.html"
# Earlier releases listed the names without checksums. A name can never lead out of the folder.
_LINE = re.compile(r"(?:(?P<checksum>[0-9a-f]{64})  )?(?P<name>(?:tables/|figures/)?[a-z0-9-]+\.[a-z]+)")


def replace_files(folder: Path, files: dict[str, bytes]) -> None:
    """Writes `files`, and removes the tables and figures of an earlier report that are not among them."""
    for name in _listed(folder).keys() - files.keys():
        if "/" in name:
            (folder / name).unlink(missing_ok=True)
    # The page is listed last, so a list that lacks it was cut short.
    names = sorted(files, key=lambda name: name == PAGE)
    manifest = "".join(f"{_checksum(files[name])}  {name}\n" for name in names)
    for name, content in {MANIFEST: manifest.encode(), **files}.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        # The rename is atomic, so a reader never sees half a file.
        draft = path.with_name(f".{path.name}.{os.getpid()}")
        try:
            draft.write_bytes(content)
        except OSError as error:
            draft.unlink(missing_ok=True)
            error.filename = str(path)  # The error of a full disk names no file.
            raise
        draft.replace(path)


def damaged_files(folder: Path) -> list[str]:
    """The files of the report in `folder` that are missing, or have changed since they were written."""
    listed = _listed(folder)
    if not listed.get(PAGE):
        return [MANIFEST]
    return [
        name
        for name, checksum in listed.items()
        if not (folder / name).is_file() or _checksum((folder / name).read_bytes()) != checksum
    ]


def _listed(folder: Path) -> dict[str, str | None]:
    manifest = folder / MANIFEST
    lines = manifest.read_text(encoding="utf-8", errors="replace").splitlines() if manifest.exists() else []
    return {match["name"]: match["checksum"] for line in lines if (match := _LINE.fullmatch(line))}


def _checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()

"""Writes a report's files together with a list of their checksums, and finds the files that no longer fit it."""

import hashlib
import os
import re
from pathlib import Path

from paper_tables.errors import TableError
from paper_tables.table import join_distinct

# Lists the files that we wrote, in the format of `sha256sum`. No other file is ever replaced or removed, as the
# folder may hold the user's own paper.
MANIFEST = ".generated"
PAGE = "report.html"
# Earlier releases listed the names without checksums. A name can never lead out of the folder.
_LINE = re.compile(r"(?:(?P<checksum>[0-9a-f]{64})  )?(?P<name>(?:tables/|figures/)?[a-z0-9-]+\.[a-z]+)")


def replace_files(folder: Path, files: dict[str, bytes], repair: bool = False) -> None:
    """Writes `files`, and removes the tables and figures of an earlier report that are not among them.

    With `repair`, a file that has changed since we wrote it counts as damaged, and not as the user's work.
    """
    listed = _listed(folder)
    checksums = {name: _checksum(files[name]) for name in sorted(files, key=lambda name: name == PAGE)}

    def is_ours(name: str) -> bool:
        if not (folder / name).is_file():
            return False
        if repair and (name in listed or PAGE not in listed):
            return True
        known = listed.get(name, [])
        return "" in known or _checksum((folder / name).read_bytes()) in (*known, checksums.get(name))

    in_the_way = [name for name in files if os.path.lexists(folder / name) and not is_ours(name)]
    if not (listed or repair) and os.path.lexists(folder / MANIFEST):
        in_the_way.append(MANIFEST)
    if in_the_way:
        raise TableError(
            f"The report would overwrite files in {folder} that are yours, or that you have edited: "
            f"{join_distinct(in_the_way)}. Move them away, or write the report to another folder."
        )
    for name in listed.keys() - files.keys():
        if "/" in name and is_ours(name):
            (folder / name).unlink()
    # Until all files are written, the list has their old checksums too, so that an interruption disowns none.
    old = "".join(_line(name, checksum) for name in checksums for checksum in listed.get(name, ()))
    new = "".join(_line(name, checksum) for name, checksum in checksums.items())
    for name, content in [(MANIFEST, (old + new).encode()), *files.items(), (MANIFEST, new.encode())]:
        _write(folder / name, content)


def _write(path: Path, content: bytes) -> None:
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
    # The page is listed last, so a list that lacks it was cut short.
    if not any(listed.get(PAGE, ())):
        return [MANIFEST]
    return [
        name
        for name, checksums in listed.items()
        if not (folder / name).is_file() or _checksum((folder / name).read_bytes()) != checksums[-1]
    ]


def _listed(folder: Path) -> dict[str, list[str]]:
    """The checksums that each file may have, the newest last. An empty one stands for any."""
    manifest = folder / MANIFEST
    lines = manifest.read_text(encoding="utf-8", errors="replace").splitlines() if manifest.exists() else []
    listed: dict[str, list[str]] = {}
    for match in filter(None, map(_LINE.fullmatch, lines)):
        listed.setdefault(match["name"], []).append(match["checksum"] or "")
    return listed


def _line(name: str, checksum: str) -> str:
    return f"{checksum}  {name}\n" if checksum else f"{name}\n"


def _checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()

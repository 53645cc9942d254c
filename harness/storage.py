"""The default folders, atomic writes, versioned JSON and digests."""

import errno
import hashlib
import json
import os
import re
import shutil
import time
import tomllib
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import platformdirs
from boltons.fileutils import atomic_save

from harness.errors import InputError, unknown
from slurm.locks import confirm

FORMAT = 2
DRAFT_SUFFIX = ".draft"


class Damaged(InputError):
    """A stored file does not hold what was written to it."""


@contextmanager
def naming(path: Path) -> Iterator[None]:
    """Adds the path to an OSError, because one from writing to an open file names no file."""
    try:
        yield
    except OSError as error:
        if error.errno and error.filename is None:
            error.filename = str(path)
        raise


def draft_of(path: Path) -> Path:
    """A new name to write under. It is cut to keep within the limit on a file name's length."""
    return path.with_name(f".{path.name[:100]}.{uuid.uuid4().hex[:8]}{DRAFT_SUFFIX}")


@contextmanager
def saving(path: Path, draft: Path | None = None) -> Iterator[BinaryIO]:
    """Yields a file that replaces `path` once it is complete."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with naming(path), atomic_save(path.as_posix(), part_file=(draft or draft_of(path)).name) as file:
        yield file
        file.flush()
        confirm()


def write_bytes(path: Path, content: bytes) -> None:
    with saving(path) as file:
        file.write(content)


def copy_file(source: Path, target: Path) -> None:
    with source.open("rb") as original, saving(target) as copy:
        shutil.copyfileobj(original, copy)


def link_or_copy(source: Path, target: Path) -> None:
    """Weights are large, and are never written in place, so they are linked where the file system allows it."""
    try:
        target.parent.mkdir(exist_ok=True)
        target.hardlink_to(source)
    except OSError:
        copy_file(source, target)


def json_bytes(content: Mapping[str, Any]) -> bytes:
    return json.dumps({"format": FORMAT, **content}, indent=1, allow_nan=False).encode() + b"\n"


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    write_bytes(path, json_bytes(content))


def _read_replaceable(path: Path) -> str:
    """On NFS, an open file goes stale if another node replaces it. Opening it again finds the new file."""
    for pause in (0.1, 0.5, 2):
        try:
            return path.read_text()
        except OSError as error:
            if error.errno != errno.ESTALE:
                raise
            time.sleep(pause)
    return path.read_text()


@contextmanager
def parsing(path: Path) -> Iterator[None]:
    """Raises Damaged if the block finds that the file's content is not of the shape that we write."""
    try:
        yield
    except (ValueError, LookupError, TypeError, AttributeError):
        raise Damaged(
            f"{path} is damaged, or was not written by yuriibench: restore it from a copy"
        ) from None


def read_versioned(path: Path) -> tuple[dict[str, Any], int]:
    """A JSON file's content, and its format."""
    with parsing(path):
        content = json.loads(_read_replaceable(path))
        version = int(content.pop("format"))
    check_format(version, path)
    return content, version


def read_json(path: Path) -> dict[str, Any]:
    return read_versioned(path)[0]


def check_format(version: int, path: Path) -> None:
    if version > FORMAT:
        raise InputError(
            f"{path} has format {version}, and this release reads up to {FORMAT}: upgrade yuriibench"
        )


def decode_text(content: bytes) -> str:
    """A user's text is UTF-8, unless its byte-order mark says otherwise."""
    import webencodings  # It is late, so that the rest of this module needs only the standard library.

    return str(webencodings.decode(content, "utf-8", errors="strict")[0])


def read_toml(path: Path) -> dict[str, Any]:
    """Reads a file that a user wrote, perhaps on Windows. Its `format` key is optional."""
    try:
        text = decode_text(path.read_bytes())
        content = tomllib.loads(text)
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise InputError(f"{path}, line {line}: not UTF-8; save the file as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        # The line is shown in ASCII, which spells out a no-break space or a curly quote.
        place = re.search(r"at line (\d+)", str(error))
        shown = ": " + ascii(text.split("\n")[int(place[1]) - 1].removesuffix("\r")[:120]) if place else ""
        raise InputError(f"{path} is not valid TOML: {error}{shown}") from None
    version = content.pop("format", FORMAT)
    if not isinstance(version, int):
        raise InputError(f"{path}: format must be a whole number, such as {FORMAT}")
    check_format(version, path)
    return content


def locate(kind: str, name: str, built_in: Mapping[str, Path], beside: Path = Path(), hint: str = "") -> Path:
    """The file that a user means by a built-in name or a path."""
    path = built_in.get(name) or beside / Path(name).expanduser()
    if path.is_file():
        return path
    if path.suffix or "/" in name:
        raise InputError(f"the {kind} {path} does not exist{hint}")
    raise unknown(kind, name, built_in)


def digest_of(content: object, length: int = 12) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:length]


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def bytes_under(path: Path) -> int:
    return sum(file.stat().st_size for file in path.rglob("*") if file.is_file())


def readable_size(count: float) -> str:
    for unit, size in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6)):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count / 1e3:.0f} kB"


def require_space(path: Path, needed: float, purpose: str) -> None:
    nearest_existing = next(folder for folder in (path, *path.parents) if folder.exists())
    free = shutil.disk_usage(nearest_existing).free
    if free < needed:
        raise InputError(
            f"{purpose} needs about {readable_size(needed)} in {path}, and {readable_size(free)} is free: "
            "free some space, or set YURIIBENCH_ROOT to a larger disk"
        )


def _from_environment(name: str) -> Path | None:
    return Path(os.environ[name]).expanduser().resolve() if os.environ.get(name) else None


def cache_folder() -> Path:
    root = _from_environment("YURIIBENCH_ROOT")
    fallback = root / "cache" if root else platformdirs.user_cache_path("yuriibench")
    return _from_environment("YURIIBENCH_CACHE") or fallback


def results_folder() -> Path:
    return (_from_environment("YURIIBENCH_ROOT") or Path()) / "results"

"""Finds the data files at a path that a user gave, with the format and the split of each."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Mapping
from pathlib import Path

from harness.errors import InputError

Splits = dict[str, list[Path]]

FORMATS = {
    ".jsonl": "json",
    ".ndjson": "json",
    ".json": "json",
    ".parquet": "parquet",
    ".csv": "csv",
    ".tsv": "csv",
    ".txt": "text",
    ".text": "text",
    ".bin": "tokens",
}
COMPRESSIONS = (".gz", ".bz2", ".xz")
ENDINGS = f"{', '.join(FORMATS)}, also with {', '.join(COMPRESSIONS)}"
_SPLIT_WORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
    "test": "test",
}
_NOT_DATA = re.compile(
    r"readme|licen[cs]e|dataset_(infos?|dict)\.json|meta(data)?\.|manifest\.json", re.IGNORECASE
)


def is_compressed(path: Path) -> bool:
    return path.suffix.lower() in COMPRESSIONS


def format_of(path: Path) -> str | None:
    """A value of FORMATS, "saved" for a folder from `datasets`' save_to_disk, or None for anything else."""
    if path.is_dir():
        return "saved" if (path / "state.json").exists() else None
    plain = path.with_suffix("") if is_compressed(path) else path
    return FORMATS.get(plain.suffix.lower())


def _split_of(relative: Path) -> str | None:
    """The file's name decides its split. If it names none, the nearest folder that does decides."""
    for part in reversed(relative.parts):
        named = {_SPLIT_WORDS[word] for word in re.findall(r"[a-z]+", part.lower()) if word in _SPLIT_WORDS}
        if len(named) > 1:
            raise InputError(f"the name of {relative} fits both {' and '.join(sorted(named))}: rename it")
        if named:
            return named.pop()
    return None


def _natural_order(path: Path) -> list[tuple[int, str]]:
    """A sort key that puts part-9 before part-10."""
    return [(int(part), "") if part.isdecimal() else (-1, part) for part in re.split(r"(\d+)", str(path))]


def _data_files(folder: Path) -> list[Path]:
    found = []
    for path in folder.iterdir():
        if path.name.startswith((".", "__")) or _NOT_DATA.match(path.name):
            continue
        if format_of(path):
            found.append(path)
        elif path.is_dir():
            found += _data_files(path)
    return found


def _splits_by_name(folder: Path) -> dict[str | None, list[Path]]:
    splits: dict[str | None, list[Path]] = defaultdict(list)
    for path in sorted(_data_files(folder), key=_natural_order):
        splits[_split_of(path.relative_to(folder))].append(path)
    # nanoGPT leaves the source text next to the token files that it made from it.
    if "train" in splits and all(format_of(path) == "tokens" for path in splits["train"]):
        splits.pop(None, None)
    return splits


def find_splits(
    path: Path, formats: Collection[str] | None = None, layout: Mapping[str, str] | None = None
) -> dict[str | None, list[Path]]:
    """The data files at a path by their split: train, validation, test, or None if no name gives one.

    With `formats`, files of other formats are ignored. `layout` gives a glob pattern for each split of a hub
    repository, and is used instead of the names if the folder is a clone of that repository.
    """
    splits: dict[str | None, list[Path]] = {}
    if format_of(path):
        splits = {None: [path]}
    elif path.is_dir():
        splits = {split: sorted(path.glob(pattern)) for split, pattern in (layout or {}).items()}
        is_clone = any(files for split, files in splits.items() if split != "train")
        if not is_clone:
            splits = _splits_by_name(path)
    if formats:
        splits = {split: [f for f in files if format_of(f) in formats] for split, files in splits.items()}
    return {split: files for split, files in splits.items() if files}


def _format_and_compression(path: Path) -> Hashable:
    return format_of(path), is_compressed(path)


def require_one_format(
    folder: Path, split: str, files: list[Path], kind: Callable[[Path], Hashable] = _format_and_compression
) -> None:
    """Files of two kinds in one split are probably two copies of the same data."""
    one_of_each = list({kind(file): file.relative_to(folder) for file in files}.values())
    if len(one_of_each) > 1:
        raise InputError(
            f"{folder} holds {split} data in two formats, {one_of_each[0]} and {one_of_each[1]}, perhaps the "
            "same data twice: point to one file, or keep one format in the folder"
        )

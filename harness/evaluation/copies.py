"""Finds a task's files, in what a user points to or on the hub."""

from dataclasses import dataclass
from pathlib import Path

from harness.data import hub
from harness.data.sources import format_of, named_splits
from harness.errors import InputError
from harness.evaluation.catalogue import BENCHMARKS
from harness.evaluation.items import Item, read_items

# CSV and plain text cannot hold a list of choices.
_FORMATS = ("json", "parquet", "saved")


@dataclass(frozen=True)
class Copy:
    """One copy of a task's data. It holds only paths, so that it can be sent to a job."""

    task: str
    scored: tuple[Path, ...]
    train: tuple[Path, ...] = ()

    def items(self) -> list[Item]:
        items = self._read(BENCHMARKS[self.task].split, self.scored)
        if not items:
            raise InputError(f"{self.scored[0]} is empty: it holds no item of {self.task}")
        return items

    def examples(self) -> list[Item]:
        return self._read("train", self.train)

    def _read(self, split: str, files: tuple[Path, ...]) -> list[Item]:
        items, whole = read_items(self.task, files), BENCHMARKS[self.task].hub.rows[split]
        if len(items) > whole:
            raise InputError(
                f"{', '.join(map(str, files))}: {len(items):,} items are more than the {whole:,} of "
                f"{self.task}'s {split} split: point to a copy of this task alone"
            )
        return items


def _splits_in(task: str, folder: Path) -> tuple[list[Path], list[Path]]:
    benchmark = BENCHMARKS[task]
    # A clone of the hub's repository comes first, since ARC's holds a second task.
    as_on_hub = [sorted(folder.glob(benchmark.hub.files[split])) for split in (benchmark.split, "train")]
    if as_on_hub[0]:
        return as_on_hub[0], as_on_hub[1]
    found = named_splits(folder)
    usable = {split: [f for f in files if format_of(f) in _FORMATS] for split, files in found.items()}
    scored, train = usable.get(benchmark.split, []), usable.get("train", [])
    if not scored:
        raise InputError(
            f"{folder} holds no JSON Lines or Parquet file with `{benchmark.split}` in its name, which is the "
            f"split that {task} is scored on: rename the file, or point to it"
        )
    for files in (scored, train):
        if len(kinds := {file.suffix.lower(): file.name for file in files}) > 1:
            raise InputError(
                f"{folder} holds {' and '.join(kinds.values())}, perhaps the same items twice: keep one format"
            )
    return scored, train


def local_copy(task: str, path: Path) -> Copy:
    """A single file is the split to score. A folder may hold the training split too."""
    path = path.resolve()
    if not path.exists():
        raise InputError(f"--data {task}={path}: there is no such file or folder")
    if format_of(path) in _FORMATS:
        return Copy(task, (path,))
    if not path.is_dir():
        raise InputError(
            f"{path} cannot hold {task}, whose rows have lists in them: use JSON Lines (.jsonl), Parquet, "
            "or a folder saved by `datasets`"
        )
    scored, train = _splits_in(task, path)
    return Copy(task, tuple(scored), tuple(train))


def hub_copy(task: str) -> Copy:
    """From the cache, which is filled from the hub if need be."""
    benchmark = BENCHMARKS[task]
    files = hub.download(task, benchmark.hub)
    return Copy(task, tuple(files[benchmark.split]), tuple(files["train"]))

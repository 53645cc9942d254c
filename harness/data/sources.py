"""Sorts the files at a user's path or hub address into splits, and says why any file is left out."""

import itertools
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatch
from pathlib import Path
from typing import NamedTuple, Self
from urllib.parse import quote, unquote

from harness import storage
from harness.data import hub
from harness.data.documents import (
    ENDINGS,
    MANY_FILES,
    SPLIT_WORDS,
    estimated_text_bytes,
    format_by_name,
    format_of,
    is_compressed,
    splits_in,
    uncompressed_name,
)
from harness.errors import InputError
from harness.storage import Damaged, digest_of, read_json, write_json
from harness.terminal import notice

_NOT_DATA = re.compile(
    r"readme|licen[cs]e|dataset_(infos?|dict)\.json|meta(data)?\.|manifest\.json|state\.json$", re.IGNORECASE
)
_ADDRESS = re.compile(
    r"hf://datasets/(?P<repository>\w[\w.-]*/\w[\w.-]*)"
    r"(?:@(?P<revision>refs/(?:convert|pr)/[^/]+|[^/]+))?(?:/(?P<path>.*))?"
)


@dataclass
class DataFiles:
    root: Path
    # By split: train, validation, test, or None if no name gives one.
    splits: dict[str | None, list[Path]] = field(default_factory=dict)
    # Why files are left out, and what a user may not expect of those that are used.
    remarks: dict[str, list[Path]] = field(default_factory=dict)

    def leave_out(self, files: Iterable[Path], reason: str) -> None:
        if dropped := set(files):
            self.remarks.setdefault(f"left out, as {reason}", []).extend(dropped)
            kept = {split: [f for f in files if f not in dropped] for split, files in self.splits.items()}
            self.splits = {split: files for split, files in kept.items() if files}

    def used(self) -> list[Path]:
        return [file for files in self.splits.values() for file in files]

    def named_splits(self) -> hub.Splits:
        """The training split comes first, and files of no split count as that."""
        splits = {split or "train": files for split, files in self.splits.items()}
        return {split: splits[split] for split in ("train", "validation", "test") if split in splits}

    def listed(self, files: Collection[Path], most: int | None = None) -> str:
        names = [str(file.relative_to(self.root)) for file in sorted(files, key=_natural_order)[:most]]
        more = len(files) - len(names)
        return ", ".join(names) + (f" and {more:,} more" if more else "")

    def notices(self, most: int | None = None) -> list[str]:
        """Each notice names at most `most` files."""
        return [f"{what}: {self.listed(files, most)}" for what, files in self.remarks.items() if files]


def _natural_order(path: Path) -> list[tuple[int, str]]:
    """A sort key that puts part-9 before part-10."""
    return [(int(part), "") if part.isdecimal() else (-1, part) for part in re.split(r"(\d+)", str(path))]


def _title(file: Path) -> tuple[str, ...]:
    """The words of a name without its split, numbers and ending. The files of one data set share them."""
    words = re.split(r"[\W_]+", uncompressed_name(file).stem.lower())
    return tuple(word for word in words if word.isalpha() and word not in SPLIT_WORDS)


def _split_of(relative: Path) -> str | None:
    """The last part of the path that names a split decides."""
    for part in reversed(relative.parts):
        named = splits_in(part)
        if named == {"train"}:  # This refuses val/train-ride.txt, which would otherwise be trained on.
            named |= {SPLIT_WORDS[folder] for folder in relative.parts if folder in SPLIT_WORDS}
        if len(named) > 1:
            raise InputError(f"the name of {relative} fits both {' and '.join(sorted(named))}: rename it")
        if named:
            return named.pop()
    return None


def _single_documents(files: Sequence[Path]) -> set[Path]:
    """Finds the files that only seem to name a split or a description of the data.

    In a folder of many text files, blood-test.txt is one more document. But test.txt, and wiki_test.txt beside
    wiki_1.txt, still name a split.
    """
    texts = [file for file in files if format_by_name(file) == "text"]
    plain = [file for file in texts if not splits_in(file.name)]
    if len(plain) < max(MANY_FILES, len(texts) / 2):
        return set()
    titles = {(), ("readme",), ("license",), ("licence",)}
    titles |= {_title(file) for file in plain if not _NOT_DATA.match(file.name)}
    suspects = (file for file in texts if splits_in(file.name) or _NOT_DATA.match(file.name))
    return {file for file in suspects if _title(file) not in titles}


def _why_no_data(file: Path, root: Path, is_document: bool) -> str | None:
    parts = file.relative_to(root).parts
    if any(part.startswith((".", "__")) for part in parts):
        return "hidden"
    if any(map(_NOT_DATA.match, parts[:-1] if is_document else parts)):
        return "the name is that of a description of data"
    if re.fullmatch(r"cache-[0-9a-f]+.*\.arrow", file.name):
        return "`datasets` derived it from the other files"
    return None if format_of(file) else "the name has no ending of a format that can be read"


def _leave_out_second_copies(found: DataFiles) -> None:
    """Tools leave a data set's other forms beside it."""
    present = set(found.used())
    packed = (file for file in present if is_compressed(file) and uncompressed_name(file) in present)
    found.leave_out(packed, "its decompressed copy is read")
    training = found.splits.get("train") or found.splits.get(None, [])
    if not all(format_of(file) == "tokens" for file in training):
        arrays = (file for file in found.used() if file.suffix == ".npy")  # Such as val_labels.npy.
        found.leave_out(arrays, "data in another format lies beside it")
    elif "train" in found.splits:
        found.leave_out(found.splits.get(None, []), "the token files beside it are read")


def sort_files(root: Path, files: Iterable[Path], layout: Mapping[str, str] | None = None) -> DataFiles:
    """Decides by their names alone, so the files need not have been downloaded.

    `layout` gives a glob pattern for each split of a hub repository, and decides instead if the files are
    those of that repository.
    """
    found, files = DataFiles(root), sorted(files, key=_natural_order)
    by_layout = {
        split: [file for file in files if file.relative_to(root).match(pattern)]
        for split, pattern in (layout or {}).items()
    }
    if any(matches for split, matches in by_layout.items() if split != "train"):
        found.splits = {split: matches for split, matches in by_layout.items() if matches}
        found.leave_out(set(files) - set(found.used()), "the repository keeps this data set in other files")
        return found
    documents = _single_documents(files)
    for file in files:
        if reason := _why_no_data(file, root, file in documents):
            found.remarks.setdefault(f"left out, as {reason}", []).append(file)
        else:
            named_by = (file.parent if file in documents else file).relative_to(root)
            found.splits.setdefault(_split_of(named_by), []).append(file)
    _leave_out_second_copies(found)
    found.remarks["taken for documents, whatever words their names hold"] = [*documents & set(found.used())]
    return found


def _walk(folder: Path) -> Iterator[Path]:
    """Yields the files. A folder that is hidden, or is one saved data set, counts as a file."""
    for path in folder.iterdir():
        if path.is_dir() and not path.name.startswith(".") and not format_of(path):
            yield from _walk(path)
        else:
            yield path


def _require_one_dataset(folder: Path, files: Sequence[Path]) -> None:
    """Hugging Face's caches hold many data sets, configurations and revisions side by side."""
    built = {file.parent for file in files if file.name == "dataset_info.json"}
    versions = built & {file.parent for file in files if file.suffix == ".arrow"}
    snapshots = (re.match(r".*/datasets--[^/]+/snapshots/[^/]+", str(file)) for file in files)
    if len(versions := versions | {Path(snapshot[0]) for snapshot in snapshots if snapshot}) > 1:
        choices = ", ".join(str(version) for version in sorted(versions)[:10])
        raise InputError(f"{folder} holds {len(versions)} data sets or revisions. Point to one: {choices}")


def absolute(path: Path) -> Path:
    """Resolves links, except one to a file without an ending, which is how the hub's cache stores its files."""
    resolved = path.resolve()
    return path.parent.resolve() / path.name if resolved.is_file() and not format_of(resolved) else resolved


def find_files(path: Path, layout: Mapping[str, str] | None = None) -> DataFiles:
    """The data in a file or a folder. A single file has no split, whatever its name."""
    if format_of(path):
        return DataFiles(path.parent, {None: [path]})
    if not path.is_dir():
        raise InputError(f"cannot tell the format of {path} from its name: it must end in one of {ENDINGS}")
    _require_one_dataset(path, files := list(_walk(path)))
    return sort_files(path, files, layout)


def require_one_format(found: DataFiles, split: str, files: Sequence[Path]) -> None:
    """Files with two endings are probably two copies of the same data. Only shards may differ in compression."""
    kinds = list({(uncompressed_name(f).suffix.lower(), f.suffix.lower()): f for f in files}.values())
    # The paths of shards differ in their numbers, and in nothing else.
    is_one_series = len({re.sub(r"\d+", "0", str(uncompressed_name(file))) for file in kinds}) == 1
    if len(kinds) > 1 and not (is_one_series and len(set(map(uncompressed_name, files))) == len(files)):
        raise InputError(
            f"{found.root} holds {split} data in two formats, {found.listed(kinds[:2])}, perhaps the same data "
            "twice: point to one file, or keep one format in the folder"
        )


def for_training(found: DataFiles, origin: str, held_out: bool) -> DataFiles:
    """Keeps the training files, and any validation files. Files of no split are training files."""
    if "train" in found.splits and None in found.splits:
        raise InputError(
            f"{origin} holds training files, and also {found.splits[None][0].name}, whose split is unclear: "
            "move it away, or put train or validation in its name"
        )
    found.leave_out(found.splits.get("test", []), "the name has the word test, and a test split is not used")
    if held_out:
        found.leave_out(found.splits.get("validation", []), "data.validation is held-out")
    if None in found.splits:
        by_a_word = found.splits.get("validation", [])  # Such as dev-diary.txt, where `dev` means no split.
        found.remarks["taken for validation data, because of a word in the name"] = by_a_word
        found.splits["train"] = found.splits.pop(None)
    if "train" not in found.splits:
        raise InputError(
            f"{origin} holds no training data: a training file's name must end in one of {ENDINGS}, and must "
            "not name the validation or test split" + "".join(f"; {notice}" for notice in found.notices(3))
        )
    for split, files in found.named_splits().items():
        require_one_format(found, split, files)
        if missing := hub.missing_shards(files):
            found.remarks[f"by their names, {missing} more {split} shard(s) belong to these"] = files[:3]
    return found


class Resolution(NamedTuple):
    address: str
    commit: str
    sizes: dict[str, int]  # Of the files that the address covers.
    content: str = ""  # The digest of those that hold data.


@dataclass(frozen=True)
class HubPath:
    repository: str
    revision: str = "main"
    path: str = ""  # A folder, a file or a glob pattern in the repository.

    def __str__(self) -> str:
        return f"hf://datasets/{self.repository}@{quote(self.revision, safe='')}/{self.path}".rstrip("/")

    @property
    def _record(self) -> Path:
        name = f"{self.repository.replace('/', '--')}-{digest_of(str(self))}"
        return storage.cache_folder() / "revisions" / f"{name}.json"

    def resolution(self) -> Resolution | None:
        """What the hub said when it was last asked."""
        try:
            return Resolution(**read_json(self._record)) if self._record.exists() else None
        except (Damaged, TypeError):
            raise Damaged(f"{self._record} is damaged: delete it to ask the hub again") from None

    def pinned(self) -> Self:
        """The same address at the commit that its revision was resolved to, if it has been resolved."""
        return replace(self, revision=last.commit) if (last := self.resolution()) else self

    def resolve(self, name: str) -> None:
        """Asks the hub which commit a branch or tag stands for today. Without an answer, the last one serves."""
        last = self.resolution()
        remedy = f"{self.pinned()} is used, as last time" if last else hub.local_copy_remedy(name)
        try:
            with hub.online(self.repository, remedy):
                commit = hub.commit_of(self.repository, self.revision)
                if last and commit == last.commit:
                    return
                entries = hub.list_files(self.repository, commit)
        except InputError as error:
            if not last:
                raise
            notice(str(error))
            return
        patterns = (self.path or "*", f"{self.path}/*")
        sizes = {f: size for f, (size, _) in entries.items() if any(fnmatch(f, p) for p in patterns)}
        if not sizes:
            top = ", ".join(sorted({file.partition("/")[0] for file in entries})[:20])
            raise InputError(f"{self} does not exist. The repository holds {top or 'nothing'}")
        # A commit that changes only the data set's card, or other folders, must not cost a new download.
        content = digest_of({file: entries[file] for file in sizes if format_by_name(Path(file))})
        if not last or content != last.content:
            for address in (replace(self, revision=commit), self):
                write_json(address._record, Resolution(str(address), commit, sizes, content)._asdict())

    def files(self) -> DataFiles:
        """Sorts the files of a resolved address into splits. Their paths are those that a download gives them."""
        resolution = self.resolution()
        assert resolution is not None
        folder = hub.folder_of(hub.HubDataset(self.repository, resolution.commit, {}))
        found = sort_files(folder, (folder / file for file in resolution.sizes))
        # Folders side by side are often versions or samples of one text, which must not be mixed.
        part_of = {file: _part_of(file.relative_to(folder)) for file in found.used()}
        parts = sorted({part for part in part_of.values() if part is not None})
        if len(parts) > 1 and not set(self.path) & set("*?["):
            if "data" not in parts:
                raise InputError(
                    f"{self} has data in several folders, which may overlap. End the address in one of them, or in "
                    f"a pattern such as /* to take them all: {', '.join(f'/{part}' for part in parts[:20] if part)}"
                )
            others = (file for file, part in part_of.items() if part not in ("data", None))
            found.leave_out(others, "the address names no folder, and data/ is the hub's default")
        return found

    def dataset(self, found: DataFiles) -> hub.HubDataset:
        """Describes the download of these files of a resolved address."""
        resolution, names, text_bytes = self.resolution(), {}, {}
        assert resolution is not None
        sizes = {found.root / name: size for name, size in resolution.sizes.items()}
        for split, files in found.named_splits().items():
            names[split] = [str(file.relative_to(found.root)) for file in files]
            text_bytes[split] = sum(estimated_text_bytes(file, sizes[file]) for file in files)
        used = [sizes[file] for file in found.used()]
        return hub.HubDataset(self.repository, resolution.commit, names, text_bytes, sum(used), len(used))


def _part_of(file: Path) -> str | None:
    """The folder that holds a file's text. Inside data/ or a split's folder, further folders only hold shards."""
    folders = list(itertools.takewhile(lambda folder: folder not in SPLIT_WORDS, file.parent.parts))
    if file.parent.parts and not folders:
        return None  # A split's folder at the top belongs to whichever text is chosen.
    return "/".join(folders[: folders.index("data") + 1] if "data" in folders else folders)


Source = Path | HubPath


def parse_source(text: str, beside: Path = Path()) -> Source:
    """Reads the value of --data or of a suite's [data] table. A relative path starts from `beside`."""
    if "://" not in text:
        return beside / Path(text).expanduser()
    if (match := _ADDRESS.fullmatch(text)) and not re.search(r"\?.*=", text):
        revision, path = unquote(match["revision"] or "main"), (match["path"] or "").strip("/")
        return HubPath(match["repository"], revision, path)
    # The URL is not repeated, because it may hold a password or a token.
    raise InputError(
        f"the source that begins with {text.partition('://')[0]}:// is neither a local path nor a hub data set, "
        "which is written as hf://datasets/OWNER/NAME[@REVISION][/PATH]. A token goes into HF_TOKEN"
    )

"""Any data set on the Hugging Face hub, by an address such as hf://datasets/OWNER/NAME@REVISION/PATH."""

import itertools
import re
from dataclasses import dataclass, replace
from fnmatch import fnmatch
from pathlib import Path
from typing import Any, Self
from urllib.parse import quote, unquote

from harness import places
from harness.data import hub
from harness.data.documents import estimated_text_bytes, format_by_name
from harness.data.files import SPLIT_WORDS
from harness.data.hub import HubDataset
from harness.data.sources import DataFiles, sort_files
from harness.errors import InputError
from harness.storage import Damaged, digest_of, read_json, write_json
from harness.terminal import notice

_ADDRESS = re.compile(
    r"hf://datasets/(?P<repository>\w[\w.-]*/\w[\w.-]*)"
    r"(?:@(?P<revision>refs/(?:convert|pr)/[^/]+|[^/]+))?(?:/(?P<path>.*))?"
)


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
        return places.cache() / "revisions" / f"{name}.json"

    @property
    def is_resolved(self) -> bool:
        return self._record.exists()

    def _resolution(self) -> dict[str, Any]:
        try:
            return read_json(self._record)
        except Damaged:
            raise Damaged(f"{self._record} is damaged: delete it to ask the hub again") from None

    def pinned(self) -> Self:
        """The same address at the commit that its revision was resolved to, if it has been resolved."""
        return replace(self, revision=self._resolution()["commit"]) if self.is_resolved else self

    def resolve(self, name: str) -> None:
        """Asks the hub which commit a branch or tag stands for today. Without an answer, the last one serves."""
        is_commit = re.fullmatch("[0-9a-f]{40}", self.revision)
        last = self._resolution() if self.is_resolved else {}
        remedy = hub.local_copy_remedy(name)
        try:
            with hub.online(self.repository, f"{self.pinned()} is used, as last time" if last else remedy):
                commit = self.revision if is_commit else hub.commit_of(self.repository, self.revision)
        except InputError as error:
            if not last:
                raise
            notice([str(error)])
            return
        if commit == last.get("commit"):
            return
        with hub.online(self.repository, remedy):
            entries = hub.list_files(self.repository, commit)
        if not (sizes := {file: entry.size for file, entry in entries.items() if self._covers(file)}):
            top = ", ".join(sorted({file.partition("/")[0] for file in entries})[:20])
            raise InputError(f"{self} does not exist. The repository holds {top or 'nothing'}")
        # A commit that changes only the data set's card, or other folders, must not cost a new download.
        content = digest_of({file: entries[file] for file in sizes if format_by_name(Path(file))})
        if content != last.get("content"):
            for address in (replace(self, revision=commit), self):
                record = {"address": str(address), "commit": commit, "content": content, "sizes": sizes}
                write_json(address._record, record)

    def _covers(self, file: str) -> bool:
        return not self.path or any(fnmatch(file, pattern) for pattern in (self.path, f"{self.path}/*"))

    def files(self) -> DataFiles:
        """Sorts the files of a resolved address into splits. Their paths are those that a download gives them."""
        record = self._resolution()
        folder = hub.folder_of(HubDataset(self.repository, record["commit"], {}))
        found = sort_files(folder, (folder / file for file in record["sizes"]))
        self._keep_one_part(found)
        return found

    def _keep_one_part(self, found: DataFiles) -> None:
        """Folders side by side are often versions or samples of one text, which must not be mixed."""
        parts: dict[str, list[Path]] = {}
        for file in found.used():
            if (part := _part_of(file.relative_to(found.root))) is not None:
                parts.setdefault(part, []).append(file)
        if len(parts) < 2 or set(self.path) & set("*?["):
            return
        if parts.pop("data", None) is None:
            raise InputError(
                f"{self} has data in several folders, which may overlap. End the address in one of them, or in a "
                f"pattern such as /* to take them all: {', '.join(f'/{part}' for part in sorted(parts)[:20] if part)}"
            )
        others = itertools.chain(*parts.values())
        found.leave_out(others, "the address names no folder, and data/ is the hub's default")

    def dataset(self, found: DataFiles) -> HubDataset:
        """Describes the download of these files of a resolved address. Files of no split count as `train`."""
        record = self._resolution()
        names = {
            split or "train": [str(file.relative_to(found.root)) for file in files]
            for split, files in found.splits.items()
        }
        sizes = {file: record["sizes"][file] for files in names.values() for file in files}
        return HubDataset(
            self.repository,
            record["commit"],
            names,
            download_bytes=sum(sizes.values()),
            text_bytes={
                split: sum(estimated_text_bytes(Path(file), sizes[file]) for file in files)
                for split, files in names.items()
            },
            shards=len(sizes),
        )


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

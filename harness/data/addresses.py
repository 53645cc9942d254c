"""Any data set on the Hugging Face hub, by an address such as hf://datasets/OWNER/NAME@REVISION/PATH."""

import re
from dataclasses import dataclass, replace
from fnmatch import fnmatch
from pathlib import Path
from typing import Any, Self
from urllib.parse import quote, unquote

from harness import places
from harness.data import hub
from harness.data.documents import estimated_text_bytes
from harness.data.hub import HubDataset
from harness.data.sources import DataFiles, sort_files
from harness.errors import InputError
from harness.storage import Damaged, digest_of, read_json, write_json

TEXT_BYTES_PER_TOKEN = 4.4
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
            raise Damaged(
                f"{self._record} is damaged: delete it, and put the commit into the address. The origin in the "
                "token files' manifest.json has it"
            ) from None

    def pinned(self) -> Self:
        """The same address at the commit that its revision was resolved to, if it has been resolved."""
        return replace(self, revision=self._resolution()["commit"]) if self.is_resolved else self

    def resolve(self, name: str) -> None:
        """Asks the hub for the revision's commit and its files, once. Later changes on the hub have no effect."""
        if self.is_resolved:
            return
        with hub.online(self.repository, hub.local_copy_remedy(name)):
            from huggingface_hub import dataset_info, list_repo_tree

            commit = self.revision
            if not re.fullmatch("[0-9a-f]{40}", commit):
                commit = str(dataset_info(self.repository, revision=commit, timeout=hub.TIMEOUT_SECONDS).sha)
            entries = list_repo_tree(self.repository, recursive=True, revision=commit, repo_type="dataset")
            sizes = {entry.path: entry.size for entry in entries if hasattr(entry, "size")}
        if not (chosen := {file: size for file, size in sizes.items() if self._covers(file)}):
            top = ", ".join(sorted({file.partition("/")[0] for file in sizes})[:20])
            raise InputError(f"{self} does not exist. The repository holds {top or 'nothing'}")
        for address in (replace(self, revision=commit), self):
            write_json(address._record, {"address": str(address), "commit": commit, "sizes": chosen})

    def _covers(self, file: str) -> bool:
        return not self.path or any(fnmatch(file, pattern) for pattern in (self.path, f"{self.path}/*"))

    def files(self) -> DataFiles:
        """Sorts the files of a resolved address into splits. Their paths are those that a download gives them."""
        record = self._resolution()
        folder = hub.folder_of(HubDataset(self.repository, record["commit"], {}))
        found = sort_files(folder, (folder / file for file in record["sizes"]))
        if not self.path:
            self._keep_one_part(found)
        return found

    def _keep_one_part(self, found: DataFiles) -> None:
        """A repository's top folders are often versions or samples of one text, which must not be mixed."""
        tops = {file: file.relative_to(found.root).parent.parts[:1] for file in found.used()}
        parts = {"".join(top) for top in tops.values()} - {"train", "validation", "valid", "val", "test"}
        if len(parts) > 1 and "data" not in parts:
            raise InputError(
                f"{self} has data in several folders. Add one to the address: "
                + ", ".join(f"/{part}" for part in sorted(filter(None, parts))[:20])
            )
        if len(parts) > 1:
            others = (file for file, top in tops.items() if top != ("data",))
            found.leave_out(others, "the address names no folder, and data/ is the hub's default")

    def dataset(self, found: DataFiles) -> HubDataset:
        """Describes the download of these files of a resolved address. Files of no split count as `train`."""
        record = self._resolution()
        names = {
            split or "train": [str(file.relative_to(found.root)) for file in files]
            for split, files in found.splits.items()
        }
        sizes = {Path(file): record["sizes"][file] for files in names.values() for file in files}
        return HubDataset(
            self.repository,
            record["commit"],
            names,
            download_bytes=sum(sizes.values()),
            total_tokens=sum(map(estimated_text_bytes, sizes, sizes.values())) / TEXT_BYTES_PER_TOKEN,
            shards=len(sizes),
        )


Source = Path | HubPath


def parse_source(text: str, beside: Path = Path()) -> Source:
    """Reads the value of --data or of a suite's [data] table. A relative path starts from `beside`."""
    if match := _ADDRESS.fullmatch(text):
        revision, path = unquote(match["revision"] or "main"), (match["path"] or "").strip("/")
        return HubPath(match["repository"], revision, path)
    if re.match(r"\w+://", text):
        raise InputError(
            f"{text} is neither a local path nor a hub data set, which is written as "
            "hf://datasets/OWNER/NAME[@REVISION][/PATH]"
        )
    return beside / Path(text).expanduser()

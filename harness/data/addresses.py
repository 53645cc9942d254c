"""Any data set on the Hugging Face hub, by an address such as hf://datasets/OWNER/NAME@REVISION/PATH."""

import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self
from urllib.parse import quote, unquote

from harness import places
from harness.errors import InputError
from harness.storage import digest_of, read_json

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

    def pinned(self) -> Self:
        """The same address at the commit that its revision was resolved to, if it has been resolved."""
        return replace(self, revision=read_json(self._record)["commit"]) if self._record.exists() else self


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

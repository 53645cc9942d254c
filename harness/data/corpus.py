"""A data set with a recipe: where its text comes from, and where its token files go."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from harness import places
from harness.data import sources
from harness.data.catalogue import EMBEDDED, HUB_DATASETS, HubDataset
from harness.data.sources import Splits
from harness.spec import DataSettings
from harness.storage import bytes_under, digest_of

# What the estimates of disk space assume: how far compression shrinks text, a token's length, and a long document.
_COMPRESSION = 3
_BYTES_A_TOKEN = 4.4
_DOCUMENT_BYTES = 20_000


@dataclass(frozen=True)
class Corpus:
    name: str
    recipe: DataSettings
    folder: Path
    origin: str
    # None for a hub's data set until it is fetched.
    splits: Splits | None = None
    gpt2: Path | None = None

    @classmethod
    def locate(cls, name: str, recipe: DataSettings, path: Path | None = None) -> Self:
        """Reads names and sizes only: nothing is downloaded or written."""
        splits: Splits | None
        identity: Any
        if path is not None:
            splits, origin = sources.discover(path), str(path.resolve())
            # By path and time, to spare a read of everything. The token digest still tells what is the same.
            identity = {split: [_stamp(file) for file in files] for split, files in splits.items()}
        elif name == EMBEDDED:
            splits, origin = sources.embedded_corpus(), "the embedded corpus"
            identity = [file.name for file in splits["train"]]
        else:
            splits, origin = None, f"{HUB_DATASETS[name].repository}@{HUB_DATASETS[name].revision}"
            identity = origin
        key = digest_of([identity, recipe.model_dump()])
        return cls(
            name, recipe, places.cache() / "tokens" / f"{name}-{recipe.tokenizer}-{key}", origin, splits
        )

    @property
    def ready(self) -> bool:
        return (self.folder / "manifest.json").exists()

    @property
    def known(self) -> HubDataset | None:
        return HUB_DATASETS.get(self.name)

    @property
    def from_hub(self) -> bool:
        return self.known is not None and self.origin.startswith(f"{self.known.repository}@")

    def fetched(self, local_gpt2: Path | None = None) -> Self:
        """Downloads all that tokenising needs, which can then happen without a network."""
        from harness.data import hub, tokenizers

        splits = self.splits or hub.download(self.name, HUB_DATASETS[self.name], self.recipe.documents)
        has_tokens = any(sources.format_of(files[0]) == "tokens" for files in splits.values())
        needs_bpe = self.recipe.tokenizer != "bytes" or has_tokens
        return replace(self, splits=splits, gpt2=tokenizers.fetch_gpt2(local_gpt2) if needs_bpe else None)

    def _estimated_text(self) -> float:
        if self.splits is None or self.from_hub:
            return _BYTES_A_TOKEN * HUB_DATASETS[self.name].total_tokens
        return sum(_text_bytes(file) for files in self.splits.values() for file in files)

    @property
    def plainly_partial(self) -> bool:
        """Whether its size alone shows that it is not the whole of the data set that it stands for."""
        return (
            self.known is not None and self._estimated_text() < _BYTES_A_TOKEN * self.known.total_tokens / 2
        )

    def estimated_bytes(self) -> float:
        """Of its token files, on the high side."""
        text = self._estimated_text()
        if self.recipe.documents:
            text = min(text, 2 * self.recipe.documents * _DOCUMENT_BYTES)
        return 2 * text * {"bytes": 1.0, "gpt2": 0.25}.get(self.recipe.tokenizer, 0.5)


def _stamp(path: Path) -> object:
    if path.is_dir():
        return [_stamp(file) for file in sorted(path.iterdir()) if not file.name.startswith("cache-")]
    status = path.stat()
    return str(path), status.st_size, status.st_mtime_ns


def _text_bytes(path: Path) -> float:
    if path.is_dir():
        return bytes_under(path)
    factor = {"parquet": 1.7, "tokens": 2}.get(sources.format_of(path) or "", 1)
    return path.stat().st_size * factor * (_COMPRESSION if path.suffix.lower() in sources.COMPRESSIONS else 1)

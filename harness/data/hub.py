"""Downloads from the Hugging Face hub into our cache. Jobs never call this, so they need no network."""

import fnmatch
import os
import threading
import urllib.error
import urllib.request
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from harness import places
from harness.data.sources import Splits
from harness.errors import InputError
from harness.storage import copy_file, locked, read_json, require_space, write_json

GPT2_REPOSITORY = "openai-community/gpt2"
TIMEOUT_SECONDS = 6


@dataclass(frozen=True)
class HubDataset:
    repository: str
    revision: str
    files: Mapping[str, str]  # A glob pattern for each split.
    rows: Mapping[str, int] = field(default_factory=dict)
    # The GPT-2 tokens of each split, with one end-of-text for each row, if the exact number is known.
    tokens: Mapping[str, int] = field(default_factory=dict)
    # The rest serves only to estimate disk space, and the two sizes are approximate.
    download_bytes: float = 0
    total_tokens: float = 0
    shards: int = 1


@cache
def _is_reachable(endpoint: str) -> bool:
    """We probe the hub first, because its client retries for minutes where a firewall drops packets."""
    answered = threading.Event()

    def probe() -> None:
        with suppress(OSError):
            with suppress(urllib.error.HTTPError):
                request = urllib.request.Request(endpoint, method="HEAD")
                urllib.request.urlopen(request, timeout=TIMEOUT_SECONDS).close()
            answered.set()

    # The probe runs in a thread, because urlopen's timeout does not cover the DNS lookup.
    thread = threading.Thread(target=probe, daemon=True)
    thread.start()
    thread.join(TIMEOUT_SECONDS)
    return answered.is_set()


@contextmanager
def _online(repository: str, remedy: str) -> Iterator[None]:
    """Turns any failure to reach the repository into one message that ends with the remedy."""
    # Without this, the client writes into the home folder.
    os.environ.setdefault("HF_XET_CACHE", str(places.cache() / "hub" / "xet"))
    from huggingface_hub import constants

    def failure(cause: str) -> InputError:
        return InputError(f"cannot download {repository} from the Hugging Face hub ({cause}). {remedy}")

    if constants.HF_HUB_OFFLINE:
        raise failure("HF_HUB_OFFLINE is set")
    if not _is_reachable(constants.ENDPOINT):
        raise failure("it does not answer")
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # The client's error types differ between its versions.
        status = getattr(getattr(error, "response", None), "status_code", None)
        raise failure(f"HTTP {status}" if status else str(error).strip().partition("\n")[0]) from None


def fetch(
    repository: str,
    names: Iterable[str],
    folder: Path,
    remedy: str,
    *,
    repo_type: str = "model",
    revision: str | None = None,
) -> None:
    """Puts the named files of a repository into `folder`, unless they are there already.

    A file in the user's Hugging Face cache is copied, so that our cache alone is enough on another machine.
    """
    for name in (name for name in names if not (folder / name).exists()):
        from huggingface_hub import hf_hub_download, try_to_load_from_cache

        cached = try_to_load_from_cache(repository, name, repo_type=repo_type, revision=revision)
        if isinstance(cached, str):
            copy_file(Path(cached), folder / name)
        else:
            with _online(repository, remedy), locked(folder / "lock"):
                hf_hub_download(repository, name, repo_type=repo_type, revision=revision, local_dir=folder)


def folder_of(dataset: HubDataset) -> Path:
    return places.cache() / "hub" / f"{dataset.repository.replace('/', '--')}-{dataset.revision[:12]}"


def _listing_file(dataset: HubDataset) -> Path:
    return folder_of(dataset) / "files.json"


def _store_listing(dataset: HubDataset, remedy: str) -> None:
    with _online(dataset.repository, remedy):
        from huggingface_hub import list_repo_files

        names = sorted(list_repo_files(dataset.repository, repo_type="dataset", revision=dataset.revision))
        splits = {split: fnmatch.filter(names, pattern) for split, pattern in dataset.files.items()}
        if not all(splits.values()):
            raise FileNotFoundError(f"it lacks files named {' or '.join(dataset.files.values())}")
        write_json(_listing_file(dataset), {"splits": splits})


def _first_shards(shards: list[Path], rows: int) -> list[Path]:
    """The shards that hold the first `rows` rows. A missing shard ends the list, as its rows are unknown."""
    from pyarrow import parquet

    for count, shard in enumerate(shards, 1):
        if not shard.exists() or (rows := rows - parquet.read_metadata(shard).num_rows) <= 0:
            return shards[:count]
    return shards


def _needed_files(dataset: HubDataset, rows: int | None) -> Splits:
    splits = {}
    for split, names in read_json(_listing_file(dataset))["splits"].items():
        shards = [folder_of(dataset) / name for name in names]
        splits[split] = _first_shards(shards, rows) if rows else shards
    return splits


def _missing_files(dataset: HubDataset, rows: int | None) -> list[Path]:
    return [file for files in _needed_files(dataset, rows).values() for file in files if not file.exists()]


def downloaded(dataset: HubDataset) -> bool:
    return _listing_file(dataset).exists() and not _missing_files(dataset, None)


def download(name: str, dataset: HubDataset, rows: int | None = None) -> Splits:
    """Returns the Parquet files that hold each split, or its first `rows` rows, and fetches any that are missing."""
    folder = folder_of(dataset)
    remedy = (
        f"Pass a local copy with --data {name}=PATH, or run `yuriibench prepare --download-only` on a "
        "machine that reaches the hub and copy its cache."
    )
    if not _listing_file(dataset).exists():
        _store_listing(dataset, remedy)
    while missing := _missing_files(dataset, rows):
        share = min(1, (1 if rows else len(missing)) / dataset.shards)
        require_space(folder, share * dataset.download_bytes, f"downloading {name}")
        names = [file.relative_to(folder).as_posix() for file in missing]
        fetch(dataset.repository, names, folder, remedy, repo_type="dataset", revision=dataset.revision)
    return _needed_files(dataset, rows)

"""Downloads from the Hugging Face hub into the cache. Only the submitting host ever comes here."""

import fnmatch
import os
import threading
import urllib.error
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

from harness import places
from harness.data.catalogue import HubDataset
from harness.errors import InputError
from harness.storage import locked, read_json, require_space, write_json

PATIENCE_SECONDS = 6


@cache
def _answers(endpoint: str) -> bool:
    """Asked first, because the hub's client retries for minutes where packets are silently dropped."""
    answered = threading.Event()

    def ask() -> None:
        with suppress(OSError):
            with suppress(urllib.error.HTTPError):
                request = urllib.request.Request(endpoint, method="HEAD")
                urllib.request.urlopen(request, timeout=PATIENCE_SECONDS).close()
            answered.set()

    # In a thread, since no timeout covers the name lookup.
    thread = threading.Thread(target=ask, daemon=True)
    thread.start()
    thread.join(PATIENCE_SECONDS)
    return answered.is_set()


@contextmanager
def reaching(what: str, remedy: str) -> Iterator[None]:
    """Turns any failure to fetch `what` into one message with the remedy."""
    os.environ.setdefault(
        "HF_XET_CACHE", str(places.cache() / "hub" / "xet")
    )  # or it goes into the home folder
    from huggingface_hub import constants

    def refusal(cause: str) -> InputError:
        return InputError(f"cannot download {what} from the Hugging Face hub ({cause}). {remedy}")

    if constants.HF_HUB_OFFLINE:
        raise refusal("HF_HUB_OFFLINE is set")
    if not _answers(constants.ENDPOINT):
        raise refusal("it does not answer")
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # the client's HTTP library, and so its errors, differ between versions
        status = getattr(getattr(error, "response", None), "status_code", None)
        raise refusal(f"HTTP {status}" if status else str(error).strip().partition("\n")[0]) from None


def folder_of(dataset: HubDataset) -> Path:
    return places.cache() / "hub" / f"{dataset.repository.replace('/', '--')}-{dataset.revision[:12]}"


def _enough(files: list[Path], rows: int | None) -> bool:
    from pyarrow import parquet

    return rows is not None and sum(parquet.read_metadata(file).num_rows for file in files) >= rows


def _present(dataset: HubDataset, rows: int | None) -> Iterator[tuple[str, list[Path], Path | None]]:
    """For each split: its files so far, and the next one to fetch if those are not enough."""
    folder = folder_of(dataset)
    for split, names in read_json(folder / "files.json")["splits"].items():
        files: list[Path] = []
        missing = None
        for path in (folder / name for name in names):
            if _enough(files, rows):
                break
            if not path.exists():
                missing = path
                break
            files.append(path)
        yield split, files, missing


def downloaded(dataset: HubDataset, rows: int | None = None) -> dict[str, list[Path]] | None:
    """The Parquet files that hold each split's first `rows` rows, or all; None if some are not here yet."""
    if not (folder_of(dataset) / "files.json").exists():
        return None
    splits = list(_present(dataset, rows))
    return None if any(missing for _, _, missing in splits) else {split: files for split, files, _ in splits}


def download(name: str, dataset: HubDataset, rows: int | None = None) -> dict[str, list[Path]]:
    """As `downloaded`, fetching what is missing, one file at a time. It resumes after any interruption."""
    if files := downloaded(dataset, rows):
        return files
    import huggingface_hub

    folder = folder_of(dataset)
    where = {"repo_type": "dataset", "revision": dataset.revision}
    remedy = (
        f"Pass a local copy with --data {name}=PATH, or run `yuriibench prepare --download-only` on a "
        "machine that reaches the hub and copy its cache."
    )
    with reaching(dataset.repository, remedy):
        listing = sorted(huggingface_hub.list_repo_files(dataset.repository, **where))
        splits = {split: fnmatch.filter(listing, pattern) for split, pattern in dataset.files.items()}
        if not all(splits.values()):
            raise FileNotFoundError(f"it lacks files named {' or '.join(dataset.files.values())}")
        with locked(folder / "lock"):
            write_json(folder / "files.json", {"splits": splits})
            absent = [file for names in splits.values() for file in names if not (folder / file).exists()]
            shards = min(len(absent), 1) if rows else len(absent)
            require_space(
                folder, dataset.download_bytes * min(1, shards / dataset.shards), f"downloading {name}"
            )
            while wanted := [missing for _, _, missing in _present(dataset, rows) if missing]:
                file = wanted[0].relative_to(folder).as_posix()
                huggingface_hub.hf_hub_download(dataset.repository, file, local_dir=folder, **where)  # type: ignore[call-overload]
    return {split: files for split, files, _ in _present(dataset, rows)}

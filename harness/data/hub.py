"""Downloads from the Hugging Face hub into our cache. Jobs never call this, so they need no network."""

import fnmatch
import itertools
import os
import ssl
import urllib.request
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from urllib.parse import urlsplit

from harness import places
from harness.data.documents import format_of, split_documents
from harness.data.files import refuse_lfs_pointer
from harness.data.rows import parquet_rows
from harness.data.sources import Splits, missing_shards
from harness.errors import InputError
from harness.storage import copy_file, read_json, require_space, write_json
from slurm.locks import locked

GPT2_REPOSITORY = "openai-community/gpt2"
TIMEOUT_SECONDS = 6
_NO_PERMISSION = "permission is denied: if it exists and is private or gated, get access and set HF_TOKEN"
_HTTP_CAUSES = {
    401: _NO_PERMISSION,
    403: _NO_PERMISSION,
    404: "it has no such repository, revision or file",
    407: "the proxy asks for credentials",
}


@dataclass(frozen=True)
class HubDataset:
    repository: str
    revision: str
    # The files of each split: a glob pattern, or their names if the repository has been listed.
    files: Mapping[str, str | Sequence[str]]
    rows: Mapping[str, int] = field(default_factory=dict)
    # The GPT-2 tokens of each split, with one end-of-text for each row, if the exact number is known.
    tokens: Mapping[str, int] = field(default_factory=dict)
    # The name under which `datasets` caches these files, if we can read them from that cache.
    configuration: str | None = None
    # The rest serves only to estimate disk space, and the two sizes are approximate.
    download_bytes: float = 0
    total_tokens: float = 0
    shards: int = 1

    @property
    def layout(self) -> dict[str, str]:
        return {split: pattern for split, pattern in self.files.items() if isinstance(pattern, str)}


def _uses_proxy(endpoint: str) -> bool:
    url = urlsplit(endpoint)
    is_set = bool({url.scheme, "all"} & set(urllib.request.getproxies()))
    return is_set and not urllib.request.proxy_bypass(url.hostname or "")


def _cause(error: BaseException, endpoint: str) -> str:
    """The client wraps the real cause in errors of its own, whose classes differ between its versions."""
    chain = [error]
    while (earlier := chain[-1].__cause__ or chain[-1].__context__) and earlier not in chain:
        chain.append(earlier)
    for link in chain:
        if status := getattr(getattr(link, "response", None), "status_code", None):
            return f"HTTP {status}, {_HTTP_CAUSES[status]}" if status in _HTTP_CAUSES else f"HTTP {status}"
        if isinstance(link, ssl.SSLError) and not isinstance(link, ssl.SSLWantReadError):
            return f"TLS failed: {link}. If your site has its own certificates, set SSL_CERT_FILE"
        if type(link).__name__ == "ProxyError":
            return f"the proxy refused the connection: {link}"
        if isinstance(link, PermissionError):
            return f"permission is denied on this machine: {link}"
    if any(type(link).__name__ in ("ConnectError", "ConnectTimeout", "ReadTimeout") for link in chain):
        if _uses_proxy(endpoint):
            return "there is no answer through the proxy that HTTPS_PROXY, HTTP_PROXY or ALL_PROXY names"
        return "it does not answer"
    return str(error).strip().partition("\n")[0]


@cache
def _why_unreachable(endpoint: str) -> str | None:
    """The client's other calls wait for minutes, or for ever, where a firewall drops packets."""
    from huggingface_hub import get_session

    try:
        get_session().head(endpoint, timeout=TIMEOUT_SECONDS)
    except Exception as error:
        return _cause(error, endpoint)
    return None


@contextmanager
def online(repository: str, remedy: str) -> Iterator[None]:
    """Turns any failure to reach the repository into one message that ends with the remedy."""
    # Without this, the client writes into the home folder.
    os.environ.setdefault("HF_XET_CACHE", str(places.cache() / "hub" / "xet"))
    from huggingface_hub import constants

    def failure(cause: str) -> InputError:
        return InputError(f"cannot download {repository} from the Hugging Face hub ({cause}). {remedy}")

    if cause := "HF_HUB_OFFLINE is set" if constants.HF_HUB_OFFLINE else _why_unreachable(constants.ENDPOINT):
        raise failure(cause)
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        raise failure(_cause(error, constants.ENDPOINT)) from None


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
            with online(repository, remedy), locked(folder / "lock"):
                hf_hub_download(repository, name, repo_type=repo_type, revision=revision, local_dir=folder)


def local_copy_remedy(name: str) -> str:
    return (
        f"Pass a local copy with --data {name}=PATH, or run `yuriibench prepare --download-only` on a "
        "machine that reaches the hub and copy its cache."
    )


def folder_of(dataset: HubDataset) -> Path:
    return places.cache() / "hub" / f"{dataset.repository.replace('/', '--')}-{dataset.revision[:12]}"


def _listing_file(dataset: HubDataset) -> Path:
    return folder_of(dataset) / "files.json"


def _users_snapshot(repository: str, revision: str) -> Path:
    """Where the user's Hugging Face cache would have a data set's files."""
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE, f"datasets--{repository.replace('/', '--')}", "snapshots", revision)


def _users_datasets_cache() -> Path:
    from huggingface_hub import constants

    return Path(os.environ.get("HF_DATASETS_CACHE") or Path(constants.HF_HOME, "datasets")).expanduser()


def _whole_splits(folder: Path, patterns: Mapping[str, str]) -> Splits | None:
    splits = {split: sorted(folder.glob(pattern)) for split, pattern in patterns.items()}
    return splits if all(files and not missing_shards(files) for files in splits.values()) else None


def built_by_datasets(dataset: HubDataset) -> Splits | None:
    """The Arrow files that the user's `load_dataset` made of this very revision, if all of them are there."""
    owner = dataset.repository.partition("/")[0]
    versions = _users_datasets_cache().glob(f"{owner}___*/{dataset.configuration}/*/{dataset.revision}")
    patterns = {split: f"*-{split}*.arrow" for split in dataset.files}
    return next(filter(None, (_whole_splits(version, patterns) for version in versions)), None)


def other_copies(name: str) -> list[Path]:
    """The folders that `load_dataset` made of any revision of a data set with this name."""
    folders = (file.parent for file in _users_datasets_cache().glob("*/*/*/*/dataset_info.json"))
    return [f for f in folders if f.parts[-4].rpartition("___")[2].replace("_", "").lower() == name]


def _list_repository(dataset: HubDataset, remedy: str) -> dict[str, list[str]]:
    snapshot = _users_snapshot(dataset.repository, dataset.revision)
    if cached := _whole_splits(snapshot, dataset.layout):
        return {split: [str(f.relative_to(snapshot)) for f in files] for split, files in cached.items()}
    with online(dataset.repository, remedy):
        from huggingface_hub import list_repo_files

        names = sorted(list_repo_files(dataset.repository, repo_type="dataset", revision=dataset.revision))
        splits = {split: fnmatch.filter(names, pattern) for split, pattern in dataset.layout.items()}
        if not all(splits.values()):
            raise FileNotFoundError(f"it lacks files named {' or '.join(dataset.layout.values())}")
        return splits


def _names(dataset: HubDataset) -> Mapping[str, Sequence[str]] | None:
    """Each split's files, or None if the repository has not been listed yet."""
    if not dataset.layout:
        return dataset.files
    return read_json(_listing_file(dataset))["splits"] if _listing_file(dataset).exists() else None


def downloaded(dataset: HubDataset) -> bool:
    names, folder = _names(dataset), folder_of(dataset)
    return names is not None and all((folder / name).exists() for name in itertools.chain(*names.values()))


def shards(name: str, dataset: HubDataset, split: str, needs_all: bool = False) -> Iterator[Path]:
    """Yields a split's files in order. Each is downloaded only when it is asked for."""
    folder, remedy = folder_of(dataset), local_copy_remedy(name)
    if (names := _names(dataset)) is None:
        names = _list_repository(dataset, remedy)
        write_json(_listing_file(dataset), {"splits": names})
    missing = {file for file in names[split] if not (folder / file).exists()}
    for file in names[split]:
        if file in missing:
            share = min(1, (len(missing) if needs_all else 1) / dataset.shards)
            require_space(folder, share * dataset.download_bytes, f"downloading {name}")
            fetch(dataset.repository, [file], folder, remedy, repo_type="dataset", revision=dataset.revision)
            missing.remove(file)
        refuse_lfs_pointer(folder / file)
        yield folder / file


def _documents_in(file: Path, column: str, at_most: int) -> int:
    if format_of(file) == "parquet":
        return parquet_rows(file)
    whole = (document for document in split_documents([file], column) if document.closed)
    return sum(1 for _ in itertools.islice(whole, at_most))


def download_corpus(
    name: str, dataset: HubDataset, split: str, wanted: int | None, column: str
) -> list[Path]:
    """Returns the files that hold a split, or its first `wanted` documents, and fetches any that are missing."""
    files: list[Path] = []
    for file in shards(name, dataset, split, needs_all=wanted is None):
        if not files:  # This refuses a wrong column before the other files are downloaded.
            next(split_documents([file], column), None)
        files.append(file)
        if wanted and (wanted := wanted - _documents_in(file, column, wanted)) <= 0:
            break
    return files

"""Downloads from the Hugging Face hub into our cache. Jobs never call this, so they need no network."""

import fnmatch
import itertools
import logging
import re
import ssl
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import quote

from harness import storage
from harness.errors import InputError
from harness.storage import copy_file, read_json, require_space, saving, write_json
from slurm.locks import locked
from slurm.secrets import redacted

GPT2_REPOSITORY = "openai-community/gpt2"
_NO_PERMISSION = "permission is denied: if it exists and is private or gated, get access and set HF_TOKEN"
_HTTP_CAUSES = {
    401: _NO_PERMISSION,
    403: _NO_PERMISSION,
    404: "it has no such repository, revision or file",
    407: "the proxy asks for credentials",
    429: "its rate limit still holds after several waits: set HF_TOKEN to get a limit of your own",
}
_NO_ANSWER = "it does not answer, or the proxy that HTTPS_PROXY, HTTP_PROXY or ALL_PROXY names does not"
# By name, because the client's versions take these classes from different packages.
_CAUSES = {
    "OfflineModeIsEnabled": "HF_HUB_OFFLINE is set",
    "InvalidURL": "HF_ENDPOINT or a proxy variable is not a valid URL",
    **dict.fromkeys(("ConnectError", "ConnectTimeout", "ReadTimeout"), _NO_ANSWER),
}

Splits = dict[str, list[Path]]


@dataclass(frozen=True)
class HubDataset:
    repository: str
    revision: str
    # The files of each split: a glob pattern, or their names if the repository has been listed.
    files: Mapping[str, str | Sequence[str]]
    # These three serve only for estimates, and the sizes are approximate.
    text_bytes: Mapping[str, float] = field(default_factory=dict)  # By split.
    download_bytes: float = 0
    shards: int = 1
    rows: Mapping[str, int] = field(default_factory=dict)
    # The GPT-2 tokens of each split, with one end-of-text for each row, if the exact number is known.
    tokens: Mapping[str, int] = field(default_factory=dict)

    @property
    def layout(self) -> dict[str, str]:
        return {split: pattern for split, pattern in self.files.items() if isinstance(pattern, str)}


def _cause(error: BaseException) -> str:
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
    named = (_CAUSES.get(type(link).__name__) for link in chain)
    return next(filter(None, named), str(error).strip().partition("\n")[0])


def _hide_secrets(record: logging.LogRecord) -> bool:
    from huggingface_hub import constants

    # The client quotes HF_ENDPOINT as it was typed, and `redacted` cannot find a password with a space in it.
    record.msg, record.args = redacted(record.getMessage().replace(constants.ENDPOINT, "$HF_ENDPOINT")), ()
    return True


@contextmanager
def online(repository: str, remedy: str) -> Iterator[None]:
    """Turns any failure to reach the repository into one message that ends with the remedy."""
    from huggingface_hub import logging as client_logging

    # The client tells of each retry and each wait for a rate limit, and names the whole URL.
    for handler in client_logging.get_logger().handlers:
        handler.addFilter(_hide_secrets)
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        failure = f"cannot download {repository} from the Hugging Face hub ({redacted(_cause(error))})"
        raise InputError(f"{failure}. {remedy}") from None


def _api(path: str) -> Iterator[Any]:
    """Yields each page of the answer. Some methods of `HfApi` have no timeout, and some fail at a rate limit."""
    from huggingface_hub import constants
    from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_backoff  # type: ignore[attr-defined]

    url: str | None = f"{constants.ENDPOINT}/api/datasets/{path}"
    while url:
        timeout, headers = constants.HF_HUB_ETAG_TIMEOUT, build_hf_headers()  # They carry the token.
        response = http_backoff("GET", url, headers=headers, timeout=timeout, retry_on_exceptions=())
        hf_raise_for_status(response)
        yield response.json()
        url = response.links.get("next", {}).get("url")


def commit_of(repository: str, revision: str) -> str:
    if re.fullmatch("[0-9a-f]{40}", revision):
        return revision
    return str(next(_api(f"{repository}/revision/{quote(revision, safe='')}"))["sha"])


def list_files(repository: str, commit: str) -> dict[str, tuple[int, str]]:
    """Each file's size, and Git's hash of its content."""
    entries = itertools.chain.from_iterable(_api(f"{repository}/tree/{commit}?recursive=true"))
    files = {entry["path"]: (entry["size"], entry["oid"]) for entry in entries if entry["type"] == "file"}
    if outside := [name for name in files if name.startswith("/") or ".." in name.split("/")]:
        raise ValueError(f"it lists {outside[0]}, which would be written outside our cache")
    return files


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
        from huggingface_hub import hf_hub_url, try_to_load_from_cache
        from huggingface_hub.file_download import http_get
        from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

        cached = try_to_load_from_cache(repository, name, repo_type=repo_type, revision=revision)
        if isinstance(cached, str):
            copy_file(Path(cached), folder / name)
            continue
        with online(repository, remedy), locked(folder / "lock"):
            if (folder / name).exists():  # Another process fetched it while we waited.
                continue
            # `hf_hub_download` hands large files to the xet client, which hangs in silence behind a firewall.
            url = hf_hub_url(repository, name, repo_type=repo_type, revision=revision)
            with saving(folder / name) as file:
                http_get(url, file, headers=build_hf_headers(), displayed_filename=name)


def local_copy_remedy(name: str) -> str:
    return (
        f"Pass a local copy with --data {name}=PATH, or run `yuriibench prepare --download-only` on a "
        "machine that reaches the hub and copy its cache."
    )


def folder_of(dataset: HubDataset) -> Path:
    return storage.cache_folder() / "hub" / f"{dataset.repository.replace('/', '--')}-{dataset.revision[:12]}"


def missing_shards(files: Iterable[Path]) -> int:
    """How many files are absent, by names such as train-00003-of-00080."""
    numbered = ((file, re.match(r"(.*?)-\d+-of-(\d+)", file.name)) for file in files)
    series = Counter((file.parent, match[1], int(match[2])) for file, match in numbered if match)
    return sum(max(0, total - present) for (_, _, total), present in series.items())


def _names(dataset: HubDataset) -> Mapping[str, Sequence[str]] | None:
    """Each split's files, or None if the repository has not been listed yet."""
    if not dataset.layout:
        return dataset.files
    return read_json(listing)["splits"] if (listing := folder_of(dataset) / "files.json").exists() else None


def downloaded(dataset: HubDataset) -> bool:
    names, folder = _names(dataset), folder_of(dataset)
    return names is not None and all((folder / name).exists() for name in itertools.chain(*names.values()))


def shards(name: str, dataset: HubDataset, split: str, needs_all: bool = False) -> Iterator[Path]:
    """Yields a split's files in order. Each is downloaded only when it is asked for."""
    folder, remedy = folder_of(dataset), local_copy_remedy(name)
    if (names := _names(dataset)) is None:
        with online(dataset.repository, remedy):
            listed = sorted(list_files(dataset.repository, dataset.revision))
            names = {split: fnmatch.filter(listed, pattern) for split, pattern in dataset.layout.items()}
            if not all(names.values()):
                raise FileNotFoundError(f"it lacks files named {' or '.join(dataset.layout.values())}")
        write_json(folder / "files.json", {"splits": names})
    missing = {file for file in names[split] if not (folder / file).exists()}
    for file in names[split]:
        if file in missing:
            share = min(1, (len(missing) if needs_all else 1) / dataset.shards)
            require_space(folder, share * dataset.download_bytes, f"downloading {name}")
            fetch(dataset.repository, [file], folder, remedy, repo_type="dataset", revision=dataset.revision)
            missing.remove(file)
        yield folder / file

"""All that is known of what earlier releases stored. Everything else sees today's format only.

Records are upgraded in memory as they are read. So a read-only folder opens too, and there is no upgrade that could
be interrupted: a file gets today's format when it is next replaced.
"""

import ast
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from harness.data.corpus import READER_VERSION
from harness.data.documents import format_of
from harness.data.sources import HubPath, Source, absolute
from harness.errors import InputError
from harness.plugins import code_digest, digest_of_plugin, parse_without_docstrings
from harness.rules import RuleRegistry
from harness.spec import RunSpec
from harness.storage import FORMAT, digest_of, read_versioned
from harness.suites.file import load_copies
from paper_tables.names import BASELINE

if TYPE_CHECKING:
    from harness.data.tokens import TokenFiles

# The source digests of commits 40c7f3f and f1085fa, whose runs have no probe.
RELEASED_CODE = frozenset({"5fc899fad14f", "2b40951ac585"})
RELEASED_PROBES = Path(__file__).with_name("released_probes.json")


def upgraded(path: Path, content: dict[str, Any], version: int) -> dict[str, Any]:
    if version == FORMAT:
        return content
    if path.name == "result.json" and "train_data" not in content:
        return content | {"has_checksums": False}  # The digests of the splits came with the checksums.
    if path.parent.name in ("scores", "references") and path.suffix == ".json":
        return {"checksum": None} | content
    if path.name in ("suite.json", "suite.backup.json"):
        return content | {"looks": _looks(content, path.parent)}
    return content


def _looks(listing: Mapping[str, Any], out: Path) -> dict[str, int]:
    """Format 1 keeps the commands but not which listed a run, so we assume that they asked for ever more seeds."""
    asked = []
    for command in listing.get("commands", ()):
        with suppress(InputError, OSError, KeyError):
            copies = (out / "sources" / command["sources"] / name for name in command["files"])
            seeds = range(command["seeds"]) if "seeds" in command else load_copies(copies).axes["seed"]
            asked.append(command.get("only", {}).get("seed") or list(map(str, seeds)))
    numbered = list(enumerate(sorted(asked, key=len), 1))
    first = {seed: look for look, seeds in reversed(numbered) for seed in seeds}
    return {run["id"]: first.get(str(run["seed"]), len(asked) + 1) for run in listing["runs"]}


def is_older(list_file: Path) -> bool:
    """Whether no command of this release has listed runs in the folder yet."""
    with suppress(OSError, InputError):
        return read_versioned(list_file)[1] < FORMAT
    return False


def with_split_digests(runs: Sequence[dict[str, str]]) -> Iterator[dict[str, str]]:
    """Commit 40c7f3f kept only one digest for both splits. Another run or the cache supplies that of each."""
    from harness.data.tokens import cached_tokens

    known = {run["data_digest"]: run for run in runs if run["train_data"]}
    for digest in {run["data_digest"] for run in runs if run["data_digest"]} - known.keys():
        if files := cached_tokens(digest):
            known[digest] = files.digests()
    return (known.get(run["data_digest"], run) for run in runs)


def idle_gpu_hours(out: Path) -> float:
    """Commit f1085fa kept the idle GPU-seconds of whole-node jobs in each submission's folder."""
    return sum(float(file.read_text() or 0) for file in out.glob("slurm/*-train-*/idle-*")) / 3600


@cache
def released_probes() -> list[tuple[dict[str, object], list[float | None]]]:
    """What the releases compute. Each probe comes with the settings of the runs that it speaks for."""
    return [(entry["when"], entry["numbers"]) for entry in json.loads(RELEASED_PROBES.read_text())]


def released_spec(when: dict[str, object]) -> RunSpec:
    """The spec of a recorded probe, which has the defaults but for these settings."""
    spec: dict[str, object] = {"dataset": "probe", "size": "probe", "rule": BASELINE}
    sections: dict[str, dict[str, object]] = {"model": {"layers": 2}}
    for key, value in when.items():
        section, _, name = key.rpartition(".")
        (sections.setdefault(section, {}) if section else spec)[name] = value
    return RunSpec.model_validate(spec | sections)


def made_by_older_reader(files: "TokenFiles", source: Source) -> bool:
    """Whether another version of the readers made these files of this source, which has not changed since."""
    if files.manifest.reader == READER_VERSION:
        return False
    if isinstance(source, HubPath):
        return files.manifest.origin == str(source.pinned())
    if files.manifest.origin != str(absolute(source)):
        return False
    began = min(path.stat().st_mtime_ns for path in files.folder.iterdir())
    # A folder's time shows that a file was removed from it.
    paths = (path for path in (source, *source.rglob("*")) if path.is_dir() or format_of(path))
    return all(path.stat().st_ctime_ns <= began for path in paths)


def plugin_copies(out: Path) -> Iterator[Path]:
    """The plugins in a folder's snapshots, named by their digests. Commit 40c7f3f kept them nowhere else."""
    return out.glob(f"code/[!.]*/plugins/{12 * '[0-9a-f]'}.py")


def version_dependent_digest(source: bytes) -> str:
    """The digest with this Python's own spelling of literals. For most code that is today's digest."""
    return digest_of(ast.unparse(parse_without_docstrings(source)))


def has_named_plugins(digests: Sequence[str], plugins: Mapping[str, bytes]) -> bool:
    """A snapshot of format 1 has the digest of each plugin's code in its name."""
    return plugins.keys() == {f"plugins/{digest}.py" for digest in digests} and all(
        (digest := digest_of_plugin(code)) and {digest, version_dependent_digest(code)} & set(digests)
        for code in plugins.values()
    )


def recognise_plugins(registry: RuleRegistry, out: Path) -> None:
    """Tells the registry the digests that format 1 gave its plugins.

    Those left out a plugin's modules, and for some code they depended on the Python version. The folder's copies
    show what another version gave. They are only parsed, never executed.
    """
    for plugin in registry.plugins:
        own, copies = code_digest(plugin.source), () if plugin.modules else plugin_copies(out)
        digests = {copy.stem for copy in copies if digest_of_plugin(copy.read_bytes()) == own}
        digests |= {own, version_dependent_digest(plugin.source)}
        registry.aliases |= dict.fromkeys(digests - {plugin.digest}, plugin.digest)


def keep_stored_ids(registry: RuleRegistry, out: Path, specs: Iterable[RunSpec]) -> None:
    """Lets a folder's runs keep the ids that were made from such a digest, and lets new seeds join them."""
    recognise_plugins(registry, out)
    for spec in specs if registry.aliases else ():
        if spec.rule_code and registry.has_rule_of(spec):
            registry.name_code(spec.rule, spec.rule_code)

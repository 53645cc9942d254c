"""Copies of the code that jobs run from, so that editing the source never changes a queued or paused run."""

import hashlib
import shutil
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import harness
from harness.code_digest import code_digest, former_digest
from harness.runs.damage import warn
from harness.runs.folder import RunFolder
from harness.spec import RunSpec
from harness.storage import replacing, write_bytes

PACKAGES = ("baselines", "harness", "paper_tables", "slurm")
# A bundle has no snapshots. It keeps their plugins in a folder of this name, where they are looked for as usual.
BUNDLED_CODE = "bundle"


def _files_under(root: Path, folder: str = "") -> dict[str, Path]:
    return {
        file.relative_to(root).as_posix(): file
        for file in sorted((root / folder).rglob("*"))
        if file.is_file() and "__pycache__" not in file.parts and not file.name.startswith(".")
    }


def _sources(root: Path) -> dict[str, bytes]:
    return {
        name: file.read_bytes() for package in PACKAGES for name, file in _files_under(root, package).items()
    }


def source_digest(files: Mapping[str, bytes] | None = None) -> str:
    sources = _sources(own_snapshot()) if files is None else files
    return hashlib.sha256(repr(sources).encode()).hexdigest()[:12]


def snapshot_name(plugins: Iterable[str], files: Mapping[str, bytes] | None = None) -> str:
    """The source's digest, followed by each plugin's digest after a plus sign."""
    return "+".join([source_digest(files), *sorted(plugins)])


def take_snapshot(folder: Path, plugins: Mapping[str, bytes]) -> Path:
    files = _sources(own_snapshot())
    snapshot = folder / snapshot_name(plugins, files)
    files |= {f"plugins/{digest}.py": code for digest, code in plugins.items()}
    if snapshot.exists():
        _restore(snapshot, files)
        return snapshot
    try:
        with replacing(snapshot) as draft:
            for name, content in files.items():
                (draft / name).parent.mkdir(parents=True, exist_ok=True)
                (draft / name).write_bytes(content)
    except OSError:
        if not snapshot.exists():  # If it exists, another command has just written the same snapshot.
            raise
    return snapshot


def _restore(snapshot: Path, files: Mapping[str, bytes]) -> None:
    """Makes a snapshot hold these files and no others, whatever has happened to it or whoever has made it."""
    _discard_bytecode(snapshot)
    present = _files_under(snapshot)
    links = [path for path in snapshot.rglob("*") if path.is_symlink()]
    for stray in {*links, *(file for name, file in present.items() if name not in files)}:
        warn(f"{stray} is no part of that code snapshot, and was removed")
        stray.unlink(missing_ok=True)
    damaged = [name for name, content in files.items() if not _holds(snapshot, name, content)]
    for name in damaged:
        write_bytes(snapshot / name, files[name])
    if damaged:
        more = f" and {len(damaged) - 1} more" if damaged[1:] else ""
        warn(f"the code snapshot {snapshot} had lost {damaged[0]}{more}, and was restored")


def _holds(snapshot: Path, name: str, content: bytes) -> bool:
    if not (snapshot / name).is_file():
        return False
    found = (snapshot / name).read_bytes()
    # A plugin keeps its digest when its comments are edited.
    return (
        digest_of_plugin(found) == code_digest(content) if name.startswith("plugins/") else found == content
    )


def _discard_bytecode(snapshot: Path) -> None:
    """Python would run cached bytecode in place of the source, and no digest covers it."""
    for cache in list(snapshot.rglob("__pycache__")):
        shutil.rmtree(cache, ignore_errors=True)


def digest_of_plugin(source: bytes) -> str | None:
    try:
        return code_digest(source)
    except (SyntaxError, ValueError):
        return None


def is_whole(snapshot: Path) -> bool:
    """Whether the snapshot still has the digests that its name gives. Its files are read, never executed."""
    source, *plugins = snapshot.name.split("+")
    for digest in plugins:
        copy = snapshot / "plugins" / f"{digest}.py"
        found = digest_of_plugin(copy.read_bytes()) if copy.is_file() else None
        # The first release may have named the copy by a digest that only another Python version gives.
        if found is None or (found != digest and former_digest(copy.read_bytes()) is None):
            return False
    return source_digest(_sources(snapshot)) == source


def snapshot_to_resume(run: RunFolder, todays: Path) -> Path:
    """A paused run resumes with the code that it began with, if that code is still there and whole."""
    attempts = run.attempts()
    if not attempts or not attempts[-1].saved_step or run.trained_to_the_end:
        return todays
    own = todays.parent / Path(attempts[-1].code).name
    if own == todays or not own.is_dir():
        return todays
    if not is_whole(own):
        warn(f"the code snapshot {own} is damaged, so the runs that began with it resume with today's code")
        return todays
    _discard_bytecode(own)
    return own if can_load_rule(own, run.spec) else todays


def own_snapshot() -> Path:
    """The folder that this process imports the packages from. In a job, that is the job's snapshot."""
    return Path(harness.__file__).parent.parent


def plugins_in(snapshot: Path) -> list[Path]:
    return sorted(snapshot.glob("plugins/*.py"))


def plugin_copies(out: Path) -> Iterator[Path]:
    """The plugins in all snapshots of an output folder."""
    return out.glob("code/*/plugins/*.py")


def can_load_rule(snapshot: Path, spec: RunSpec) -> bool:
    """False if the first release took the snapshot, and would hash the run's plugin differently on this Python."""
    if (snapshot / "harness" / "code_digest.py").exists():
        return True
    plugins = [plugin for plugin in plugins_in(snapshot) if plugin.stem in spec.rule_code]
    return all(former_digest(plugin.read_bytes()) in (None, plugin.stem) for plugin in plugins)

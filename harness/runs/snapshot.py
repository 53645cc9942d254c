"""Copies of the code that jobs run from, so that editing the source never changes a queued or running job."""

import hashlib
import shutil
import uuid
from collections.abc import Mapping
from functools import cache
from pathlib import Path

import harness
from harness.plugins import PACKAGES
from harness.runs import migrate
from harness.storage import draft_of, naming
from harness.terminal import warn

# A bundle has no snapshots. It keeps their plugins in a folder of this name, where they are looked for as usual.
BUNDLED_CODE = "bundle"


def _files_under(root: Path, folder: str = "") -> dict[str, bytes]:
    return {
        file.relative_to(root).as_posix(): file.read_bytes()
        for file in sorted((root / folder).rglob("*"))
        if file.is_file() and "__pycache__" not in file.parts and not file.name.startswith(".")
    }


def _sources(root: Path) -> dict[str, bytes]:
    return {name: content for package in PACKAGES for name, content in _files_under(root, package).items()}


def _digest(files: Mapping[str, bytes]) -> str:
    return hashlib.sha256(repr(files).encode()).hexdigest()[:12]


@cache
def _own_sources() -> dict[str, bytes]:
    """They are read once, so a command checks and snapshots the same code even if it is edited meanwhile."""
    return _sources(own_snapshot())


@cache
def source_digest() -> str:
    return _digest(_own_sources())


def _name(sources: Mapping[str, bytes], plugins: Mapping[str, bytes]) -> str:
    """The source's digest, followed by that of the plugins' files if there are any."""
    return _digest(sources) + (f"+{_digest(dict(sorted(plugins.items())))}" if plugins else "")


def take_snapshot(folder: Path, plugins: Mapping[str, bytes]) -> Path:
    """`plugins` has the plugins and their modules, by their paths in the snapshot."""
    snapshot, files = folder / _name(_own_sources(), plugins), {**_own_sources(), **plugins}
    if snapshot.exists():
        # Python would run cached bytecode in place of the source, and no digest covers it.
        for bytecode in list(snapshot.rglob("__pycache__")):
            shutil.rmtree(bytecode, ignore_errors=True)
        has_links = any(path.is_symlink() for path in (snapshot, *snapshot.rglob("*")))
        if not has_links and _files_under(snapshot) == files:
            return snapshot
        aside = snapshot.rename(snapshot.with_name(f".{snapshot.name}.changed-{uuid.uuid4().hex[:8]}"))
        warn(
            f"the code snapshot {snapshot} had been changed, so it was moved to {aside.name} and taken again"
        )
    draft = draft_of(snapshot)
    try:
        with naming(snapshot):
            for name, content in files.items():
                (draft / name).parent.mkdir(parents=True, exist_ok=True)
                (draft / name).write_bytes(content)
        draft.rename(snapshot)
    except OSError:
        shutil.rmtree(draft, ignore_errors=True)
        if not snapshot.exists():  # If it exists, another command has just written the same snapshot.
            raise
    return snapshot


def is_whole(snapshot: Path) -> bool:
    """Whether the snapshot still has the digests that its name gives. Its files are read, never executed."""
    sources = _sources(snapshot)
    plugins = {name: content for name, content in _files_under(snapshot).items() if name not in sources}
    if snapshot.name == _name(sources, plugins):
        return True
    source, *digests = snapshot.name.split("+")
    return source == _digest(sources) and migrate.has_named_plugins(digests, plugins)


def own_snapshot() -> Path:
    """The folder that this process imports the packages from. In a job, that is the job's snapshot."""
    return Path(harness.__file__).parent.parent


def plugins_in(snapshot: Path) -> list[Path]:
    return sorted(snapshot.glob(f"plugins/{12 * '[0-9a-f]'}.py"))

"""Copies of the code that jobs run from, so that editing the source never changes a queued or paused run."""

import hashlib
import shutil
import uuid
from collections.abc import Mapping
from pathlib import Path

import harness

PACKAGES = ("baselines", "harness", "paper_tables", "slurm")


def _sources() -> dict[str, bytes]:
    root = own_snapshot()
    files = (file for package in PACKAGES for file in sorted((root / package).rglob("*")))
    return {
        file.relative_to(root).as_posix(): file.read_bytes()
        for file in files
        if file.is_file() and "__pycache__" not in file.parts and not file.name.startswith(".")
    }


def source_digest(files: Mapping[str, bytes] | None = None) -> str:
    return hashlib.sha256(repr(files or _sources()).encode()).hexdigest()[:12]


def take_snapshot(folder: Path, plugins: Mapping[str, bytes]) -> Path:
    """The snapshot is named by its digest, with the plugins' after a plus sign."""
    files = _sources()
    snapshot = folder / "+".join([source_digest(files), *sorted(plugins)])
    if not snapshot.exists():
        draft = folder / f".{uuid.uuid4().hex}"
        for name, content in (files | {f"plugins/{key}.py": code for key, code in plugins.items()}).items():
            (draft / name).parent.mkdir(parents=True, exist_ok=True)
            (draft / name).write_bytes(content)
        try:
            draft.rename(snapshot)
        except OSError:
            shutil.rmtree(draft)
            if not snapshot.exists():  # otherwise another submitter was first
                raise
    return snapshot


def own_snapshot() -> Path:
    """The folder that this process imports from: in a job, its snapshot."""
    return Path(harness.__file__).parent.parent


def plugins_in(snapshot: Path) -> list[Path]:
    return sorted(snapshot.glob("plugins/*.py"))

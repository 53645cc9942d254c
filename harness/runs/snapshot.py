"""Copies of the code that jobs run from, so that editing the source never changes a queued or paused run."""

import hashlib
from collections.abc import Iterator, Mapping
from pathlib import Path

import harness
from harness.code_digest import former_digest
from harness.spec import RunSpec
from harness.storage import replacing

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
    """The snapshot's name is the source's digest, followed by each plugin's digest after a plus sign."""
    files = _sources()
    snapshot = folder / "+".join([source_digest(files), *sorted(plugins)])
    if not snapshot.exists():
        files |= {f"plugins/{digest}.py": code for digest, code in plugins.items()}
        try:
            with replacing(snapshot) as draft:
                for name, content in files.items():
                    (draft / name).parent.mkdir(parents=True, exist_ok=True)
                    (draft / name).write_bytes(content)
        except OSError:
            if not snapshot.exists():  # If it exists, another command has just written the same snapshot.
                raise
    return snapshot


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

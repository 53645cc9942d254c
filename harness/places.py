"""The default folders for the cache and the results, and the number of usable cores."""

import os
from pathlib import Path

import platformdirs


def _from_environment(name: str) -> Path | None:
    return Path(os.environ[name]).expanduser().resolve() if os.environ.get(name) else None


def cache() -> Path:
    root = _from_environment("YURIIBENCH_ROOT")
    fallback = root / "cache" if root else platformdirs.user_cache_path("yuriibench")
    return _from_environment("YURIIBENCH_CACHE") or fallback


def results() -> Path:
    return (_from_environment("YURIIBENCH_ROOT") or Path()) / "results"


def usable_cpus() -> int:
    """The cores that this process may use. macOS has no CPU affinity, so there it is all of them."""
    affinity = getattr(os, "sched_getaffinity", None)
    return len(affinity(0)) if affinity else os.cpu_count() or 1

"""Optional logging to Weights & Biases. The run folder has all the metrics, so no failure here stops a run."""

import os
import shutil
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from harness.runs.folder import RunFolder
from harness.spec import flatten
from harness.storage import digest_of
from slurm.secrets import redacted

CONNECT_SECONDS = 30
# A job that was told to stop has only `warning_seconds` to save, exit and be requeued.
FINISH_SECONDS = 15.0


class Tracker:
    def __init__(self, project: str | None, run: RunFolder, warn: Callable[[str], None]) -> None:
        self.warn = warn
        self.remote: Any = None
        self.scratch: Path | None = None
        if project is None:
            return
        with self._only_warning():
            _keep_wandb_out_of_home(run.path.parent.parent / "wandb")
            if _would_log_a_password():
                self.scratch = Path(tempfile.mkdtemp(prefix="yuriibench-wandb-"))
                os.environ["WANDB_CACHE_DIR"] = str(self.scratch)
            import wandb

            if wandb.run is not None:  # `init` would return that run, and mix our metrics into it
                raise RuntimeError("this process has not finished logging an earlier run")
            # All attempts share one id, so that a requeued run continues its curves.
            self.remote = wandb.init(
                project=project,
                id=digest_of(str(run.path), 16),
                name=run.spec.id,
                config=run.spec.settings(),
                dir=self.scratch or run.path,
                resume="allow",
                settings=wandb.Settings(init_timeout=CONNECT_SECONDS, console="off"),
            )
            # W&B's own step counter must never go back, but ours does when a killed run resumes.
            self.remote.define_metric("*", step_metric="step")

    @contextmanager
    def _only_warning(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.remote = None
            self.warn(f"logging to Weights & Biases stopped: {error}")

    def append(self, line: Mapping[str, Any]) -> None:
        if self.remote:
            # W&B draws no list, so each layer's value of a plugin's metric gets a key of its own.
            by_layer = {name: dict(enumerate(values)) for name, values in line.get("logged", {}).items()}
            with self._only_warning():
                self.remote.log(flatten({**line, "logged": by_layer}))

    def close(self) -> None:
        """`finish` waits for the upload, which never ends without a network, so it gets a time limit."""
        if self.remote:
            finishing = threading.Thread(target=self._finish, daemon=True)
            finishing.start()
            finishing.join(FINISH_SECONDS)
            if finishing.is_alive():
                remedy = "it lacks the last steps" if self.scratch else "`wandb sync` the run's wandb folder"
                self.warn(f"the upload to Weights & Biases took too long: {remedy}")
        if self.scratch:
            shutil.rmtree(self.scratch, ignore_errors=True)

    def _finish(self) -> None:
        with self._only_warning():
            self.remote.finish()


def _would_log_a_password() -> bool:
    """wandb's debug logs quote the addresses that it connects to, so such logs must stay out of the output folder."""
    names = (name for name in os.environ if name.startswith("WANDB_") or name.upper().endswith("_PROXY"))
    addresses = " ".join(os.environ[name] for name in names if "://" in os.environ[name])
    return os.environ.get("WANDB_MODE") != "offline" and redacted(addresses) != addresses


def _keep_wandb_out_of_home(folder: Path) -> None:
    """wandb keeps logs and caches in the home folder by default, which may be read-only on a compute node."""
    os.environ.setdefault("WANDB_CACHE_DIR", str(folder / "cache"))
    os.environ.setdefault("WANDB_DATA_DIR", str(folder / "data"))
    # wandb must still find the settings of a user who has some, such as the address of their server.
    if not (Path.home() / ".config" / "wandb").exists():
        os.environ.setdefault("WANDB_CONFIG_DIR", str(folder / "config"))

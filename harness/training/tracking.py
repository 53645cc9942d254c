"""Optional logging to Weights & Biases. The run folder stays the truth, so no failure here stops a run."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from harness.runs.folder import RunFolder
from harness.spec import flatten
from harness.storage import digest_of

CONNECT_SECONDS = 30


class Tracker:
    def __init__(self, project: str | None, run: RunFolder, warn: Callable[[str], None]) -> None:
        self.warn = warn
        self.remote: Any = None
        if project is None:
            return
        with self._harmless():
            import wandb

            # One id for all attempts, so that a requeued run continues its curves.
            self.remote = wandb.init(
                project=project,
                id=digest_of(str(run.path), 16),
                name=run.spec.id,
                config=run.spec.settings(),
                dir=run.path,
                resume="allow",
                settings=wandb.Settings(init_timeout=CONNECT_SECONDS, console="off"),
            )
            # Its own step counter may never go back, and ours does after a kill.
            self.remote.define_metric("*", step_metric="step")

    @contextmanager
    def _harmless(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.remote = None
            self.warn(f"logging to Weights & Biases stopped: {error}")

    def append(self, line: Mapping[str, Any]) -> None:
        if self.remote:
            with self._harmless():
                self.remote.log(flatten(line))

    def close(self) -> None:
        if self.remote:
            with self._harmless():
                self.remote.finish()

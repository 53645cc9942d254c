"""Shows runs as they go: bars on a terminal, plain lines anywhere else."""

import sys
import time
from collections.abc import Sequence
from typing import Self

from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from harness.runs.output import Output
from harness.runs.status import FINISHED, Status, statuses
from harness.suites.planned import PlannedRun
from harness.terminal import duration

REFRESH_SECONDS = 1
PLAIN_LINE_SECONDS = 30
MOST_BARS = 16


class ProgressDisplay:
    def __init__(self, output: Output, planned_runs: Sequence[PlannedRun]) -> None:
        self.output, self.planned_runs = output, planned_runs
        self.console = Console(stderr=True, highlight=False, markup=False, soft_wrap=True)
        self.live = (
            Live(console=self.console, auto_refresh=False, transient=True) if sys.stderr.isatty() else None
        )
        self.known: dict[str, Status] = {}
        self.origin: tuple[float, float] | None = None  # when work was first seen to advance, and how far
        self.refreshed, self.summarised = -float("inf"), time.monotonic()

    def __enter__(self) -> Self:
        if self.live:
            self.live.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self.live:
            self.live.stop()

    def update(self, force: bool = False) -> None:
        now = time.monotonic()
        if now - self.refreshed < REFRESH_SECONDS and not force:
            return
        self.refreshed = now
        unfinished = [
            c for c in self.planned_runs if c.id not in self.known or self.known[c.id].state not in FINISHED
        ]
        for status in statuses(self.output, unfinished, self.output.submissions.recent()):
            self._announce(self.known.get(status.planned.id), status)
            self.known[status.planned.id] = status
        if self.live:
            self.live.update(self._bars(), refresh=True)
        elif (headline := self._headline()) and now - self.summarised >= PLAIN_LINE_SECONDS:
            self.console.print(headline)
            self.summarised = now

    def _announce(self, before: Status | None, status: Status) -> None:
        if before is None:
            return
        seen = [text for attempt in before.attempts for text in attempt.notices]
        for text in [text for attempt in status.attempts for text in attempt.notices][len(seen) :]:
            self.console.print(f"warning: {status.planned.title}: {text}")
        if status.state != before.state and status.state in (*FINISHED, "failed"):
            loss = (self.output.run(status.planned).result() or {}).get("final_val_loss")
            detail = status.cause if loss is None else f"validation loss {loss:.4f}"
            self.console.print(f"{status.state}: {status.planned.title}: {detail}")

    def _share(self) -> float:
        work = [
            (
                s.planned.flops_per_step,
                s.planned.spec.train.steps,
                s.step if s.state not in FINISHED else None,
            )
            for s in self.known.values()
        ]
        done = sum(flops * (steps if step is None else step) for flops, steps, step in work)
        return done / sum(flops * steps for flops, steps, _ in work)

    def _headline(self) -> str:
        states = [status.state for status in self.known.values()]
        share, now = self._share(), time.monotonic()
        if self.origin is None and any(s.state == "running" and s.step for s in self.known.values()):
            self.origin = now, share
        parts = [f"{sum(state in FINISHED for state in states)}/{len(states)} runs finished"]
        parts += [
            f"{states.count(state)} {state}" for state in ("running", "queued", "failed") if state in states
        ]
        if self.origin and self.origin[1] < share < 1:
            parts.append(
                f"about {duration((now - self.origin[0]) * (1 - share) / (share - self.origin[1]))} left"
            )
        return ", ".join(parts)

    def _bars(self) -> Table:
        table = Table.grid(padding=(0, 2))
        for status in [s for s in self.known.values() if s.state == "running"][:MOST_BARS]:
            steps, left = status.planned.spec.train.steps, status.seconds_left
            words = f"{status.step}/{steps}" + (f", {duration(left)} left" if left else "")
            table.add_row(Text(status.planned.title), ProgressBar(steps, status.step, width=20), words)
        table.add_row(
            Text(self._headline(), "bold"), ProgressBar(1, self._share(), width=20), f"{self._share():.0%}"
        )
        return table

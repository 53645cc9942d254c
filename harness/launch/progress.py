"""Shows the progress of the runs: as bars on a terminal, and as plain lines anywhere else."""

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
        self.first_seen: tuple[float, float] | None = (
            None  # the time and the share done when a step was first seen
        )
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
        finished = {run_id for run_id, status in self.known.items() if status.state in FINISHED}
        unfinished = [planned for planned in self.planned_runs if planned.id not in finished]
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
        for text in status.notices[len(before.notices) :]:
            self.console.print(f"warning: {status.planned.title}: {text}")
        if status.state != before.state and status.state in (*FINISHED, "failed"):
            loss = (self.output.run(status.planned).result() or {}).get("final_val_loss")
            detail = status.cause if loss is None else f"validation loss {loss:.4f}"
            self.console.print(f"{status.state}: {status.planned.title}: {detail}")

    def _share_done(self) -> float:
        """The share of all runs' FLOPs that is done. A run that diverged counts as complete."""
        done = total = 0
        for status in self.known.values():
            flops, steps = status.planned.flops_per_step, status.planned.spec.train.steps
            done += flops * (steps if status.state in FINISHED else status.step)
            total += flops * steps
        return done / total

    def _headline(self) -> str:
        states = [status.state for status in self.known.values()]
        share, now = self._share_done(), time.monotonic()
        if self.first_seen is None and any(s.state == "running" and s.step for s in self.known.values()):
            self.first_seen = now, share
        parts = [f"{sum(state in FINISHED for state in states)}/{len(states)} runs finished"]
        parts += [
            f"{states.count(state)} {state}" for state in ("running", "queued", "failed") if state in states
        ]
        if self.first_seen:
            began, share_then = self.first_seen
            if share_then < share < 1:
                seconds_left = (now - began) * (1 - share) / (share - share_then)
                parts.append(f"about {duration(seconds_left)} left")
        return ", ".join(parts)

    def _bars(self) -> Table:
        table = Table.grid(padding=(0, 2))
        for status in [s for s in self.known.values() if s.state == "running"][:MOST_BARS]:
            steps, left = status.planned.spec.train.steps, status.seconds_left
            words = f"{status.step}/{steps}" + (f", {duration(left)} left" if left else "")
            table.add_row(Text(status.planned.title), ProgressBar(steps, status.step, width=20), words)
        share = self._share_done()
        table.add_row(Text(self._headline(), "bold"), ProgressBar(1, share, width=20), f"{share:.0%}")
        return table

"""Shows the progress and the losses of the runs: as bars on a terminal, and as plain lines anywhere else."""

import sys
import time
from collections.abc import Sequence
from typing import Self

from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from harness.reporting.watching import Losses, LossMonitor
from harness.runs.output import Output
from harness.runs.status import FINISHED, Status, StatusCache
from harness.suites.planned import PlannedRun, once_each
from harness.terminal import duration, escape_controls

REFRESH_SECONDS = 1
# A log gets its first lines soon, and later ones ever more rarely, so that a run of days does not flood it.
FIRST_PLAIN_SECONDS = 10
LONGEST_PLAIN_SECONDS = 600
MOST_RUNS_SHOWN = 16


class ProgressDisplay:
    def __init__(self, output: Output, planned_runs: Sequence[PlannedRun]) -> None:
        self.output, self.planned_runs = output, once_each(planned_runs)
        self.console = Console(stderr=True, highlight=False, markup=False, soft_wrap=True)
        self.live = (
            Live(console=self.console, auto_refresh=False, transient=True) if sys.stderr.isatty() else None
        )
        self.cache, self.monitor = StatusCache(output), LossMonitor(output)
        self.known: dict[str, Status] = {}
        self.warned: set[str] = set()
        # The time and the share done when a step was first seen.
        self.first_seen: tuple[float, float] | None = None
        self.began, self.refreshed = time.monotonic(), -float("inf")
        self.plain_due = self.began + FIRST_PLAIN_SECONDS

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
        for status in self.cache.statuses(self.planned_runs, self.output.submissions.recent()):
            self._announce(self.known.get(status.planned.id), status)
            self.known[status.planned.id] = status
        if self.live:
            self.live.update(self._bars(), refresh=True)
        elif (headline := self._headline()) and now >= self.plain_due:
            self._print(headline)
            for status, words in self._running():
                self._print(f"  {status.planned.title}: step {words}")
            self.plain_due = now + min(
                LONGEST_PLAIN_SECONDS, max(FIRST_PLAIN_SECONDS, (now - self.began) / 2)
            )

    def _print(self, line: str) -> None:
        self.console.print(escape_controls(line))

    def _running(self) -> list[tuple[Status, str]]:
        """The first few running runs, with their progress in words. Any running run's warning is printed once."""
        shown = []
        for status in [status for status in self.known.values() if status.state == "running"]:
            losses = self.monitor.losses(status)
            if losses.warning and status.planned.id not in self.warned:
                self.warned.add(status.planned.id)
                self._print(f"warning: {status.planned.title}: {losses.warning}")
            shown.append((status, _progress_in_words(status, losses)))
        return shown[:MOST_RUNS_SHOWN]

    def _announce(self, before: Status | None, status: Status) -> None:
        if before is None:
            return
        for text in status.notices[len(before.notices) :]:
            self._print(f"warning: {status.planned.title}: {text}")
        if status.state != before.state and status.state in (*FINISHED, "failed"):
            result = self.output.run(status.planned).result()
            loss = result and result.final_val_loss
            detail = status.cause if loss is None else f"validation loss {loss:.4f}"
            self._print(f"{status.state}: {status.planned.title}: {detail}")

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
        for status, words in self._running():
            bar = ProgressBar(status.planned.spec.train.steps, status.step, width=20)
            table.add_row(Text(escape_controls(status.planned.title)), bar, words)
        share = self._share_done()
        table.add_row(Text(self._headline(), "bold"), ProgressBar(1, share, width=20), f"{share:.0%}")
        return table


def _progress_in_words(status: Status, losses: Losses) -> str:
    latest, gap = losses.latest, losses.gap
    words = [f"{status.step}/{status.planned.spec.train.steps}"]
    for name, loss in (("train", latest.train_loss), ("val", latest.val_loss)):
        if loss is not None:
            words.append(f"{name} {loss:.4f}")
    if gap and gap.baseline.id != status.planned.id:
        words.append(f"gap {gap.nats:+.4f}")
    if status.seconds_left:
        words.append(f"{duration(status.seconds_left)} left")
    return ", ".join(words)

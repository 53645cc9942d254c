"""`status`, and the live display that it shares with a waiting `reproduce`: each run's progress and losses."""

import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Self, TextIO

from rich.console import Console
from rich.live import Live
from rich.text import Text
from typer import Option

from harness.cli.options import Baseline, Folder, Json
from harness.cost import Speed
from harness.errors import InputError
from harness.reporting.watching import Losses, LossMonitor
from harness.runs.output import Output
from harness.runs.status import FINISHED, Status, statuses
from harness.suites.planned import PlannedRun
from harness.terminal import (
    duration,
    escape_controls,
    hours,
    notice,
    print_json,
    print_lines,
    progress,
    say,
    sparkline,
    table_lines,
)
from paper_tables.arms import awaiting_seeds
from paper_tables.table import BLANK, Table, format_number, tally
from slurm.commands import SlurmError
from slurm.executor import TaskKey
from slurm.secrets import redacted
from slurm.states import Submitted

REFRESH_SECONDS = 2
# With many runs or a slow disk, the display waits this many times as long as it took to read them.
REST_FACTOR = 10
# A log gets its first tables soon, and later ones ever more rarely, so that a run of days does not flood it.
FIRST_PLAIN_SECONDS, LONGEST_PLAIN_SECONDS = 10, 600
MOST_RUNS_SHOWN = 16

Jobs = Mapping[TaskKey, Submitted]


def status(
    out: Folder,
    watch: Annotated[bool, Option("--watch", help="Keep it up to date until the runs end.")] = False,
    against: Annotated[
        Path | None, Option(metavar="OUT", help="Warn of curves that stray from this folder's.")
    ] = None,
    baseline: Baseline = None,
    as_json: Json = False,
) -> None:
    if watch and as_json:
        raise InputError("--watch does not go with --json: a script can call `status --json` again instead")
    output = Output.existing(out)
    monitor = LossMonitor(output, baseline, Output.existing(against) if against else None)
    try:
        queue = output.submissions.queue()
        jobs = queue.tasks
        if stranded := queue.stranded():
            notice(stranded)
    except SlurmError as error:
        notice(f"the queue cannot be read ({error}), so this shows what the run folders say")
        jobs = {}
    if watch:
        with suppress(KeyboardInterrupt), LiveDisplay(monitor, sys.stdout) as display:
            while not display.update():
                time.sleep(REFRESH_SECONDS)
        return
    found = statuses(output, monitor.planned_runs, jobs)
    rows = [monitor.losses(one) for one in progress(found, "reading the losses")]
    if as_json:
        pace = _hours_per_flop(found)
        print_json({"runs": [_as_json(row, _hours_left(row.status, pace)) for row in rows]})
        return
    spent = [{"attempts": str(len(one.attempts)), "GPU-hours": hours(one.gpu_hours)} for one in found]
    print_lines([*_table(rows, spent), "", *_totals(output, found), *_remarks(monitor, rows, jobs)])


class LiveDisplay:
    """Redraws one screen on a terminal, and prints it now and then into a file."""

    def __init__(
        self, monitor: LossMonitor, stream: TextIO, own_runs: Callable[[], Sequence[PlannedRun]] | None = None
    ) -> None:
        """With `own_runs` it lists only those of them that are running, says when one ends, and leaves no table."""

        self.monitor, self.stream, self.own_runs = monitor, stream, own_runs
        self.live = Live(console=Console(file=stream), auto_refresh=False, transient=bool(own_runs))
        self.states: dict[str, str] = {}
        self.began, self.refresh_due = time.monotonic(), 0.0
        self.print_due = self.began + (FIRST_PLAIN_SECONDS if own_runs else 0)
        self.lines = self.printed = list[str]()

    def __enter__(self) -> Self:
        if self.stream.isatty():
            self.live.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.live.stop()
        if not (self.stream.isatty() or self.own_runs):
            self._print()

    def announce(self) -> tuple[list[Status], Jobs]:
        """Reads the runs' states, and says which have ended since the last time."""
        self.monitor.notice_new_runs()
        jobs = self.monitor.output.submissions.recent()  # This asks SLURM at most once a minute.
        runs = self.own_runs() if self.own_runs else self.monitor.planned_runs
        found = statuses(self.monitor.output, runs, jobs)
        for one in found if self.own_runs else ():
            if one.state in (*FINISHED, "failed") and self.states.get(one.planned.id, one.state) != one.state:
                result = self.monitor.output.run(one.planned).result()
                loss = result and result.final_val_loss
                detail = one.cause if loss is None else f"validation loss {loss:.4f}"
                say(f"{one.state}: {one.planned.title}: {detail}")
            self.states[one.planned.id] = one.state
        return found, jobs

    def update(self) -> bool:
        """Returns whether every run and job has ended."""

        if (began := time.monotonic()) < self.refresh_due:
            return False
        found, jobs = self.announce()
        # A terminal may be too short for all runs, so the totals and the running ones come first.
        shown = sorted(found, key=lambda one: one.state != "running")
        if self.own_runs:
            shown = [one for one in shown[:MOST_RUNS_SHOWN] if one.state == "running"]
        rows = list(map(self.monitor.losses, shown))
        # The loss at step 0 is so high that it would flatten the rest of a curve.
        curves = [[loss for step, loss in self.monitor.curve(one.planned).items() if step] for one in shown]
        table = ["", *_table(rows, [{"curve": sparkline(curve)} for curve in curves])] if rows else []
        remarks = _remarks(self.monitor, rows, {} if self.own_runs else jobs)
        lines = [*_totals(self.monitor.output, found), *remarks, *table]
        self.lines, now = [escape_controls(redacted(line)) for line in lines], time.monotonic()
        if self.stream.isatty():
            self.live.update(Text("\n".join(self.lines)), refresh=True)
        elif now >= self.print_due:
            self._print()
            pause = max(FIRST_PLAIN_SECONDS, (now - self.began) / 2)
            self.print_due = now + min(LONGEST_PLAIN_SECONDS, pause)
        self.refresh_due = now + max(REFRESH_SECONDS / 2, REST_FACTOR * (now - began))
        runs_ended = all(one.state in (*FINISHED, "failed") for one in found)
        awaited = awaiting_seeds([(one.planned.row_key, one.state) for one in found])
        return runs_ended and not awaited and not any(job.live for job in jobs.values())

    def _print(self) -> None:
        if self.lines != self.printed:
            print(time.strftime("%Y-%m-%d %H:%M:%S"), *self.lines, "", sep="\n", file=self.stream, flush=True)
            self.printed = self.lines


def _as_json(row: Losses, hours_left: float) -> dict[str, Any]:
    status, latest, gap, deviation = row.status, row.latest, row.gap, row.deviation
    return {
        "id": status.planned.id,
        **status.planned.axes(),
        "status": status.state,
        "step": status.step,
        "steps": status.planned.spec.train.steps,
        "cause": status.cause,
        "log": str(status.log) if status.log else None,
        "attempts": len(status.attempts),
        "notices": status.notices,
        "gpu_hours_spent": status.gpu_hours,
        "gpu_hours_lost": status.lost_gpu_hours,
        "gpu_hours_left": hours_left,
        "train_loss": latest.train_loss,
        "val_loss": latest.val_loss,
        "val_step": latest.val_step,
        "gap": gap and gap.nats,
        "gap_step": gap and gap.step,
        "reference_gap": deviation and deviation.difference,
        "reference_step": deviation and deviation.step,
        "warning": row.warning or None,
    }


def _table(rows: Sequence[Losses], more_cells: Sequence[Mapping[str, str]]) -> Iterator[str]:
    table = Table.of("", list(map(_cells, rows, more_cells)))
    return table_lines(table.header, table.rows)


def _cells(row: Losses, more: Mapping[str, str]) -> dict[str, str]:
    status, gap, reference = row.status, BLANK, BLANK
    if row.gap:
        at_earlier_step = "" if row.gap.step == row.latest.val_step else f" at {row.gap.step}"
        is_baseline = row.gap.baseline.id == status.planned.id
        gap = "baseline" if is_baseline else format_number(row.gap.nats, signed=True) + at_earlier_step
    if row.deviation:
        reference = f"{format_number(row.deviation.difference, signed=True)} at {row.deviation.step}"
    remark = status.cause if status.state in ("pending", "queued", "interrupted") else ""
    if status.state == "running" and status.seconds_left:
        remark = f"{duration(status.seconds_left)} left"
    return {
        "run": status.planned.title,
        "status": status.state,
        "step": f"{status.step}/{status.planned.spec.train.steps}",
        "train": format_number(row.latest.train_loss, digits=4),
        "val": format_number(row.latest.val_loss, digits=4),
        "gap": gap,
        "reference": reference,
        **more,
        "": remark,
    }


def _totals(output: Output, found: Sequence[Status]) -> Iterator[str]:
    counts, pace = tally(one.state for one in found), _hours_per_flop(found)
    lost, left = sum(one.lost_gpu_hours for one in found), sum(_hours_left(one, pace) for one in found)
    yield (
        f"{counts}. GPU-hours: {hours(output.gpu_hours())} spent, {hours(lost)} of them lost, "
        f"about {hours(left)} left."
    )
    ranks = sum(one.attempts[-1].ranks for one in found if one.state == "running" and one.attempts)
    if ranks and pace:  # The assumed speed is an H100's, which says nothing about these devices.
        yield f"With the {ranks} device(s) now at work, that is about {duration(3600 * left / ranks)}."


def _hours_per_flop(found: Sequence[Status]) -> float | None:
    """The pace of all attempts that made steps, if any did."""
    flops_done, hours_spent = 0, 0.0
    for one in found:
        for attempt in one.attempts:
            if steps := attempt.step - attempt.from_step:
                flops_done += steps * one.planned.flops_per_step
                hours_spent += attempt.gpu_hours
    return hours_spent / flops_done if flops_done else None


def _hours_left(status: Status, hours_per_flop: float | None) -> float:
    """Uses the run's own pace if it has one, else the other runs' pace, and else the assumed speed."""
    if (seconds := status.seconds_left) is not None:
        ranks = status.attempts[-1].ranks if status.attempts else 0
        return seconds * ranks / 3600
    if hours_per_flop is None:
        return Speed().gpu_hours(status.planned, status.step)
    return hours_per_flop * status.planned.flops_per_step * (status.planned.spec.train.steps - status.step)


def _remarks(monitor: LossMonitor, rows: Sequence[Losses], jobs: Jobs) -> Iterator[str]:
    if any(row.gap for row in rows):
        baseline = monitor.baseline or "the baseline"
        yield f"A gap is the validation loss minus that of {baseline} at the same step, in nats per token."
    references = {row.deviation.reference.name for row in rows if row.deviation}
    if references:
        source = f"the earlier curve in {monitor.against.shown}" if monitor.against else references.pop()
        yield f"`reference` is the largest difference so far from {source}."
    if monitor.against and (unmatched := sum(not row.deviation for row in rows)):
        yield f"{unmatched} run(s) could not be compared: they need an earlier run of the same arm and length."
    for row in rows:
        if row.warning:
            yield f"warning: {row.status.planned.title}: {row.warning}"
    yield from trouble([row.status for row in rows])
    yield from _other_jobs({key: job for key, job in jobs.items() if key.stage != "train"})


def trouble(found: Sequence[Status]) -> Iterator[str]:
    for one in found:
        for text in one.notices:
            yield f"warning: {one.planned.title}: {text}"
        if one.state in ("failed", "diverged"):
            yield f"{one.state}: {one.planned.title}: {one.cause}\n  log: {one.log}"


def _other_jobs(jobs: Jobs) -> Iterator[str]:
    # A report that failed no longer matters once another one has been queued.
    last_report = max((job.time for key, job in jobs.items() if key.stage == "report"), default=0)
    for key, job in jobs.items():
        is_outdated = key.stage == "report" and job.time < last_report
        if job.job and job.live:
            # A task that waits for room under the site's submit limit has no job yet.
            yield f"{key}: {job.job.state.lower()}" + (f" as job {job.job.id}" if job.job.id else "")
        elif not is_outdated and (cause := job.failure()):
            yield f"failed: {key}: {cause}\n  log: {job.log}"

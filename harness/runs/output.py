"""An output folder: the runs asked for so far, their folders, code snapshots, SLURM's files and the report."""

import math
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Self

from harness.errors import InputError
from harness.runs import migrate, superseded
from harness.runs.folder import RunFolder
from harness.runs.history import Command, Listing
from harness.runs.records import Record
from harness.spec import RunSpec
from harness.storage import Damaged, digest_of, parsing, results_folder
from harness.suites.file import Suite
from harness.suites.planned import PlannedRun
from harness.suites.selection import Only
from harness.terminal import notice, warn
from slurm.commands import SlurmError
from slurm.locks import locked
from slurm.states import SubmissionLog

if TYPE_CHECKING:
    from harness.data.tokens import TokenFiles

# --retrain moves the runs of other code to this folder.
REPLACED = "replaced"
_LIST_AGAIN = (
    "restore it from a copy, or repeat every `reproduce` command that made this folder, which lists the runs "
    "again and retrains none"
)


class _Summary(Record):
    """Spares a starting run from reading all the others. Listing runs deletes it, and a job then makes it again."""

    tokens: dict[str, str] = {}  # By data set and its settings, the digest that all its runs began on.
    # The GPU-hours of everything but the `training` runs and the whole nodes' idle GPUs, once a budget has asked.
    settled_hours: float | None = None
    training: list[str] = []


class Output:
    def __init__(self, path: Path) -> None:
        self.shown = path  # as the user wrote it, for messages
        self.path = path.resolve()
        self.report = self.path / "report"
        self.submissions = SubmissionLog(self.path / "slurm")
        self.list_file = self.path / "suite.json"
        # No other file has the runs' labels and the commands, so the list is stored twice.
        self.backup_file = self.path / "suite.backup.json"
        self.to_replace: set[str] = set()  # The runs with these ids count as not begun.
        self._summary_file, self._lock = self.path / "summary.json", self.path / "suite.lock"

    @classmethod
    def existing(cls, path: Path) -> Self:
        output = cls(path)
        if not output.exists():
            if output.all_runs():
                raise Damaged(f"{output.list_file} is missing: {_LIST_AGAIN}")
            lists = [*path.glob("*/suite.json"), *path.parent.glob("suite.json")]
            lists += filter(Path.exists, [results_folder() / path.name / "suite.json"])
            nearby = " or ".join(str(found.parent) for found in lists)
            hint = f"Did you mean {nearby}?" if nearby else "Pass the --out of a `reproduce`."
            raise InputError(f"{path} is no output folder, as it has no suite.json. {hint}")
        return output

    def exists(self) -> bool:
        return self.list_file.is_file() or self.backup_file.is_file()

    def require_in_place(self) -> None:
        """A command that has listed its runs calls this while it waits for them."""
        if not self.exists():
            raise InputError(
                f"{self.shown} was moved or deleted while this command was using it. `reproduce` with the new "
                "place as --out resumes each run from its last checkpoint"
            )

    def require_no_older_jobs(self) -> None:
        """An older release's jobs refuse today's files, so nothing may be written beside them."""
        if not migrate.is_older(self.list_file):
            return
        live = sum(run.is_held() for run in self.all_runs())
        with suppress(SlurmError):  # Without SLURM here, the runs' locks still show the jobs that train.
            live = max(live, sum(job.live for job in self.submissions.latest().values()))
        if live:
            raise InputError(
                f"{live} job(s) of an older release are still live in {self.shown}, so nothing was changed. Let "
                f"them finish, or stop them with `yuriibench cancel {self.shown}`, and then repeat this command"
            )

    def refuse_links_out(self, *names: str) -> None:
        """Someone else's folder may hold symbolic links, through which we would write to any other place.

        Looks at the named files and folders, or else at everything.
        """
        for top in [self.path / name for name in names] or [self.path]:
            for path in (top, *top.rglob("*")):
                # Weights & Biases makes links of its own, and we write nothing through them.
                if not path.is_symlink() or "wandb" in path.relative_to(self.path).parts[:-1]:
                    continue
                # A folder that is reached through a link is not searched, and may hold further links.
                if (target := Path(os.path.realpath(path))).is_dir() or not target.is_relative_to(self.path):
                    raise InputError(
                        f"{path} is a link to {target}, through which this command could write outside the "
                        "output folder: remove the link, or write elsewhere with --out"
                    )

    def require_writable(self, *names: str) -> None:
        """A command calls this before it writes the named files and folders."""
        self.require_no_older_jobs()
        self.refuse_links_out(*names)

    def run(self, planned: PlannedRun) -> RunFolder:
        parent = REPLACED if planned.id in self.to_replace else "runs"
        return RunFolder(self.path / parent / planned.id, planned.spec)

    def run_with_id(self, run_id: str) -> RunFolder:
        return RunFolder(self.path / "runs" / run_id)

    def all_runs(self) -> list[RunFolder]:
        """Every run folder, including those of runs that are no longer listed."""
        return [RunFolder(path) for path in sorted({file.parent for file in self.path.glob("runs/*/*.json")})]

    def specs(self) -> Iterator[RunSpec]:
        """The specs of the listed runs, and then those of every run folder."""
        yield from (planned.spec for planned in self.planned_runs())
        yield from _readable_specs(self.all_runs())

    def gpu_hours(self) -> float:
        runs = [*self.all_runs(), *map(RunFolder, self.path.glob(f"{REPLACED}/*/"))]
        idle = self.submissions.idle_gpu_hours("train") + migrate.idle_gpu_hours(self.path)
        return sum(run.gpu_hours() for run in runs) + idle

    def gpu_hours_left(self, budget: float | None) -> float:
        """A budget covers all training in this folder, that of earlier commands included."""
        return math.inf if budget is None else budget - self.gpu_hours()

    def _summary(self) -> _Summary:
        return _Summary.read_or_warn(self._summary_file, "it is made again") or _Summary()

    def gpu_hours_left_for(self, run: RunFolder, budget: float | None) -> float:
        """Like `gpu_hours_left`, for the job that holds `run`. It reads only the runs that may be training.

        Every job calls this before it spends anything, since another job's budget counts its hours too.
        """
        if run.path.name not in (summary := self._summary()).training:
            with locked(self._lock):
                if budget is not None or self._summary().settled_hours is not None:
                    summary = self._summary_with(run)
                    summary.write(self._summary_file)
        if budget is None:
            return math.inf
        training = sum(self.run_with_id(name).gpu_hours() for name in summary.training)
        return budget - (summary.settled_hours or 0) - training - self.submissions.idle_gpu_hours("train")

    def _summary_with(self, run: RunFolder) -> _Summary:
        summary = self._summary()
        hours, training = summary.settled_hours, list(map(self.run_with_id, summary.training))
        if hours is None:
            hours = migrate.idle_gpu_hours(self.path)
            hours += sum(RunFolder(path).gpu_hours() for path in self.path.glob(f"{REPLACED}/*/"))
            training = self.all_runs()
        elif run.path.name not in summary.training:
            hours -= run.gpu_hours()
        names = {run.path.name}
        for other in (other for other in training if other.path.name != run.path.name):
            if other.is_held():
                names.add(other.path.name)
            else:
                hours += other.gpu_hours()
        return _Summary(tokens=summary.tokens, settled_hours=hours, training=sorted(names))

    @contextmanager
    def starting_on(self, run: RunFolder, files: "TokenFiles") -> Iterator[None]:
        """Refuses other tokens than the folder's. The block records the run's digest, before another run can look."""
        key = digest_of([run.spec.dataset, run.spec.data.stored()])
        if self._summary().tokens.get(key) == files.digest and run.data_digest() in (None, files.digest):
            yield
            return
        with locked(self._lock):
            summary = self._summary()
            if summary.tokens.get(key) != files.digest or run.data_digest():
                self.require_same_tokens(run.spec, files, [run])
            yield
            tokens = summary.tokens | {key: files.digest}
            summary.model_copy(update={"tokens": tokens}).write(self._summary_file)

    def require_same_tokens(self, spec: RunSpec, files: "TokenFiles", more: Iterable[RunFolder] = ()) -> None:
        """An id names the data set but not which copy was read, so only the digest shows that the text differs."""
        listed = [(planned.spec, self.run(planned)) for planned in self.planned_runs()]
        for other, run in [*listed, *((run.spec, run) for run in more)]:
            same_recipe = (other.dataset, other.data) == (spec.dataset, spec.data)
            if same_recipe and run.data_digest() not in (None, files.digest):
                raise InputError(
                    f"{run.path} began on other tokens than those of {files.manifest.origin}: pass the "
                    "--data that it began with, or use another --out"
                )

    def final_loss(self, planned: PlannedRun) -> float | None:
        """A sweep selects by this loss. It is infinite for a diverged run, and None for an unfinished one."""
        result = self.run(planned).result()
        if result is None:
            return None
        return math.inf if result.final_val_loss is None else result.final_val_loss

    def listing(self) -> Listing:
        """The content of `suite.json`, or of its backup if that file is lost."""
        fault = "missing"
        try:
            if listing := Listing.read(self.list_file):
                return listing
        except Damaged:
            fault = "damaged"
        if backup := Listing.read_or_warn(self.backup_file, f"it cannot stand in for {self.list_file.name}"):
            warn(f"{self.list_file} is {fault}, so its backup is read until `reproduce` writes it again")
            return backup
        if fault == "damaged":
            raise Damaged(f"{self.list_file} is damaged. Move it away, and then {_LIST_AGAIN}")
        return Listing(runs=[])

    def planned_runs(self) -> list[PlannedRun]:
        with parsing(self.list_file):
            return [PlannedRun.from_stored(entry, str(self.list_file)) for entry in self.listing().runs]

    def suites(self) -> list[tuple[Command, Suite]]:
        """Each command that named a suite, with that suite as it then was."""
        found = []
        for command in self.listing().commands:
            try:
                if command.files and not command.repeats_folder:
                    found.append((command, command.read_suite(self.path)))
            except InputError as error:
                warn(f"{error}, so it is unknown which settings that command declared")
        return found

    def list_with(self, asked: Sequence[PlannedRun], only: Only, suite: str = "") -> list[PlannedRun]:
        """The list as it would be with these runs. With `suite`, they are all of one command's."""
        before, new = self.planned_runs(), {planned.row_key: planned for planned in asked}
        others = [old for old in before if old.row_key not in new]
        gone = [] if "seed" in only else superseded.seeds_of_other_settings(asked, others)
        if suite:
            gone += superseded.trials_of_other_settings(asked, others)
        if suite and not only and all(command.suite == suite for command in self.listing().commands):
            gone += superseded.renamed(asked, others)
        keys = {old.row_key for old in gone}
        listed = {old.row_key: old for old in before if old.row_key not in keys} | new
        # An arm that is back at earlier settings has all the seeds that it then had, or a bad one could be shed.
        ids = {planned.id for planned in listed.values()}
        retrained = {path.stem for path in self.path.glob(f"{REPLACED}/*/")}
        unlisted = (run for run in self.all_runs() if run.path.name not in ids)
        finished = (run for run in unlisted if run.finished or run.path.name in retrained)
        for planned in superseded.earlier_seeds(asked, _readable_specs(finished)):
            listed.setdefault(planned.row_key, planned)
        return list(listed.values())

    def add(
        self,
        planned_runs: Sequence[PlannedRun],
        scored_datasets: Iterable[str] = (),
        command: Command | None = None,
        reused: Iterable["Output"] = (),
        look: int = 0,
        only: Only | None = None,
    ) -> None:
        """Adds the runs that were chosen by `only` to the list, as `list_with` does.

        They make a new look at the results, unless they belong to the `look` of an earlier call.
        """
        with locked(self._lock):
            self._summary_file.unlink(missing_ok=True)
            listed = self.list_with(planned_runs, only or {}, command.suite if command else "")
            superseded.tell(self.planned_runs(), listed)
            old, ids = self.listing(), [planned.id for planned in planned_runs]
            looks, added = old.looks, [command] if command else []
            if command and command.folder_repeated and command.folder_repeated != self.path:
                source = Output(command.folder_repeated)
                looks, added = source.listing().looks | looks, [*source._commands_to_copy(), command]
            for other in reused:  # Whoever reuses runs has seen them, so further seeds make a later look.
                theirs = other.listing().looks
                looks = {run_id: theirs[run_id] for run_id in ids if run_id in theirs} | looks
                look = look and max(look, 1 + max((theirs.get(run_id, 0) for run_id in ids), default=0))
            look = look or max(looks.values(), default=0) + 1
            looks = {planned.id: look for planned in listed} | looks
            for planned in planned_runs:
                self.run(planned).create(planned.spec)
            if not self.exists() and (others := {run.path.name for run in self.all_runs()} - looks.keys()):
                lacking = f"{self.list_file} was missing, so the report lacks {len(others)} other run(s) of this folder"
                notice(f"{lacking}: repeat the `reproduce` commands that made them")
            commands = old.commands
            for new in added:
                new.write_sources(self.path)
                commands = [*(earlier for earlier in commands if earlier.stored() != new.stored()), new]
            entries = [planned.stored() for planned in listed]
            scored = sorted({*old.scored_datasets, *scored_datasets})
            for file in (self.list_file, self.backup_file):
                Listing(runs=entries, scored_datasets=scored, commands=commands, looks=looks).write(file)

    def _commands_to_copy(self) -> Iterator[Command]:
        """Runs that are trained again in another folder are still judged by what their suites declare."""
        for command, _ in self.suites():
            yield command.model_copy(update={"contents": command.read_sources(self.path)})


def _readable_specs(runs: Iterable[RunFolder]) -> Iterator[RunSpec]:
    """A damaged spec is written again when its run is asked for, and must not stop a command that does not ask."""
    for run in runs:
        with suppress(InputError):
            yield run.spec


def require_one_text(runs: Iterable[RunFolder], remedy: str) -> None:
    """Refuses runs that trained on different copies of a data set, since one table would pool or compare them."""
    first: dict[object, tuple[RunFolder, str]] = {}
    for run in runs:
        if (digest := run.data_digest()) is None:
            continue
        other, expected = first.setdefault((run.spec.dataset, run.spec.data), (run, digest))
        if digest != expected:
            ours, theirs = run.token_digests(), other.token_digests()
            digests = {
                "training": {ours.train_data, theirs.train_data},
                "validation": {ours.validation_data, theirs.validation_data},
            }
            splits = [split for split, both in digests.items() if len(both - {""}) == 2]
            detail = f", whose {' and '.join(splits)} data differ" if splits else ""
            raise InputError(
                f"{run.path} was trained on another copy of {run.spec.dataset} than {other.path}{detail}: {remedy}"
            )

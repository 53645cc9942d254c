"""`eval OUT`: scores all the runs of an output folder, and stores the scores for its report."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness.errors import InputError
from harness.evaluation.measures import Loss, Measure, Score
from harness.evaluation.model import best_device, open_run
from harness.runs.folder import RunFolder
from harness.runs.output import Output
from harness.runs.scores import trained_successfully
from harness.suites.planned import PlannedRun, once_each
from harness.terminal import notice, print_json, print_table, say


@dataclass(frozen=True)
class FolderEvaluation:
    output: Output
    measure: Measure
    weights: str
    plugins: Sequence[Path]

    @property
    def stores(self) -> bool:
        """The report has the scores of the best weights, and already has the validation loss."""
        return self.weights == "best" and not (isinstance(self.measure, Loss) and self.measure.source is None)

    def _why_skipped(self, run: RunFolder) -> str | None:
        if not trained_successfully(run):
            if run.finished:
                return "it diverged"
            return None if self.weights == "latest" and run.newest_checkpoints() else "it is unfinished"
        was_removed = run.weights("best" if self.weights == "best" else "final").name in run.removed()
        return "its weights were removed" if was_removed else None

    def _score(self, run: RunFolder) -> Score:
        model = open_run(run.path, self.weights, self.plugins, best_device())
        score = self.measure.score(model, run)
        if self.stores:
            self.measure.store(run, score)
        return score | ({"step": model.step} if self.weights == "latest" else {})

    def run(self, header: dict[str, Any], as_json: bool) -> None:
        """One run that cannot be scored does not stop the others, but the command then ends with its error."""
        if self.stores:
            self.output.refuse_links_out("runs", "report", "report.lock", "report.lock.posix")
        planned_runs = once_each(planned for planned in self.output.planned_runs() if not planned.tuning)
        scored: list[tuple[PlannedRun, Score]] = []
        skipped, failed = {}, {}
        for number, planned in enumerate(planned_runs, 1):
            run = self.output.run(planned)
            if self.stores and trained_successfully(run) and (stored := self.measure.stored(run)):
                scored.append((planned, stored))
            elif reason := self._why_skipped(run):
                skipped[planned.id] = reason
            else:
                say(f"Scoring {planned.title} ({number} of {len(planned_runs)})")
                try:
                    scored.append((planned, self._score(run)))
                except InputError as error:
                    failed[planned.id] = str(error)
        unscored = skipped | failed
        notice(f"{run_id} is not scored: {reason}" for run_id, reason in unscored.items())
        if scored:
            self._show(header, scored, unscored, as_json)
        if failed:
            raise InputError(f"{len(failed)} run(s) could not be scored: {next(iter(failed.values()))}")
        if not scored:
            raise InputError(f"{self.output.shown} has no run with {self.weights} weights to score")

    def _show(
        self,
        header: dict[str, Any],
        scored: list[tuple[PlannedRun, Score]],
        unscored: dict[str, str],
        as_json: bool,
    ) -> None:
        if as_json:
            runs = [{"id": planned.id, **planned.axes(), **score} for planned, score in scored]
            others = [{"id": run_id, "reason": reason} for run_id, reason in unscored.items()]
            print_json({**header, "stored": self.stores, "runs": runs, "unscored": others})
        else:
            rows = [
                (
                    planned.title + (f", step {score['step']:,}" if "step" in score else ""),
                    self.measure.describe(score),
                )
                for planned, score in scored
            ]
            print_table(("Run", "Score"), rows)
        if self.stores:
            from harness.reporting.report import refresh_report

            say(f"The scores are stored, and {refresh_report(self.output)} compares them seed by seed.")
        else:
            say("Nothing is stored. The report takes scores of the best weights, on a task or on other text.")

"""Finds, downloads and checks the token files that a set of runs needs."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from harness import places
from harness.data.corpus import Corpus
from harness.reporting.protocol import departures
from harness.runs.folder import RunFolder
from harness.runs.output import Output
from harness.spec import DataSettings
from harness.suites.planned import PlannedRun
from harness.suites.selection import DataPaths
from harness.terminal import notice, say


class Inputs:
    def __init__(self, data: DataPaths) -> None:
        self.data = data
        self._corpora: dict[tuple[str, DataSettings], Corpus] = {}
        # By token folder. A job that plans a later round finds these here, and so needs no network.
        self._fetched: dict[Path, Corpus] = {}

    def of(self, planned: PlannedRun) -> Corpus:
        name, recipe = planned.spec.dataset, planned.spec.data
        if (name, recipe) not in self._corpora:
            self._corpora[name, recipe] = Corpus.locate(name, recipe, self.data.corpora.get(name))
        return self._corpora[name, recipe]

    def distinct(self, planned_runs: Iterable[PlannedRun]) -> list[Corpus]:
        return list({corpus.folder: corpus for corpus in map(self.of, planned_runs)}.values())

    def fetch(self, planned_runs: Iterable[PlannedRun]) -> list[Corpus]:
        """Downloads the corpora that have no token files yet, checks that they hold text, and returns them."""
        from harness.data.preparation import check_readable

        missing = [corpus for corpus in self.distinct(planned_runs) if not corpus.ready]
        new = [corpus for corpus in missing if corpus.folder not in self._fetched]
        for corpus in new:
            check_readable(corpus)
        self._fetched |= {corpus.folder: corpus.fetched(self.data.gpt2) for corpus in new}
        return [self._fetched[corpus.folder] for corpus in missing]

    def prepare(self, planned_runs: Iterable[PlannedRun], workers: int | None = None) -> None:
        from harness.data.preparation import TokenisingState, prepare

        for corpus in self.fetch(planned_runs):
            say(f"Tokenising {corpus.name} from {corpus.origin}")
            shown = 0

            def show(progress: TokenisingState) -> None:
                nonlocal shown
                if (tokens := sum(progress.tokens.values())) >= shown + 100_000_000:
                    say(f"  {progress.documents:,} documents, {tokens:,} tokens")
                    shown = tokens

            prepare(corpus, workers or places.usable_cpus(), show)

    def check(
        self, planned_runs: Sequence[PlannedRun], output: Output, reused: Iterable[RunFolder] = ()
    ) -> None:
        """Refuses token files that are too short, or differ from those that a run began on.

        Files that do not exist yet are skipped, so each training job checks again.
        """
        from harness.data.tokens import TokenFiles

        started = [
            *reused,
            *(output.run(planned) for planned in planned_runs if output.run(planned).attempts()),
        ]
        for corpus in self.distinct(planned_runs):
            own = [planned.spec for planned in planned_runs if self.of(planned).folder == corpus.folder]
            shortfall = "it is far smaller than the full data set" if corpus.far_too_small else None
            if corpus.ready:
                files = TokenFiles(corpus.folder)
                files.require_length(max(spec.model.context for spec in own))
                shortfall = files.manifest["shortfall"]
                output.require_same_tokens(own[0], files, started)
            if shortfall and any(not departures(spec).deviations for spec in own):
                notice([f"runs on {corpus.origin} will not be comparable with the paper, as {shortfall}"])

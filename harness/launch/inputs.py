"""Finds, downloads and checks the token files that a set of runs needs."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from harness import places
from harness.data import hub
from harness.data.addresses import HubPath
from harness.data.corpus import Corpus
from harness.errors import InputError
from harness.reporting.protocol import departures
from harness.runs.folder import RunFolder
from harness.runs.output import Output
from harness.spec import DataSettings
from harness.suites.planned import PlannedRun
from harness.suites.selection import DataPaths
from harness.terminal import notice, say


def _first_data_digest(output: Output, name: str, recipe: DataSettings) -> str | None:
    """The digest of the token files on which the folder's runs of this data set and recipe began."""
    alike = (p for p in output.planned_runs() if (p.spec.dataset, p.spec.data) == (name, recipe))
    return next(filter(None, (output.run(planned).data_digest() for planned in alike)), None)


class Inputs:
    def __init__(self, data: DataPaths, output: Output | None = None, shown_files: int | None = 10) -> None:
        """With `output`, its runs keep the token files that they began on. A notice names `shown_files` files."""
        self.data, self.output, self.shown_files = data, output, shown_files
        self._corpora: dict[tuple[str, DataSettings], Corpus] = {}
        # By token folder. A job that plans a later round finds these here, and so needs no network.
        self._fetched: dict[Path, Corpus] = {}
        self._told: set[str] = set()

    def of(self, planned: PlannedRun) -> Corpus:
        name, recipe = planned.spec.dataset, planned.spec.data
        if (name, recipe) not in self._corpora:
            kept = self._kept_tokens(name, recipe)
            self._corpora[name, recipe] = kept or Corpus.locate(name, recipe, self.data.corpora.get(name))
        return self._corpora[name, recipe]

    def _kept_tokens(self, name: str, recipe: DataSettings) -> Corpus | None:
        """The token files that the output folder's runs began on, if they are used in place of the source.

        That is so if --data names their folder, or if the first release made them, since today's readers might
        make other ones.
        """
        source = self.data.corpora.get(name)
        if self.output is None or not isinstance(source, Path):
            return None
        from harness.data.tokens import cached_copies, first_release_tokens

        if (digest := _first_data_digest(self.output, name, recipe)) is None:
            return None
        for copy in cached_copies(digest):
            if copy.folder.resolve() == source.resolve():
                return Corpus(name, recipe, copy.folder, copy.manifest["origin"])
        if (files := first_release_tokens(digest, source)) is None:
            return None
        with suppress(InputError):
            if Corpus.locate(name, recipe, source).folder == files.folder:
                return None
        self._tell(
            f"the runs in {self.output.shown} keep the token files that an earlier release made of {source}. "
            "That release misread some sources: to read this one anew, use another --out"
        )
        return Corpus(name, recipe, files.folder, files.manifest["origin"])

    def _tell(self, text: str) -> None:
        if text not in self._told:
            self._told.add(text)
            notice([text])

    def _resolve_addresses(self, planned_runs: Sequence[PlannedRun]) -> None:
        for name in dict.fromkeys(planned.spec.dataset for planned in planned_runs):
            if isinstance(source := self.data.corpora.get(name), HubPath) and not source.is_resolved:
                source.resolve(name)
                self._corpora = {key: c for key, c in self._corpora.items() if c.name != name}

    def _tell_about_files(self, corpus: Corpus) -> None:
        for text in corpus.files.notices(self.shown_files) if corpus.files else ():
            self._tell(f"{corpus.name}: {text}")
        if corpus.from_hub and (download := corpus.download()) and download.missing:
            for copy in hub.other_copies(corpus.name):
                self._tell(
                    f"{copy} is not all of the revision that we download. To train on it instead, pass --data "
                    f"{corpus.name}={copy}"
                )

    def distinct(self, planned_runs: Iterable[PlannedRun]) -> list[Corpus]:
        return list({corpus.folder: corpus for corpus in map(self.of, planned_runs)}.values())

    def fetch(self, planned_runs: Sequence[PlannedRun]) -> list[Corpus]:
        """Downloads the corpora that have no token files yet, checks that they hold text, and returns them."""
        from harness.data.preparation import check_readable

        self._resolve_addresses(planned_runs)
        corpora = self.distinct(planned_runs)
        for corpus in corpora:
            self._tell_about_files(corpus)
        missing = [corpus for corpus in corpora if not corpus.ready]
        new = [corpus for corpus in missing if corpus.folder not in self._fetched]
        for corpus in new:
            check_readable(corpus)
        self._fetched |= {corpus.folder: corpus.fetched(self.data.gpt2) for corpus in new}
        return [self._fetched[corpus.folder] for corpus in missing]

    def prepare(self, planned_runs: Sequence[PlannedRun], workers: int | None = None) -> None:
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
        from harness.data.tokens import TokenFiles, cached_tokens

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
                try:
                    output.require_same_tokens(own[0], files, started)
                except InputError as error:
                    first = cached_tokens(_first_data_digest(output, corpus.name, corpus.recipe))
                    if first is None or first.digest == files.digest:
                        raise
                    raise InputError(
                        f"{error}. To go on with the token files that it began on, pass --data "
                        f"{corpus.name}={first.folder}"
                    ) from None
            if shortfall and any(not departures(spec).deviations for spec in own):
                notice([f"runs on {corpus.origin} will not be comparable with the paper, as {shortfall}"])

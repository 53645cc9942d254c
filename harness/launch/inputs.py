"""Finds, downloads and checks the token files that a set of runs needs."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from harness.data.corpus import DATASETS, Corpus
from harness.data.preparation import check_readable, prepare
from harness.data.sources import HubPath, Source, parse_source
from harness.data.tokens import TokenFiles, cached_copies
from harness.errors import InputError
from harness.hardware import usable_cpus
from harness.reporting.watching import departures
from harness.runs.folder import RunFolder
from harness.runs.migrate import made_by_older_reader
from harness.runs.output import Output
from harness.spec import DataSettings, RunSpec
from harness.suites.planned import PlannedRun
from harness.suites.selection import DataPaths
from harness.terminal import count, notice, say

_OVERLAP_TO_TELL = 0.01


class TokenCounts(NamedTuple):
    train: float
    validation: float
    is_estimate: bool  # They are exact once the token files exist.

    def epochs(self, spec: RunSpec) -> float | None:
        """None if not even an estimate can be had."""
        return spec.tokens / self.train if self.train else None


class Inputs:
    def __init__(self, data: DataPaths, output: Output | None = None, shown_files: int | None = 10) -> None:
        """With `output`, its runs keep the token files that they began on. A notice names `shown_files` files."""
        self.data, self.output, self.shown_files = data, output, shown_files
        self._corpora: dict[tuple[str, DataSettings], Corpus] = {}
        self._counts: dict[Path, TokenCounts] = {}
        self._resolved: set[str] = set()
        self._fetched: dict[Path, Corpus] = {}

    def knows(self, planned: PlannedRun) -> bool:
        """A folder that is given as the suite may have finished runs whose text is not on this machine."""
        return planned.spec.dataset in (*DATASETS, *self.data.corpora)

    def of(self, planned: PlannedRun) -> Corpus:
        key = planned.spec.dataset, planned.spec.data
        if key not in self._corpora:
            source = self.data.corpora.get(planned.spec.dataset)
            kept = self._kept_tokens(*key, source) if source else None
            self._corpora[key] = kept or Corpus.locate(*key, source)
        return self._corpora[key]

    def _began_on(self, name: str, data_settings: DataSettings) -> Iterator[TokenFiles]:
        """The cache's copies of the token files on which the output folder's runs of this data began."""
        if (output := self.output) is None:
            return
        alike = (p for p in output.planned_runs() if (p.spec.dataset, p.spec.data) == (name, data_settings))
        if digest := next(filter(None, (output.run(planned).data_digest() for planned in alike)), None):
            yield from cached_copies(digest)

    def _kept_tokens(self, name: str, data_settings: DataSettings, source: Source) -> Corpus | None:
        """Runs keep the token files that they began on if --data names their folder, or their unchanged source."""
        for files in self._began_on(name, data_settings):
            is_named = isinstance(source, Path) and files.folder.resolve() == source.resolve()
            if is_named or made_by_older_reader(files, source):
                if not is_named:
                    notice(
                        f"these runs keep the token files that an earlier release made of {source}. To read it "
                        "anew and check it for duplicates, use another --out"
                    )
                return Corpus(name, data_settings, files.folder, files.manifest.origin)
        return None

    @contextmanager
    def _naming_the_way_on(self, corpus: Corpus) -> Iterator[None]:
        """If new token files are refused, the runs can still finish on those that they began on."""
        try:
            yield
        except InputError as error:
            began_on = [files.folder for files in self._began_on(corpus.name, corpus.data_settings)]
            if not (others := [folder for folder in began_on if folder != corpus.folder]):
                raise
            raise InputError(
                f"{error}. To go on with the token files that the runs began on, pass --data {corpus.name}={others[0]}"
            ) from None

    def _resolve_addresses(self, planned_runs: Sequence[PlannedRun]) -> None:
        for name in dict.fromkeys(planned.spec.dataset for planned in planned_runs):
            if isinstance(source := self.data.corpora.get(name), HubPath) and name not in self._resolved:
                source.resolve(name)
                self._resolved.add(name)
                self._corpora = {key: c for key, c in self._corpora.items() if c.name != name}

    def _refuse_another_commit(self, corpus: Corpus) -> None:
        """The tokens' digest would show it too, but only after the download."""
        if not isinstance(source := self.data.corpora.get(corpus.name), HubPath):
            return
        for files in self._began_on(corpus.name, corpus.data_settings):
            began = parse_source(files.manifest.origin)
            if isinstance(began, HubPath) and replace(began, revision=source.revision) == source:
                if began == source.pinned():
                    return
                raise InputError(
                    f"{source} has changed since these runs began. To go on with the text that they began on, "
                    f"pass --data {corpus.name}={began}. To train on the new text, use another --out"
                )

    def distinct(self, planned_runs: Iterable[PlannedRun]) -> list[Corpus]:
        return list({corpus.folder: corpus for corpus in map(self.of, planned_runs)}.values())

    def token_counts(self, planned: PlannedRun) -> TokenCounts:
        if not self.knows(planned):
            return TokenCounts(0, 0, is_estimate=True)
        corpus = self.of(planned)
        known = self._counts.get(corpus.folder)
        if corpus.ready and (known is None or known.is_estimate):
            files = TokenFiles(corpus.folder)
            known = TokenCounts(files.count("train"), files.count("validation"), is_estimate=False)
        self._counts[corpus.folder] = known or TokenCounts(**corpus.estimated_tokens(), is_estimate=True)
        return self._counts[corpus.folder]

    def tell_about_size(self, planned_runs: Sequence[PlannedRun]) -> None:
        """Says which runs repeat their training text, and which validate on less than they ask for."""
        planned_runs = list(filter(self.knows, planned_runs))
        for corpus in self.distinct(planned_runs):
            own = [planned for planned in planned_runs if self.of(planned).folder == corpus.folder]
            tokens, specs = self.token_counts(own[0]), [planned.spec for planned in own]
            about = "an estimated " if tokens.is_estimate else ""
            if (epochs := max(tokens.epochs(spec) or 0 for spec in specs)) > 1:
                notice(
                    f"{corpus.name} has {about}{count(round(tokens.train))} training tokens, so runs make up to "
                    f"{epochs:,.2f} passes over them (epochs)"
                )
            wanted = max(spec.eval.tokens for spec in specs)
            if 0 < tokens.validation < wanted:
                notice(
                    f"{corpus.name} has {about}{tokens.validation:,.0f} validation tokens, which is fewer than the "
                    f"{wanted:,} that eval.tokens asks for"
                )

    def fetch(self, planned_runs: Sequence[PlannedRun]) -> list[Corpus]:
        """Downloads the corpora that have no token files yet, and checks that they hold text. Returns all."""

        self._resolve_addresses(planned_runs)
        corpora = self.distinct(planned_runs)
        for corpus in corpora:
            for text in corpus.files.notices(self.shown_files) if corpus.files else ():
                notice(f"{corpus.name}: {text}")
        new = [corpus for corpus in corpora if not corpus.ready and corpus.folder not in self._fetched]
        for corpus in new:
            self._refuse_another_commit(corpus)
            check_readable(corpus)
        self._fetched |= {corpus.folder: corpus.fetched(self.data.gpt2) for corpus in new}
        return [self._fetched.get(corpus.folder, corpus) for corpus in corpora]

    def prepare(self, planned_runs: Sequence[PlannedRun], workers: int | None = None) -> list[Corpus]:
        """Like `fetch`, but it tokenises them too."""

        corpora = self.fetch(planned_runs)
        for corpus in (corpus for corpus in corpora if not corpus.ready):
            say(f"Tokenising {corpus.name} from {corpus.origin}")
            with self._naming_the_way_on(corpus):
                prepare(corpus, workers or usable_cpus())
        return corpora

    def check(
        self, planned_runs: Sequence[PlannedRun], output: Output, reused: Iterable[RunFolder] = ()
    ) -> None:
        """Refuses token files that are too short, validate on training text, or differ from those that a run began on.

        Files that do not exist yet are skipped, so each training job checks again.
        """
        started = [*reused, *(run for run in map(output.run, planned_runs) if run.attempts())]
        for corpus in self.distinct(planned_runs):
            own = [planned.spec for planned in planned_runs if self.of(planned).folder == corpus.folder]
            shortfall = "it is far smaller than the full data set" if corpus.far_too_small else None
            if corpus.ready:
                files = TokenFiles(corpus.folder)
                files.require_length(max(spec.model.context for spec in own))
                shortfall = files.manifest.shortfall
                with self._naming_the_way_on(corpus):
                    files.require_separate_splits()
                    output.require_same_tokens(own[0], files, started)
                if files.overlap and files.overlap.share > _OVERLAP_TO_TELL:
                    notice(f"{corpus.name}: {files.overlap}")
            if shortfall and any(not departures(spec).deviations for spec in own):
                notice(f"runs on {corpus.origin} will not be comparable with the paper, as {shortfall}")
        self.tell_about_size(planned_runs)

"""Keeps a stored run from being reused, resumed or pooled under code that would not have computed it.

Each run lists the source digests that are known to compute it. Any other code has to show that it does, in
`examination.py`. This module loads no torch, since most commands find every digest listed.
"""

import pickle
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from harness.errors import InputError
from harness.runs.folder import RunFolder
from harness.runs.migrate import RELEASED_CODE
from harness.runs.records import Probe
from harness.runs.snapshot import own_snapshot, source_digest
from harness.spec import RunSpec
from harness.terminal import warn
from paper_tables.table import grouped
from slurm.local import python_environment

_RUNS_NAMED = 5
CORRECTED = (
    "trains their rule's coefficients as scalars, or validates it in evaluation mode, which they did not"
)


@dataclass(frozen=True)
class Question:
    runs: Sequence[tuple[Path, RunSpec]]
    plugins: Sequence[Path]
    to_train: Sequence[RunSpec]  # The plugins must leave the built-in rules of these alone too.
    tokens: Mapping[str, Path]  # The token folders for replays, by run id, where the command knows them.


@dataclass(frozen=True)
class Objection:
    """Why the installed code may not stand in for a run's own."""

    words: str
    is_proven: bool = True  # False if it could not be checked at all.


def needs_replay(run: RunFolder) -> bool:
    """Whether only its own log can show which code computes this run."""
    if not run.has_progress() or run.probe() or source_digest() in run.known_code():
        return False
    codes = {attempt.code for attempt in run.attempts()}
    return not (codes and codes <= RELEASED_CODE)


def _examined(question: Question) -> list[Probe | Objection]:
    with tempfile.TemporaryDirectory(prefix="yuriibench-") as folder:
        exchange = Path(folder, "exchange.pkl")
        exchange.write_bytes(pickle.dumps(question))
        command = [sys.executable, "-P", "-m", "harness.training.examination", str(exchange)]
        done = subprocess.run(command, env=python_environment(own_snapshot()), capture_output=True, text=True)
        if done.returncode:
            raise InputError(f"the installed code fails to train a tiny model:\n{done.stderr.strip()}")
        answers: list[Probe | Objection] | InputError = pickle.loads(exchange.read_bytes())
    if isinstance(answers, InputError):
        raise answers
    return answers


def examine(
    runs: Iterable[RunFolder],
    plugins: Sequence[Path],
    to_train: Sequence[RunSpec],
    tokens: Mapping[str, Path],
    always: bool = False,
) -> dict[Path, Probe | Objection]:
    """The answer for each run that has begun and needs one, by its folder.

    A plugin may read files or libraries that no digest covers, so with plugins every run needs one.
    """
    ours, always = source_digest(), always or bool(plugins)
    begun = filter(RunFolder.has_progress, runs)
    asked = {run.path: run.spec for run in begun if always or ours not in run.known_code()}
    if not asked and not (plugins and to_train):
        return {}
    return dict(zip(asked, _examined(Question(list(asked.items()), plugins, to_train, tokens)), strict=True))


def objections_in(answers: Mapping[Path, Probe | Objection]) -> dict[Path, Objection]:
    return {path: answer for path, answer in answers.items() if isinstance(answer, Objection)}


def in_words(objections: Mapping[Path, Objection]) -> str:
    lines = []
    for words, paths in grouped(objections, lambda path: objections[path].words).items():
        names = [path.name for path in paths]
        lines += [f"{len(names)} run(s) were trained by other code, and the installed code {words}:"]
        lines += [f"  {name}" for name in names[:_RUNS_NAMED]]
        lines += [f"  and {len(names) - _RUNS_NAMED} more"] if names[_RUNS_NAMED:] else []
    return "\n".join(lines)


def require_one_code(runs: Sequence[RunFolder]) -> None:
    """Refuses to judge finished runs together, unless some one code is known to compute them all."""
    known = [set(codes) for run in runs if (codes := run.known_code())]
    if not known or set.intersection(*known):
        return
    objections = objections_in(examine(runs, (), (), {}))
    # No plugin is loaded here, but a newer run of the same rule knows whether its training was corrected.
    corrected = {run.spec.rule for run in runs if (probe := run.probe()) and probe.unlike_releases}
    outdated = (run.path for run in runs if run.spec.rule in corrected and not run.probe())
    objections |= dict.fromkeys(outdated, Objection(CORRECTED))
    if proven := {path: objection for path, objection in objections.items() if objection.is_proven}:
        raise InputError(
            f"these runs come from several versions of the code, so they cannot be judged together. "
            f"{in_words(proven)}\nRepeat their `reproduce` command with --retrain, or report their folder alone"
        )
    if objections:
        warn(in_words(objections))

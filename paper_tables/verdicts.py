"""Judge results against the paper."""

from collections.abc import Iterator
from functools import partial

from paper_tables.checks import Check
from paper_tables.claims import claim_checks
from paper_tables.levels import gap_checks, level_checks
from paper_tables.pairing import pairing_checks
from paper_tables.paper import Paper, load_paper
from paper_tables.results import Results
from paper_tables.study import Study, arm_axes


def judge(results: Results, paper: Paper | None = None) -> list[Check]:
    """Gaps, claims, levels and pairing, in that order: the sturdiest evidence first."""
    study, paper = Study(results), paper or load_paper()
    return [
        *(check for setting in study.settings for check in gap_checks(setting, paper)),
        *claim_checks(study, paper),
        *(check for setting in study.settings for check in level_checks(setting, paper)),
        *_runs_without_a_result(study),
        *(check for setting in study.settings for check in pairing_checks(setting)),
    ]


def _runs_without_a_result(study: Study) -> Iterator[Check]:
    for run in study.runs:
        check = partial(Check, kind="level", seed=run.seed, **arm_axes(run))
        if run.status not in ("done", "diverged"):
            yield check(verdict="missing", note=f"its status is {run.status}")
        # A sweep is meant to reach rates that diverge.
        elif run.status == "diverged" and not run.tuning:
            yield check(verdict="mismatch", note="diverged: the loss is not finite")

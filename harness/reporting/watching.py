"""The losses of runs that may still be training: the latest, the gap to the baseline, and early warnings.

This module loads neither torch nor pandas, because `status` must answer at once.
"""

from dataclasses import dataclass
from functools import cache
from pathlib import Path

from baselines.rule_info import is_learned
from harness.runs.metrics import GrowingLog, LatestLosses
from harness.runs.output import Output
from harness.runs.status import Status
from harness.spec import CODE_KEYS, RunSpec
from harness.storage import Damaged
from harness.suites.file import load_suite
from harness.suites.grid import Grid
from harness.suites.planned import PlannedRun
from harness.suites.selection import Selection
from paper_tables.arms import ArmKey, Arms, ReportSettings, RunKey
from paper_tables.differences import differences
from paper_tables.paper import (
    SAME_SEED_TOLERANCE,
    TOLERANCE,
    Curve,
    Deviation,
    Reference,
    cited_reference,
    is_assumed,
)
from paper_tables.table import grouped, label

# A difference in these is no departure: they are axes, or have no effect under the paper's optimiser and schedule.
_IGNORED = ("seed", "rule", *CODE_KEYS, "optim.sgd_lr", "optim.sgd_momentum", "schedule.decay")


@dataclass(frozen=True)
class Departures:
    deviations: list[str]
    changed_assumptions: list[str]


@cache
def _paper_specs() -> dict[tuple[str, str, str], RunSpec]:
    """The paper's specs by data set, size and teleport. We take Nesterov's, which have every rule's settings."""
    grid = Grid(load_suite("paper"), Selection(only={"rule": ["nesterov-lie-trotter"]}))
    specs = (planned.spec for planned in grid.expand().planned_runs)
    return {(spec.dataset, spec.size, spec.teleport): spec for spec in specs}


def _is_assumed(spec: RunSpec, key: str, value: object) -> bool:
    if key in ("rule.beta", "rule.mu"):
        return isinstance(value, float) and is_learned(value)
    if key == "rule.norm":
        return value != "none"
    if key == "data.validation_share":  # The paper gives the share for OpenWebText only.
        return spec.dataset == "tinystories" and spec.data.validation == "held-out"
    return is_assumed(key, spec.dataset, spec.size)


def departures(spec: RunSpec, complete_data: bool = True) -> Departures:
    paper = _paper_specs().get((spec.dataset, spec.size, spec.teleport))
    if paper is None:
        return Departures([f"the paper has no {spec.dataset} {spec.size}"], [])
    found = Departures([] if complete_data else ["not the full data set"], [])
    for key, (ours, theirs) in differences(spec.settings(), paper.settings()).items():
        only_one_rule_has_it = key.startswith("rule.") and None in (ours, theirs)
        if key in _IGNORED or only_one_rule_has_it:
            continue
        changes = found.changed_assumptions if _is_assumed(spec, key, ours) else found.deviations
        changes.append(f"{key}={label(ours)}")
    return found


@dataclass(frozen=True)
class Gap:
    """A run's validation loss minus its baseline's, at the latest step that both have."""

    nats: float
    step: int
    baseline: PlannedRun


@dataclass(frozen=True)
class Losses:
    status: Status
    latest: LatestLosses
    gap: Gap | None = None
    deviation: Deviation | None = None  # Where the run is farthest from its reference curve.
    warning: str = ""


def cited_reference_for(planned: PlannedRun) -> Reference | None:
    reference = None if planned.is_trial else cited_reference(planned.row_key.arm)
    return reference if reference and not departures(planned.spec).deviations else None


class LossMonitor:
    """Keep one for as long as the runs are watched, as it reads a log again only if that has changed."""

    def __init__(self, output: Output, baseline: str | None = None, against: Output | None = None) -> None:
        self.output, self.against, self.baseline = output, against, baseline
        self._logs: dict[Path, GrowingLog] = {}
        self._earlier = grouped(against.planned_runs() if against else (), _comparable)
        self._listed_at: int | None = None
        self.notice_new_runs()
        if baseline is not None:
            Arms((planned.row_key.arm for planned in self.planned_runs), ReportSettings()).require(baseline)

    def notice_new_runs(self) -> None:
        """Reads the folder's list of runs again if it has changed, as it does when a sweep ends."""
        listed_at = self.output.list_file.stat().st_mtime_ns if self.output.list_file.exists() else 0
        if listed_at == self._listed_at:
            return
        self._listed_at, self.planned_runs = listed_at, self.output.planned_runs()
        self._by_key = {planned.row_key: planned for planned in self.planned_runs}
        validations = {run.row_key.arm: _validation(run) for run in self.planned_runs if not run.is_trial}
        report = self.output.listing().report_settings().updated(ReportSettings(self.baseline))
        self._baselines: dict[ArmKey, list[ArmKey]] = {}
        for _, arms, name in Arms(validations, report).compared(validations):
            named = list(filter(name.matches, arms))
            self._baselines |= {arm: name.counterparts(arm, named) for arm in arms}

    def losses(self, status: Status) -> Losses:
        """A damaged log gives a warning, so that one file cannot hide the other runs."""
        planned, latest, gap = status.planned, LatestLosses(), None
        try:
            log = self._log(planned)
            # On a network disk, the log of a running run can lag behind the record of its progress.
            if (logged := log.latest()).step < status.step and status.state != "running":
                return Losses(status, latest, warning=f"{log.path} has lost lines: restore it from a copy")
            latest = logged
            if latest.val_step is None:
                return Losses(status, latest)
            gap = self._gap(planned, latest)
            reference = self._reference(planned)
            deviation = reference.largest_deviation(log.curve()) if reference else None
        except Damaged as error:
            return Losses(status, latest, gap, warning=str(error))
        warning = deviation.describe() if deviation and deviation.too_large else ""
        return Losses(status, latest, gap, deviation, warning)

    def curve(self, planned: PlannedRun) -> Curve:
        try:
            return self._log(planned).curve()
        except Damaged:
            return {}

    def _log(self, planned: PlannedRun, output: Output | None = None) -> GrowingLog:
        path = (output or self.output).run(planned).metrics
        return self._logs.setdefault(path, GrowingLog(path))

    def _baseline_of(self, planned: PlannedRun) -> PlannedRun | None:
        """The run of its arm's baseline that has its seed and its validation tokens."""
        arms = self._baselines.get(planned.row_key.arm, ())
        runs = (self._by_key.get(RunKey(arm, planned.spec.seed)) for arm in arms)
        return next((run for run in runs if run and _validation(run) == _validation(planned)), None)

    def _gap(self, planned: PlannedRun, latest: LatestLosses) -> Gap | None:
        if (baseline := self._baseline_of(planned)) is None:
            return None
        ours, theirs = latest.as_curve(), self._log(baseline).latest().as_curve()
        # If one run is ahead of the other, or has diverged, both logs must be read in full.
        if not ours.keys() & theirs.keys():
            ours, theirs = self._log(planned).curve(), self._log(baseline).curve()
        step = max(ours.keys() & theirs.keys(), default=None)
        return None if step is None else Gap(ours[step] - theirs[step], step, baseline)

    def _reference(self, planned: PlannedRun) -> Reference | None:
        if self.against is None:
            return cited_reference_for(planned)
        spec = planned.spec
        earlier = self._earlier.get(_comparable(planned), ())
        for other in sorted(earlier, key=lambda other: other.spec.seed != spec.seed):
            curve = self._log(other, self.against).curve()
            tolerance = SAME_SEED_TOLERANCE if other.spec.seed == spec.seed else TOLERANCE
            name = f"that of seed {other.spec.seed} in {self.against.shown}"
            reference = Reference(name, curve, spec.train.steps, tolerance)
            if max(curve, default=-1) >= reference.first_step:
                return reference
        return None


def _validation(planned: PlannedRun) -> str:
    """With the data set, these settings decide the validation tokens."""
    return repr((planned.spec.data, planned.spec.model.context, planned.spec.eval.tokens))


def _comparable(planned: PlannedRun) -> tuple[object, ...]:
    """Runs that agree in these should have the same curve. Other settings may differ: that is what we look for."""
    return planned.row_key._replace(seed=0), planned.spec.train.steps, planned.spec.data.tokenizer

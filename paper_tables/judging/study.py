"""Groups runs for comparison.

An arm is the runs that differ only in their seed, such as three seeds of one rule. A comparison group is the arms
that share a data set, a size and a variant. If the user compares across an axis, its values share one group.
"""

import hashlib
import json
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import fmean

import pandas as pd

from paper_tables.arms import NO_LABELS, ArmKey, ArmName, Arms, GroupKey, Labels
from paper_tables.differences import differences, json_cell
from paper_tables.names import ACCURACIES, BEST, FINAL, LOSSES, OTHER_PROTOCOL, Score, rule_title, score_in
from paper_tables.paper import protocol
from paper_tables.reading.columns import NOT_GIVEN, normalise, setting_in
from paper_tables.results import OWN_SETTINGS, UNFINISHED, Results, Run, parse_runs, thinned
from paper_tables.table import TableError, grouped, join_distinct

# Paired runs must have equal digests in these columns. The values say what each digest covers.
PAIRED = {"batch_digest": "batches", "validation_digest": "validation tokens"}
NO_EFFECT = "tuned to no effect"
NOT_BEST = "not at the best of a sweep"
AT_EDGE = "best at the edge of a sweep"


@dataclass(frozen=True, eq=False)
class Arm:
    """Runs that differ only in their seed."""

    runs: tuple[Run, ...]
    version: str = ""  # Tells apart arms that have the same key but different settings.
    rerun: tuple[Run, ...] = ()  # The runs with its key and other settings, on the seeds that it lacks.
    sweep: "Sweep | None" = None  # The sweep that chose its swept values, if its runs are among the results.
    across: Labels = NO_LABELS  # Its value of the axis that is compared across, such as `optim.name=muon`.
    own_name: str = ""  # This and the colour come from the user's `ReportSettings`.
    colour: str = ""
    keeps_label: bool = False  # The verdicts on the paper use its label, except in the report.

    @property
    def first(self) -> Run:
        """All runs of an arm have the same settings, so callers read them from this one."""
        return self.runs[0]

    @property
    def key(self) -> ArmKey:
        return self.first.arm

    @property
    def id(self) -> tuple[ArmKey, str]:
        """Finds the arm again in another study of the same runs."""
        return self.key, self.version

    @cached_property
    def done(self) -> dict[int, Run]:
        """The finished runs, by seed. Only these count as results."""
        return {run.key.seed: run for run in self.runs if run.done}

    @property
    def unfinished(self) -> list[Run]:
        return [run for run in self.runs if run.status in UNFINISHED]

    @property
    def diverged(self) -> int:
        return sum(run.status == "diverged" for run in self.runs)

    @property
    def label(self) -> str:
        """Its name in the JSON and the CSV files."""
        return self._versioned(self.key.label(self.across))

    def name(self, titled: bool = False) -> str:
        """The user's name for it, if there is one. The report is `titled`, and has readable names for the rules."""
        titles = {self.key.rule: rule_title(self.key.rule)} if titled else {}
        own_name = self.own_name if titled or not self.keeps_label else ""
        return self._versioned(own_name or self.key.label(self.across, titles))

    @property
    def title(self) -> str:
        return self.name(titled=True)

    def _versioned(self, name: str) -> str:
        return f"{name} #{self.version}" if self.version else name

    @property
    def at_paper_scale(self) -> bool:
        return self.first.text("protocol") == "paper" and bool(protocol(self.key.dataset, self.key.size))

    @property
    def tuning_flags(self) -> dict[str, str]:
        """Why it may not be at its best. As in `flags_by_kind`, a general phrase maps to the flag itself."""
        return self.sweep.flags(self.first) if self.sweep else {}

    def why_not_comparable(self, metric: str) -> str:
        """Why this arm's number cannot be compared with the paper's. It is empty if it can."""
        if not self.at_paper_scale:
            return OTHER_PROTOCOL
        if metric in ACCURACIES and not self.scored_on_all_of(ACCURACIES[metric].task):
            return "scored on part of the task"
        return ""

    def scored_on_all_of(self, task: str) -> bool:
        return all(self.values(f"{task}_complete").values())

    def values(self, column: str) -> dict[int, float]:
        return {seed: value for seed, run in self.done.items() if (value := run.number(column)) is not None}

    def mean(self, column: str) -> float | None:
        values = self.values(column)
        return fmean(values.values()) if values else None

    @cached_property
    def flops(self) -> float | None:
        """Those of one whole run."""
        known = [run.flops for run in self.done.values() if run.flops]
        return fmean(known) if known else None

    def minus(self, other: "Arm", column: str) -> dict[int, float]:
        """Paired differences, on the seeds that both arms finished."""
        gaps = {}
        for run, partner in self.paired_runs(other):
            ours, theirs = _number_against(run, partner, column), _number_against(partner, run, column)
            if ours is not None and theirs is not None:
                gaps[run.key.seed] = ours - theirs
        return gaps

    def paired_runs(self, other: "Arm") -> list[tuple[Run, Run]]:
        return [(run, other.done[seed]) for seed, run in self.done.items() if seed in other.done]

    def undeclared(self, other: "Arm") -> list[str]:
        """The settings in which the arms differ although the suite does not say so, which rules out a verdict.

        Seeds that were rerun count too, or else rerunning a bad seed would drop it from the comparison.
        """
        theirs = {run.key.seed: run for run in (*other.rerun, *other.runs)}
        pairs = ((run, theirs[run.key.seed]) for run in (*self.runs, *self.rerun) if run.key.seed in theirs)
        return sorted({key for pair in pairs for key in _undeclared(*pair)})

    def differs(self, other: "Arm", column: str) -> bool:
        """Whether some pair of runs is known to differ in, say, its batches or its hardware."""
        pairs = (comparable_texts(pair, column) for pair in self.paired_runs(other))
        return any(ours and theirs and ours != theirs for ours, theirs in pairs)

    def pairs_with(self, other: "Arm", metric: str | None = None) -> bool:
        # An axis such as the batch size changes the batches on purpose. The validation tokens must still agree.
        shared = list(PAIRED) if self.key.variant == other.key.variant else ["validation_digest"]
        # A user's own table may have no digests, and a loss is one for each token.
        shared.append("tokenizer")
        if score := score_in(metric):
            shared.append(score.scored_on)
        alike = not self.undeclared(other) and not any(self.differs(other, column) for column in shared)
        return alike and bool(self.paired_runs(other))

    def closest(self, others: Iterable["Arm"]) -> "Arm | None":
        """The one of `others` that is the fairest to compare this arm with."""

        def fit(other: Arm) -> tuple[int, ...]:
            same_scale, seeds = other.at_paper_scale == self.at_paper_scale, len(self.paired_runs(other))
            return other is self, self.pairs_with(other), same_scale, seeds

        return max(others, key=fit, default=None)


class Sweep(Arm):
    """The runs that try several values of some settings for an arm, sorted by those values. They share one seed."""

    def tried(self, setting: str) -> list[str]:
        """The setting's values, from the lowest to the highest."""
        return sorted({run.swept_values[setting] for run in self.runs}, key=_numbers_first)

    @staticmethod
    def loss(run: Run) -> float:
        """The loss by which the best values are chosen."""
        return run.number(FINAL) or run.number(BEST) or math.inf

    @property
    def best(self) -> Run | None:
        return min((run for run in self.runs if run.done), key=self.loss, default=None)

    def flags(self, chosen: Run) -> dict[str, str]:
        losses = {run.text("tuned"): self.loss(run) for run in self.runs if run.status not in UNFINISHED}
        if len(losses) > 1 and len(set(losses.values())) == 1:
            return {NO_EFFECT: NO_EFFECT}
        # The folder keeps the trials of an earlier list of values, among which the suite no longer chooses.
        if (best := self.best) and self.loss(best) < losses.get(chosen.text("tuned"), 0):
            return {NOT_BEST: f"not at the best of the sweep ({best.text('tuned')})"}
        edges = " and ".join(self._edges(chosen))
        return {AT_EDGE: f"best at the edge of the sweep ({edges})"} if edges else {}

    def _edges(self, chosen: Run) -> list[str]:
        """The chosen values that are the lowest or the highest that was tried, as in `lowest optim.muon_lr`.

        Only numbers have an order. Zero is no edge, because a setting such as weight decay cannot go lower.
        """
        found = []
        for setting, value in chosen.swept_values.items():
            tried = sorted({_numbers_first(each)[0] for each in self.tried(setting)} - {math.inf})
            number = _numbers_first(value)[0]
            if len(tried) > 1 and number != 0 and number in (tried[0], tried[-1]):
                found.append(f"{'lowest' if number == tried[0] else 'highest'} {setting}")
        return found


def _numbers_first(text: str) -> tuple[float, str]:
    """A sort key that orders numbers by size, and puts any other text after them."""
    try:
        return float(text), text
    except ValueError:
        return math.inf, text


@dataclass(frozen=True, eq=False)
class ComparisonGroup:
    key: GroupKey
    arms: tuple[Arm, ...]
    baseline: ArmName | None = None

    @property
    def at_paper_scale(self) -> bool:
        return all(arm.at_paper_scale for arm in self.finished or self.arms)

    @property
    def title(self) -> str:
        """The label, with a warning if needed so that nobody takes a miniature for the paper's model."""
        return self.key.label if self.at_paper_scale else f"{self.key.label} ({OTHER_PROTOCOL})"

    @property
    def finished(self) -> list[Arm]:
        return [arm for arm in self.arms if arm.done]

    @property
    def finished_runs(self) -> list[Run]:
        return [run for arm in self.arms for run in arm.done.values()]

    @cached_property
    def loss(self) -> str:
        """The loss that arms are compared by: the best validation loss, unless more arms report another one."""
        return max(LOSSES, key=lambda loss: sum(bool(arm.values(loss)) for arm in self.arms))

    @cached_property
    def versions(self) -> dict[ArmKey, list[Arm]]:
        """Each key has one arm, unless it was run with different settings."""
        return grouped(self.arms, lambda arm: arm.key)

    def plain(self, rule: str) -> list[Arm]:
        """A rule's arms without teleportation or a control."""
        return self.versions.get(ArmKey(*self.key, rule, "off", NO_LABELS), [])

    def without_teleport(self, arm: Arm, usable: Callable[[Arm], object]) -> Arm | None:
        """A usable arm of the same rule that does not teleport. One with the same control is preferred."""
        keys = (arm.key._replace(teleport="off", control=control) for control in (arm.key.control, NO_LABELS))
        twins = (arm.closest(filter(usable, self.versions.get(key, ()))) for key in keys if key != arm.key)
        return next(filter(None, twins), None)

    def counterpart(self, arm: Arm, name: ArmName) -> Arm | None:
        keys = name.counterparts(arm.key, self.versions)
        return arm.closest(other for key in keys for other in self.versions[key])

    def baseline_of(self, arm: Arm) -> Arm | None:
        """The arm that this arm's gap is measured from. It may be the arm itself, and may be unfinished."""
        return self.counterpart(arm, self.baseline) if self.baseline else None

    def baseline_name(self, titled: bool = False) -> str:
        """The baseline's name, for captions and axes. It is empty if the group has no baseline."""
        arms = [arm for arm in self.arms if self.baseline and self.baseline.matches(arm.key)]
        if len(arms) > 1 and arms[0].across:
            return f"the same rule with {arms[0].across}"
        return join_distinct((arm.name(titled) for arm in arms), " or ")


class Study:
    """All results, as arms in comparison groups. The runs of a sweep belong to none of those."""

    def __init__(self, results: Results) -> None:
        self.results, runs = results, parse_runs(results.runs)
        rows = {} if results.curves.empty else results.curves.groupby("id", observed=True).indices
        logged = [run for run in runs if run.id in rows]
        curves = {run.id: thinned(results.curves.iloc[rows[run.id]]) for run in logged}
        # No verdict on a loss or a claim may read the curve of an unfinished run.
        self.curves = {run.id: curves[run.id] for run in logged if run.done}
        self.unfinished_curves = {run.id: curves[run.id] for run in logged if run.status in UNFINISHED}
        self.runs = _with_shared_best(runs, self.curves)
        self.finished = [run for run in self.runs if run.done and not run.is_trial]
        reported = grouped((run for run in self.runs if not run.is_trial), lambda run: run.arm)
        self.names = Arms(reported, results.report)
        trials = [run for run in self.runs if run.is_trial]
        trials.sort(key=lambda run: [*map(_numbers_first, run.swept_values.values())])
        by_sweep = grouped(trials, lambda run: (run.arm, *run.swept_values))
        self._sweeps = {key: Sweep(tuple(runs)) for key, runs in by_sweep.items()}
        self._versions = {key: list(self._arms(runs)) for key, runs in reported.items()}
        # These keep the paper's order and merge no variants, whatever the user's report asks for.
        groups = grouped(reported, ArmKey.group).items()
        self.groups = [self.group(key, arms, keeps_label=True) for key, arms in groups]
        self.arms = [arm for group in self.groups for arm in group.arms]

    def _arms(self, same_key: list[Run]) -> Iterator[Arm]:
        by_digest = grouped(same_key, lambda run: run.arm_digest)
        for (digest, kind), runs in sorted(by_digest.items()):
            arm = Arm(tuple(runs), sweep=self._sweeps.get((runs[0].arm, *runs[0].swept_values)))
            if len(seeds := {run.key.seed for run in runs}) < len(runs):
                where = arm.key.group().label
                raise TableError(f"{where} has {arm.label} twice for one seed. Give each run its own seed.")
            if not arm.first.from_harness:
                _require_one_model(arm)
            version = arm.first.text("recipe")[:8] or digest or kind
            rerun = tuple(run for run in same_key if run.key.seed not in seeds)
            yield arm if len(by_digest) == 1 else replace(arm, version=version, rerun=rerun)

    def group(
        self,
        key: GroupKey,
        arms: Iterable[ArmKey],
        baseline: ArmName | None = None,
        keeps_label: bool = False,
    ) -> ComparisonGroup:
        versions = (replace(arm, keeps_label=keeps_label) for each in arms for arm in self._versions[each])
        return ComparisonGroup(key, tuple(self._styled(arm, key) for arm in versions), baseline)

    def _styled(self, arm: Arm, group: GroupKey) -> Arm:
        across = Labels(each for each in arm.key.variant if each not in group.variant)
        name, colour = self.names.own_name(arm.key, across), self.names.colour(arm.key, across)
        return replace(arm, across=across, own_name=name, colour=colour)

    @cached_property
    def compared(self) -> list[ComparisonGroup]:
        """The groups as the user wants them shown: with their baseline, and in their order."""
        validations = {run.arm: run.text("validation_digest") for run in self.finished}
        return [self.group(*each) for each in self.names.compared(validations)]

    @cached_property
    def swept(self) -> list[ComparisonGroup]:
        """Groups whose arms are sweeps, so that a sweep gets the name, colour and place of the arm that it tunes."""
        sweeps = grouped(self._sweeps.values(), lambda sweep: sweep.key)
        groups = self.names.groups((), sorted(sweeps, key=ArmKey.order))
        return [
            ComparisonGroup(key, tuple(self._styled(sweep, key) for arm in arms for sweep in sweeps[arm]))
            for key, arms in groups.items()
        ]

    @cached_property
    def scores(self) -> list[Score]:
        """The second corpora and the tasks on which some finished run was scored."""
        columns = {column for run in self.finished for column in run.cells}
        return sorted(filter(None, map(score_in, map(str, columns))))

    def curve(self, arm: Arm, column: str) -> pd.DataFrame:
        """One of an arm's curves, with a row for each step and a column for each seed."""
        seeds = {seed: self.curves[run.id][column] for seed, run in arm.done.items() if run.id in self.curves}
        measured = {seed: curve for seed, curve in seeds.items() if curve.notna().any()}
        return pd.DataFrame(measured).dropna()

    def reference_loss(self, arm: Arm, model: str) -> float | None:
        """A reference model's loss on this arm's validation tokens, if that was measured."""
        digests = {run.text("data_digest") for run in arm.done.values()}
        for row in self.results.references.to_dict("records"):
            if (row["dataset"], row["model"], {row["data_digest"]}) == (arm.key.dataset, model, digests):
                return float(row["val_loss"])
        return None


def _require_one_model(arm: Arm) -> None:
    """A user's own table has no digest of the settings, so its columns must show that the seeds may be pooled."""
    for column in dict.fromkeys(column for run in arm.runs for column in run.cells):
        if (setting_in(str(column)) or "").startswith(("model.", "data.", "optim.name")):
            values = {run.number(column) or run.text(column).casefold() for run in arm.runs} - NOT_GIVEN
            if len(values) > 1:
                raise TableError(
                    f"On {arm.key.group().label}, the seeds of {arm.label} differ in {column}, so they are not one "
                    f"arm. Give each model its own size or variant, as with --column variant={column}."
                )


def comparable_texts(runs: Sequence[Run], column: str) -> list[str]:
    """Runs of different lengths pair if one's batches begin the other's, which `batch_order` shows."""
    lengths, orders = {run.number("steps") for run in runs}, [run.text("batch_order") for run in runs]
    if column == "batch_digest" and len(lengths) > 1 and all(orders):
        return orders
    return [normalise(run.text(column)) if column == "tokenizer" else run.text(column) for run in runs]


def _undeclared(run: Run, other: Run) -> list[str]:
    """The settings in which two runs of different arms differ, although no suite says that they should."""

    def has(each: Run, key: str) -> bool:
        """A table leaves out the newer settings at their defaults, but a rule or an optimiser may lack one."""
        if key.startswith("teleportation."):
            return each.arm.teleport == "on"
        optimisers = {one.settings.get("optim.name") for one in (run, other)}
        is_own = key.startswith("rule.") or (key.startswith("optim.") and len(optimisers) > 1)
        return key in each.settings if is_own else bool(each.settings)

    keys = [key for key in differences(run.settings, other.settings) if has(run, key) and has(other, key)]
    if run.declared is not None and other.declared is not None:
        unexplained = differences(run.settings | run.declared, other.settings | other.declared)
        return [key for key in keys if key in unexplained]
    # Without a record of the suite, only the runs' labels can declare a difference.
    if (run.arm.control, run.arm.variant) != (other.arm.control, other.arm.variant):
        return []
    swept = run.swept_values | other.swept_values
    return [key for key in keys if not key.startswith(OWN_SETTINGS) and key not in swept]


# The lowest of many validations is lower than the lowest of a few, so runs are compared on the steps that both have.


def shared_steps(ours: Sequence[int], theirs: Sequence[int]) -> list[int]:
    """Those of our validations that the other run made too, or would have made had it trained as long."""
    both, interval = set(theirs), min(filter(None, theirs), default=1)
    return [
        step
        for step in ours
        if step in both or step == ours[-1] or (step > theirs[-1] and step % interval == 0)
    ]


def _with_shared_best(runs: Sequence[Run], curves: Mapping[str, pd.DataFrame]) -> list[Run]:
    """Fills two columns wherever the runs of a data set and size validated at different steps.

    `validation_steps` is a digest of a run's own steps. `shared_best` has its best loss on the steps that it shares
    with each such digest. They are columns so that results.csv, which has no curves, gives the same verdicts.
    """
    losses = {run_id: curve["val_loss"].dropna().loc[1:] for run_id, curve in curves.items()}
    steps = {run_id: tuple(loss.index) for run_id, loss in losses.items() if len(loss)}
    by_scale = grouped((run for run in runs if run.id in steps), lambda run: (run.arm.dataset, run.arm.size))
    in_use = {scale: {steps[run.id] for run in same} for scale, same in by_scale.items()}

    def filled(run: Run) -> Run:
        if run.id not in steps or len(others := in_use[run.arm.dataset, run.arm.size]) == 1:
            return run
        ours = steps[run.id]
        best = {_digest(other): losses[run.id].loc[shared_steps(ours, other)].min() for other in others}
        cells = {"validation_steps": _digest(ours), "shared_best": json.dumps(best, sort_keys=True)}
        return replace(run, cells={**run.cells, **cells})

    return list(map(filled, runs))


def validate_alike(run: Run, other: Run) -> bool:
    """Whether nothing shows that the two runs validated at different steps."""
    ours, theirs = run.text("validation_steps"), other.text("validation_steps")
    if ours and theirs:
        return ours == theirs
    return len({each.settings.get("eval.every") for each in (run, other)} - {None}) < 2


def _digest(steps: Sequence[int]) -> str:
    """It starts with a word, so that no reader of the table takes it for a number."""
    return "steps-" + hashlib.sha256(repr(list(map(int, steps))).encode()).hexdigest()[:8]


def _number_against(run: Run, other: Run, column: str) -> float | None:
    """A best loss is that on the steps that both validated. It is None if that takes a curve which is lost."""
    if column != BEST or validate_alike(run, other):
        return run.number(column)
    return (json_cell(run.cells, "shared_best") or {}).get(other.text("validation_steps"))

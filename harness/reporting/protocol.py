"""How a run departs from the paper's protocol, which decides whether the paper's numbers apply to it."""

from dataclasses import dataclass
from functools import cache

from baselines.rule_info import is_learned
from harness.spec import RunSpec
from harness.suites.file import load_suite
from harness.suites.grid import Grid
from harness.suites.selection import Selection
from paper_tables.differences import differences
from paper_tables.paper import is_assumed
from paper_tables.table import label

# A difference in these is no departure: they are axes, or have no effect under the paper's optimiser and schedule.
_IGNORED = ("seed", "rule", "rule_code", "optim.sgd_lr", "optim.sgd_momentum", "schedule.decay")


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

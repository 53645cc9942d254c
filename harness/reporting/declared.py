"""Finds the settings that a folder's suites, as they now stand, give to one arm and not to all."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from harness.reporting.only import matches, values_of
from harness.runs.history import Command
from harness.runs.output import Output
from harness.spec import SECTIONS, flatten
from harness.suites.file import Clause, Suite, label
from harness.suites.planned import PlannedRun
from paper_tables.arm_names import labels
from paper_tables.results import OWN_SETTINGS

# The defaults of a rule's own settings are left out, as a plugin would have to be loaded to know them.
_DEFAULTS = {
    key: value
    for key, value in flatten(
        {name: kind().model_dump(mode="json") for name, kind in SECTIONS.items()}
    ).items()
    if not key.startswith(OWN_SETTINGS)
}


@dataclass(frozen=True)
class _Asked:
    """The settings that a suite, with one command's --set, asks of a run."""

    shared: dict[str, Any]  # What all arms of its data set and size start from.
    own: dict[str, Any]  # What the run has after the suite's overrides, axes, control and sweep.

    @classmethod
    def of(cls, planned: PlannedRun, suite: Suite, options: Mapping[str, Any]) -> "_Asked":
        actual = planned.spec.settings()
        variants = (
            each for each in suite.declared.get("variant", ()) if label(each) in labels(planned.variant)
        )
        point = actual | {"variant": next(variants, None)}
        controls = (c for c in suite.controls if c.name in labels(planned.control) and c.matches(point))
        control = next(controls, Clause({}, {}, "none"))
        shared, own = dict(_DEFAULTS), dict(_DEFAULTS)
        for layer in suite.layers:
            if layer.matches(point, control.name):
                own |= layer.values
                if layer.when.keys() <= {"dataset", "size"}:
                    shared |= layer.values
        # An axis, a sweep and match_parameters may choose any value.
        sweep = suite.sweep_of(point, control.name)
        chosen = [
            *suite.axes,
            *(sweep.values if sweep else ()),
            *([control.match.key] if control.match else ()),
        ]
        own |= {**options, **control.values} | {key: actual.get(key) for key in chosen if "." in key}
        return cls(_as_in_a_spec(shared | dict(options)), _as_in_a_spec(own))


def _as_in_a_spec(settings: dict[str, Any]) -> dict[str, Any]:
    return settings | {"data.documents": None} if settings["data.documents"] == "all" else settings


class Declarations:
    def __init__(self, output: Output) -> None:
        self._commands = output.suites()[::-1]
        self._current = {command.suite: suite for command, suite in reversed(self._commands)}

    def of(self, planned: PlannedRun) -> dict[str, Any] | None:
        """Maps each setting that is declared for this run's arm to the value that the other arms start from.

        It is None if no recorded command gives the run's settings, as in a folder that kept no commands.
        """
        actual, candidates = planned.spec.settings(), []
        for command, suite in self._commands:
            asked = _Asked.of(planned, suite, command.settings)
            if all(asked.own.get(key, value) == value for key, value in actual.items()):
                candidates.append((_likeness(planned, command, suite), command, asked))
        if not candidates:
            return None
        # The latest command that asked for this very run says what it was meant to be compared with.
        _, command, then = max(candidates, key=lambda candidate: candidate[0])
        now = _Asked.of(planned, self._current[command.suite], command.settings)
        return {
            key: then.shared.get(key)
            for key, value in actual.items()
            if "." in key and then.shared.get(key) != value and now.own.get(key) == then.own.get(key)
        }


def _likeness(planned: PlannedRun, command: Command, suite: Suite) -> tuple[bool, ...]:
    """Whether the command had the run's arm, chose it, and had its seed. Seeds may come from no suite at all."""
    spec, names = planned.spec, {control.name for control in suite.controls}
    return (
        all("=" in each or each in names for each in labels(planned.control)),
        spec.rule in command.only.get("rule", suite.axes.get("rule", ()))
        or bool(spec.rule_code and command.plugins),
        matches(values_of(planned), {axis: words for axis, words in command.only.items() if axis != "seed"}),
        str(spec.seed) in command.only.get("seed", map(str, range(command.seeds or 0) or suite.axes["seed"])),
    )

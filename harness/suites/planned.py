"""One run as a suite asks for it: its spec, and the labels that place it in the tables."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, Self

from baselines.rule_info import Footprint, flops_per_token, non_positional_parameters
from harness.errors import validated
from harness.spec import AXES, ExecSettings, RunSpec
from harness.suites.file import label

LABELS = ("variant", "control", "tuned", "tuning")


@dataclass(frozen=True)
class PlannedRun:
    spec: RunSpec
    footprint: Footprint
    execution: ExecSettings = field(default_factory=ExecSettings)
    # Runs are compared within one variant. A control is an extra arm of its variant.
    variant: str = ""
    control: str = ""
    # `tuned` lists the swept values. `tuning` marks a sweep's own runs, not those that use its best values.
    tuned: str = ""
    tuning: bool = False

    @property
    def id(self) -> str:
        return self.spec.id

    def axes(self) -> dict[str, Any]:
        axes = {axis: getattr(self.spec, axis) for axis in AXES}
        return axes | {name: getattr(self, name) for name in LABELS}

    def stored(self) -> dict[str, Any]:
        """Its entry in an output folder's list."""
        return {
            "id": self.id,
            **self.axes(),
            "footprint": asdict(self.footprint),
            "spec": self.spec.stored(),
            # Whoever retrains the run from this list must not log to its author's project.
            "execution": self.execution.model_dump(exclude_defaults=True, exclude={"wandb_project"}),
        }

    @classmethod
    def from_stored(cls, entry: Mapping[str, Any], where: str) -> Self:
        spec = validated(RunSpec, entry["spec"], where)
        execution = validated(ExecSettings, entry.get("execution", {}), where)
        return cls(spec, Footprint(**entry["footprint"]), execution, **{name: entry[name] for name in LABELS})

    def labels(self) -> dict[str, str]:
        """The axes as --only and a profile's overrides spell them."""
        labels = {axis: label(value) for axis, value in self.axes().items()}
        return labels | {"control": self.control or "none"}

    def options(self, has_gpu: bool) -> dict[str, Any]:
        """The execution options that a job is given."""
        return {"device": "cuda" if has_gpu else "cpu"} | self.execution.model_dump(exclude_none=True)

    @property
    def row_key(self) -> tuple[object, ...]:
        """Identifies its row in the results. An output folder lists one run for each place."""
        axes = self.axes()
        if not self.tuning:  # If a sweep's best value changes, the new run replaces the old one.
            axes["tuned"] = ""
        return tuple(axes.values())

    @property
    def title(self) -> str:
        spec = self.spec
        teleport = "teleport" if spec.teleport == "on" else ""
        words = [spec.dataset, spec.size, spec.rule, teleport, self.variant, self.control, self.tuned]
        return " ".join(filter(None, [*words, f"seed {spec.seed}"]))

    @property
    def parameters(self) -> int:
        return non_positional_parameters(self.spec.model, self.spec.vocabulary, self.footprint)

    @property
    def flops_per_step(self) -> int:
        spec = self.spec
        return spec.tokens_per_step * flops_per_token(spec.model, spec.vocabulary, self.footprint)


def once_each(planned_runs: Iterable[PlannedRun]) -> list[PlannedRun]:
    """Two arms can be the same run, for example if a tuned learning rate turns out to be the default."""
    return list({planned.id: planned for planned in planned_runs}.values())

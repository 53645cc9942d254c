"""One run as a suite asks for it: its spec, and the labels that place it in the tables."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any, Self

from baselines.rule_info import Footprint, flops_per_token, non_positional_parameters
from harness.errors import validated
from harness.spec import AXES, ExecSettings, RunSpec
from paper_tables.arms import NO_LABELS, ArmKey, Labels, RunKey
from paper_tables.table import label

LABELS = ("variant", "control", "tuned", "tuning")


@dataclass(frozen=True)
class PlannedRun:
    spec: RunSpec
    footprint: Footprint
    execution: ExecSettings = field(default_factory=ExecSettings)
    # Runs are compared within one variant. A control is an extra arm of its variant.
    variant: Labels = NO_LABELS
    control: Labels = NO_LABELS
    swept_values: Labels = NO_LABELS
    is_trial: bool = False  # It marks a sweep's own runs, not those that use its best values.
    search: str = ""  # Arms with the same words here were tuned by the same coordinate search.

    @property
    def id(self) -> str:
        return self.spec.id

    @cached_property
    def row_key(self) -> RunKey:
        """An output folder lists one run for each key."""
        spec = self.spec
        arm = ArmKey(spec.dataset, spec.size, self.variant, spec.rule, spec.teleport, self.control)
        return RunKey(arm, spec.seed, self.swept_values if self.is_trial else None)

    def axes(self) -> dict[str, Any]:
        """Its key and its swept values, as the JSON and the stored files have them."""
        labels = str(self.variant), str(self.control), str(self.swept_values), self.is_trial
        return {axis: getattr(self.spec, axis) for axis in AXES} | dict(zip(LABELS, labels, strict=True))

    def stored(self) -> dict[str, Any]:
        """Its entry in an output folder's list."""
        return {
            "id": self.id,
            **self.axes(),
            **({"search": self.search} if self.search else {}),
            "footprint": asdict(self.footprint),
            "spec": self.spec.stored(),
            # Whoever retrains the run from this list must not log to its author's project.
            "execution": self.execution.model_dump(exclude_defaults=True, exclude={"wandb_project"}),
        }

    @classmethod
    def from_stored(cls, entry: Mapping[str, Any], where: str) -> Self:
        spec = validated(RunSpec, entry["spec"], where)
        execution = validated(ExecSettings, entry.get("execution", {}), where)
        variant, control, swept = (Labels.parse(entry[name]) for name in LABELS[:3])
        footprint, search = Footprint(**entry["footprint"]), entry.get("search", "")
        return cls(spec, footprint, execution, variant, control, swept, entry["tuning"], search)

    def labels(self) -> dict[str, str]:
        """The axes as --only and a profile's overrides spell them."""
        labels = {axis: label(value) for axis, value in self.axes().items()}
        return labels | {"control": str(self.control) or "none"}

    def options(self, has_gpu: bool) -> dict[str, Any]:
        """The execution options that a job is given."""
        return {"device": "cuda" if has_gpu else "cpu"} | self.execution.model_dump(exclude_none=True)

    @property
    def title(self) -> str:
        spec = self.spec
        teleport = "teleport" if spec.teleport == "on" else ""
        words = [spec.dataset, spec.size, spec.rule, teleport, self.variant, self.control, self.swept_values]
        return " ".join(str(word) for word in (*words, f"seed {spec.seed}") if word)

    @property
    def parameters(self) -> int:
        return non_positional_parameters(self.spec.model, self.spec.vocabulary, self.footprint)

    @property
    def flops_per_step(self) -> int:
        spec = self.spec
        return spec.tokens_per_step * flops_per_token(spec.model, spec.vocabulary, self.footprint)

    @property
    def flops(self) -> int:
        """Of its whole training, as if it were trained alone."""
        return self.flops_per_step * self.spec.train.steps


def once_each(planned_runs: Iterable[PlannedRun]) -> list[PlannedRun]:
    """Two arms can be the same run, for example if a tuned learning rate turns out to be the default."""
    return list({planned.id: planned for planned in planned_runs}.values())

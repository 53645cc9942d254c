"""An output folder: the runs asked for so far, their folders, code snapshots, SLURM's files and the report."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from baselines.catalogue import Footprint
from harness.errors import InputError
from harness.runs.folder import RunFolder
from harness.spec import RunSpec
from harness.storage import locked, read_json, write_json
from harness.suites.cell import LABELS, Cell
from harness.suites.file import label
from slurm.ledger import Ledger

if TYPE_CHECKING:
    from harness.data.tokens import TokenFiles


class Output:
    def __init__(self, path: Path) -> None:
        self.shown = path
        self.path = path.resolve()
        self.report = self.path / "report"
        self.ledger = Ledger(self.path / "slurm")
        self._list = self.path / "suite.json"

    @classmethod
    def existing(cls, path: Path) -> Self:
        output = cls(path)
        if not output._list.is_file():
            nearby = [
                str(found.parent) for found in [*path.glob("*/suite.json"), *path.parent.glob("suite.json")]
            ]
            hint = f"Did you mean {' or '.join(nearby)}?" if nearby else "Pass the --out of a `reproduce`."
            raise InputError(f"{path} is no output folder, as it has no suite.json. {hint}")
        return output

    def run(self, cell: Cell) -> RunFolder:
        return RunFolder(self.path / "runs" / cell.id)

    def all_runs(self) -> list[RunFolder]:
        """Those that other runs have replaced in the list too."""
        return [RunFolder(spec.parent) for spec in sorted(self.path.glob("runs/*/spec.json"))]

    def gpu_hours(self) -> float:
        return sum(run.gpu_hours() for run in self.all_runs())

    def require_same_tokens(self, spec: RunSpec, files: "TokenFiles", more: Iterable[RunFolder] = ()) -> None:
        """An id names the data set but not its copy, so only the digest can tell that the text is another."""
        listed = [(cell.spec, self.run(cell)) for cell in self.cells()]
        for other, run in [*listed, *((run.spec, run) for run in more)]:
            same_recipe = (other.dataset, other.data) == (spec.dataset, spec.data)
            if same_recipe and run.data_digest() not in (None, files.digest):
                raise InputError(
                    f"{run.path} began on other tokens than those of {files.manifest['origin']}: pass the "
                    "--data that it began with, or use another --out"
                )

    def final_loss(self, cell: Cell) -> float | None:
        """What a sweep selects by: infinite for a diverged run, None for an unfinished one."""
        result = self.run(cell).result()
        return None if result is None else float(result.get("final_val_loss", "inf"))

    def cells(self) -> list[Cell]:
        entries = read_json(self._list)["runs"] if self._list.exists() else []
        return [self._cell(entry) for entry in entries]

    def scored_datasets(self) -> set[str]:
        """Those whose runs some suite has asked downstream scores for."""
        return set(read_json(self._list).get("scored_datasets", ())) if self._list.exists() else set()

    def _cell(self, entry: dict[str, Any]) -> Cell:
        # The list holds each spec too, so that deleting a run's folder simply makes it pending again.
        labels = {name: entry[name] for name in LABELS}
        return Cell(RunSpec.model_validate(entry["spec"]), Footprint(**entry["footprint"]), **labels)

    def replaced_by(self, cells: Iterable[Cell]) -> list[Cell]:
        """The listed runs that adding these cells would take off the list."""
        ids = {cell.place: cell.id for cell in cells}
        return [old for old in self.cells() if old.place in ids and old.id not in ids.values()]

    def add(self, cells: Sequence[Cell], scored_datasets: Iterable[str] = ()) -> list[str]:
        """Lists the cells, each in the place of any older one with its axes. Returns notices of those."""
        with locked(self.path / "suite.lock"):
            listed = {cell.place: cell for cell in self.cells()}
            notices = replacements(listed.values(), cells)
            for cell in cells:
                self.run(cell).create(cell.spec)
                listed[cell.place] = cell
            entries = [
                {
                    "id": c.id,
                    **c.axes(),
                    "footprint": asdict(c.footprint),
                    "spec": c.spec.model_dump(mode="json"),
                }
                for c in listed.values()
            ]
            scored = sorted(self.scored_datasets().union(scored_datasets))
            write_json(self._list, {"runs": entries, "scored_datasets": scored})
        return notices


def require_one_text(runs: Iterable[RunFolder], remedy: str) -> None:
    """For runs of several folders, which one table would pool or compare."""
    first: dict[object, tuple[RunFolder, str]] = {}
    for run in runs:
        if (digest := run.data_digest()) is None:
            continue
        other, expected = first.setdefault((run.spec.dataset, run.spec.data), (run, digest))
        if digest != expected:
            raise InputError(
                f"{run.path} was trained on another copy of {run.spec.dataset} than {other.path}: {remedy}"
            )


def why_another_id(old: Cell, new: Cell) -> str:
    changes = old.spec.differences(new.spec)
    return ", ".join(f"{key} {label(before)} → {label(after)}" for key, (before, after) in changes.items())


def replacements(listed: Iterable[Cell], cells: Iterable[Cell]) -> list[str]:
    """One line for each way in which the cells differ from listed ones with the same axes."""
    by_place = {cell.place: cell for cell in listed}
    reasons = [
        why_another_id(by_place[cell.place], cell)
        for cell in cells
        if cell.place in by_place and by_place[cell.place].id != cell.id
    ]
    return [
        f"{reasons.count(reason)} run(s) replace earlier ones with the same axes, whose folders stay: {reason}"
        for reason in dict.fromkeys(reasons)
    ]

"""`report`: rebuilds the report from what is finished, in one folder or several."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

import paper_tables
from harness import places
from harness.commands.check import judged, print_summary
from harness.errors import InputError, unknown
from harness.runs.output import Output, require_one_text
from harness.runs.snapshot import source_digest
from harness.runs.status import FINISHED, Status, statuses
from harness.storage import digest_of, locked, read_json, write_json
from harness.suites.file import label
from slurm.submissions import Submitted

Found = list[tuple[Output, Status]]


def _keep_font_cache_out_of_home() -> None:
    """matplotlib's default is the home folder, which compute nodes may not be able to write."""
    with suppress(OSError):
        folder = places.cache() / "matplotlib"
        folder.mkdir(parents=True, exist_ok=True)
        if os.access(folder, os.W_OK):
            os.environ.setdefault("MPLCONFIGDIR", str(folder))


def refresh_report(output: Output, jobs: Mapping[str, Submitted] | None = None) -> Path:
    """Of all the folder's runs. Drawing takes seconds, so it is skipped if nothing has changed."""
    page, stamp = output.report / "report.html", output.report / ".inputs.json"
    with locked(output.path / "report.lock"):
        results, checks = judged(
            [(output, status) for status in statuses(output, output.planned_runs(), jobs)]
        )
        tables = [results.runs.to_csv(), results.references.to_csv(), len(results.curves)]
        inputs = digest_of([source_digest(), *tables, repr([asdict(check) for check in checks])])
        intact = stamp.exists() and all((output.report / name).exists() for name in read_json(stamp)["files"])
        if not intact or read_json(stamp)["inputs"] != inputs:
            _keep_font_cache_out_of_home()
            paper_tables.write_report(results, checks, output.report)
            files = [str(file.relative_to(output.report)) for file in sorted(output.report.rglob("[!.]*"))]
            write_json(stamp, {"inputs": inputs, "files": files})
    return page


def _merged(outputs: Sequence[Output]) -> Found:
    """A run that several folders list counts once, and a finished copy wins."""
    found: dict[tuple[object, ...], tuple[Output, Status]] = {}
    for output in outputs:
        for status in statuses(output, output.planned_runs(), {}):
            key = (*status.planned.place, status.planned.id)
            if key not in found or found[key][1].state not in FINISHED:
                found[key] = output, status
    return list(found.values())


def _selected(found: Found, only: Mapping[str, list[str]]) -> Found:
    def values(status: Status) -> dict[str, str]:
        return {
            key: label(value) for key, value in status.planned.spec.settings().items()
        } | status.planned.labels()

    known = [values(status) for _, status in found]
    for axis, wanted in only.items():
        present = list(dict.fromkeys(run[axis] for run in known if axis in run))
        if not present:
            raise unknown("axis", axis, found[0][1].planned.labels(), "--only")
        for value in set(wanted) - set(present):
            raise unknown(axis, value, present, "these results")
    chosen = [
        pair for pair, run in zip(found, known, strict=True) if all(run.get(a) in v for a, v in only.items())
    ]
    if not chosen:
        raise InputError("no run has all the values of --only")
    return chosen


def report(
    folders: Sequence[Path],
    only: Mapping[str, list[str]],
    baseline: str | None,
    paper: Path | None,
    out: Path | None,
) -> None:
    outputs = [Output.existing(folder) for folder in folders]
    found = _selected(_merged(outputs), only)
    runs = (output.run(status.planned) for output, status in found)
    require_one_text(runs, "report them apart, or leave that data set out with --only")
    rules = list(dict.fromkeys(status.planned.spec.rule for _, status in found))
    if baseline is not None and baseline not in rules:
        raise unknown("baseline", baseline, rules, "these results")
    published = paper_tables.load_paper(paper)
    results, checks = judged(found, published)
    folder = out or outputs[0].shown / "report"
    (folder / ".inputs.json").unlink(missing_ok=True)
    chosen = {"baseline": baseline} if baseline else {}
    _keep_font_cache_out_of_home()
    page = paper_tables.write_report(results, checks, folder, paper=published, **chosen)
    print_summary(results, checks)
    print(f"\nReport: {page}")

"""`bundle`: writes an output folder as a small archive, for a colleague or a paper's supplement."""

import zipfile
from pathlib import Path

from harness.errors import InputError
from harness.runs.bundle import bundled_files, is_bundle
from harness.runs.output import Output
from harness.storage import readable_size, replacing


def bundle(path: Path, archive: Path) -> None:
    output = Output.existing(path)
    if archive.suffix.lower() != ".zip":
        raise InputError(f"a bundle is a zip archive, so name it {archive.name}.zip, not {archive.name}")
    if archive.exists() and not is_bundle(archive):
        raise InputError(f"{archive} holds something other than a bundle: choose another name, or remove it")
    with replacing(archive) as draft, zipfile.ZipFile(draft, "w") as opened:
        for name, content in bundled_files(output):
            # A member made this way has a fixed date, so the same folder always gives the same bytes.
            member = zipfile.ZipInfo(name)
            member.external_attr = 0o644 << 16
            opened.writestr(member, content, zipfile.ZIP_DEFLATED)
    runs = output.all_runs()
    unfinished = sum(not run.finished for run in runs)
    counts = f"{len(runs)} run(s)" + (f", {unfinished} of them unfinished," if unfinished else "")
    print(f"Wrote {counts} to {archive} ({readable_size(archive.stat().st_size)}).")
    print(
        "It has no weights, job logs or report. `yuriibench report` rebuilds the report from the unpacked folder."
    )

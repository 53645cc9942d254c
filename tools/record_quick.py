"""Trains `quick` afresh and records its losses for this platform, in the file that ships in the wheel."""

import subprocess
import sys
import tempfile
from pathlib import Path

from harness.reporting.report import RECORD, platform_of
from harness.runs.output import Output
from harness.storage import read_json, write_json
from paper_tables.names import LOSSES


def main() -> None:
    record = read_json(RECORD)
    with tempfile.TemporaryDirectory() as scratch:
        # It exits 1 where the losses have moved, which is why one records.
        subprocess.run([Path(sys.executable).with_name("yuriibench"), "reproduce", "--out", scratch])
        runs = Output.existing(Path(scratch)).all_runs()
        results = {run.spec.id: result.stored() if (result := run.result()) else {} for run in runs}
        if unfinished := [name for name, result in results.items() if result.get("status") != "done"]:
            sys.exit(f"Nothing was recorded, as these runs are not done: {', '.join(unfinished)}")
        platform = platform_of(runs[0])
    record["data_digest"] = next(iter(results.values()))["data_digest"]
    record["losses"][platform] = {
        name: {loss: result[loss] for loss in LOSSES} for name, result in results.items()
    }
    write_json(RECORD, record)
    print(
        f"Recorded {len(results)} runs for {platform}. Platforms in {RECORD}: {'; '.join(record['losses'])}"
    )


if __name__ == "__main__":
    main()

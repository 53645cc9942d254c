"""A run that an earlier release paused resumes with that release's code. docs/formats.md has the contract."""

import pandas as pd
import pytest

from harness.runs.output import Output
from tests.releases import PAUSE, SAMPLES, sample_options, unpack


def test_a_paused_run_resumes_to_the_same_bits_beside_a_run_of_today(release, cli, tmp_path):
    """Under a budget the old code reads every run's files, including those that today's code has written."""
    paused = release.reproduce(tmp_path, *PAUSE, code=3)
    cli("reproduce", *sample_options(tmp_path, teleport="off,on"), "--jobs", "1", "--max-gpu-hours", "100")
    release.assert_resumed(paused)
    [todays] = Output(tmp_path).all_runs()[0].attempts()
    assert todays.code != release.snapshot.name
    assert todays.started < paused.attempts()[-1].started


def test_the_stored_folder_opens_and_its_run_goes_on_with_its_snapshot(release, cli, tmp_path):
    out = unpack(release.archive, tmp_path)
    [status] = cli("status", out, "--json").json["runs"]
    assert (status["status"], status["step"]) == ("interrupted", 1)
    jobs = Output(out).submissions.latest()
    assert [key.stage for key in jobs] == ["prepare", "train", "report"]
    assert str(jobs["train", status["id"]].log) == status["log"]

    cli("reproduce", *sample_options(out))
    [run] = Output(out).all_runs()
    assert (run.attempts()[-1].code, run.attempts()[-1].from_step) == (release.snapshot.name, 1)
    expected = pd.read_csv(SAMPLES / "format-1" / "results.csv").set_index("id").loc[status["id"]]
    assert run.result()["batch_digest"] == expected.batch_digest
    # The checkpoint was made on another machine, so the last bits may differ.
    assert run.result()["final_val_loss"] == pytest.approx(expected.final_val_loss, abs=1e-5)

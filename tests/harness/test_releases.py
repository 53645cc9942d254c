"""A run that an earlier release paused finishes with the installed code."""

import pandas as pd
import pytest

from harness.runs.output import Output
from harness.runs.snapshot import source_digest
from slurm.locks import locked
from tests.in_process import yuriibench
from tests.releases import SAMPLES, sample_options, unpack
from tests.tiny import result_of


def test_the_stored_folder_opens_and_its_run_finishes_with_the_installed_code(release, cli, tmp_path):
    out = unpack(release.archive, tmp_path)
    with (out / "code" / release.snapshot.name / "baselines" / "model.py").open("a") as their_code:
        their_code.write("raise SystemExit('their code ran')\n")
    [status] = cli("status", out, "--json").json["runs"]
    assert (status["status"], status["step"]) == ("interrupted", 1)
    assert status["log"].endswith("_log.out")

    cli("reproduce", *sample_options(out))
    [run] = Output(out).all_runs()
    last = run.attempts()[-1]
    assert (last.code, last.from_step) == (source_digest(), 1)
    assert f"code changed from {release.snapshot.name} to {source_digest()} at step 1" in last.notices
    expected = pd.read_csv(SAMPLES / "format-1" / "results.csv").set_index("id").loc[status["id"]]
    assert result_of(run)["batch_digest"] == expected.batch_digest
    # The checkpoint was made on another machine, so the last bits may differ.
    assert result_of(run)["final_val_loss"] == pytest.approx(expected.final_val_loss, abs=1e-5)


def test_a_folder_in_which_an_older_release_still_trains_is_left_alone(release, tmp_path):
    out = unpack(release.archive, tmp_path)
    [run] = Output(out).all_runs()
    with locked(run.lock):
        before = sorted((file, file.stat().st_size) for file in out.rglob("*"))
        assert "older release" in yuriibench("reproduce", *sample_options(out), code=2).err
        for words in (
            ["clean", out, "--yes"],
            ["report", out, "--out", out / "report"],
            ["eval", "gpt2", "--task", "loss", "--out", out],
        ):
            assert "older release" in yuriibench(*words, code=2).err
        assert sorted((file, file.stat().st_size) for file in out.rglob("*")) == before

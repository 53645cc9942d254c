"""Today's commands leave an earlier release's live jobs alone, and then finish its runs."""

import pytest

from tests.releases import PAUSE, sample_options

pytestmark = pytest.mark.slurm


def test_a_run_that_a_release_queued_is_left_alone_and_finishes_once_it_is_cancelled(release, trial):
    held = ["--cluster", trial.profile(poll_seconds=None, **{"sbatch.begin": "now+1hour"}), "--no-wait"]
    run = release.reproduce(trial.out, *PAUSE, code=3)
    release.reproduce(trial.out, *held, code=0)
    listed = (trial.out / "suite.json").read_bytes()
    assert "older release" in trial.cli("reproduce", *sample_options(trial.out), code=2).err
    assert (trial.out / "suite.json").read_bytes() == listed
    assert "Cancelled 0" not in trial.cli("cancel", trial.out).out
    trial.drained()

    trial.cli("reproduce", *sample_options(trial.out), "--cluster", trial.profile())
    assert (run.finished, run.attempts()[-1].from_step) == (True, 1)

"""Today's sbatch script, supervisor and pickled task drive an earlier release's rank."""

import pytest

from tests.releases import PAUSE, sample_options
from tests.waiting import until

pytestmark = pytest.mark.slurm


def test_a_run_that_a_release_paused_on_slurm_resumes_to_the_same_bits(release, trial):
    assert release.undisturbed.finished  # this also makes the token files, which saves a job
    on_slurm = ["--cluster", trial.profile(poll_seconds=None), "--no-wait"]
    run = release.reproduce(trial.out, *on_slurm, *PAUSE, code=0)
    until(lambda: any(attempt.outcome for attempt in run.attempts()))
    assert "Cancelled 0" not in trial.cli("cancel", trial.out).out
    trial.drained()

    trial.cli("reproduce", *sample_options(trial.out), *on_slurm)
    until(lambda: run.finished)
    release.assert_resumed(run)
    assert all(attempt.job.isdigit() for attempt in run.attempts())
    script = trial.output.submissions.latest()["train", run.spec.id].folder / "submission.sh"
    assert release.snapshot.name in script.read_text().splitlines()[-1]

"""The number of ranks changes neither the batches nor, beyond rounding, the losses."""

import pytest

from tests.slurm.conftest import Trial, slurm
from tests.tiny import log_of, losses, result_of, tiny_run, train_in_process

pytestmark = pytest.mark.slurm


@pytest.fixture(scope="module")
def single(tmp_path_factory):
    planned = tiny_run("nesterov-euler", "on", **{"train.steps": 30, "teleportation.until": 0.5})
    return train_in_process(tmp_path_factory.mktemp("single"), planned)


def assert_agrees(run, single):
    assert result_of(run)["batch_digest"] == result_of(single)["batch_digest"]
    for ours, theirs in zip(log_of(run), log_of(single), strict=True):
        assert ("teleport" in ours) == ("teleport" in theirs)
        for key in {"train_loss", "val_loss", "grad_norm"} & set(theirs):
            assert ours[key] == pytest.approx(theirs[key], abs=1e-4)


def test_two_nodes_agree_with_one_rank(trial, single):
    trial.cli(*trial.command(nodes=2))
    assert_agrees(trial.run, single)


def test_three_ranks_share_eight_sequences_and_resume_bit_for_bit(trial, single, tmp_path_factory):
    """Their shares of 2, 3 and 3 take 1, 2 and 2 micro-batches. With three, the order of a sum matters."""
    undisturbed, uneven = (
        Trial(trial.cli, tmp_path_factory.mktemp("three")),
        ["--set", "exec.micro_batch_size=2"],
    )
    trial.cli(*undisturbed.command(*uneven, ranks=3))
    assert_agrees(undisturbed.run, single)
    trial.pace.touch()
    trial.cli(*trial.command("--no-wait", *uneven, ranks=3))
    slurm("scancel", "--batch", "--signal=USR2", trial.stepping().job)
    trial.drained()
    assert len(trial.run.attempts()) == 2
    assert losses(trial.run) == losses(undisturbed.run)


def test_a_run_saved_on_two_ranks_resumes_on_one(trial, single):
    trial.pace.touch()
    trial.cli(*trial.command("--no-wait", ranks=2))
    trial.stepping()
    trial.output.submissions.cancel()
    trial.drained()
    trial.pace.unlink()
    assert "ranks changed from 2 to 1" in trial.cli(*trial.command()).out
    assert_agrees(trial.run, single)

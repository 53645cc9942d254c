"""Whole runs that teleport in bursts, as the public code does."""

import multiprocessing

import pytest

from slurm.job import Job
from tests.tiny import interrupted, log_of, losses, tiny_run, train_in_process

# One burst covers steps 3 to 10.
BURST = {
    "selector": "majority",
    "events": 1,
    "until": 0.25,
    "burst": 8,
    "pairs": "qk+mlp",
    "total_radius": 1.5,
}


@pytest.fixture(scope="module")
def planned():
    settings = {f"teleportation.{key}": value for key, value in BURST.items()}
    return tiny_run(teleport="on", **settings, **{"model.activation": "relu", "optim.name": "sgd"})


@pytest.fixture(scope="module")
def undisturbed(planned, tmp_path_factory):
    return train_in_process(tmp_path_factory.mktemp("undisturbed"), planned)


def accepted_steps(run):
    events = {line["step"]: line["teleport"] for line in log_of(run) if "teleport" in line}
    assert list(events) == list(range(3, 11))
    return [step for step, event in events.items() if event["moved"]]


def test_a_run_resumes_bit_for_bit_in_the_middle_of_a_burst(planned, undisturbed, tmp_path):
    run = interrupted(tmp_path, planned, 4, 3)
    train_in_process(tmp_path, planned)
    assert losses(run) == losses(undisturbed)
    assert min(accepted_steps(run)) <= 4 < 7 < max(accepted_steps(run))


def test_two_ranks_that_take_over_in_the_middle_of_a_burst_agree_with_one(planned, undisturbed, tmp_path):
    run = interrupted(tmp_path / "out", planned, 4)
    jobs = [Job(rank=rank, ranks=2, rank_on_node=rank, notes=tmp_path) for rank in range(2)]
    with multiprocessing.get_context("spawn").Pool(2) as pool:
        pool.starmap(train_in_process, [(tmp_path / "out", planned, job) for job in jobs], chunksize=1)
    assert run.attempts()[-1].execution["ranks"] == 2
    assert accepted_steps(run) == accepted_steps(undisturbed)
    for ours, theirs in zip(losses(run), losses(undisturbed), strict=True):
        assert ours[:4] == pytest.approx(theirs[:4], abs=1e-5)

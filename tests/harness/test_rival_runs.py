"""Whole runs of the rivals, and of a modern block."""

import multiprocessing

import pytest

from baselines.rivals import RIVALS
from slurm.job import Job
from tests.tiny import interrupted, losses, tiny_run, train_in_process

MODERN = {"model.norm": "rms", "model.activation": "swiglu", "model.qk_norm": True, "model.loops": 2}


@pytest.mark.parametrize(("rule", "settings"), [*((rule, {}) for rule in RIVALS), ("gd-lie-trotter", MODERN)])
def test_two_ranks_that_take_over_agree_with_one(rule, settings, tmp_path):
    planned = tiny_run(rule, **settings)
    alone, run = train_in_process(tmp_path / "alone", planned), interrupted(tmp_path / "out", planned, 4)
    jobs = [Job(rank=rank, ranks=2, rank_on_node=rank, notes=tmp_path) for rank in range(2)]
    with multiprocessing.get_context("spawn").Pool(2) as pool:
        pool.starmap(train_in_process, [(tmp_path / "out", planned, job) for job in jobs], chunksize=1)
    assert run.attempts()[-1].execution["ranks"] == 2
    for ours, theirs in zip(losses(run), losses(alone), strict=True):
        assert ours[:4] == pytest.approx(theirs[:4], abs=1e-4)

"""What each rank of the training loop reads, and how its wait for the disk is timed."""

import json
import os
import subprocess
import sys
from functools import reduce
from itertools import accumulate
from types import SimpleNamespace

import numpy as np
import pytest

from harness.data.tokens import TrainingBatches, extend_digest
from harness.rules import RuleRegistry
from harness.runs.output import Output
from harness.training import loop
from harness.training.execution import Execution
from harness.training.ranks import Ranks, joined
from harness.training.recorder import TrainingState
from harness.training.trainer import Trainer
from harness.training.weights import build_model
from slurm.job import Job
from tests.tiny import ROOT, result_of, tiny_run, train_in_process

TOKENS = np.random.default_rng(0).integers(256, size=4000).astype(np.uint16)


class Counted(np.ndarray):
    """Notes how many blocks each read takes."""

    def take(self, indices, **options):
        self.reads.append(len(indices))
        return np.asarray(self).take(indices, **options)


def trained(ranks, **settings):
    """The lines of metrics, and the number of blocks that were read of each split."""
    spec, splits = (
        tiny_run(**settings).spec,
        {split: TOKENS.view(Counted) for split in ("train", "validation")},
    )
    for tokens in splits.values():
        tokens.reads = []
    trainer = Trainer(build_model(spec, RuleRegistry()), spec, Execution(micro_batch_size=2), ranks)
    lines = [
        line for line, _ in loop.steps(trainer, splits.get, TrainingState(), utilisation=lambda speed: speed)
    ]
    return lines, [sum(tokens.reads) for tokens in splits.values()]


RAGGED = {"train.batch_size": 5, "train.steps": 4, "eval.tokens": 48}


def as_rank(rank, folder):
    job = Job(rank=rank, ranks=2, notes=folder)
    train_in_process(folder / "out", tiny_run("nesterov-lie-trotter", "on"), job)
    with joined(job, "cpu") as ranks:
        print(json.dumps(trained(ranks, **RAGGED)))


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory):
    """The folder in which two real ranks have trained a run, and what each then got from `trained`."""
    folder = tmp_path_factory.mktemp("ranks")
    imports = f"from pathlib import PosixPath; from {__name__} import as_rank"
    commands = ([sys.executable, "-c", f"{imports}; as_rank({rank}, {folder!r})"] for rank in range(2))
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    ranks = [subprocess.Popen(command, cwd=ROOT, env=env, stdout=subprocess.PIPE) for command in commands]
    try:
        return folder, [json.loads(rank.communicate(timeout=300)[0].splitlines()[-1]) for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()


def test_two_ranks_train_the_run_that_one_does_and_take_the_same_probe(two_ranks, tmp_path):
    planned = tiny_run("nesterov-lie-trotter", "on")
    shared, alone = Output(two_ranks[0] / "out").run(planned), train_in_process(tmp_path, planned)
    assert result_of(shared)["batch_digest"] == result_of(alone)["batch_digest"]
    assert result_of(shared)["final_val_loss"] == pytest.approx(result_of(alone)["final_val_loss"], abs=1e-4)
    assert shared.probe().training == alone.probe().training


def test_each_rank_reads_only_its_share_and_the_digest_covers_the_whole_batch(two_ranks):
    _, printed = two_ranks
    assert [blocks for _, blocks in printed] == [[4 * 2, 1], [4 * 3, 2]]

    alone, blocks = trained(Ranks(), **RAGGED)
    assert blocks == [4 * 5, 3]
    digest = reduce(extend_digest, map(TrainingBatches(TOKENS, 16, 5, seed=0), range(1, 5)), "")
    for lines in (alone, *(lines for lines, _ in printed)):
        assert lines[-1]["batch_digest"] == digest
        assert lines[-1]["val_loss"] == pytest.approx(alone[-1]["val_loss"], abs=1e-4)


def test_the_wait_for_a_batch_is_part_of_every_logged_speed(monkeypatch):
    """The clock moves only while the loop waits for a batch. Reads ahead end in bursts, so most waits are short."""
    waits, clock, own_shares = [9, 1, 1, 1, 21, 1, 1, 1, 1, 1, 1, 1], [0], loop._own_shares

    def from_a_slow_disk(*arguments):
        for share, clock[0] in zip(own_shares(*arguments), accumulate(waits), strict=True):
            yield share

    monkeypatch.setattr(loop, "_own_shares", from_a_slow_disk)
    monkeypatch.setattr(loop, "time", SimpleNamespace(perf_counter=lambda: clock[0]))
    lines = trained(Ranks())[0][4::4]
    assert [line["seconds"] for line in lines] == [12, 36, 40]
    for speed in ("tokens_per_second", "utilisation"):
        assert [line[speed] for line in lines] == [8 * 16 / 3, 8 * 16 / 6, 8 * 16]

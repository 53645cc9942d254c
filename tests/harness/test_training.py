"""One run, in this process: what it stores, how it resumes, and how it stops."""

import errno
import signal
import sys
import time

import pytest
import torch

from harness.bench import spec_of
from harness.errors import InputError
from harness.launch.stored_runs import adopt
from harness.rules import RuleRegistry
from harness.runs.output import Output
from harness.suites.selection import DataPaths
from harness.training import execution, weights
from harness.training.ranks import joined
from harness.training.trainer import Trainer
from harness.training.weights import load_model
from slurm.job import Job, NodeFault
from slurm.locks import PATIENCE_SECONDS, locked
from tests.tiny import interrupted, log_of, losses, result_of, tiny_run, train_in_process

# Teleports on steps 3, 6, 9 and 12, and a total radius that the later ones run into.
TELEPORTING = {
    "rule": "nesterov-lie-trotter",
    "teleport": "on",
    "teleportation.until": 1,
    "teleportation.total_radius": 1.4,
}


def same_weights(a, b):
    pairs = [
        zip(*(load_model(r.path, which).parameters() for r in (a, b)), strict=True)
        for which in ("best", "final")
    ]
    return all(torch.equal(x, y) for pair in pairs for x, y in pair)


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"optim.name": "adamw", "teleportation.selector": "full-optimum", "rule.norm": "block"},
        {"optim.name": "sgd", "model.positions": "rotary", "teleportation.state": "reset"},
        {"rule": "verlet", "train.precision": "bf16", "exec.micro_batch_size": 3},
    ],
)
def test_a_resumed_run_is_the_undisturbed_one_bit_for_bit(changes, tmp_path):
    planned = tiny_run(**TELEPORTING | changes)
    undisturbed = train_in_process(tmp_path / "a", planned)
    run = interrupted(tmp_path / "b", planned, 1, 4, 3)
    assert [path.name[:14] for path in sorted(run.checkpoints.iterdir())] == [
        "step-000000005",
        "step-000000008",
    ]
    train_in_process(tmp_path / "b", planned)
    assert losses(run) == losses(undisturbed)
    assert result_of(run) | {"seconds": 0} == result_of(undisturbed) | {"seconds": 0}
    assert same_weights(run, undisturbed)
    assert [(a.from_step, a.step) for a in run.attempts()] == [(0, 1), (1, 5), (5, 8), (8, 12)]
    assert sorted(path.name for path in run.checkpoints.iterdir()) == [
        "best.safetensors",
        "final.safetensors",
    ]


def test_rules_and_micro_batches_share_one_batch_digest(trained, tmp_path):
    whole = trained(tmp_path / "a", **TELEPORTING)
    ragged = trained(tmp_path / "b", **TELEPORTING, **{"exec.micro_batch_size": 3})
    other_rule, other_seed = trained(tmp_path / "a"), trained(tmp_path / "a", seed=1)
    digests = [result_of(run)["batch_digest"] for run in (whole, ragged, other_rule, other_seed)]
    assert digests[0] == digests[1] == digests[2] != digests[3]
    for key in ("train_loss", "grad_norm"):
        ours, theirs = ([line[key] for line in log_of(run)[1:]] for run in (whole, ragged))
        assert ours == pytest.approx(theirs, abs=1e-4)
    assert [line["step"] for line in log_of(whole) if "teleport" in line] == [3, 6, 9, 12]


def test_the_best_weights_are_those_of_the_best_validation(trained, tmp_path):
    run = trained(tmp_path, **{"optim.adamw_lr": 0.3, "schedule.warmup": 1, "eval.every": 1})
    result, curve = result_of(run), {line["step"]: line["val_loss"] for line in log_of(run)[1:]}
    assert result["best_step"] == min(curve, key=curve.get) < 12
    assert (result["best_val_loss"], result["final_val_loss"]) == (curve[result["best_step"]], curve[12])
    assert not torch.equal(load_model(run.path, "best").head, load_model(run.path, "final").head)


def test_a_truncated_checkpoint_falls_back_with_a_warning(tmp_path):
    planned = tiny_run(**TELEPORTING)
    run = interrupted(tmp_path / "a", planned, 3, 4)
    newest = max(run.checkpoints.iterdir())
    newest.write_bytes(newest.read_bytes()[:-100])
    train_in_process(tmp_path / "a", planned)
    assert run.attempts()[-1].from_step == 3
    assert f"{newest.name} is damaged" in run.attempts()[-1].notices[0]
    assert losses(run) == losses(train_in_process(tmp_path / "b", planned))


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (
            lambda run: [path.write_bytes(b"x") for path in run.checkpoints.iterdir()],
            "all its checkpoints are damaged",
        ),
        (lambda run: [path.unlink() for path in run.checkpoints.iterdir()], "checkpoint of step 7 is gone"),
        (lambda run: run.metrics.write_text(""), "has lost lines"),
    ],
)
def test_a_run_never_restarts_silently(harm, message, tmp_path):
    run = interrupted(tmp_path, tiny_run(), 3, 4)
    harm(run)
    for _ in range(2):
        with pytest.raises(InputError, match=message):
            train_in_process(tmp_path, tiny_run())
    assert run.attempts()[-1].outcome == "failed"
    assert message in run.attempts()[-1].cause


def test_other_tokens_stop_a_resume(tmp_path):
    interrupted(tmp_path, tiny_run(), 3)
    for name in ("train.txt", "valid.txt"):
        (tmp_path / "text").mkdir(exist_ok=True)
        (tmp_path / "text" / name).write_text(f"Other words in {name}. " * 100)
    with pytest.raises(InputError, match="began on other tokens"):
        train_in_process(tmp_path, tiny_run(), data=DataPaths({"sotu": tmp_path / "text"}))


def test_a_failed_save_keeps_the_last_checkpoint(tmp_path, monkeypatch):
    def fill_the_disk(tensors, path, metadata):
        path.write_bytes(b"half a checkpoint")
        raise OSError(errno.ENOSPC, "No space left on device")

    run = interrupted(tmp_path / "a", tiny_run(), 3)
    with monkeypatch.context() as patch:
        patch.setattr(weights, "save_file", fill_the_disk)
        with pytest.raises(OSError, match="No space"):
            train_in_process(tmp_path / "a", tiny_run())
    assert "No space left" in run.attempts()[-1].cause
    assert len(list(run.checkpoints.iterdir())) == 1
    train_in_process(tmp_path / "a", tiny_run())
    assert losses(run) == losses(train_in_process(tmp_path / "b", tiny_run()))


def test_execution_options_are_reused_and_a_change_is_recorded(tmp_path):
    run = interrupted(tmp_path, tiny_run(**{"exec.micro_batch_size": 3}), 2)
    interrupted(tmp_path, tiny_run(), 2)
    train_in_process(tmp_path, tiny_run(**{"exec.micro_batch_size": 4}))
    assert [attempt.execution["micro_batch_size"] for attempt in run.attempts()] == [3, 3, 4]
    assert [attempt.notices for attempt in run.attempts()] == [
        [],
        [],
        ["micro_batch_size changed from 3 to 4 at step 4"],
    ]


def test_the_micro_batch_shrinks_to_fit_and_divides_evenly(monkeypatch):
    spec = tiny_run().spec
    model, fitted = weights.build_model(spec, RuleRegistry()), []
    for room in (1e9, 2e5, 1):
        monkeypatch.setattr(execution, "CPU_ACTIVATION_BYTES", room)
        fitted.append(execution.fitting_micro_batch(model, spec, torch.device("cpu"), 1, compiled=False))
    assert fitted == [8, 4, 1]


def test_logits_that_are_never_held_do_not_shrink_the_micro_batch():
    spec = spec_of("wide vocabulary")
    model = weights.build_model(spec, RuleRegistry())
    bf16 = spec.model_copy(update={"train": spec.train.model_copy(update={"precision": "bf16"})})
    fitted = [
        execution.fitting_micro_batch(model, one, torch.device("cpu"), 1, compiled)
        for one, compiled in ((spec, False), (bf16, True), (bf16, False))
    ]
    assert fitted == [8, 8, 4]


def test_checkpoints_come_on_a_timer_too(trained, tmp_path):
    assert trained(tmp_path / "a", **{"exec.checkpoint_seconds": 1e-9}).attempts()[-1].saved_step == 11
    assert trained(tmp_path / "b").attempts()[-1].saved_step == 0


def test_a_run_that_diverged_by_a_fault_can_be_resumed(trained, tmp_path, monkeypatch):
    run = interrupted(tmp_path / "out", tiny_run(), 5)
    with monkeypatch.context() as faulty:
        faulty.setattr(Trainer, "validate", lambda self, blocks: float("nan"))
        assert result_of(trained(tmp_path / "out"))["cause"] == "val_loss was nan at step 8"
    (run.path / "result.json").unlink()
    assert losses(trained(tmp_path / "out")) == losses(trained(tmp_path / "undisturbed"))
    assert run.attempts()[-1].from_step == 5


def test_a_held_run_is_left_to_its_holder(tmp_path, monkeypatch):
    monkeypatch.setitem(PATIENCE_SECONDS, "local", 0)
    run = Output(tmp_path).run(tiny_run())
    with locked(run.lock):
        train_in_process(tmp_path, tiny_run())
        assert run.is_held()
    assert not run.attempts()
    assert not run.is_held()


def test_a_signal_only_sets_a_flag():
    before, job = [signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGUSR2)], Job()
    job.catch_signals()
    assert not job.stop_requested
    signal.raise_signal(signal.SIGUSR2)
    for number, handler in zip((signal.SIGTERM, signal.SIGUSR2), before, strict=True):
        signal.signal(number, handler)
    assert job.stop_requested


def test_a_job_with_a_gpu_never_trains_on_the_cpu(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: False)
    with pytest.raises(InputError, match="built for CPUs only"):
        train_in_process(tmp_path, tiny_run(**{"exec.device": "cuda"}))


def test_weights_and_biases_continues_one_run_across_a_restart(tmp_path, monkeypatch):
    wandb = pytest.importorskip("wandb")
    for name in ("WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    planned = tiny_run(**{"exec.wandb_project": "trial"})
    interrupted(tmp_path / "out", planned, 5)
    time.sleep(1)  # wandb 0.19 names a folder by the second, and would write over the first attempt's.
    run = train_in_process(tmp_path / "out", planned)
    wandb.teardown()
    logs = list(run.path.glob("wandb/offline-run-*/run-*.wandb"))
    assert len({log.name for log in logs}) == 1
    logged = b"".join(log.read_bytes() for log in logs)
    assert all(repr(log_of(run)[step]["train_loss"]).encode() in logged for step in (1, 5, 6, 12))
    assert not any(attempt.notices for attempt in run.attempts())


def test_a_failing_tracker_does_not_stop_the_run(trained, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    run = trained(tmp_path, **{"exec.wandb_project": "trial"})
    assert result_of(run)["status"] == "done"
    assert "Weights & Biases stopped" in run.attempts()[-1].notices[0]


def test_a_new_run_refuses_other_tokens_than_its_neighbours(trained, tmp_path):
    trained(tmp_path / "out")
    (tmp_path / "text.jsonl").write_text(
        "".join(f'{{"text": "Other words, number {n}."}}\n' for n in range(300))
    )
    with pytest.raises(InputError, match=r"seed-0_\w+ began on other tokens"):
        train_in_process(
            tmp_path / "out", tiny_run(seed=1), data=DataPaths({"sotu": tmp_path / "text.jsonl"})
        )


def test_a_cluster_job_that_finds_its_run_held_is_retried(tmp_path, monkeypatch):
    monkeypatch.setitem(PATIENCE_SECONDS, "cluster", 0)
    with locked(Output(tmp_path).run(tiny_run()).lock), pytest.raises(NodeFault, match="another process"):
        train_in_process(tmp_path, tiny_run(), Job(notes=tmp_path))


@pytest.mark.parametrize(
    ("error", "is_retried"),
    [
        (RuntimeError("CUDA error: unknown error"), True),
        (RuntimeError("CUDA error: uncorrectable NVLink error detected"), True),
        (RuntimeError("[/src/gloo/transport/tcp/pair.cc:534] Connection closed by peer"), True),
        (OSError(116, "Stale file handle", "/scratch/run"), True),
        (OSError("cannot write /scratch/run: Input/output error (os error 5)"), True),
        (RuntimeError("CUDA error: device-side assert triggered"), False),
        (OSError(28, "No space left on device", "/scratch/nccl-tests/run"), False),
        (OSError("cannot write /scratch/my nccl tests/run: Disk quota exceeded"), False),
        (PermissionError(13, "Permission denied", "/scratch/gloo/stale file handle"), False),
        (RuntimeError("could not open /scratch/nccl/kernel.so"), False),
    ],
    ids=str,
)
def test_only_the_machines_faults_are_retried(error, is_retried):
    with pytest.raises(NodeFault if is_retried else type(error)), joined(Job(), "cpu"):
        raise error


def test_reuse_keeps_the_hours_that_were_spent_here(trained, tmp_path):
    begun = interrupted(tmp_path / "here", tiny_run(), 3)
    spent = begun.gpu_hours()
    assert adopt(trained(tmp_path / "there"), begun)
    assert Output(tmp_path / "here").gpu_hours() == spent > 0
    assert not list(begun.checkpoints.glob("step-*"))


def test_a_plugins_metric_that_fails_does_not_stop_the_run(trained, tmp_path, monkeypatch):
    def with_metric(*plugins):
        registry = RuleRegistry(*plugins)
        registry.metrics["broken"] = lambda layer: 1 / 0
        return registry

    monkeypatch.setattr("harness.jobs.RuleRegistry", with_metric)
    run = trained(tmp_path)
    assert result_of(run)["status"] == "done"
    [notice] = run.attempts()[-1].notices
    assert "metric failed at step 0" in notice

"""`doctor` on this machine, and the faults that it must catch. `tests/slurm/test_doctor.py` has the cluster's."""

import json
import os
import resource
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from harness import doctor
from harness.rules import RuleRegistry
from harness.training import gradients
from harness.training.ranks import Ranks
from harness.training.trainer import Trainer
from harness.training.weights import read_tensors, write_tensors
from slurm.job import Job
from tests.tiny import COMMAND, ROOT, tiny_options, tiny_run

# The references take a few sequences at a time, and training takes all 8.
WRONG_ONLY_IN_TRAINING = """
from baselines.plugin import Template, register

@register("leaky")
class Leaky(Template):
    def forward(self, oracle, x):
        return (x + oracle(x) * (1.1 if len(x) == 8 else 1),)
"""
BF16 = {"train.precision": "bf16", "exec.micro_batch_size": 3}


def wrong_values(rule, ranks=None, **settings):
    planned = tiny_run(rule, **settings)
    found = gradients.compare_with_float32(
        planned.spec, planned.execution, RuleRegistry(), ranks or Ranks(), 1
    )
    return [deviation.name for deviation in found.deviations if deviation.share_of_tolerance > 1]


@pytest.mark.parametrize(
    ("name", "factor", "settings"),
    [
        ("blocks.1.mlp.hidden.weight", 1.05, BF16),
        ("blocks.0.rule.attention.norm.weight", 1.05, BF16),
        ("blocks.0.rule.mlp.beta.raw", -1, BF16),
        ("blocks.1.attention.norm.weight", float("nan"), BF16),
        ("blocks.1.mlp.hidden.weight", 1.001, {}),
    ],
)
def test_a_corrupted_gradient_in_one_layer_is_caught(name, factor, settings, monkeypatch):
    assert wrong_values("nesterov-lie-trotter", **settings) == []

    class Corrupting(Trainer):
        def __init__(self, model, *more):
            super().__init__(model, *more)
            model.get_parameter(name).register_hook(lambda gradient: factor * gradient)

    monkeypatch.setattr(gradients, "Trainer", Corrupting)
    assert wrong_values("nesterov-lie-trotter", **settings) == [f"the gradient of {name}"]


def test_a_failed_gradient_check_fails_doctor_and_keeps_its_numbers(cli, tmp_path):
    (tmp_path / "leaky.py").write_text(WRONG_ONLY_IN_TRAINING)
    options = [*tiny_options("leaky-euler", "off"), "--plugin", tmp_path / "leaky.py", "--out", tmp_path]
    called = cli("doctor", "quick", *options, "--json", code=1)
    last = called.json["checks"][-1]
    assert (called.json["passed"], last["name"], last["status"]) == (False, "gradients", "failed")
    assert last["numbers"]["tiny leaky-euler"]["error"] > 1e-3
    assert "remedy: do not train like this" in called.err


def test_a_device_whose_plain_bf16_is_wrong_cannot_widen_the_tolerance(monkeypatch):
    def gelu(x):
        return torch.relu(x) + 1 if x.dtype == torch.bfloat16 else torch.relu(x)

    monkeypatch.setattr(torch.nn.functional, "gelu", gelu)
    with pytest.raises(ArithmeticError, match="even eager bf16"):
        wrong_values("gd-euler", **BF16)


def _on_one_of_two_ranks(rank, store):
    """Prints the number of wrong values under the right reduction, none at all, and a sum in place of the mean."""
    torch.distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)

    def reduction(reduce):
        def hook(state, bucket):
            reduce(bucket.buffer())
            future = torch.futures.Future()
            future.set_result(bucket.buffer())
            return future

        class Reducing(Trainer):
            def __init__(self, *arguments):
                super().__init__(*arguments)
                self.parallel.register_comm_hook(None, hook)

        return Reducing

    for gradients.Trainer in (Trainer, reduction(lambda _: None), reduction(torch.distributed.all_reduce)):
        print(len(wrong_values("gd-lie-trotter", Ranks(rank, 2), **BF16)))
    torch.distributed.destroy_process_group()


def test_a_wrong_reduction_over_ranks_is_caught(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    call = "from tests.harness.test_doctor import _on_one_of_two_ranks as run; run({}, {!r})"
    commands = ([sys.executable, "-c", call.format(rank, str(tmp_path / "store"))] for rank in range(2))
    ranks = [subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) for command in commands]
    assert [rank.communicate(timeout=300)[0].split() for rank in ranks] == [["0", "15", "15"]] * 2


def test_a_resumed_run_that_differs_is_measured(trained, tmp_path):
    runs = [trained(tmp_path / name) for name in ("undisturbed", "paused")]
    rehearsal = doctor.Rehearsal(*[None] * 8, *(run.path for run in runs))
    assert doctor.same_bits(Job(), rehearsal).status == "ok"

    weights, metadata = read_tensors(runs[1].weights("final"))
    write_tensors(
        runs[1].weights("final"), weights | {"norm.weight": weights["norm.weight"] + 0.25}, metadata
    )
    finding = doctor.same_bits(Job(), rehearsal)
    assert (finding.status, finding.numbers["weight_difference"]) == ("warning", pytest.approx(0.25))

    other_seed = trained(tmp_path / "other", seed=1)
    with pytest.raises(ArithmeticError, match="losses differ by up to"):
        doctor.same_bits(Job(), replace(rehearsal, paused=other_seed.path))


@pytest.fixture
def disk_check(trained, tmp_path, monkeypatch):
    """The check of the disk under `tmp_path / "cache"`, for a run of 8 sequences a step."""
    if sys.platform != "linux":
        pytest.skip("needs O_DIRECT")
    run, cache = trained(tmp_path / "out"), tmp_path / "cache"
    cache.mkdir()
    rehearsal = doctor.Rehearsal(tmp_path, cache, "", (), tmp_path, {"device": "cpu"}, 0, [], run.path, None)

    def check(step_seconds):
        monkeypatch.setattr(doctor, "_step_seconds", lambda run: step_seconds)
        return doctor.disk(Job(), rehearsal)

    return check


def token_file(cache, name, size):
    (cache / "tokens" / name).mkdir(parents=True)
    (file := cache / "tokens" / name / "train.bin").write_bytes(os.urandom(size))
    return file


def test_the_disk_is_read_past_the_page_cache_at_the_largest_token_file(disk_check, tmp_path):
    if subprocess.check_output(["stat", "-f", "-c", "%T", tmp_path], text=True).strip() == "tmpfs":
        pytest.skip("a folder in memory has no disk to read from")
    token_file(tmp_path / "cache", "small", 100)
    largest = token_file(tmp_path / "cache", "large", 1 << 22)
    largest.read_bytes()
    before = resource.getrusage(resource.RUSAGE_SELF).ru_inblock
    finding = disk_check(step_seconds=1000)
    read_bytes = 512 * (resource.getrusage(resource.RUSAGE_SELF).ru_inblock - before)
    assert (finding.status, finding.numbers["file"]) == ("ok", str(largest))
    assert read_bytes > 0.9 * doctor.DISK_READS * 4096


@pytest.mark.parametrize(("step_seconds", "status"), [(0.011, "ok"), (0.009, "warning")])
def test_a_disk_that_would_starve_the_gpus_is_named(step_seconds, status, disk_check, tmp_path, monkeypatch):
    # The clock says that the disk gives 800 reads a second, which is a batch in 0.01 s.
    clock = SimpleNamespace(perf_counter=iter([0, doctor.DISK_READS / 800]).__next__)
    monkeypatch.setattr(doctor, "time", clock)
    finding = disk_check(step_seconds)
    assert (finding.status, finding.numbers["reads_per_second"]) == (status, pytest.approx(800))
    assert ("starve the GPUs: steps would take 1.1 times" in finding.summary) == (status == "warning")
    assert "no token files yet" in finding.summary
    assert not list((tmp_path / "cache").iterdir())


def test_a_disk_that_cannot_be_timed_does_not_pass_or_fail_doctor(disk_check, tmp_path):
    (tmp_path / "cache").rmdir()
    finding = disk_check(step_seconds=1)
    assert (finding.status, "could not be timed" in finding.summary) == ("warning", True)


@pytest.mark.skipif(sys.platform != "linux", reason="needs prlimit")
def test_a_model_that_the_memory_cannot_hold_is_not_started(tmp_path):
    command = [COMMAND, "doctor", "published", "--set", "exec.device=cpu", "--out", tmp_path]
    done = subprocess.run(["prlimit", "--data=4000000000", *command], capture_output=True, text=True)
    assert done.returncode == 1
    assert "FAILED  memory: each rank needs about 18.6 GB, and 4.0 GB is there for it" in done.stdout
    assert not list(tmp_path.glob("*/runs/*/attempts.json"))


def test_gpu_check_runs_doctor_where_only_the_offline_machines_packages_are(tmp_path):
    absent = ["datasets", "submitit", "pyarrow", "wandb", "lm_eval"]
    (tmp_path / "sitecustomize.py").write_text(f"import sys\nsys.modules.update(dict.fromkeys({absent}))")
    report = tmp_path / "report.json"
    env = os.environ | {"PYTHONPATH": str(tmp_path), "HF_HUB_OFFLINE": "1"}
    make = ["make", "gpu-check", f"PYTHON={sys.executable}", f"PARTS=small --rehearse --out {report}"]
    done = subprocess.run(make, cwd=ROOT, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "tokens a second" in done.stdout

    result = json.loads(report.read_text())["parts"]["small"]["result"]
    found = {check["name"]: check for check in result["checks"]}
    assert list(found) == [check.name for check in doctor.CHECKS]
    # Whether the disk keeps up depends on what else this machine is doing.
    assert found.pop("disk")["numbers"]["reads_per_second"] > 0
    assert {check["status"] for check in found.values()} == {"ok"}
    assert list(found["gradients"]["numbers"]) == ["tiny gd-lie-trotter", "tiny nesterov-lie-trotter"]
    assert found["same bits"]["numbers"] == {"loss_difference": 0, "weight_difference": 0}
    assert result["tokens_per_second"] * found["largest model"]["numbers"]["step_seconds"] == pytest.approx(
        1024
    )
    assert 1e8 < result["peak_bytes"] < 2e9

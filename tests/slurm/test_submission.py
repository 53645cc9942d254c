"""The chain of jobs, the snapshot, and what a site may throw at a submission."""

import os
import shutil
import signal
import subprocess
import sys

import psutil
import pytest

from harness.plugins import PACKAGES
from harness.runs.output import Output
from tests.slurm.conftest import slurm
from tests.tiny import ROOT, losses, tiny_options, tiny_run, train_in_process
from tests.waiting import running, until

pytestmark = pytest.mark.slurm


def submitted_stages(out):
    return [folder.name.split("-")[1] for folder in sorted((out / "slurm").iterdir())]


def test_the_grid_equals_a_local_one_whatever_surrounds_the_submitter(trial, tmp_path):
    """Twelve runs also exceed the local cluster's largest array, and two submitters race."""
    command = ["reproduce", *tiny_options("gd-euler,nesterov-lie-trotter", "off,on"), "--seeds", "3"]
    hostile = {
        "SBATCH_PARTITION": "none",
        "SLURM_MEM_PER_NODE": "1",
        "SLURM_JOB_ID": "1",
        "SQUEUE_STATES": "F",
    }
    env = hostile | {"YURIIBENCH_CACHE": tmp_path / "cache"}
    on_slurm = [*command, "--cluster", "local-slurm", "--out", trial.out]
    with running(*on_slurm, env=env, log=tmp_path / "log") as detaching:
        trial.cli(*on_slurm, "--no-wait", env=env)
        until(lambda: any(run.finished for run in trial.output.all_runs()))
        assert len(slurm("squeue", "-h", "-t", "RUNNING").splitlines()) <= 2
        os.killpg(detaching.pid, signal.SIGINT)
        assert detaching.wait(60) == 3
    assert "Detached" in (tmp_path / "log").read_text()
    assert "attached to" in trial.cli(*on_slurm, env=env).err
    assert submitted_stages(trial.out) == ["prepare", "train", "train", "report"]
    assert {len(run.attempts()) for run in trial.output.all_runs()} == {1}
    trial.cli(*command, "--out", tmp_path / "local")
    assert list(map(losses, trial.output.all_runs())) == list(
        map(losses, Output(tmp_path / "local").all_runs())
    )


def test_a_fault_in_the_code_is_not_retried_and_blocks_no_report(trial):
    trial.pace.write_text("break")
    trial.cli(*trial.command("--only", "rule=gd-euler", "--no-wait", ranks=2))
    trial.drained()
    by_rule = {run["rule"]: run for run in trial.statuses()}
    failed = by_rule["paced-euler"]
    assert (by_rule["gd-euler"]["status"], failed["status"], failed["attempts"]) == ("done", "failed", 1)
    assert "the rule was told to break" in failed["cause"]
    assert os.path.exists(failed["log"])  # noqa: PTH110
    assert ",done," in (trial.out / "report" / "results.csv").read_text()
    trial.pace.unlink()
    assert "train: queued 1 job" in trial.cli(*trial.command("--only", "rule=gd-euler")).err


def test_failed_tokenising_is_named_as_the_cause(trial):
    (trial.folder / "text.jsonl").write_text('{"text": "fine"}\n{"text": broken}\n')
    trial.cli(*trial.command("--data", f"sotu={trial.folder / 'text.jsonl'}"), code=1)
    [status] = trial.statuses()
    assert status["status"] == "failed"
    assert "tokenising failed" in status["cause"]
    assert "text.jsonl, line 2" in status["cause"]


def test_reuse_waits_for_the_token_files_that_can_vouch_for_it(trial, tmp_path):
    train_in_process(tmp_path / "colleague", tiny_run())
    command = ["reproduce", *tiny_options("gd-lie-trotter,gd-euler", "off"), "--cluster", "local-slurm"]
    command += ["--reuse", tmp_path / "colleague", "--out", trial.out]
    assert (
        "quick: 2 runs, 1 to train\n" in trial.cli(*command, env={"YURIIBENCH_CACHE": tmp_path / "cache"}).err
    )
    reused = [run.result().gpu_hours_before_reuse is not None for run in trial.output.all_runs()]
    assert reused == [False, True]


def test_editing_the_source_does_not_change_a_queued_run_and_cannot_resume_it(trial, tmp_path):
    source = tmp_path / "source"
    for package in PACKAGES:
        shutil.copytree(ROOT / package, source / package)
    gate, env = tmp_path / "gate", {"PYTHONPATH": source}
    command = trial.command("--no-wait", setup=[f"until [ -e {gate} ]; do sleep 0.1; done"])
    trial.pace.touch()
    trial.cli(*command, env=env)
    rules = source / "baselines" / "rules.py"
    original = rules.read_text()
    rules.write_text(original.replace("return x + v, v", "return x - v, v"))
    gate.touch()
    trial.stepping()
    trial.output.submissions.cancel()
    trial.drained()
    trial.pace.unlink()
    assert "other losses" in trial.cli(*command, env=env, code=2).err
    rules.write_text(original)
    trial.cli(*command, env=env)
    trial.drained()
    planned = tiny_run("nesterov-euler", "on", **{"train.steps": 30, "teleportation.until": 0.5})
    assert losses(trial.run) == losses(train_in_process(tmp_path / "local", planned))
    assert (len(trial.run.attempts()), len(list((trial.out / "code").iterdir()))) == (2, 1)


@pytest.mark.parametrize(
    "keys", [{"nodes": 3}, {"partition": "gpu"}, {"gpus": 4}, {"memory_gb": 900}], ids=str
)
def test_what_the_cluster_cannot_give_is_refused_before_anything_is_queued(keys, trial):
    assert "SLURM cannot run a" in trial.cli(*trial.command(**keys), code=2).err
    assert not trial.out.exists()


def test_jobs_keep_the_gpus_and_cpus_that_slurm_gave_them(trial):
    trial.pace.touch()
    trial.cli(*trial.command("--no-wait", "--seeds", "2", steps=600, gpus=1, cpus=2))
    until(lambda: all(run.is_held() for run in trial.output.all_runs()))
    envs = [psutil.Process(until(run.attempts)[-1].pid).environ() for run in trial.output.all_runs()]
    assert len({(env["SLURMD_NODENAME"], env["CUDA_VISIBLE_DEVICES"]) for env in envs}) == 2
    assert {env["SLURM_CPUS_PER_TASK"] for env in envs} == {"2"}


USES_THE_INSTALLED_COPY = """
import yuriibench

def test_losses(loss_regression):
    assert yuriibench.__file__.startswith("{site}")
    assert len(yuriibench.load("{out}").runs) == 1
    loss_regression.check(only=dict(rule="gd-euler", teleport="off"), settings={{"train.steps": 2}})
"""


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_works_beside_files_named_like_its_packages(source, trial, tmp_path):
    """Installed over this environment's libraries, into a folder that comes first on the path."""
    pip, site = [sys.executable, "-m", "pip", "--quiet"], tmp_path / "site"
    what = f"git+file://{ROOT}"
    if source == "wheel":
        subprocess.run([*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, ROOT], check=True)
        what = next(tmp_path.glob("*.whl"))
    subprocess.run([*pip, "install", "--no-deps", "--target", site, what], check=True)
    (tmp_path / "slurm").mkdir()
    for name in ("baselines.py", "slurm/__init__.py"):
        (tmp_path / name).write_text("raise SystemExit('the working folder was imported')")
    one = ["reproduce", "--only", "rule=gd-lie-trotter", "--only", "teleport=off"]
    here = {"cwd": tmp_path, "env": {"PYTHONPATH": site}}
    trial.cli(*one, *(["--cluster", "local-slurm"] if source == "wheel" else []), "--out", trial.out, **here)
    checks = trial.cli("check", trial.out, "--json", **here).json["checks"]
    assert [check["verdict"] for check in checks if check["kind"] == "regression"] == ["match"] * 3
    assert list((site / "harness").rglob("__pycache__"))

    (mine := tmp_path / "mine").mkdir()
    (mine / "test_mine.py").write_text(USES_THE_INSTALLED_COPY.format(site=site, out=trial.out))
    environment = os.environ | {"PYTHONPATH": str(site)}
    for options in (["--regen-all"], []):
        subprocess.run([sys.executable, "-m", "pytest", *options], cwd=mine, env=environment, check=True)


def test_a_prepared_cache_reaches_the_report_without_a_home_or_a_network(local_slurm, cli, shared, tmp_path):
    """On real text, with evaluation, and to the same bits as on this machine."""
    cache, home = tmp_path / "cache", tmp_path / "home"
    home.mkdir(mode=0o555)
    options = ["laptop", "--only", "dataset=openwebtext", "--only", "size=small", "--only", "teleport=on"]
    options += ["--only", "rule=nesterov-lie-trotter", "--set", "train.steps=40"]
    for name in ("openwebtext", "arc_easy"):
        options += ["--data", f"{name}={shared / 'data' / name}"]
    cli("prepare", *options, "--download-only", env={"YURIIBENCH_CACHE": cache})
    offline = {"YURIIBENCH_CACHE": cache.rename(tmp_path / "copied"), "HOME": home, "HF_HUB_OFFLINE": 1}
    call = cli("reproduce", *options, "--cluster", "local-slurm", "--out", tmp_path / "slurm", env=offline)
    assert "hellaswag" in call.err.lower()
    assert not list(home.iterdir())
    assert "arc_easy_25shot_acc_norm" in (tmp_path / "slurm" / "report" / "results.csv").read_text()
    cli("reproduce", *options, "--out", tmp_path / "local", env=offline)
    [there], [here] = (Output(tmp_path / name).all_runs() for name in ("slurm", "local"))
    assert losses(there) == losses(here)


def test_a_resubmitted_run_is_evaluated_although_its_old_evaluation_still_waits(trial, shared):
    (trial.folder / "scored.toml").write_text(
        'extends = "quick"\n[downstream]\ndatasets = ["sotu"]\nlimit = 2'
    )
    arc = f"arc_easy={shared / 'data' / 'arc_easy' / 'test.jsonl'}"
    command = trial.command(
        trial.folder / "scored.toml", "--seeds", "2", "--data", arc, "--no-wait", steps=600
    )
    trial.pace.touch()
    trial.cli(*command, env={"HF_HUB_OFFLINE": 1})
    slurm("scancel", trial.stepping().job)
    until(lambda: trial.statuses()[0]["status"] == "interrupted")
    again = trial.cli(*command, env={"HF_HUB_OFFLINE": 1}).err
    assert "evaluate: queued 1 job" in again
    assert "evaluate: attached to 1 job" in again
    trial.cli("cancel", trial.out)
    until(lambda: not slurm("squeue", "-h"))
    assert not (trial.out / "report").exists()

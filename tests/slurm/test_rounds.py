"""With --no-wait, a job plans each later round, so that nobody has to repeat the command."""

import pandas as pd
import pytest

from harness.storage import write_json
from tests.slurm.conftest import slurm
from tests.tiny import tiny_options, tiny_run, train_in_process
from tests.waiting import PACED_PLUGIN

pytestmark = pytest.mark.slurm


@pytest.fixture
def one_run_a_round(trial, monkeypatch):
    """The options for a budget that no run fits by estimate. The cache is new, so it has no token files."""
    monkeypatch.setenv("YURIIBENCH_CACHE", str(trial.folder / "cache"))
    write_json(trial.folder / "cache/speeds/site.json", {"flops_per_second": 1.0, "hardware": "an abacus"})
    return ["--max-gpu-hours", "10", "--out", trial.out, "--no-wait"]


def continuations(trial):
    return [
        job for key, job in trial.output.submissions.latest().items() if key.name.startswith("next-round")
    ]


def test_reuse_a_budget_and_a_sweep_reach_the_end_from_inside_a_container(trial, one_run_a_round, cache):
    """Round 1 tokenises and trains a run. Round 2 reuses the sweep, and trains another. Round 3 trains its best."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("YURIIBENCH_CACHE", str(cache))
        trial_run = tiny_run("gd-euler", seed=1000, **{"optim.muon_lr": 0.03})
        train_in_process(trial.folder / "colleague", trial_run)
    suite, plugin = trial.folder / "suite.toml", trial.folder / "plugin.py"
    suite.write_text('extends = "quick"\n[[tune]]\nwhen = { rule = "gd-euler" }\noptim.muon_lr = [0.03]')
    plugin.write_text(PACED_PLUGIN.read_text())
    options = [*tiny_options("gd-lie-trotter,gd-euler,paced-euler", "off"), "--plugin", plugin]
    options += ["--reuse", trial.folder / "colleague", "--cluster", trial.profile(launcher=trial.container())]
    call = trial.cli("reproduce", suite, *options, *one_run_a_round)
    assert "3 more run(s) wait" in call.err
    suite.unlink()  # the later rounds must not depend on files that the user may edit
    plugin.unlink()

    trial.drained()
    assert [job.outcome().kind for job in continuations(trial)] == ["finished"] * 2
    results = pd.read_csv(trial.out / "report" / "results.csv")
    assert sorted(results[["rule", "seed", "status"]].values.tolist()) == [
        ["gd-euler", 0, "done"],
        ["gd-euler", 1000, "done"],
        ["gd-lie-trotter", 0, "done"],
        ["paced-euler", 0, "done"],
    ]
    assert [key.stage for key in trial.output.submissions.latest()].count("train") == 3


def test_neither_cancel_nor_scancel_is_followed_by_another_round(trial, one_run_a_round):
    profile = trial.profile(setup=["[[ $SLURM_JOB_NAME != train-* ]] || sleep 600"])
    options = tiny_options("gd-euler", "off")
    trial.cli("prepare", *options)
    command = ["reproduce", *options, "--seeds", "2", "--cluster", profile, *one_run_a_round]
    trial.cli(*command)
    assert "report: attached to 2 job(s)" in trial.cli(*command).err
    assert "Cancelled 3 SLURM job(s)" in trial.cli("cancel", trial.out).out
    trial.drained()
    assert [job.log for job in continuations(trial)] == [None]

    trial.cli(*command)
    [training] = (job for key, job in trial.output.submissions.latest().items() if key.stage == "train")
    slurm("scancel", training.job.id)
    trial.drained()
    assert "No more runs are queued" in continuations(trial)[0].log.read_text()
    assert [run["status"] for run in trial.statuses()] == ["pending", "pending"]


def test_a_later_round_does_not_revive_a_run_that_another_command_queued(trial, one_run_a_round):
    go = trial.folder / "go"
    profile = trial.profile(setup=[f"until [[ -e {go} ]]; do sleep 0.2; done"])
    options = [*tiny_options("gd-euler", "off"), "--cluster", profile]
    trial.cli("prepare", *tiny_options("gd-euler", "off"))
    trial.cli("reproduce", *options, "--seeds", "2", *one_run_a_round)
    trial.cli("reproduce", *options, "--only", "seed=1", "--out", trial.out, "--no-wait")
    [second] = (job for key, job in trial.output.submissions.latest().items() if "seed-1" in key.name)
    slurm("scancel", second.job.id)
    go.touch()
    trial.drained()
    assert [run["status"] for run in trial.statuses()] == ["done", "pending"]

    spent = trial.cli("reproduce", *options, "--seeds", "2", *one_run_a_round, "--max-gpu-hours", "0")
    assert "The budget is spent, so 1 run(s) are not queued" in spent.out

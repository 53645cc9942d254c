"""With --no-wait, ending jobs queue the later runs, so that nobody has to repeat the command."""

import pandas as pd
import pytest

from harness.runs.output import Output
from harness.storage import write_json
from tests.slurm.conftest import slurm
from tests.tiny import TINY, as_options, tiny_options, tiny_run, train_in_process
from tests.waiting import PACED_PLUGIN, until

pytestmark = pytest.mark.slurm


@pytest.fixture
def one_run_at_a_time(trial, monkeypatch):
    """The options for a budget that no run fits by estimate. The cache is new, so it has no token files."""
    monkeypatch.setenv("YURIIBENCH_CACHE", str(trial.folder / "cache"))
    write_json(trial.folder / "cache/speeds/site.json", {"flops_per_second": 1.0, "hardware": "an abacus"})
    return ["--max-gpu-hours", "10", "--out", trial.out, "--no-wait"]


def test_reuse_a_budget_and_a_sweep_reach_the_end_from_inside_a_container(trial, one_run_at_a_time, cache):
    """The sweep is reused once there are token files. Its best value and two other runs train one by one."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("YURIIBENCH_CACHE", str(cache))
        trial_run = tiny_run("gd-euler", seed=1000, **{"optim.muon_lr": 0.03})
        train_in_process(trial.folder / "colleague", trial_run)
    suite, plugin = trial.folder / "suite.toml", trial.folder / "plugin.py"
    suite.write_text('extends = "quick"\n[[tune]]\nwhen = { rule = "gd-euler" }\noptim.muon_lr = [0.03]')
    plugin.write_text(PACED_PLUGIN.read_text())
    options = [*tiny_options("gd-lie-trotter,gd-euler,paced-euler", "off"), "--plugin", plugin]
    options += ["--reuse", trial.folder / "colleague", "--cluster", trial.profile(launcher=trial.container())]
    call = trial.cli("reproduce", suite, *options, *one_run_at_a_time)
    assert "3 more run(s) wait" in call.err
    suite.unlink()  # The jobs must not depend on files that the user may edit.
    plugin.unlink()

    trial.drained()
    results = pd.read_csv(trial.out / "report" / "results.csv")
    assert sorted(results[["rule", "seed", "status"]].values.tolist()) == [
        ["gd-euler", 0, "done"],
        ["gd-euler", 1000, "done"],
        ["gd-lie-trotter", 0, "done"],
        ["paced-euler", 0, "done"],
    ]
    assert [key.stage for key in trial.output.submissions.latest()].count("train") == 3


def test_neither_cancel_nor_scancel_is_followed_by_another_run(trial, one_run_at_a_time):
    profile = trial.profile(setup=["[[ $SLURM_JOB_NAME != train-* ]] || sleep 600"])
    options = tiny_options("gd-euler", "off")
    trial.cli("prepare", *options)
    command = ["reproduce", *options, "--seeds", "2", "--cluster", profile, *one_run_at_a_time]
    trial.cli(*command)
    assert "report: attached to 1 job(s)" in trial.cli(*command).err
    assert "Cancelled 2 SLURM job(s)" in trial.cli("cancel", trial.out).out
    trial.drained()
    assert len(trial.output.submissions.queue().submissions) == 2

    trial.cli(*command)
    [training] = (job for key, job in trial.output.submissions.latest().items() if key.stage == "train")
    slurm("scancel", training.job.id)
    trial.drained()
    assert [key.stage for key in trial.output.submissions.latest()].count("train") == 1
    assert [run["status"] for run in trial.statuses()] == ["pending", "pending"]


def test_an_ending_job_does_not_revive_a_run_that_another_command_queued(trial, one_run_at_a_time):
    go = trial.folder / "go"
    profile = trial.profile(setup=[f"until [[ -e {go} ]]; do sleep 0.2; done"])
    options = [*tiny_options("gd-euler", "off"), "--cluster", profile]
    trial.cli("prepare", *tiny_options("gd-euler", "off"))
    trial.cli("reproduce", *options, "--seeds", "2", *one_run_at_a_time)
    trial.cli("reproduce", *options, "--only", "seed=1", "--out", trial.out, "--no-wait")
    [second] = (job for key, job in trial.output.submissions.latest().items() if "seed-1" in key.name)
    slurm("scancel", second.job.id)
    go.touch()
    trial.drained()
    assert [run["status"] for run in trial.statuses()] == ["done", "pending"]

    spent = trial.cli("reproduce", *options, "--seeds", "2", *one_run_at_a_time, "--max-gpu-hours", "0")
    assert "The budget is spent, so 1 run(s) are not queued" in spent.out


def test_a_search_over_lengths_that_share_trunks_ends_by_itself_and_equals_a_local_one(trial):
    suite = trial.folder / "suite.toml"
    suite.write_text(
        'extends = "quick"\naxes."train.steps" = [10, 20]\n'
        '[settings]\nschedule = { shape = "wsd", warmup_steps = 2 }\n'
        '[[tune]]\nsearch = "coordinate"\noptim.muon_nesterov = [true, false]'
    )
    sizes = as_options({key: value for key, value in TINY.items() if key != "train.steps"})
    command = ["reproduce", suite, "--only", "rule=gd-euler", "--only", "teleport=off", *sizes]
    trial.cli(*command, "--cluster", trial.profile(), "--out", trial.out, "--no-wait")
    trial.cli(*command, "--out", trial.folder / "local")
    trial.drained()
    trial.cli("check", trial.out, "--against", trial.folder / "local", "--tolerance", "0")
    longer = [run for run in trial.output.all_runs() if run.spec.train.steps == 20 and run.spec.seed == 1000]
    assert [run.attempts()[-1].from_step for run in longer] == [8, 8]


def test_a_longer_run_waits_for_a_trunk_whose_job_is_requeued(trial):
    suite, wsd = trial.folder / "suite.toml", 'schedule = { shape = "wsd", warmup_steps = 2 }'
    suite.write_text(f'extends = "quick"\naxes."train.steps" = [30, 60]\n[settings]\n{wsd}')
    sizes = as_options({key: value for key, value in TINY.items() if key != "train.steps"})
    command = [
        "reproduce",
        suite,
        "--plugin",
        PACED_PLUGIN,
        "--only",
        "rule=paced-euler",
        "--only",
        "teleport=off",
    ]
    trial.cli(*command, *sizes, "--only", "train.steps=60", "--out", trial.folder / "alone")
    trial.pace.touch()
    trial.cli(*command, *sizes, "--cluster", trial.profile(), "--out", trial.out, "--no-wait")
    shorter, longer = sorted(trial.output.all_runs(), key=lambda run: run.spec.train.steps)
    until(lambda: any(attempt.step for attempt in shorter.attempts()))
    slurm("scancel", "--batch", "--signal=USR2", shorter.attempts()[-1].job)
    until(lambda: shorter.attempts()[0].outcome)
    trial.pace.unlink()
    trial.drained()
    assert [attempt.from_step for attempt in longer.attempts() if not attempt.trunk_of] == [24]
    [alone] = Output(trial.folder / "alone").all_runs()
    assert longer.weights("final").read_bytes() == alone.weights("final").read_bytes()

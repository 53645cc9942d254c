"""What `plan` says that runs will cost."""

import pytest

from harness.errors import InputError
from harness.launch.machines import ClusterProfile
from harness.suites.file import load_suite
from harness.suites.grid import Grid
from tests.harness.watched import command
from tests.tiny import tiny_run


@pytest.fixture
def plan(tmp_path, monkeypatch, capsys):
    """Calls the command in this process, and returns its JSON and its notices."""
    monkeypatch.setenv("YURIIBENCH_CACHE", str(tmp_path / "cache"))

    def run(*words, profile=None, suite="published"):
        if profile is not None:
            (tmp_path / "site.toml").write_text(profile)
            words += ("--cluster", str(tmp_path / "site.toml"))
        done = command("plan", suite, "--json", "--out", tmp_path / "out", *words, code=None)
        if done.code:
            raise InputError(done.err)
        return done.json | {"notices": done.err}

    return run


def test_the_gpu_comes_from_the_option_then_the_profile_then_the_default(plan):
    plans = [plan(), plan(profile='gpu_type = "a100"'), plan("--gpu", "H100", profile='gpu_type = "a100"')]
    assert [round(one["remaining_gpu_hours"]) for one in plans] == [229, 644, 229]
    assert plans[1]["speed"].startswith("an A100 at an assumed 45%")
    assert "assumed 25%" in plan("--gpu", "l4")["speed"]  # No public figure is known for it.
    assert not any("gpu_type" in one["notices"] for one in plans)


def test_an_override_prices_its_runs_on_their_own_gpu(plan):
    runs = plan(profile='gpu_type = "a100"\n[[override]]\nwhen = { size = "medium" }\ngpu_type = "b200"')[
        "runs"
    ]
    assert {(run["size"], run["speed"].split()[1]) for run in runs} == {("small", "A100"), ("medium", "B200")}


def test_an_unknown_gpu_is_refused_as_an_option_and_noticed_in_a_profile(plan, cli):
    assert "The known ones are a10, a30" in cli("plan", "--gpu", "a1000", code=2).err
    guessed = plan(profile='gpu_type = "a100_3g.20gb"')
    assert "gpu_type 'a100_3g.20gb' is none that we know" in guessed["notices"]
    assert guessed["speed"].startswith("an H100")


def test_doctors_speed_holds_only_for_its_gpu_and_for_models_of_about_its_size(plan, tmp_path):
    def hours(gpu_type):
        return round(plan(profile=f'gpu_type = "{gpu_type}"')["remaining_gpu_hours"])

    def record(**options):
        return ClusterProfile.load(str(tmp_path / "site.toml"), **options).doctor_record

    largest = max(Grid(load_suite("published")).expand().planned_runs, key=lambda run: run.parameters)
    assert hours("h100") == 229
    record().save(largest, 0.5 * 989e12, "NVIDIA H100 PCIe", on_gpu=True)
    assert record(max_jobs=3).covers(largest)
    assert (hours("h100"), hours("a100")) == (183, 644)
    assert not record().covers(largest)  # The profile has changed.
    record().save(tiny_run(), 1e9, "NVIDIA H100 PCIe", on_gpu=True)
    assert hours("h100") == 229


def test_a_budget_covers_the_first_runs(plan):
    assert all(run["within_budget"] for run in plan("--max-gpu-hours", "500")["runs"])
    runs = plan("--max-gpu-hours", "500", "--gpu", "a100")["runs"]
    covered = [run["gpu_hours"] for run in runs if run["within_budget"]]
    assert [run["within_budget"] for run in runs] == [index < len(covered) for index in range(18)]
    assert sum(covered) <= 500 < sum(covered) + runs[len(covered)]["gpu_hours"]
    assert not any(run["within_budget"] for run in plan("--max-gpu-hours", "1")["runs"])


def test_wall_clock_and_requeues_follow_the_profile(plan):
    medium = ("--only", "size=medium", "--only", "rule=gd-euler")
    [run] = plan(*medium, profile='nodes = 2\ngpus = 2\ntime_limit = "04:00:00"')["runs"]
    assert run["wall_clock_hours"] == pytest.approx(run["gpu_hours"] / 4) == pytest.approx(6.48, abs=0.01)
    assert run["requeues"] == 1
    assert plan(*medium, profile='gpus = 4\ntime_limit = "24:00:00"')["runs"][0]["requeues"] == 0


def test_validation_and_evaluation_are_priced(plan):
    planned = plan()
    # Each 100 steps come with a forward pass over the tokens of 10, which is a third of a step's work each.
    assert planned["validation_gpu_hours"] == pytest.approx(planned["remaining_gpu_hours"] / 31)
    assert {(run["dataset"], run["evaluation_gpu_hours"] > 0) for run in planned["runs"]} == {
        ("tinystories", False),
        ("openwebtext", True),
    }
    tokens = 4 * (10_042 * (86 + 946) + 2_376 * (32 + 832))
    small = next(run for run in planned["runs"] if (run["dataset"], run["size"]) == ("openwebtext", "small"))
    forward_flops = 2 * 12 * (12 * 768**2 + 2 * 1024 * 768)
    assert small["evaluation_gpu_hours"] == pytest.approx(tokens * forward_flops / (0.5 * 67e12) / 3600)


@pytest.mark.parametrize("content", ["", '{"format": 2, "hardware": "H100"}'])
def test_a_damaged_speed_in_the_cache_counts_as_absent(plan, tmp_path, content):
    assumed = plan(profile="gpus = 1")["speed"]
    path = ClusterProfile.load(str(tmp_path / "site.toml")).doctor_record.path
    path.parent.mkdir(parents=True)
    path.write_text(content)
    found = plan(profile="gpus = 1")
    assert found["speed"] == assumed
    assert "site.json is damaged" in found["notices"]

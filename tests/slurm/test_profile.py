import re
from pathlib import Path

import pytest

from harness.cost import Cost, billed_hours, runs_covered
from harness.errors import InputError
from harness.launch.machines import BUILT_IN, STAGES, ClusterProfile
from harness.suites.file import load_suite
from harness.suites.grid import Grid
from slurm.commands import SlurmError
from slurm.profile import Resources
from slurm.script import Sbatch
from slurm.states import SubmissionLog


@pytest.mark.parametrize(
    ("written", "minutes"),
    [(20, 20), ("20", 20), ("20:30", 21), ("00:20:00", 20), ("1-12", 2160), ("2-00:30:00", 2910)],
)
def test_times_are_read_as_slurm_reads_them(written, minutes):
    assert Resources(time_limit=written).time_limit == minutes


@pytest.mark.parametrize("example", sorted(BUILT_IN.glob("*.toml")), ids=lambda path: path.stem)
def test_each_example_gives_a_plan_with_its_script(example, cli):
    layout = cli("plan", "published", "--cluster", example, "--json", env={"PATH": ""}).json["layout"]
    jobs = sum(group["jobs"] for group in layout if group["stage"] == "train")
    assert jobs == (5 if example.stem == "whole-node" else 18)
    assert all("#SBATCH --requeue" in group["script"] and "wckey" not in group["script"] for group in layout)
    assert not any("gres" in group["script"] for group in layout if group["stage"] in ("prepare", "report"))


def test_overrides_go_by_axis_and_by_stage():
    cluster, medium = ClusterProfile.load("multi-node"), {"size": "medium"}
    assert (
        cluster.resources("train", {"size": "small"}).total_ranks,
        cluster.resources("train", medium).total_ranks,
    ) == (8, 16)
    assert (
        cluster.resources("evaluate", medium).total_ranks,
        cluster.resources("evaluate", medium).gpus,
    ) == (
        1,
        1,
    )
    assert (cluster.resources("prepare").partition, cluster.resources("prepare").gpus) == (("cpu",), 0)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('partiton = "gpu"', "Did you mean partition"),
        ('time_limit = "a day"', "is not a time"),
        ("time_limit = 3", "leaves no time to work"),
        ("gpus = 4\nranks = 2", "gets one rank"),
        ("# nothing else", "is empty"),
        ("gpus = 4\nnode_gpus = 2", "cannot have 4 GPUs"),
        ("submit_limit = 1", "submit_limit = 1"),
        ("sbatch = { no-requeue = true }", "use `requeue = false`"),
        ('sbatch = { clusters = "all" }', "name the clusters"),
        ("nodes = 0", "nodes = 0"),
        ("sbatch = { export = 'ALL,HF_TOKEN=hush' }", "move the secret to `environment`"),
        ("srun = ['--container-image=docker://me:hush@host/image']", "move the secret to `environment`"),
        ("nodes = 100\ngpus = 8", "800 ranks, more than the 480 sequences"),
        ("sbatch = { time = 5 }", "use `time_limit`"),
        ('[[override]]\nwhen = { size = "medium" }\ngpu = 2', "Did you mean gpus"),
        ('[[override]]\nwhen = { size = "meduim" }\ngpus = 2', "Did you mean medium"),
        ('[[override]]\nwhen = { stage = "eval" }\ngpus = 1', "Did you mean evaluate"),
        ('[[override]]\nwhen = { stage = "report" }\ngpus = 2', "it takes one"),
        ('[[override]]\nwhen = { size = "small" }\nsbatch = "--exclusive"', "valid dictionary"),
        ('[[override]]\nwhen = { rule = "gd-eulr" }\ngpus = 2', "Did you mean gd-euler"),
        ("[[override]]\ngpus = 1", "when is missing"),
    ],
)
def test_an_impossible_profile_is_refused(text, message, tmp_path):
    (tmp_path / "cluster.toml").write_text(text)
    with pytest.raises(InputError, match=message):
        ClusterProfile.load(str(tmp_path / "cluster.toml")).check(
            Grid(load_suite("published")).expand().planned_runs
        )


@pytest.mark.parametrize("name", ["100%x", "back\\slash"])
def test_a_folder_that_slurm_cannot_log_to_is_refused(name, tmp_path):
    with pytest.raises(SlurmError, match="choose a path"):
        Sbatch(SubmissionLog(tmp_path / name), "train", Resources())


def test_without_slurm_nothing_runs_locally_instead(cli, tmp_path):
    call = cli("reproduce", "--cluster", "one-gpu", "--out", tmp_path / "out", env={"PATH": ""}, code=2)
    assert "`sbatch` is not on the PATH" in call.err
    assert not (tmp_path / "out").exists()


def test_a_submission_record_of_a_later_format_is_refused(tmp_path):
    (tmp_path / "0000-train").mkdir()
    (tmp_path / "0000-train" / "tasks.json").write_text('{"format": 2}')
    with pytest.raises(SlurmError, match="has format 2"):
        SubmissionLog(tmp_path).latest()


def requests(text, tmp_path):
    """The sbatch options and the srun line of each stage's script."""
    (tmp_path / "site.toml").write_text(text)
    cluster, found = ClusterProfile.load(str(tmp_path / "site.toml")), {}
    for stage in STAGES:
        lines = Sbatch(SubmissionLog(tmp_path), stage, cluster.resources(stage)).script().splitlines()
        found[stage] = {line.removeprefix("#SBATCH ") for line in lines if line.startswith("#SBATCH")}
        found[stage] |= {word for line in lines if "-- srun" in line for word in line.split()}
    return found


def about_gpus(options):
    return {option for option in options if re.match(r"--?(\S*gpu|gres|mem|G)", option.partition("=")[0])}


@pytest.mark.parametrize(
    ("text", "train", "evaluate", "report"),
    [
        ("gpus = 2", "--gres=gpu:2", "--gres=gpu:1", ""),
        (
            "gpus = 2\nsbatch = { gpus-per-node = 'a100:2' }",
            "--gpus-per-node=a100:2",
            "--gpus-per-node=a100:1",
            "",
        ),
        ("gpus = 2\nnodes = 2\ngpu_request = 'gpus'", "--gpus=4 --gpus-per-node=2", "--gpus=1", ""),
        ("gpus = 4\nnodes = 2\nsbatch = { gpus = 8 }", "--gpus=8 --gpus-per-node=4", "--gpus=1", ""),
        (
            "gpus = 2\ngpu_request = 'gpus-per-task'",
            "--gpus-per-task=1 --gpu-bind=none",
            "--gpus-per-task=1",
            "",
        ),
        (
            "gpus = 2\nsbatch = { gres = 'gpu:2,nvme:1' }\nsrun = ['--gpus-per-node=2']",
            "--gres=gpu:2,nvme:1 --gpus-per-node=2",
            "--gres=gpu:1,nvme:1",
            "--gres=nvme:1",
        ),
        ("gpu_request = 'none'", "", "", ""),
        ("sbatch = { gres = 'tmp:9G' }", "--gres=gpu:1,tmp:9G", "--gres=gpu:1,tmp:9G", "--gres=tmp:9G"),
        ("sbatch = { gres = 'gpu:1,tmp:9G' }", "--gres=gpu:1,tmp:9G", "--gres=gpu:1,tmp:9G", "--gres=tmp:9G"),
        (
            "gpus = 2\nmemory_gb = 8\nmemory_request = 'mem-per-gpu'",
            "--gres=gpu:2 --mem-per-gpu=4096M",
            "--gres=gpu:1 --mem-per-gpu=8192M",
            "--mem=8192M",
        ),
        (
            "memory_gb = 8\nsbatch = { mem_per_gpu = '3G' }\nsrun = ['--gpu-bind closest']",
            "--gres=gpu:1 --mem-per-gpu=3G --gpu-bind",
            "--gres=gpu:1 --mem-per-gpu=3G --gpu-bind",
            "--mem=8192M",
        ),
        (
            "gpus = 4\n[[override]]\nwhen = { stage = 'evaluate' }\ngpus = 4",
            "--gres=gpu:4",
            "--gres=gpu:4 --gres=gpu:1 --mem=0",
            "",
        ),
    ],
)
def test_each_stage_asks_for_gpus_and_memory_as_the_site_wants(text, train, evaluate, report, tmp_path):
    found = requests(text, tmp_path)
    expected = {"train": train, "evaluate": evaluate, "report": report}
    assert {stage: about_gpus(found[stage]) for stage in expected} == {
        stage: set(options.split()) for stage, options in expected.items()
    }
    assert "closest" not in found["report"]


def test_the_script_sets_what_jobs_need_but_no_secret(monkeypatch):
    for name, value in {"YURIIBENCH_ROOT": "/a b", "WANDB_API_KEY": "hush", "SLURM_CLUSTERS": "far"}.items():
        monkeypatch.setenv(name, value)
    resources = ClusterProfile.load("one-gpu").resources("prepare")
    text = Sbatch(SubmissionLog(Path("/out")), "prepare", resources).script()
    assert {"export YURIIBENCH_ROOT='/a b'", "export OMP_NUM_THREADS=16"} <= set(text.splitlines())
    assert "hush" not in text
    assert resources.cluster == "far"


def test_whole_nodes_are_billed_until_their_longest_run_ends():
    packed = Resources(gpus=1, node_gpus=4)
    costs = [Cost(hours, packed) for hours in (10, 1, 10, 10, 10, 2)]
    assert billed_hours(costs) == 4 * 10 + 4 * 2
    assert [runs_covered(budget, costs) for budget in (39, 40, 44, 48)] == [0, 4, 5, 6]
    assert billed_hours([Cost(6, Resources(gpus=3, node_gpus=4))]) == 8


def test_plan_counts_the_gpus_that_the_site_bills(cli):
    shared, whole = (
        cli("plan", "published", "--cluster", name, "--json").json for name in ("one-gpu", "whole-node")
    )
    assert shared["idle_gpu_hours"] == 0
    assert whole["idle_gpu_hours"] > 0
    assert whole["remaining_gpu_hours"] == pytest.approx(
        shared["remaining_gpu_hours"] + whole["idle_gpu_hours"]
    )


@pytest.mark.parametrize("name", ["0000-train-a/tasks.json", "../requests/a/progress.json"])
def test_a_damaged_record_is_named(name, tmp_path):
    (tmp_path / "slurm" / "0000-train-a").mkdir(parents=True)
    (tmp_path / "requests" / "a").mkdir(parents=True)
    (tmp_path / "slurm" / name).write_text('{"form')
    with pytest.raises(SlurmError, match=f"{Path(name).name} is damaged"):
        SubmissionLog(tmp_path / "slurm").latest()

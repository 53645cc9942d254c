import pytest

from harness.errors import InputError
from harness.launch.profile import BUILT_IN, ClusterProfile
from harness.suites.file import load_suite
from harness.suites.grid import Grid
from slurm.commands import SlurmError
from slurm.profile import Resources
from slurm.submissions import SubmissionLog


@pytest.mark.parametrize(
    ("written", "minutes"),
    [(20, 20), ("20", 20), ("20:30", 21), ("00:20:00", 20), ("1-12", 2160), ("2-00:30:00", 2910)],
)
def test_times_are_read_as_slurm_reads_them(written, minutes):
    assert Resources(time_limit=written).time_limit == minutes


@pytest.mark.parametrize("example", sorted(BUILT_IN.glob("*.toml")), ids=lambda path: path.stem)
def test_each_example_gives_a_plan_with_its_script(example, cli):
    layout = cli("plan", "published", "--cluster", example, "--json", env={"PATH": ""}).json["layout"]
    assert sum(group["jobs"] for group in layout if group["stage"] == "train") == 18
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
        ("nodes = 0", "nodes = 0"),
        ("nodes = 100\ngpus = 8", "800 ranks, more than the 480 sequences"),
        ("sbatch = { time = 5 }", "use `time_limit`"),
        ('[[override]]\nwhen = { size = "medium" }\ngpu = 2', "Did you mean gpus"),
        ('[[override]]\nwhen = { size = "meduim" }\ngpus = 2', "Did you mean medium"),
        ('[[override]]\nwhen = { stage = "eval" }\ngpus = 1', "Did you mean evaluate"),
        ('[[override]]\nwhen = { stage = "evaluate" }\ngpus = 2', "it takes one"),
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
        SubmissionLog(tmp_path / name).script("train", tmp_path, Resources())


def test_without_slurm_nothing_runs_locally_instead(cli, tmp_path):
    call = cli("reproduce", "--cluster", "one-gpu", "--out", tmp_path / "out", env={"PATH": ""}, code=2)
    assert "`sbatch` is not on the PATH" in call.err
    assert not (tmp_path / "out").exists()


def test_a_submission_record_of_a_later_format_is_refused(tmp_path):
    (tmp_path / "0000-train").mkdir()
    (tmp_path / "0000-train" / "tasks.json").write_text('{"format": 2}')
    with pytest.raises(SlurmError, match="has format 2"):
        SubmissionLog(tmp_path).latest()

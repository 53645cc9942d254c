"""What a job's shell makes of a profile, and what we make of SLURM's words. Nothing here needs SLURM."""

import os
import pickle
import subprocess
from unittest import mock

import pytest

from harness.launch.machines import ClusterProfile
from slurm import commands, secrets
from slurm.advice import advice
from slurm.profile import Resources
from slurm.script import Sbatch
from slurm.states import SubmissionLog, Submitted
from tests.harness.watched import command


@pytest.fixture(autouse=True)
def _own_environment():
    with mock.patch.dict(os.environ):
        yield


def load(text, folder):
    (folder / "site.toml").write_text(text)
    return ClusterProfile.load(str(folder / "site.toml"))


def after_setup(profile, folder, then, **environment):
    """Runs a training job's script up to its command, with only these variables, and then `then`."""
    script = Sbatch(SubmissionLog(folder), "train", load(profile, folder).resources("train"))
    script.folder.mkdir()
    (script.folder / "submission.sh").write_text(script.script())
    (folder / "job").write_text(
        secrets.revealed(script.script()).partition("\n# command\n")[0] + f"\n{then}\n"
    )
    return subprocess.run(["/bin/bash", "job"], cwd=folder, env=environment, capture_output=True, text=True)


@pytest.mark.parametrize("name", ["MY_DIR", "MY_OWN"], ids=["shown", "hidden"])
@pytest.mark.parametrize(
    ("written", "value"),
    [
        ("$SLURM_TMPDIR/a b", "/local/7/a b"),
        ("${UNSET:-${SLURM_TMPDIR}}", "/local/7"),
        ("$(echo made)", "made"),
        ("~/cache", "/home/me/cache"),
        (r'pa$$word \$HOME `id` "\n" $', r'pa$$word $HOME `id` "\n" $'),
    ],
)
def test_a_variable_is_expanded_by_the_job(name, written, value, tmp_path):
    profile = f"[environment]\n{name} = '{written}'"
    job = after_setup(profile, tmp_path, f"printenv {name}", SLURM_TMPDIR="/local/7", HOME="/home/me")
    assert job.stdout == f"{value}\n"


def test_the_profile_can_extend_the_submitters_path(tmp_path):
    job = after_setup('environment = { PATH = "/mine:$PATH" }', tmp_path, 'echo "$PATH"')
    assert job.stdout == f"/mine:{os.environ['PATH']}\n"


@pytest.mark.parametrize(
    ("line", "quoted"),
    [
        ("module load cuda", None),
        ("test -e nowhere && source nowhere", None),
        ("module load missing", "module load missing"),
        ("source nowhere", "source nowhere"),
        ("test FAKE-key = other", "test @JOB_HIDDEN_"),
    ],
)
def test_only_a_failed_line_ends_the_job(line, quoted, tmp_path):
    (tmp_path / "profile").write_text("terminal=$(tty)\nfalse\nmodule() { false; [[ $2 != missing ]]; }\n")
    job = after_setup(f'setup = ["set -x", "source ./profile", "{line}"]', tmp_path, "echo started")
    assert job.stdout == ("" if quoted else "started\n")
    assert not quoted or f"the set-up line failed: {quoted}" in job.stderr
    assert "FAKE" not in job.stderr


@pytest.mark.parametrize("last", ["true", "false", "exit 3"])
def test_what_the_setup_prints_reaches_the_log_without_its_secrets(last, tmp_path):
    (tmp_path / "keys").write_text("export HF_TOKEN=FAKE-sourced\necho loaded $HF_TOKEN\n")
    lines = [
        "source ./keys",
        "export OWN=FAKE-typed; echo $OWN is refused >&2",
        "env",
        "echo $DB from https://me:FAKE@host",
        last,
    ]
    job = after_setup(f"setup = {lines}\nenvironment.DB = 'FAKE-of-the-profile'", tmp_path, "echo started")
    assert all(line in job.stderr for line in ("loaded ***", "*** is refused", "*** from https://***@host"))
    assert "FAKE" not in job.stdout + job.stderr
    assert job.stdout == "started\n" * (last == "true")
    assert not list(tmp_path.glob("*/tmp.*"))


def test_a_short_password_that_the_setup_prints_is_masked_too(tmp_path):
    job = after_setup('setup = ["export PIN=FAKE1", "echo $PIN is refused"]', tmp_path, "true")
    assert job.stderr == "*** is refused\n"


def test_a_job_that_was_queued_from_a_container_still_shows_why_its_setup_failed(tmp_path, monkeypatch):
    monkeypatch.setattr("slurm.script.sys", mock.Mock(executable="/only/in/the/container/python"))
    job = after_setup('setup = ["source nowhere"]', tmp_path, "echo started")
    assert "nowhere: No such file" in job.stderr


def test_an_ended_jobs_compiler_cache_is_not_inherited(tmp_path):
    job = after_setup("gpus = 1", tmp_path, "env", TORCHINDUCTOR_CACHE_DIR="/proc/job-7")
    assert "OMP_NUM_THREADS" in job.stdout
    assert "job-7" not in job.stdout


SECRETS = """
setup = ["module load cuda", "wandb login FAKE-1", "export OWN=FAKE-2", "source ./x; git clone https://FAKE-3@host"]
launcher = "apptainer exec --env HF_TOKEN=FAKE-4 image"
environment = { DB = "FAKE-5", NCCL_DEBUG = "INFO" }
[[override]]
when = { size = "tiny" }
setup = "curl -u me:FAKE-6 host"
environment = { MY_CACHE = "s3://me:FAKE-7@host" }
"""


def test_neither_a_plan_nor_a_pickle_has_a_secret(tmp_path):
    os.environ |= {"HF_ENDPOINT": "http://me:FAKE-8@127.0.0.1:9", "WANDB_API_KEY": "FAKE-9"}
    assert b"FAKE" not in pickle.dumps(load(SECRETS, tmp_path))
    shown = command("plan", "published", "--cluster", tmp_path / "site.toml").out
    assert "FAKE" not in shown
    assert all(line in shown for line in ("module load cuda", "export NCCL_DEBUG=INFO", "wandb @JOB_HIDDEN_"))


@pytest.mark.parametrize(
    "text", ["[environment]\nHF_TOKEN = FAKE-bare", 'environment = "HF_TOKEN=FAKE-text"']
)
def test_a_refused_profile_is_quoted_without_its_secret(text, tmp_path):
    (tmp_path / "site.toml").write_text(text)
    error = command("plan", "--cluster", tmp_path / "site.toml", code=2).err
    assert "HF_TOKEN" in error
    assert "FAKE" not in error


def test_ordinary_text_is_not_redacted():
    os.environ |= {"MAX_TOKENS": "100000000", "SSH_KEY": "/home/me/key", "TOKENIZERS_PARALLELISM": "whatever"}
    text = "--set KEY=VALUE eval.tokens=100000000 --tokens 5 hf://datasets/a/b@main /home/me/key whatever"
    assert secrets.redacted(text) == text


@pytest.mark.parametrize("start", ["slurmstepd: ", "[2026-03-01T10:00:00.123] "], ids=["22.05", "25.05"])
def test_a_python_that_does_not_start_is_named(start, tmp_path):
    (tmp_path / "notes" / "0").mkdir(parents=True)
    (tmp_path / "notes" / "0" / "failure").write_text("the job's Python did not start")
    (tmp_path / "7_0_log.out").write_text(
        "env: '/opt/python': No such file or directory\n"
        "srun: error: n1: task 0: Exited with exit code 127\n"
        f"{start}error: *** STEP 7.0 ON n1 CANCELLED AT 2026-03-01T10:00:00 DUE TO TASK FAILURE ***\n"
    )
    assert Submitted(tmp_path, 0, 0, None).failure().endswith("'/opt/python': No such file or directory")


@pytest.mark.parametrize(
    ("words", "is_whole"),
    [
        ("OverSubscribe=EXCLUSIVE", True),
        ("Exclusive=NODE OverSubscribe=NO", True),
        ("Exclusive=TOPO OverSubscribe=NO", True),
        ("Exclusive=USER OverSubscribe=NO", False),
        ("Exclusive=NO OverSubscribe=NO", False),
    ],
)
def test_a_whole_node_partition_is_recognised(words, is_whole, monkeypatch):
    answers = {"scontrol": f"PartitionName=gpu Default=YES {words} State=UP", "sinfo": "gpu:h100:4(S:0-1)"}
    monkeypatch.setattr(commands, "run", lambda name, *_: answers.get(name, ""))
    monkeypatch.setattr(commands, "configuration", lambda _: {})
    assert any("node_gpus = 4" in sentence for sentence in advice(Resources())) == is_whole

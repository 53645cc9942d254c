"""What real sites do to a submission, done on the local SLURM with tasks that take no time."""

import json
import os
import signal
import time
from dataclasses import dataclass
from pathlib import Path

import pytest

from harness.launch.machines import ClusterProfile
from slurm import cluster, commands
from slurm.advice import advice
from slurm.commands import SlurmError
from slurm.profile import Resources
from slurm.states import SubmissionLog, Submitted
from tests.slurm.conftest import preempt, slurm
from tests.slurm.light_tasks import LAST, open_request
from tests.slurm.site import limit_submissions, wrap
from tests.waiting import until

pytestmark = pytest.mark.slurm


@dataclass
class Site:
    folder: Path

    def __post_init__(self):
        self.bin, self.log = self.folder / "bin", SubmissionLog(self.folder / "slurm")

    def wrap(self, name, body):
        wrap(self.bin, name, body)

    def submit(self, names, hold="", **keys):
        """One task for each letter, and a last one after them all."""
        for name in hold:
            (self.folder / f"hold-{name}").touch()
        asked = Resources(**{"gpus": 0, "cpus": 1, "poll_seconds": 2} | keys)
        small = asked.model_copy(update={"gpus": 0, "partition": (), "stall_minutes": 0})
        self.start(names, {"train": asked, "report": small})

    def start(self, names, resources, **more):
        asked = {stage: one.model_dump() for stage, one in resources.items()}
        request, self.said = {"folder": str(self.folder), "names": names, "resources": asked, **more}, []
        self.executor, self.plan = open_request(self.log, request, self.said.append)
        self.executor.start(self.plan)

    def starts(self, name):
        file = self.folder / f"starts-{name}"
        return [line.split() for line in file.read_text().splitlines()] if file.exists() else []

    def started(self, name, times=1):
        until(lambda: len(self.starts(name)) >= times, 90)
        return self.starts(name)[-1]

    def release(self, names):
        for name in names:
            (self.folder / f"hold-{name}").unlink()

    def wait(self):
        return {key.name: outcome.kind for key, outcome in self.executor.wait(self.plan).items()}

    def drained(self):
        """Waits without queueing anything, as after --no-wait. Returns what had finished before the last task."""
        until(lambda: time.sleep(0.5) or not slurm("squeue", "-h"), 120)
        last = self.folder / "done-last"
        return last.read_text().replace("last", "").replace(" ", "") if last.exists() else None


@pytest.fixture
def site(local_slurm, tmp_path, monkeypatch):
    made = Site(tmp_path)
    monkeypatch.setenv("PATH", f"{made.bin}:{os.environ['PATH']}")
    monkeypatch.setattr(cluster, "LOOK_AGAIN_SECONDS", [0, 0.1])
    commands._configuration.cache_clear()
    yield made
    made.log.cancel()
    commands._configuration.cache_clear()
    until(lambda: not slurm("squeue", "-h"))


TIME_OUT = 'echo "sbatch: error: Socket timed out on send/recv operation" >&2; exit 1'


@pytest.mark.parametrize(
    "body",
    [
        f'mkdir "$site/once" || {{ submit; exit; }}; submit >/dev/null; {TIME_OUT}',
        f'mkdir "$site/once" || {{ submit; exit; }}; {TIME_OUT}',
        'echo "2 days until maintenance"; echo 7; submit --parsable',
        'submit >/dev/null; echo "Your job is in the queue"',
        "submit --export=NONE",
    ],
    ids=["queued-but-timed-out", "timed-out", "banner", "no-id", "export-none"],
)
def test_each_task_runs_once_whatever_sbatch_answers(body, site):
    site.wrap("sbatch", body)
    site.submit("ab", setup=["export MINE=1"], launcher="sh -c 'test $MINE && exec \"$@\"' launcher")
    assert set(site.wait().values()) == {"finished"}
    assert site.drained() == "ab"
    assert [len(site.starts(name)) for name in ("a", "b", "last")] == [1, 1, 1]


SECRET_PROFILE = r"""
gpus = 0
cpus = 1
submit_limit = 2
poll_seconds = 2
launcher = "env LAUNCHER_TOKEN=FAKE-launcher"
setup = ["set -x", "if true; then", "  export OWN='FAKE & set-up'", "fi"]
environment = { WANDB_API_KEY = "FAKE-profile's" }
[[override]]
when = { stage = "report" }
environment = { OWN_TOO = "FAKE-$SLURM_JOB_NUM_NODES" }
"""


def test_secrets_reach_every_job_and_no_file(site, monkeypatch):
    """The site passes no environment on. One job is requeued, and the later ones are queued by jobs."""
    site.wrap(
        "sbatch", f"submit --export=PATH={site.bin}:/usr/bin:/bin,SLURM_CONF={os.environ['SLURM_CONF']}"
    )
    (site.folder / "site.toml").write_text(SECRET_PROFILE)
    expected = {
        "HF_ENDPOINT": "http://me:FAKE-$mirror@127.0.0.1:9",
        "WANDB_API_KEY": "FAKE-profile's",
        "LAUNCHER_TOKEN": "FAKE-launcher",
        "OWN": "FAKE & set-up",
        "OWN_TOO": None,
    }
    monkeypatch.setenv("HF_ENDPOINT", expected["HF_ENDPOINT"])
    site.log = SubmissionLog(site.folder / "out" / "slurm")
    (site.folder / "hold-a").touch()
    profile = ClusterProfile.load(str(site.folder / "site.toml"))
    site.start(
        "ab", {stage: profile.resources(stage) for stage in ("train", "report")}, variables=list(expected)
    )
    assert list(site.executor.waiting) == [LAST]
    slurm("scancel", "--batch", "--signal=USR2", site.started("a")[0])
    site.started("a", times=2)
    site.release("a")
    site.drained()

    def seen(name):
        return list(map(json.loads, (site.folder / f"variables-{name}").read_text().splitlines()))

    assert seen("a") == [expected] * 2
    assert seen("last") == [expected | {"OWN_TOO": "FAKE-1"}]
    files = [file for file in (site.folder / "out").rglob("*") if file.is_file()]
    assert [file for file in files if b"FAKE" in file.read_bytes()] == []


def test_tasks_share_out_the_gpus_of_a_site_that_does_not_count_them(site):
    site.wrap(
        "srun", '[[ $* != *--gres* ]] || { echo "srun: error: Invalid GRES" >&2; exit 1; }; exec "$real" "$@"'
    )
    site.submit("ab", gpus=2, node_gpus=4, gpu_request="none", setup=["unset CUDA_VISIBLE_DEVICES"])
    assert site.drained() == "ab"
    assert [site.starts(name)[0][2] for name in "ab"] == ["0,1", "2,3"]


def test_a_job_that_appears_after_its_retry_does_nothing(site):
    site.wrap(
        "sbatch", f'mkdir "$site/once" || {{ submit; exit; }}; echo "$script" >"$site/late"; {TIME_OUT}'
    )
    site.submit("a", hold="a")
    slurm("/usr/bin/sbatch", "--wait", site.bin / "late")
    site.started("a")
    site.release("a")
    assert site.drained() == "a"
    assert len(site.starts("a")) == 1


def test_refusals_come_in_the_sites_own_words(site):
    site.wrap(
        "srun",
        'echo "srun: error: Memory specification can not be satisfied" >&2; exit 1',
    )
    site.submit("")
    assert "Memory specification can not be satisfied" in site.executor.wait(site.plan)[LAST].cause
    site.drained()
    for words in (
        "Your allocation has expired",
        "AssocMaxSubmitJobLimit",
    ):  # The second, with nothing queued.
        site.wrap("sbatch", f'echo "{words}"; exit 1')
        with pytest.raises(SlurmError, match=words):
            site.submit("a")
    assert len(list(site.log.folder.iterdir())) == 1


@pytest.mark.parametrize("keys", [{"submit_limit": 3}, {}], ids=["known", "unknown"])
def test_jobs_queue_the_rest_under_a_submit_limit(keys, site):
    limit_submissions(site.bin, 3)
    site.submit("abcdef", hold="abc", **keys)
    states = site.log.latest()
    assert all(state.live for state in states.values())
    assert "waiting for room" in states[LAST].job.reason
    site.release("abc")
    assert site.drained() == "abcdef"
    assert {len(site.starts(name)) for name in "abcdef"} == {1}
    assert (site.bin / "calls").exists() == (not keys)


def test_a_waiting_command_queues_the_rest_where_jobs_may_not(site):
    site.wrap(
        "sbatch", '[[ $PYTEST_CURRENT_TEST ]] || { echo "No sbatch on compute nodes" >&2; exit 1; }; submit'
    )
    site.submit("abc", submit_limit=2, setup=["unset PYTEST_CURRENT_TEST"])
    assert site.drained() is None
    assert not site.log.latest()[LAST].live
    assert "No sbatch on compute nodes" in site.log.queue().stranded()
    assert set(site.wait().values()) == {"finished"}


def test_scancel_of_all_jobs_also_ends_the_tasks_that_wait(site):
    site.submit("abc", hold="b", submit_limit=2, partition="cancel")
    until(lambda: len(site.log.queue().jobs) == 1)
    slurm("scancel", site.started("b")[0])
    assert list(site.wait().values()) == ["finished", *["interrupted"] * 3]
    assert site.drained() is None
    assert [len(site.starts(name)) for name in "abc"] == [1, 1, 0]


def test_a_task_whose_cancelled_job_is_still_ending_gets_a_new_job(site):
    site.submit("a", hold="a")
    job, pid, *_ = site.started("a")
    os.kill(int(pid), signal.SIGSTOP)  # The job now lingers, as one does that saves a large checkpoint.
    slurm("scancel", job)
    assert "COMPLETING" in slurm("squeue", "-h", "-o", "%T")
    site.submit("a")
    assert site.started("a", times=2)[0] != job
    site.release("a")
    assert site.drained() == "a"


@pytest.mark.parametrize(
    "keys",
    [
        {"partition": "cancel"},
        {"partition": "grace", "requeue": False},
        {"partition": "cancel", "submit_limit": 2},
    ],
    ids=str,
)
def test_a_task_continues_unattended_where_preemption_ends_its_job(keys, site):
    site.submit("a", hold="a", **keys)
    first, *_ = site.started("a")
    preempt()
    assert site.started("a", times=2)[0] != first
    site.release("a")
    assert site.drained() == "a"


def test_a_preempted_task_is_known_by_its_log_once_slurm_has_forgotten_its_job(tmp_path):
    (tmp_path / "notes/0/attempt-a").mkdir(parents=True)
    for name in ("task-0.pkl", "notes/0/attempt-a/started"):
        (tmp_path / name).touch()
    ending = "slurmstepd: error: *** JOB 7 ON n1 CANCELLED AT 2026-01-01T00:00:00{} ***"
    logs = {"": True, ending.format(" DUE TO PREEMPTION"): True, ending.format(""): False}
    for text, killed_by_site in logs.items():
        (tmp_path / "7_0_log.out").write_text(text)
        assert Submitted(tmp_path, 0, 0, None).killed_by_site == killed_by_site


def test_new_jobs_under_max_jobs_still_run_side_by_side(site):
    site.submit("abc", hold="abc", requeue=False, max_jobs=2)
    for name in "ab":
        slurm("scancel", "--batch", "--signal=USR2", site.started(name)[0])
    site.started("c")
    site.release("c")
    for name in "ab":
        site.started(name, times=2)
    site.release("ab")
    assert site.drained() == "abc"


def test_the_next_job_continues_a_task_whose_supervisor_had_no_time_to(site):
    site.submit("a", hold="a", partition="cancel")
    job, *_ = site.started("a")
    slurm("scancel", "--batch", "--signal=STOP", job)
    site.wrap("squeue", f'[[ $SLURM_JOB_ID == {job} ]] && sleep 60; exec "$real" "$@"')
    preempt()
    site.started("a", times=2)
    site.release("a")
    assert site.drained() == "a"


def test_where_requeueing_is_forbidden_new_jobs_keep_the_count_of_retries(site):
    site.wrap("sbatch", "submit --no-requeue")
    site.submit("a", hold="a", retries=1)
    slurm("scancel", "--batch", "--signal=USR2", site.started("a")[0])
    _, pid, _, node = site.started("a", times=2)
    os.kill(int(pid), signal.SIGKILL)
    _, pid, _, next_node = site.started("a", times=3)
    os.kill(int(pid), signal.SIGKILL)
    assert site.drained() == ""
    assert next_node != node
    assert "all 1 retries are used" in site.log.latest()["train", "a"].failure()


def test_suspension_is_no_stall(site):
    site.submit("a", hold="a", stall_minutes=0.1)
    job, *_ = site.started("a")
    slurm("scontrol", "suspend", job)
    time.sleep(10)
    slurm("scontrol", "resume", job)
    until(lambda: list(site.log.folder.glob("*/notes/0/*/suspensions")))
    site.release("a")
    assert site.drained() == "a"
    assert len(site.starts("a")) == 1


def test_tasks_that_share_a_node_have_their_own_gpus_logs_failures_and_retries(site):
    (site.folder / "fail-c").touch()
    site.submit("abcde", hold="abd", gpus=1, node_gpus=2, partition="whole")
    (job, pid, gpu, _), (same_job, _, other_gpu, _) = site.started("a"), site.started("b")
    assert job == same_job
    assert {gpu, other_gpu} == {"0", "1"}
    os.kill(int(pid), signal.SIGKILL)
    site.started("a", times=2)
    site.release("a")
    until(lambda: not site.log.latest()["train", "a"].live and site.log.latest()["train", "c"].failure())
    assert site.log.latest()["train", "d"].live
    slurm("scancel", "--batch", "--signal=USR2", job)
    site.release("d")
    site.started("b", times=2)
    site.release("b")
    assert site.drained() == "abde"
    assert [len(site.starts(name)) for name in "abcde"] == [2, 2, 1, 1, 1]
    logs = {key.name: state.log.read_text() for key, state in site.log.latest().items()}
    assert all(
        {line for line in logs[name].splitlines() if "this is" in line} == {f"this is {name}"}
        for name in logs
    )
    assert site.log.idle_gpu_hours("train") > 0


def test_jobs_on_another_cluster_are_found_there_again(site):
    """The local SLURM plays `far`. The login node's own cluster has no jobs, and the first answer chooses."""
    on_far = '[[ $1 == --clusters=*far* ]] || exit 0; shift; exec "$real" "$@"'
    site.wrap("squeue", on_far)
    site.wrap("scancel", on_far)
    site.wrap("sbatch", 'echo "$1" >>"$site/asked"; options=(); echo "$(submit --hold) on cluster far"')
    site.submit("ab", cluster="near,far")
    assert (site.bin / "asked").read_text().split() == ["--clusters=near,far", "--clusters=far"]
    site.log = SubmissionLog(site.log.folder)
    site.submit("ab")
    assert all("attached" in line for line in site.said)
    assert site.log.cancel() == 3
    assert not slurm("/usr/bin/squeue", "-h")


def test_waiting_asks_only_for_our_jobs_and_not_between_polls(site):
    site.wrap("squeue", '[[ $SLURM_JOB_ID || $JOB_ASKS ]] || echo "$*" >>"$site/asked"; exec "$real" "$@"')
    site.submit("ab", poll_seconds=600, setup=["export JOB_ASKS=1"])
    outcomes = site.executor.wait(site.plan, tick=site.log.recent)
    assert {outcome.kind for outcome in outcomes.values()} == {"finished"}
    [asked] = (site.bin / "asked").read_text().splitlines()
    assert f"--user={os.getuid()}" in asked


def test_the_sites_configuration_suggests_keys(site):
    site.wrap(
        "sacctmgr", '[[ $* == *assoc* ]] && echo "50|normal" || printf "normal|20|cancel\\nlong|2|cluster\\n"'
    )
    assert advice(Resources(submit_limit=20)) == []
    found = " ".join(advice(Resources(partition=["whole", "cancel"])))
    assert all(
        words in found for words in ("submit_limit = 20", "node_gpus = 2", "on cancel ends a job for good")
    )


def test_a_qos_decides_the_preemption_mode_where_the_site_preempts_by_qos(site):
    site.wrap(
        "sacctmgr", '[[ $* == *assoc* ]] && echo "|normal" || printf "normal||cluster\\nspot||cancel\\n"'
    )
    site.wrap("scontrol", '"$real" "$@" | sed s,preempt/partition_prio,preempt/qos,')
    assert advice(Resources()) == []
    [sentence] = advice(Resources(qos="spot"))
    assert "ends a job for good" in sentence

import pytest

from harness.doctor import CHECKS

pytestmark = pytest.mark.slurm


@pytest.fixture
def doctor(trial):
    def run(*more, code, **profile):
        env = {"YURIIBENCH_CACHE": trial.folder / "cache"}
        command = ["doctor", "quick", "--cluster", trial.profile(**profile), "--out", trial.out, *more]
        return trial.cli(*command, code=code, env=env).out

    return run


def test_a_good_profile_passes_and_its_speed_reaches_plan(doctor, trial):
    shown = doctor(code=0, nodes=2)
    # Whether the disk keeps up depends on what else this machine is doing.
    for name in {"profile", "site", *(check.name for check in CHECKS)} - {"disk"}:
        assert f"ok      {name}:" in shown
    assert "scattered reads a second" in shown
    assert "2 ranks agree" in shown
    planned = trial.cli(
        "plan", "--cluster", trial.profile(), "--json", env={"YURIIBENCH_CACHE": trial.folder / "cache"}
    )
    assert "measured" in planned.json["speed"]


@pytest.mark.parametrize(
    ("profile", "check", "cause"),
    [
        ({"partition": "nowhere"}, "profile", "partition"),
        ({"python": "/no/such/python"}, "start", "/no/such/python"),
        ({"setup": ["module load cuda"]}, "start", "module load cuda"),
        ({"nodes": 2, "setup": ["export GLOO_SOCKET_IFNAME=none0"]}, "collective", "none0"),
        ({"gpus": 1, "launcher": "env CUDA_VISIBLE_DEVICES="}, "driver", "GPU"),
    ],
)
def test_a_bad_profile_gets_its_fault_named(profile, check, cause, doctor):
    wants_a_gpu = ["--set", "exec.device=cuda"] if "gpus" in profile else []
    shown = doctor(*wants_a_gpu, code=1, **profile)
    [failed] = [line for line in shown.splitlines() if line.startswith("FAILED")]
    assert failed.startswith(f"FAILED  {check}:")
    assert cause in failed
    assert check == "profile" or "remedy:" in shown

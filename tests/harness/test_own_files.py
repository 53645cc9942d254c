"""Commands overwrite, delete and signal only what is ours, and a stored score is never changed in silence."""

import json
import os
import re
import shutil
import subprocess
import sys
import zipfile

import pytest

from harness.cli import folders
from harness.runs.output import Output
from harness.runs.records import Attempt
from harness.runs.scores import Loss, ReferenceLoss, loss_file, reference_file, score_columns
from harness.storage import readable_size
from slurm.locks import locked
from tests.in_process import yuriibench
from tests.tiny import tiny_options, tiny_run, train_in_process
from tests.waiting import running, until


@pytest.fixture(scope="module")
def two_runs(tmp_path_factory):
    out = tmp_path_factory.mktemp("out")
    for rule in ("gd-lie-trotter", "gd-euler"):
        train_in_process(out, tiny_run(rule))
    return out


@pytest.fixture
def output(two_runs, tmp_path, monkeypatch):
    monkeypatch.setattr("harness.reporting.report.refresh_report", lambda output: output.report)
    return Output(shutil.copytree(two_runs, tmp_path / "out"))


def test_clean_counts_only_the_space_that_it_frees(output, tmp_path):
    first, second = output.all_runs()
    for which in ("best", "final"):
        os.link(first.weights(which), tmp_path / which)
    second.weights("best").unlink()
    os.link(second.weights("final"), second.weights("best"))
    freed = readable_size(second.weights("final").stat().st_size)
    said = yuriibench("clean", output.path, "--yes").out
    assert f"This frees {freed}." in said
    assert f"Freed {freed}." in said
    assert not list(output.path.rglob("*.safetensors"))


def test_clean_leaves_the_users_files_and_other_folders(output, tmp_path):
    first, second = output.all_runs()
    theirs = [first.checkpoints / "step-12-keep.safetensors", output.path / "compiler" / "notes.txt"]
    for file in theirs:
        file.parent.mkdir(exist_ok=True)
        file.touch()
    second.checkpoints.symlink_to(second.checkpoints.rename(tmp_path / "elsewhere"))
    assert "a link leads to them" in yuriibench("clean", output.path, "--yes").err
    assert all(file.exists() for file in [*theirs, second.weights("best")])
    assert not first.weights("best").exists()


def test_a_bundle_replaces_only_a_bundle(output, tmp_path):
    archive, other = tmp_path / "supplement.zip", tmp_path / "other.zip"
    for _ in range(2):
        yuriibench("bundle", output.path, archive)
    with zipfile.ZipFile(archive, "a") as opened:
        opened.writestr("proofs.pdf", "mine")
    other.write_text("mine")
    for file in (archive, other):
        before = file.read_bytes()
        assert "something other than a bundle" in yuriibench("bundle", output.path, file, code=2).err
        assert file.read_bytes() == before


def edit(file, _):
    file.write_text(json.dumps(json.loads(file.read_text()) | {"loss": 1.0}))


def edit_and_drop_checksum(file, _):
    score = json.loads(file.read_text())
    file.write_text(json.dumps({key: score[key] for key in score.keys() - {"checksum"}} | {"loss": 1.0}))


HARMS = {
    "edited": edit,
    "edited without its checksum": edit_and_drop_checksum,
    "deleted": lambda file, _: file.unlink(),
    "folder deleted": lambda file, _: shutil.rmtree(file.parent),
    "another run's": lambda file, other: shutil.copyfile(other, file),
}


@pytest.mark.parametrize("harm", HARMS)
def test_a_lost_or_changed_score_is_named_and_computed_again(harm, output, tmp_path):
    (tmp_path / "news.txt").write_text("Some other text, long enough for blocks. " * 3)
    evaluate = ["eval", output.path, "--task", "loss", "--data", f"news={tmp_path}/news.txt"]
    yuriibench(*evaluate)
    run, other = output.all_runs()
    expected, file = score_columns(run), loss_file(run, "news")
    HARMS[harm](file, loss_file(other, "news"))
    assert score_columns(run) == {}
    assert str(file) in yuriibench("verify", output.path, code=1).out
    assert str(file) in yuriibench("bundle", output.path, tmp_path / "b.zip", code=2).err
    yuriibench("clean", output.path, "--yes")  # It keeps the weights that the score needs.
    yuriibench(*evaluate)
    assert score_columns(run) == expected
    yuriibench("verify", output.path)


def test_the_report_names_a_lost_score(two_runs, tmp_path):
    output = Output(shutil.copytree(two_runs, tmp_path / "out"))
    file = loss_file(output.all_runs()[0], "news")
    Loss(digest="0", name="news", loss=3.0, blocks=1, tokens=16).write(file)
    file.unlink()
    yuriibench("report", output.path)
    assert "loss-on-news.json is missing" in (output.report / "report.md").read_text()


def test_a_bundle_keeps_the_proof_of_its_reference_losses(output, tmp_path):
    file = reference_file(output, "gpt2", output.all_runs()[0].spec)
    ReferenceLoss(dataset="sotu", model="gpt2", data_digest="0", val_loss=3.1, blocks=1, context=16).write(
        file
    )
    (file.parent / "bibliography.json").write_text("[]")
    yuriibench("bundle", output.path, tmp_path / "b.zip")
    shutil.unpack_archive(tmp_path / "b.zip", tmp_path / "theirs")
    yuriibench("verify", tmp_path / "theirs")
    shutil.rmtree(tmp_path / "theirs" / "references")
    assert f"{file.name} is missing" in yuriibench("verify", tmp_path / "theirs", code=1).out


# It prints secrets, and then hangs in C code, as a stuck driver does.
HANGING = """
import ctypes, os, sys
from pathlib import Path
from baselines.plugin import register
from baselines.rules import Nesterov

@register("hanging")
class Hanging(Nesterov):
    def forward(self, oracle, x, v):
        if sys.argv[0].endswith("local.py") and list(Path(os.environ["OUT"]).glob("runs/*/metrics.jsonl")):
            print("hanging at", os.environ["HF_ENDPOINT"], os.environ["HF_TOKEN"])
            while True:
                ctypes.PyDLL(None).sleep(100)
        return super().forward(oracle, x, v)
"""


def test_cancel_ends_a_hung_run_and_its_command(tmp_path, monkeypatch):
    monkeypatch.setattr(folders, "SAVE_SECONDS", 0.5)
    (tmp_path / "hanging.py").write_text(HANGING)
    out = tmp_path / "out"
    options = [*tiny_options("hanging-euler", "off"), "--plugin", tmp_path / "hanging.py", "--seeds", 2]
    env = {"OUT": out, "HF_ENDPOINT": "http://me:FAKE-mirror@127.0.0.1:9", "HF_TOKEN": "FAKE-token"}
    env["TORCHINDUCTOR_CACHE_DIR"] = "/proc/ended-job/cache"
    with running("reproduce", *options, "--out", out, "--jobs", 1, env=env, log=tmp_path / "log") as command:
        logs = lambda: "".join(log.read_text() for log in out.glob("runs/*/log.txt"))  # noqa: E731
        until(lambda: re.search("hanging at .*\n", logs()) or command.poll() is not None)
        assert "hanging at http://***@127.0.0.1:9 ***" in logs(), (tmp_path / "log").read_text()
        said = yuriibench("cancel", out)
        assert "stopped 1 local run(s)" in said.out
        assert "did not save" in said.err
        assert command.wait(60) == 3
    states = [run["status"] for run in yuriibench("status", out, "--json").json["runs"]]
    assert states == ["interrupted", "pending"]


@pytest.mark.parametrize(
    ("host", "why"), [({}, "not by a process of yours"), ({"host": "far"}, "trained on far")]
)
def test_cancel_signals_no_process_that_is_not_the_runs(host, why, output):
    run = output.all_runs()[0]
    with (
        subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as bystander,
        locked(run.lock),
    ):
        run.write_attempts([Attempt("local", "code", pid=bystander.pid, **host)])
        assert why in yuriibench("cancel", output.path, code=2).err
        bystander.communicate(b"\n")
    assert bystander.returncode == 0

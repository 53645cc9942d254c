"""The studies and bundles of earlier releases open whole, also where nothing can be written."""

import json
import os
import shutil
import stat
import tarfile

import pandas as pd
import pytest

from tests.in_process import yuriibench
from tests.releases import SAMPLES

MEASURED = ["status", "best_val_loss", "final_val_loss", "batch_digest", "arc_easy_0shot_acc"]


def unpacked(commit, folder):
    with tarfile.open(SAMPLES / f"study-{commit}.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder / "study"


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def verdicts(checks):
    return sorted((check["kind"], check["verdict"], check.get("measured", 0)) for check in checks)


@pytest.mark.parametrize(("commit", "name"), [("40c7f3f", "out"), ("f1085fa", "out"), ("f1085fa", "bundle")])
def test_a_read_only_study_gives_the_releases_results_and_verdicts(commit, name, tmp_path):
    study = unpacked(commit, tmp_path)
    if name == "bundle":
        shutil.unpack_archive(study / "bundle.zip", study / name)
    out = study / name
    shutil.rmtree(out / "code")  # The sample has only a part of its snapshot.
    for path in [out, *out.rglob("*")]:
        path.chmod(path.stat().st_mode & ~stat.S_IWUSR)
    before = contents(out)  # Root can write all the same, so this shows that nothing tried to.

    yuriibench("verify", out)
    assert {run["status"] for run in yuriibench("status", out, "--json").json["runs"]} == {"done"}
    checks = yuriibench("check", out, "--json", code=None).json["checks"]
    assert verdicts(checks) == verdicts(json.loads((study / "checks.json").read_text())["checks"])
    yuriibench("check", out, "--against", study / "results.csv", "--tolerance", 1e-12)
    yuriibench("bundle", out, tmp_path / "again.zip")
    shutil.unpack_archive(tmp_path / "again.zip", tmp_path / "again")
    yuriibench("verify", tmp_path / "again")
    yuriibench("diff", out, tmp_path / "again")
    assert contents(out) == before


@pytest.mark.parametrize("commit", ["40c7f3f", "f1085fa"])
def test_an_upgrade_retrains_nothing_and_loses_nothing_if_it_is_interrupted(commit, tmp_path, monkeypatch):
    study = unpacked(commit, tmp_path)
    monkeypatch.chdir(study)
    command, rename = ["reproduce", "study.toml", "--out", "out"], os.rename

    def interrupted(source, target):
        if str(target).endswith("suite.backup.json"):
            raise KeyboardInterrupt
        rename(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(os, "rename", interrupted)
        yuriibench(*command, code=3)
    yuriibench("check", "out", "--against", "results.csv", "--tolerance", 1e-12)

    assert "8 runs, 0 to train" in yuriibench(*command).err
    ours, theirs = (pd.read_csv(path, index_col="id") for path in ("out/report/results.csv", "results.csv"))
    pd.testing.assert_frame_equal(ours[MEASURED].sort_index(), theirs[MEASURED].sort_index())

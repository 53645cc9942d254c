"""A CPU with only AVX2 is imitated, so these tests need a process of their own."""

import platform
import subprocess
import sys

import pytest
import torch

from harness.runs.output import Output
from harness.training.gradients import _Float32Matmuls
from tests.tiny import ROOT, tiny_options, tiny_run

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="it imitates an x86 processor")
LONG = {"train.precision": "bf16", "train.steps": 100_000}


@pytest.fixture(autouse=True)
def _only_avx2(monkeypatch):
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", "AVX2")
    monkeypatch.setenv("ATEN_CPU_CAPABILITY", "avx2")


def test_a_run_that_would_crawl_is_refused_before_anything_is_written(cli, tmp_path):
    options = tiny_options("gd-lie-trotter", "off", **LONG, **{"exec.device": "cpu"})
    assert (
        "--set train.precision=float32" in cli("reproduce", *options, "--out", tmp_path / "out", code=2).err
    )
    assert not (tmp_path / "out").exists()


def test_a_job_refuses_it_too_but_trains_a_run_that_takes_seconds(tmp_path):
    code = f"""
from pathlib import Path
from tests.tiny import tiny_run, train_in_process
for settings in ({{"train.precision": "bf16"}}, {LONG}):
    train_in_process(Path({str(tmp_path)!r}), tiny_run(**settings))
"""
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, timeout=300)
    short, long = (Output(tmp_path).run(tiny_run(**keys)) for keys in ({"train.precision": "bf16"}, LONG))
    assert short.finished
    assert long.attempts()[-1].step == 0
    assert "no fast bf16 matmuls" in long.attempts()[-1].cause


def test_doctors_stand_in_for_bf16_matmuls_rounds_as_they_do():
    a, b = torch.randn(2, 64, 64, generator=torch.Generator().manual_seed(0))
    with torch.autocast("cpu", torch.bfloat16):
        expected = a @ b
        with _Float32Matmuls():
            found = a @ b
    torch.testing.assert_close(found, expected)

"""The benchmark's workings on a toy shape. Its figures are never asserted."""

import json

import pytest
import torch

from harness import bench
from harness.cli.bench import _rows
from harness.cli.bench import bench as command


def test_a_saved_benchmark_sets_plans_hours(cli, tmp_path, monkeypatch, capsys):
    toy = {"model": {"layers": 1, "heads": 2, "width": 8, "context": 8}, "data": {"tokenizer": "bytes"}}
    for shape in list(bench.SHAPES):
        monkeypatch.setitem(bench.SHAPES, shape, toy | {"train": {"batch_size": 2, "precision": "float32"}})
    monkeypatch.setattr(bench, "best_matmul_flops", lambda device: 1e11)
    command(["steps"], repeats=1, as_json=True)
    saved = json.loads(capsys.readouterr().out)
    times = saved["steps"][0]["median_seconds"]
    assert saved["steps"][0]["speed_over_adamw_peer"] == times["transformers+AdamW"] / times["gd-lie-trotter"]
    rows = dict(_rows("", saved))
    assert rows["product rate"] == "100,000,000,000"
    assert rows["steps (narrow vocabulary): fastest peer"] == saved["steps"][1]["fastest_peer"]

    (tmp_path / "speed.json").write_text(json.dumps(saved | {"flops_per_second": 0.5 * 989e12}))
    assumed, measured = (
        cli("plan", "published", "--json", *more).json for more in ([], ["--speed", tmp_path / "speed.json"])
    )
    assert "assumed 40% utilisation" in assumed["speed"]
    assert measured["remaining_gpu_hours"] == pytest.approx(assumed["remaining_gpu_hours"] * 0.4 / 0.5)


def test_a_ratio_is_taken_within_each_round(monkeypatch):
    monkeypatch.setattr(bench, "seconds", lambda call: call())
    ours, peer = iter([99, 1, 10, 4]), iter([1, 2, 20, 3])
    rounds = bench.Rounds({"ours": ours.__next__, "peer": peer.__next__}, rounds=3, warm_up=1)
    assert rounds.medians == {"ours": 4, "peer": 3}
    assert rounds.ratio("peer", over="ours") == 2


def test_the_muon_peer_gives_muon_the_blocks_matrices():
    from transformers import GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(GPT2Config(n_layer=2, n_head=1, n_embd=4))
    muon, adamw = bench._peer_optimisers(model, muon=True)
    assert isinstance(muon, torch.optim.Muon)
    assert len(muon.param_groups[0]["params"]) == 8
    assert len(adamw.param_groups[0]["params"]) == len(list(model.parameters())) - 8

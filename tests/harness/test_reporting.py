"""Writing a report from run folders."""

import shutil
from pathlib import Path
from statistics import fmean

import pandas as pd
import pytest

import paper_tables
from harness.cli.results import report
from harness.reporting.report import judged, refresh_report
from harness.reporting.results import collect, runs_in
from harness.runs.output import Output
from slurm.locks import is_locked
from tests.harness.watched import command, listed, log
from tests.tiny import interrupted, tiny_run


@pytest.mark.parametrize("destination", [None, "out/report"])
def test_report_holds_the_lock_of_the_folders_own_report(destination, trained, tmp_path, monkeypatch):
    lock = "out/report.lock"
    trained(tmp_path / "out")
    held = []
    monkeypatch.setattr(
        paper_tables, "write_report", lambda *_, **__: held.append(is_locked(tmp_path / lock))
    )
    report([tmp_path / "out"], None, None, None, destination and tmp_path / destination)
    assert held == [True]
    assert not is_locked(tmp_path / lock)


@pytest.fixture(scope="module")
def reported(trained, tmp_path_factory):
    """A folder with a finished run, a paused one and their report."""
    out = tmp_path_factory.mktemp("reported")
    trained(out)
    interrupted(out, tiny_run("gd-euler"), 6)
    refresh_report(Output(out))
    return out


@pytest.fixture
def out(reported, tmp_path):
    return shutil.copytree(reported, tmp_path / "out")


def test_an_unfinished_run_has_a_curve_and_no_loss(reported):
    curves, results = (pd.read_csv(reported / "report" / name) for name in ("curves.csv", "results.csv"))
    assert dict(curves.groupby("rule")["step"].max()) == {"gd-lie-trotter": 12, "gd-euler": 6}
    assert list(results.dropna(subset="final_val_loss")["rule"]) == ["gd-lie-trotter"]


def halve(file):
    file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])


@pytest.mark.parametrize(
    ("name", "damage", "is_written"),
    [
        ("report/report.html", Path.touch, False),
        ("report/report.html", halve, True),
        ("report/results.csv", Path.unlink, True),
        ("report/.inputs.json", lambda file: file.write_bytes(b""), True),
        (
            "runs/*gd-euler*/metrics.jsonl",
            lambda file: file.write_text(file.read_text() + '{"step": 7}\n'),
            True,
        ),
    ],
)
def test_a_report_is_written_again_only_if_damaged_or_outdated(name, damage, is_written, out, monkeypatch):
    written = []
    monkeypatch.setattr(paper_tables, "write_report", lambda *_, **__: written.append(True))
    damage(next(out.glob(name)))
    refresh_report(Output(out))
    assert bool(written) == is_written


@pytest.mark.parametrize("damage", [halve, Path.unlink])
@pytest.mark.parametrize("rule", ["gd-lie-trotter", "gd-euler"])
def test_a_damaged_log_is_named_and_gives_no_curve(rule, damage, out):
    [file] = out.glob(f"runs/*{rule}*/metrics.jsonl")
    damage(file)
    results, _ = judged(runs_in(Output(out)), for_figures=True)
    assert not any(rule in run_id for run_id in results.curves["id"])
    assert str(file.relative_to(out)) in command("check", out, code=3).out
    assert str(file.relative_to(out)) in command("check", out, "--json", code=3).err


def test_a_curve_is_thinned_as_it_is_read_and_keeps_a_plugins_numbers(tmp_path):
    [run] = listed(tmp_path, ["gd-euler"])
    log(run, dict.fromkeys(range(100, 3001, 100), 4.0))
    run.metrics.write_text(
        run.metrics.read_text().replace('"seconds": 200}', '"logged": {"entropy": [1.5, null]}}')
    )
    results = collect(runs_in(Output(tmp_path)), for_figures=True)
    assert list(results.curves["step"]) == list(range(0, 3001, 10))
    assert results.curves["train_loss"][1] == pytest.approx(fmean(1 / step for step in range(1, 11)))
    logged = results.logged.fillna(-1).drop(columns="id").to_numpy().tolist()
    assert logged == [[200, "entropy", 0, 1.5], [200, "entropy", 1, -1]]


def test_check_reads_the_train_losses_that_a_verdict_needs(tmp_path):
    for dataset in ("tinystories", "openwebtext"):
        [run] = listed(tmp_path, ["gd-euler"], only=[f"dataset={dataset}", "size=small"])
        log(run, {600: 4.0})
    rows = collect(runs_in(Output(tmp_path))).curves.groupby("id").size()
    assert list(rows) == [2, 301]


def test_a_baseline_that_is_cut_off_never_passes_in_silence(out, tmp_path):
    Output(out).add([tiny_run(seed=1)])
    header, *rows = (out / "report" / "results.csv").read_text().splitlines(keepends=True)
    [row] = (row for row in rows if ",done," in row)
    words = ["check", out, "--against", tmp_path / "losses.csv"]
    for length in range(1, len(row), 149):
        (tmp_path / "losses.csv").write_text(header + row + row.replace(",0,", ",7,")[:length])
        assert "losses.csv" in command(*words, code=2).err
    (tmp_path / "losses.csv").write_text(header + row)
    assert "2 of 3 runs had no earlier result, and were NOT CHECKED." in command(*words, code=3).out


def test_a_refused_report_leaves_nothing_in_the_users_folder(out, tmp_path, monkeypatch):
    monkeypatch.setattr("paper_tables.report.figures.Figures.of_group", lambda *_: [])
    (paper := tmp_path / "paper").mkdir()
    (paper / "methods.tex").write_text("mine")
    assert "methods.tex" in command("report", out, "--out", paper, code=2).err
    assert [path.name for path in paper.iterdir()] == ["methods.tex"]


@pytest.mark.parametrize("choice", ["model.activation=gelu", "optim.muon_lr=2e-2", "control=none"])
def test_every_command_chooses_by_the_same_words(reported, choice):
    """A table leaves out a setting such as the activation at its default."""
    only, table = ("--only", choice, "--only", "rule=gd-lie-trotter"), reported / "report" / "results.csv"
    for source in (reported, table):
        assert "All 3 losses match" in command("check", source, "--against", table, *only).out
        assert "1 of 2 runs are shown" in command("check", source, *only, code=3).out
    assert len(command("diff", reported, reported, *only, "--json").json["runs"]) == 1
    assert len(command("plan", reported, *only, "--json").json["runs"]) == 1
    assert "Choose from: gelu" in command("check", table, "--only", "model.activation=x", code=2).err

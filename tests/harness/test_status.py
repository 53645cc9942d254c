"""Watching runs: the latest losses, gaps to the baseline, and early warnings."""

import sys
from dataclasses import replace

import pytest

from harness.cli import status as status_command
from harness.reporting.watching import LossMonitor
from harness.runs.metrics import GrowingLog, LatestLosses
from harness.runs.output import Output
from paper_tables.arms import NO_LABELS, ArmKey, Labels
from paper_tables.paper import cited_reference
from slurm.locks import locked
from slurm.states import SubmissionLog
from tests.harness.watched import command, listed, log
from tests.tiny import DONE, store_result, tiny_run

BASELINE, NESTEROV = "gd-lie-trotter", "nesterov-lie-trotter"
CITED = cited_reference(ArmKey("openwebtext", "small", NO_LABELS, BASELINE, "off", NO_LABELS)).curve


def cited(until, plus=0.0):
    return {step: loss + plus for step, loss in CITED.items() if step <= until}


def status(out, *options):
    return {run["rule"]: run for run in command("status", out, "--json", *options).json["runs"]}


def test_the_latest_losses_skip_a_line_that_is_being_written(tmp_path):
    [run] = listed(tmp_path, [BASELINE])
    assert GrowingLog(run.metrics).latest() == LatestLosses()
    log(run, {100: 5.0}, until=2000)  # The last validation lies far before the file's end.
    with run.metrics.open("a") as file:
        file.write('{"step": 2001, "train_loss": 7.0, "val_loss": 6')
    assert GrowingLog(run.metrics).latest() == LatestLosses(2000, 1 / 2000, 5.0, 100)
    assert GrowingLog(run.metrics).curve() == {0: 11.0, 100: 5.0}


def test_a_curve_follows_a_log_that_grows_and_is_cut_back(tmp_path):
    [run] = listed(tmp_path, [BASELINE])
    followed = GrowingLog(run.metrics)
    for curve in ({10: 5.0}, {10: 5.0, 20: 4.0}, {10: 5.0}, {10: 5.0, 20: 4.5}, {10: 5.5, 20: 4.5, 30: 4.0}):
        log(run, curve)
        assert followed.curve() == {0: 11.0, **curve}


@pytest.mark.parametrize(
    ("ours", "gap", "step"),
    [
        ({100: 8.5}, -0.5, 100),
        ({100: 8.5, 200: 7.25}, 0.25, 200),
        ({100: 8.5, 200: 7.25, 300: 1.0}, 0.25, 200),
        ({100: 8.5, 150: 1.0}, -0.5, 100),
        ({100: 8.5, 200: None}, -0.5, 100),
    ],
)
def test_the_gap_is_taken_at_the_latest_step_that_both_have(ours, gap, step, tmp_path):
    baseline, nesterov = listed(tmp_path, [BASELINE, NESTEROV])
    log(baseline, {100: 9.0, 200: 7.0}, until=250)
    log(nesterov, ours)
    runs = status(tmp_path)
    assert (runs[NESTEROV]["gap"], runs[NESTEROV]["gap_step"]) == (gap, step)
    assert [runs[BASELINE][key] for key in ("train_loss", "val_loss", "gap")] == [1 / 250, 7.0, 0.0]
    assert status(tmp_path, "--baseline", NESTEROV)[BASELINE]["gap"] == -gap


def test_a_gap_is_to_the_baseline_of_the_same_seed(tmp_path):
    for run in listed(tmp_path, [BASELINE, NESTEROV], seeds=3):
        if run.spec.rule == NESTEROV or run.spec.seed < 2:
            log(run, {100: 5.0 + run.spec.seed + (run.spec.rule == NESTEROV) * 0.5})
    runs = command("status", tmp_path, "--json").json["runs"]
    assert [run["gap"] for run in runs if run["rule"] == NESTEROV] == [0.5, 0.5, None]
    assert "+0.5000" in command("status", tmp_path).out
    assert "Choose among" in command("status", tmp_path, "--baseline", "nestrov", code=2).err


def test_a_damaged_log_is_named_and_hides_no_other_run(tmp_path):
    baseline, nesterov = listed(tmp_path, [BASELINE, NESTEROV])
    log(baseline, {100: 9.0})
    log(nesterov, {100: 8.0})
    nesterov.metrics.write_bytes(nesterov.metrics.read_bytes().replace(b'"step": 100', b"\0" * 11))
    runs = status(tmp_path)
    assert runs[BASELINE]["val_loss"] == 9.0
    assert f"{nesterov.metrics} is damaged" in runs[NESTEROV]["warning"]
    nesterov.metrics.write_bytes(nesterov.metrics.read_bytes()[:1000])
    halved = status(tmp_path)[NESTEROV]
    assert (halved["val_loss"], halved["gap"]) == (None, None)
    assert f"{nesterov.metrics} has lost lines" in halved["warning"]


def test_a_run_that_strays_from_the_cited_curve_gets_a_warning_that_fails_nothing(tmp_path):
    baseline, nesterov = listed(tmp_path, [BASELINE, NESTEROV])
    log(nesterov, cited(2000, plus=0.3))
    log(baseline, cited(2000, plus=0.1))
    assert [run["warning"] for run in status(tmp_path).values()] == [None, None]

    log(baseline, cited(2000) | {1000: CITED[1000] + 0.3})  # By step 2,000 it has caught up.
    warning = "at step 1,000 is 0.300 nats above the curve cited from gaijingchu"
    assert warning in status(tmp_path)[BASELINE]["warning"]
    assert warning in command("status", tmp_path).out
    checked = command("check", tmp_path, "--json", code=3)
    assert warning in checked.err
    assert {check["verdict"] for check in checked.json["checks"]} == {"missing"}


def test_a_run_outside_the_protocol_is_not_compared_with_the_cited_curve(tmp_path):
    [run] = listed(tmp_path, [BASELINE], settings=["train.steps=5000"])
    log(run, cited(2000, plus=1.0))
    assert status(tmp_path)[BASELINE]["reference_gap"] is None


def test_against_compares_with_the_users_own_curves_instead(tmp_path):
    for run in listed(tmp_path / "earlier", [BASELINE, NESTEROV]):
        log(run, cited(3000, plus=1.0))
    changed = {"seeds": 2, "settings": ["optim.muon_lr=0.002"]}
    for run in listed(tmp_path / "now", [NESTEROV, "gd-euler"], **changed):
        log(run, cited(1000, plus=1.1))
    words = ["status", tmp_path / "now", "--against", tmp_path / "earlier"]
    runs = {(run["rule"], run["seed"]): run for run in command(*words, "--json").json["runs"]}
    assert "0.100 nats above that of seed 0" in runs[NESTEROV, 0]["warning"]
    # Another seed gets the wider band.
    assert (runs[NESTEROV, 1]["reference_gap"], runs[NESTEROV, 1]["warning"]) == (pytest.approx(0.1), None)
    assert runs["gd-euler", 0]["reference_gap"] is None
    assert "2 run(s) could not be compared" in command(*words).out


def test_against_passes_over_a_curve_that_is_too_short_and_survives_a_damaged_one(tmp_path):
    short, long = listed(tmp_path / "earlier", [BASELINE], seeds=2)
    log(short, cited(100))
    log(long, cited(1000))
    [run] = listed(tmp_path / "now", [BASELINE])
    log(run, cited(1000, plus=1.4))
    words = ["status", tmp_path / "now", "--against", tmp_path / "earlier", "--json"]
    assert "1.400 nats above that of seed 1" in command(*words).json["runs"][0]["warning"]
    long.metrics.write_text(long.metrics.read_text().replace('"val_loss": ', '"val_loss": x', 2))
    [found] = command(*words).json["runs"]
    assert (found["gap"], "metrics.jsonl" in found["warning"]) == (0, True)


@pytest.fixture
def no_rest(monkeypatch):
    for name in ("REFRESH_SECONDS", "REST_FACTOR"):
        monkeypatch.setattr(status_command, name, 0)


def test_watch_follows_a_run_until_it_ends_and_rarely_asks_slurm(tmp_path, monkeypatch, no_rest):
    [run] = listed(tmp_path, [BASELINE])
    curve, asked = {100: 9.0}, []
    log(run, curve)

    def train_on(_):
        curve[max(curve) + 100] = min(curve.values()) - 1
        log(run, curve)
        if len(curve) == 8:
            store_result(run, {"status": "diverged", "step": 800, "cause": "the loss was nan"})

    monkeypatch.setattr(status_command.time, "sleep", train_on)
    ask_squeue = SubmissionLog.ask
    monkeypatch.setattr(SubmissionLog, "ask", lambda *given: asked.append(ask_squeue(*given)))
    first, last = command("status", tmp_path, "--watch").out.split("1 diverged.")
    assert "9.0000" in first
    assert "2.0000  baseline" in last
    assert "█▇▆▅▄▃▂▁" in last
    assert len(asked) == 1


def test_on_a_terminal_the_display_redraws_one_screen_and_passes_on_no_control_character(
    tmp_path, monkeypatch, capsys, no_rest
):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "200")
    output, planned = Output(tmp_path), replace(tiny_run(), variant="[red]one\x1b]0;title\x07")
    output.add([planned])
    with status_command.LiveDisplay(LossMonitor(output), sys.stdout) as display:
        for curve in ({1: 9.0}, {1: 9.0, 2: 2.0}):
            log(output.run(planned), curve)
            display.update()
    first, rest = capsys.readouterr().out.split("9.0000", 1)
    assert "[red]one" in first
    assert "\x1b[1A" in rest.partition("2.0000")[0]  # The cursor goes back up over the first screen.
    assert "2.0000" in rest
    assert "\x1b]" not in first + rest


def test_watch_waits_for_the_runs_that_follow_a_sweep_and_ends_quietly_at_ctrl_c(
    tmp_path, monkeypatch, no_rest
):
    output = Output(tmp_path)
    sweep = replace(tiny_run(), is_trial=True, swept_values=Labels.of({"optim.muon_lr": 0.02}))
    output.add([sweep])
    store_result(output.run(sweep), DONE)

    def plan_next_round_then_press_ctrl_c(_):
        if len(output.planned_runs()) > 1:
            raise KeyboardInterrupt
        output.add([tiny_run(seed=1)])

    monkeypatch.setattr(status_command.time, "sleep", plan_next_round_then_press_ctrl_c)
    assert "1 done, 1 pending" in command("status", tmp_path, "--watch").out


@pytest.mark.parametrize("is_terminal", [False, True])
def test_a_waiting_reproduce_shows_losses_and_warnings(is_terminal, tmp_path, monkeypatch, capsys):
    baseline, nesterov = listed(tmp_path, [BASELINE, NESTEROV])
    log(baseline, cited(1000, plus=0.3))
    log(nesterov, {1000: 4.0})
    monkeypatch.setattr(status_command, "FIRST_PLAIN_SECONDS", 0)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "200")
    output = Output(tmp_path)
    display = status_command.LiveDisplay(LossMonitor(output), sys.stderr, output.planned_runs)
    with locked(baseline.lock), locked(nesterov.lock), display:
        display.update()
    shown = " ".join(capsys.readouterr().err.split())
    assert "running 1000/30000 0.0010 4.0000 −0.938" in shown
    assert "0.300 nats above" in shown
    assert "minus that of the baseline" in shown

"""Token budgets, matched compute, coordinate search and shared trunks."""

import math

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from baselines.optimisers import rate_factor
from harness.errors import InputError
from harness.runs.output import Output
from harness.spec import RunSpec
from harness.suites.file import load_suite
from harness.suites.grid import Grid
from harness.suites.selection import Selection
from harness.suites.tuning import CoordinateSearch
from tests.in_process import yuriibench
from tests.tiny import StopsAfter, losses

TINY = """
extends = "quick"
axes = { rule = ["gd-lie-trotter", "nesterov-lie-trotter"], teleport = "off" AXES }
[settings]
model = { heads = 2, width = 16, context = 16 }
train = { steps = 10, batch_size = 8 }
eval = { every = 3, tokens = 256 }
"""
WSD = 'schedule = { shape = "wsd", warmup_steps = 2 }\n'
LENGTHS = ', "train.steps" = [10, 20, 40]'
BASELINE = ("--only", "rule=gd-lie-trotter")
CONTROL = '[[control]]\nname = "longer"\nwhen = { rule = "gd-lie-trotter" }\n'
CLAIM = '[[claim]]\nname = "c"\nbetter = "longer"\nthan = "gd-lie-trotter"\n'


@pytest.fixture
def suite(tmp_path):
    def write(text="", axes=""):
        (tmp_path / "study.toml").write_text(TINY.replace(" AXES", axes) + text)
        return tmp_path / "study.toml"

    return write


def grid(path, *only, settings=()):
    return Grid(load_suite(str(path)), Selection.parse(only, settings))


def test_a_token_budget_gives_every_arm_the_baselines_steps(suite):
    path = suite("[[override]]\ntrain.tokens_per_parameter = 2\n" + CONTROL + "model.width = 32\n")
    runs = grid(path).expand().planned_runs
    assert len({run.parameters for run in runs}) == 3
    assert {run.spec.train.steps for run in runs} == {round(2 * min(run.parameters for run in runs) / 128)}
    assert {run.spec.train.steps for run in grid(path, settings=["train.steps=7"]).expand().planned_runs} == {
        7
    }
    with pytest.raises(InputError, match="keep one"):
        grid(path, settings=["train.steps=7", "train.tokens_per_parameter=1"]).expand()


def test_a_budget_that_one_arm_alone_was_given_rules_out_a_verdict(suite, tmp_path):
    claim = CLAIM.replace("longer", "nesterov-lie-trotter")
    path, out = (
        suite("[[override]]\ntrain.tokens_per_parameter = 0.05\n" + claim),
        ("--out", tmp_path / "out"),
    )
    yuriibench("reproduce", path, *out)
    assert "declare" not in yuriibench("check", out[1], code=3).out
    yuriibench("reproduce", path, *out, *BASELINE, "--set", "train.tokens_per_parameter=0.1")
    assert "differ in train.tokens_per_parameter" in yuriibench("check", out[1], code=3).out


def test_a_control_with_another_arms_compute_pairs_with_shorter_runs_and_is_judged(suite, tmp_path):
    path = suite(CONTROL + 'match_compute = { of = "verlet" }\n' + CLAIM)
    [verlet] = grid(path, "rule=verlet").expand().planned_runs
    yuriibench("reproduce", path, *BASELINE, "--seeds", 3, "--out", tmp_path / "out")
    table = pd.read_csv(tmp_path / "out/report/results.csv").query("control == 'longer'")
    assert table["steps"].min() > 10
    assert table["flops"].tolist() == pytest.approx(3 * [verlet.flops], abs=table["flops_per_step"].max() / 2)
    for source in (tmp_path / "out", tmp_path / "out/report/results.csv"):
        checks = yuriibench("check", source, "--json").json["checks"]
        assert {check["verdict"] for check in checks if check["kind"] in ("claim", "pairing")} == {
            "holds",
            "match",
        }


@pytest.mark.parametrize("setting", ["train.batch_size = 4", "model.context = 8", "eval.tokens = 64"])
def test_arms_that_could_not_be_compared_are_refused_before_anything_trains(suite, setting, tmp_path):
    refusal = yuriibench("reproduce", suite(CONTROL + setting), "--out", tmp_path / "out", code=2).err
    assert f"their {setting.split()[0]} is" in refusal
    assert not (tmp_path / "out").exists()


def searched(loss, lists, start=None, is_valid=lambda _: True):
    return CoordinateSearch(lists, start, is_valid)(lambda point: loss(**point))


RATES = [0.005, 0.01, 0.02, 0.04, 0.08]


@given(x=st.floats(-6, -2), y=st.floats(-6, -2), tilt=st.floats(-0.5, 0.5))
def test_a_search_stops_where_it_has_tried_every_neighbour_and_none_is_better(x, y, tilt):
    def loss(a, b):
        return (math.log(a) - x) ** 2 + (math.log(b) - y) ** 2 + tilt * (math.log(a) - x) * (math.log(b) - y)

    found = searched(loss, {"a": RATES, "b": RATES})
    assert found.trials[0] == {"a": 0.02, "b": 0.02}
    for key, factor in ((key, factor) for key in "ab" for factor in (0.5, 2)):
        neighbour = found.best | {key: pytest.approx(factor * found.best[key], rel=0.01)}
        assert loss(**found.trials[found.trials.index(neighbour)]) >= loss(**found.best)


def test_a_search_goes_past_an_end_up_to_its_limit_and_never_to_a_value_that_is_not_allowed():
    assert searched(lambda a: -a, {"a": RATES}).best == {"a": 1.28}
    assert searched(lambda a: -a, {"a": RATES}, is_valid=lambda point: point["a"] < 0.5).best == {"a": 0.32}
    assert searched(lambda a: a, {"a": [16, 4, 8]}).best == {"a": 1}
    assert searched(lambda a: len(a), {"a": ["x", "long", "longer"]}).best == {"a": "x"}


def test_a_search_leaves_a_region_where_everything_diverges():
    assert searched(lambda a: math.inf if a > 0.003 else -a, {"a": RATES}).best == {"a": 0.0025}
    assert searched(lambda a: math.inf, {"a": RATES}).best is None


SEARCH = f'[[tune]]\nsearch = "coordinate"\noptim.muon_lr = {RATES}\n'
SIZES = '[[override]]\nwhen = { size = "big" }\nmodel.width = 32\n'


def test_a_larger_size_starts_from_the_smaller_ones_best(suite):
    sizes, known = grid(suite(SIZES + SEARCH, ', size = ["big", "tiny"]'), "rule=gd-lie-trotter"), {}

    def loss_of(run):
        return known.get(run.id)

    while trials := [run for run in sizes.expand(loss_of).planned_runs if run.id not in known]:
        assert len({run.spec.size for run in trials if run.is_trial}) <= 1
        known.update({run.id: abs(math.log(run.spec.optim.muon_lr / 0.16)) for run in trials})
    runs = sizes.expand(loss_of).planned_runs
    assert sorted(run.spec.optim.muon_lr for run in runs if run.is_trial and run.spec.size == "big") == [
        0.08,
        0.16,
        0.32,
    ]
    assert [run.spec.optim.muon_lr for run in runs if not run.is_trial] == [0.16, 0.16]


def test_arms_that_searched_alike_are_equally_tuned_and_a_repeat_trains_nothing(suite, tmp_path):
    path = suite(CONTROL + "optim.clip = 1e-9\n" + SEARCH.replace("muon_lr", "adamw_lr"))
    command = ["reproduce", path, *BASELINE, "--out", tmp_path / "out"]
    assert "unequal tuning" not in yuriibench(*command).out
    trials = (
        pd.read_csv(tmp_path / "out/report/results.csv")
        .query("tuning")
        .groupby("control", dropna=False)
        .size()
    )
    assert trials.nunique() == 2
    assert set(Output(tmp_path / "out").listing().looks.values()) == {1}
    assert "0 to train" in yuriibench(*command).err


@given(
    steps=st.integers(3, 300), warmup=st.integers(0, 2), decay=st.floats(0.001, 1), more=st.integers(1, 999)
)
def test_a_trunk_has_every_step_that_longer_runs_take_at_the_same_rate(steps, warmup, decay, more):
    schedule = {"shape": "wsd", "warmup_steps": warmup, "decay": decay}
    spec = RunSpec(dataset="d", size="s", rule="r", schedule=schedule, train={"steps": steps})
    longer = spec.model_validate(spec.model_dump() | {"train": {"steps": steps + more}})
    for step in range(1, 1 + min(spec.trunk_steps, longer.trunk_steps)):
        assert rate_factor(spec.schedule, step, steps) == rate_factor(spec.schedule, step, steps + more)
    assert rate_factor(spec.schedule, spec.trunk_steps + 1, steps) < 1


def test_a_search_that_has_ended_stays_so_when_a_smaller_size_is_trained_later(suite):
    path, known = suite(SIZES + SEARCH, ', size = ["big", "tiny"]'), {}
    for size in ("big", "tiny", "big"):
        sizes, trained = grid(path, "rule=gd-lie-trotter", f"size={size}"), len(known)
        best = {"big": 0.01, "tiny": 0.16}[size]
        while runs := [r for r in sizes.expand(lambda r: known.get(r.id)).planned_runs if r.id not in known]:
            known.update({run.id: abs(math.log(run.spec.optim.muon_lr / best)) for run in runs})
    assert len(known) == trained


def test_a_search_from_the_smaller_sizes_best_keeps_every_trial_that_it_made(suite):
    sizes, known = grid(suite(SIZES + SEARCH, ', size = ["big", "tiny"]'), "rule=gd-lie-trotter"), {}
    best = {"tiny": 0.16, "big": 0.01}  # On its way down, the larger size passes the middle of the list.
    while runs := [
        run for run in sizes.expand(lambda r: known.get(r.id)).planned_runs if run.id not in known
    ]:
        known.update({run.id: abs(math.log(run.spec.optim.muon_lr / best[run.spec.size])) for run in runs})
    assert {run.id for run in sizes.expand(lambda run: known.get(run.id)).planned_runs} == known.keys()


@pytest.mark.parametrize(
    ("tuned", "words"),
    [
        ("train.batch_size = [4, 8]", "tunes train.batch_size"),
        ("schedule.warmup_steps = [1, 2, 3, 4, 6, 16]", "16 of warm-up"),
    ],
)
def test_a_search_that_could_not_end_in_a_comparison_is_refused_before_anything_trains(suite, tuned, words):
    with pytest.raises(InputError, match=words):
        grid(suite(f'[[tune]]\nsearch = "coordinate"\n{tuned}')).expand()


def by_steps(out):
    return {run.spec.train.steps: run for run in Output(out).all_runs()}


def starts(out):
    return {steps: run.attempts()[-1].from_step for steps, run in by_steps(out).items()}


def assert_same(run, alone):
    assert run.path.name == alone.path.name
    assert losses(run) == losses(alone)
    assert run.result().model_dump(exclude={"seconds"}) == alone.result().model_dump(exclude={"seconds"})
    for which in ("best", "final"):
        assert run.weights(which).read_bytes() == alone.weights(which).read_bytes()


@pytest.mark.parametrize(("teleport", "expected"), [("off", [0, 8, 16]), ("on", [0, 4, 9])])
def test_runs_that_share_a_trunk_equal_those_trained_alone(suite, tmp_path, teleport, expected):
    path = suite(WSD + "teleportation = { events = 1, until = 0.5 }\n", LENGTHS)
    options = [path, "--only", "rule=nesterov-lie-trotter", "--only", f"teleport={teleport}"]
    planned = yuriibench("plan", *options, "--json").json["runs"]
    assert [run["from_step"] for run in planned] == expected
    assert planned[2]["remaining_gpu_hours"] == pytest.approx(
        planned[2]["gpu_hours"] * (1 - expected[2] / 40)
    )
    yuriibench("reproduce", *options, "--out", tmp_path / "shared")
    assert starts(tmp_path / "shared") == dict(zip((10, 20, 40), expected, strict=True))
    yuriibench("reproduce", *options, "--only", "train.steps=40", "--out", tmp_path / "alone")
    assert_same(by_steps(tmp_path / "shared")[40], by_steps(tmp_path / "alone")[40])
    assert "bit for bit" in yuriibench("verify", tmp_path / "shared", "--replay", 40).out
    table = pd.read_csv(tmp_path / "shared/report/results.csv")
    assert (table["attempts"].max(), sorted(table["tokens"])) == (1, [1280, 2560, 5120])


def test_a_later_longer_run_starts_from_a_stored_trunk_even_if_it_is_interrupted(suite, tmp_path):
    command, out = ["reproduce", suite(WSD), *BASELINE], tmp_path / "out"
    yuriibench(*command, "--out", out)
    longer = [*command, "--set", "train.steps=30"]
    assert yuriibench("plan", *longer[1:], "--out", out, "--json").json["runs"][0]["from_step"] == 8
    yuriibench(*longer, "--out", out, job=StopsAfter(steps=3), code=3)
    yuriibench(*longer, "--out", out)
    yuriibench(*longer, "--out", tmp_path / "alone")
    assert [attempt.from_step for attempt in by_steps(out)[30].attempts()] == [0, 8, 11]
    assert_same(by_steps(out)[30], by_steps(tmp_path / "alone")[30])
    assert "a longer run trains up to 24 steps again" in yuriibench("clean", out, "--yes").out
    assert not list(out.glob("runs/*/checkpoints/*"))


def test_a_run_that_asks_for_other_execution_options_does_not_take_the_trunk(suite, tmp_path):
    command, out = ["reproduce", suite(WSD), *BASELINE], tmp_path / "out"
    yuriibench(*command, "--out", out)
    yuriibench(*command, "--set", "train.steps=30", "--set", "exec.micro_batch_size=2", "--out", out)
    assert starts(out)[30] == 0


def test_plan_counts_on_the_trunks_that_reuse_brings_in(suite, tmp_path):
    options = [suite(WSD, ', "train.steps" = [10, 20]'), *BASELINE]
    yuriibench("reproduce", *options, "--only", "train.steps=10", "--out", tmp_path / "old")
    options += ["--reuse", tmp_path / "old", "--out", tmp_path / "new"]
    assert yuriibench("plan", *options, "--json").json["runs"][1]["from_step"] == 8
    yuriibench("reproduce", *options)
    assert starts(tmp_path / "new")[20] == 8


@pytest.mark.parametrize("fault", ["trunk", "log", "code"])
def test_a_trunk_that_is_damaged_or_of_other_code_is_trained_again(suite, tmp_path, fault):
    command, out = ["reproduce", suite(WSD), *BASELINE], tmp_path / "out"
    yuriibench(*command, "--out", out)
    run = by_steps(out)[10]
    if fault == "code":
        run.probe().model_copy(update={"code": ["other"], "training": {"gd-lie-trotter": [0.0]}}).write(
            run.probe_file
        )
    else:
        file = run.metrics if fault == "log" else next(run.checkpoints.glob("trunk-*"))
        file.write_bytes(file.read_bytes().replace(b"5", b"6"))
    yuriibench(*command, "--set", "train.steps=30", "--out", out)
    assert starts(out)[30] == 0


def test_only_a_fixed_warm_up_under_wsd_keeps_a_trunk_and_plan_counts_its_space(suite, tmp_path):
    def disk(schedule):
        return yuriibench("plan", suite(schedule, LENGTHS), "--json").json["storage"][-1]["peak_bytes"]

    assert disk(WSD) > 1.5 * disk(WSD.replace("wsd", "cosine"))
    yuriibench("reproduce", suite('schedule.shape = "wsd"', LENGTHS), *BASELINE, "--out", tmp_path / "out")
    assert set(starts(tmp_path / "out").values()) == {0}
    assert not list(tmp_path.glob("out/runs/*/checkpoints/trunk-*"))


def test_the_ladder_spans_thirty_times_the_compute_within_one_epoch():
    expansion = Grid(load_suite("ladder")).expand()
    runs = [run for run in expansion.awaited if run.spec.rule == "nesterov-lie-trotter"]
    assert max(run.flops for run in runs) > 30 * min(run.flops for run in runs)
    assert max(run.spec.tokens for run in expansion.awaited) < 11e6

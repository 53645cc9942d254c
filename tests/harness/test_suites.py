import math
from collections import Counter

import pytest

from harness.errors import InputError
from harness.reporting.watching import departures
from harness.spec import RunSpec
from harness.suites.file import built_in_suites, load_suite
from harness.suites.grid import TUNING_SEED, Grid
from harness.suites.planned import PlannedRun
from harness.suites.selection import Selection
from paper_tables.paper import protocol
from tests.tiny import tiny_run


def planned_runs(suite, *only, settings=(), seeds=None):
    return Grid(load_suite(str(suite)), Selection.parse(only, settings, seeds)).expand().planned_runs


@pytest.fixture
def suite_file(tmp_path):
    def write(text):
        (tmp_path / "study.toml").write_text(text)
        return tmp_path / "study.toml"

    return write


def test_plan_lists_the_papers_runs_with_their_counts(cli, tmp_path):
    paper, published = (
        cli("plan", name, "--json", cwd=tmp_path).json["runs"] for name in ("paper", "published")
    )
    assert (len(paper), len(published)) == (48, 18)
    assert {run["id"] for run in published} < {run["id"] for run in paper}
    assert {(run["dataset"], run["tokens"]) for run in paper} == {
        ("tinystories", 4_915_200_000),
        ("openwebtext", 14_745_600_000),
    }
    counts = {(run["size"], run["rule"]): run["non_positional_parameters"] for run in paper}
    assert counts["small", "gd-euler"] == 123_587_328
    assert counts["medium", "gd-lie-trotter"] == 353_551_360
    assert counts["small", "nesterov-lie-trotter"] == 123_587_328 + 38_633_472 + 24 * (768 + 3)
    assert [(run["dataset"], run["rule"]) for run in published[:2]] == [
        ("tinystories", "gd-lie-trotter"),
        ("tinystories", "nesterov-lie-trotter"),
    ]
    assert not list(tmp_path.iterdir())


def test_the_protocol_is_the_papers():
    specs = [planned.spec for planned in planned_runs("published", "rule=gd-euler")]
    assert [(s.schedule.warmup_length(s.train.steps), s.optim.muon_lr, s.optim.adamw_lr) for s in specs] == [
        (1000, 0.02, 6e-4),
        (3000, 0.004, 6e-4),
        (3000, 0.006, 6e-4),
    ]


@pytest.mark.parametrize("name", built_in_suites())
def test_each_built_in_suite_has_its_size(name):
    expected = {"quick": 12, "laptop": 48, "paper": 48, "published": 18, "appendix": 33, "appendix-small": 33}
    expected |= {"teleport": 220, "teleport-small": 220, "controls": 124, "controls-small": 96}
    expected |= {"rivals": 160, "ladder": 104, "ladder-small": 104}
    assert len(Grid(load_suite(name)).expand(lambda planned: 1.0).planned_runs) == expected[name]


@pytest.mark.parametrize("name", ["controls", "controls-small"])
def test_the_widened_baseline_has_about_nesterovs_parameters(name):
    by_arm = {(planned.spec.rule, str(planned.control)): planned.parameters for planned in planned_runs(name)}
    assert by_arm["gd-lie-trotter", "widened"] == pytest.approx(by_arm["nesterov-lie-trotter", ""], rel=0.03)


@pytest.mark.parametrize(
    ("name", "widened", "layers"), [("controls", (80, 4), 7), ("controls-small", (896, 14), 17)]
)
def test_the_controls_tune_nesterov_and_three_baselines_equally(name, widened, layers):
    trials = [planned for planned in planned_runs(name) if planned.is_trial]
    budgets = Counter((planned.spec.rule, str(planned.control)) for planned in trials)
    assert (len(budgets), len(set(budgets.values()))) == (4, 1)
    assert ("nesterov-lie-trotter", "tuned") in budgets
    models = {str(planned.control): planned.spec.model for planned in trials}
    assert (models["tuned-widened"].width, models["tuned-widened"].heads) == widened
    assert models["tuned-deepened"].layers == layers


def test_ids_never_change_between_releases():
    assert (
        planned_runs("published")[1].id
        == "tinystories_small_nesterov-lie-trotter_teleport-off_seed-0_2f6ee10bb9"
    )


def test_the_selector_majority_brings_the_public_codes_settings_and_a_changed_one_is_stored():
    public = tiny_run(teleport="on", **{"teleportation.selector": "majority"}).spec
    found = public.teleportation
    assert (found.pairs, found.total_radius, found.state, found.shared) == ("qk", None, "keep", "auto")
    changes = {"selector": "majority", "pairs": "qk+vo", "burst": 1, "total_radius": "none"}
    changed = tiny_run(teleport="on", **{f"teleportation.{key}": v for key, v in changes.items()}).spec
    assert RunSpec.model_validate(changed.stored()).id == changed.id != public.id
    assert "pairs" not in tiny_run(teleport="on").spec.stored()["teleportation"]


def test_an_id_follows_what_changes_the_result_and_nothing_else():
    plain = tiny_run().id
    assert tiny_run(**{"exec.micro_batch_size": 1, "teleportation.radius": 3, "optim.clip": 1}).id == plain
    assert tiny_run(**{"optim.muon_lr": 0.03}).id != plain
    assert tiny_run(**{"train.precision": "bf16"}).id != plain
    assert tiny_run(teleport="on", **{"teleportation.radius": 3}).id != tiny_run(teleport="on").id
    assert tiny_run(seed=1).spec.arm_digest == tiny_run().spec.arm_digest


@pytest.mark.parametrize(
    ("setting", "deviations", "assumptions"),
    [
        ("exec.micro_batch_size=4", [], []),
        ("train.steps=5000", ["train.steps=5000"], []),
        ("optim.matrix_decay=0.1", [], ["optim.matrix_decay=0.1"]),
        ("rule.beta=0.9", [], ["rule.beta=0.9"]),
        ("rule.beta=0", ["rule.beta=0.0"], []),
        ("rule.v0=zero", ["rule.v0=zero"], []),
        ("data.documents=10", ["data.documents=10"], []),
        ("data.validation=held-out", [], ["data.validation=held-out"]),
    ],
)
def test_only_a_changed_assumption_keeps_a_run_comparable(setting, deviations, assumptions):
    spec = planned_runs("published", "rule=polyak-euler", settings=[setting])[0].spec
    assert (departures(spec).deviations, departures(spec).changed_assumptions) == (deviations, assumptions)
    assert "not the full data set" in departures(spec, complete_data=False).deviations


def test_a_suite_extends_another_and_sweeps_any_setting(suite_file):
    study = suite_file("""
        extends = "laptop"
        [axes]
        dataset = "tinystories"
        size = "small"
        rule = ["gd-euler", "polyak-euler"]
        teleport = "off"
        optim.muon_lr = [0.01, 0.02]
        "rule.beta" = [0.5, 0.9]
        [settings]
        schedule.shape = "wsd"
        model.width = 24
    """)
    found = planned_runs(study)
    assert sorted(
        (planned.spec.rule, str(planned.control))
        for planned in found
        if str(planned.variant) == "optim.muon_lr=0.01"
    ) == [
        ("gd-euler", ""),
        ("polyak-euler", "rule.beta=0.5"),
        ("polyak-euler", "rule.beta=0.9"),
    ]
    assert {
        (planned.spec.schedule.shape, planned.spec.model.width, planned.spec.model.layers)
        for planned in found
    } == {("wsd", 24, 2)}
    assert len(planned_runs(study, "optim.muon_lr=2e-2", seeds=2)) == len(found) == 6


def test_a_tuned_arm_waits_for_its_sweep_and_then_takes_the_best_on_other_seeds():
    grid = Grid(
        load_suite("teleport"),
        Selection.parse(["variant=sgd-rotary", "teleport=off", "control=none"], seeds=3),
    )
    first = grid.expand()
    assert [(planned.spec.seed, planned.is_trial) for planned in first.planned_runs] == [
        (TUNING_SEED, True)
    ] * 3
    assert len(first.awaited) == 3
    second = grid.expand(lambda planned: {0.1: 4.0, 0.2: 3.0, 0.4: math.inf}[planned.spec.optim.sgd_lr])
    assert [(c.spec.seed, c.spec.optim.sgd_lr) for c in second.planned_runs if not c.is_trial] == [
        (0, 0.2),
        (1, 0.2),
        (2, 0.2),
    ]
    assert not second.awaited


def test_a_sweep_that_a_later_one_hides_is_named(suite_file, capsys):
    tables = "[[tune]]\noptim.muon_lr = [0.01, 0.02]\n[[tune]]\noptim.adamw_lr = [0.01, 0.02]"
    found = planned_runs(suite_file(f'extends = "quick"\n{tables}'))
    assert {str(planned.swept_values) for planned in found} == {"optim.adamw_lr=0.01", "optim.adamw_lr=0.02"}
    assert "only the last applies" in capsys.readouterr().err


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_suite_as_windows_saves_it_gives_the_same_runs(encoding, tmp_path):
    text = 'description = "Café"\nextends = "quick"\n'
    (tmp_path / "study.toml").write_text(text, encoding, newline="\r\n")
    assert load_suite(str(tmp_path / "study.toml")).description == "Café"
    assert planned_runs(tmp_path / "study.toml") == planned_runs("quick")


def test_twins_whose_times_are_compared_are_trained_side_by_side():
    final = [
        planned
        for planned in Grid(load_suite("teleport")).expand(lambda planned: 1.0).planned_runs
        if planned.swept_values and not planned.is_trial and not planned.control
    ]
    assert [(str(planned.variant), planned.spec.teleport, planned.spec.seed) for planned in final[:4]] == [
        (variant, teleport, 0) for variant in ("adamw", "muon") for teleport in ("off", "on")
    ]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["lapotp"], "unknown suite 'lapotp'. Did you mean laptop?"),
        (["--only", "rule=nesterov-lie-troter"], "Did you mean nesterov-lie-trotter"),
        (["--only", "rules=gd-euler"], "Did you mean rule?"),
        (["--only", "teleport=yes"], "Choose from: off, on."),
        (["--only", "rule"], "--only takes AXIS=A,B"),
        (["--set", "train.stpes=5"], "Did you mean train.steps"),
        (["--set", "muon_lr=0.1"], "Did you mean optim.muon_lr?"),
        (["--set", "train.steps=0"], "train.steps = 0: input should be greater than 0"),
        (["--set", "train.steps=true"], "train.steps"),
        (["--set", "optim.muon_lr=nan"], "finite"),
        (["--set", "model.heads=5"], "width 64 is not a multiple of heads 5"),
        (["--set", "data.tokenizer=gtp2"], "use gpt2, bytes, or gpt2-N"),
        (["--set", "seed=3"], "--only seed=3"),
        (
            ["--set", "model.positions=rotary", "--set", "teleportation.group=general"],
            "no `general` symmetry",
        ),
        (
            ["--only", "rule=gd-euler", "--set", "rule.mu=0.9"],
            "none of the selected rules has the setting rule.mu",
        ),
        (["--set", "teleportation.pairs=qk+mlp"], "GELU lacks ReLU's scaling symmetry"),
        (["--data", "tinystorys=."], "Did you mean tinystories?"),
        (["--data", "sotu=nowhere"], "nowhere, does not exist"),
        (["--cluster", "local-slrum"], "Did you mean local-slurm?"),
        (["--no-wait"], "goes with --cluster"),
        (["paper"], "GPU-hours"),
    ],
)
def test_bad_input_exits_2_before_any_work(words, message, cli, tmp_path):
    env = {"YURIIBENCH_CACHE": tmp_path, "CUDA_VISIBLE_DEVICES": ""}
    failed = cli("reproduce", *words, code=2, cwd=tmp_path, env=env)
    assert message in failed.err
    assert len(failed.err.splitlines()) == 1
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('extend = "quick"', "Did you mean extends"),
        ('extends = "study.toml"', "extends itself"),
        ("[axes", "not valid TOML"),
        ("format = 99", "upgrade yuriibench"),
        ('[axes]\nrule = "gd-euler"', "needs dataset under"),
        ('extends = "quick"\n[axes]\nrule = []', "one or more"),
        ('extends = "quick"\n[axes]\nrule = "polyak_euler"', "Did you mean polyak-euler"),
        ('extends = "paper"\n[axes]\nsize = "meduim"', "Did you mean medium"),
        ('extends = "quick"\n[settings]\nmodel.widht = 8', "Did you mean model.width"),
        ('extends = "paper"\n[[override]]\nwhen = { size = "smal" }', "Did you mean small"),
        ('extends = "quick"\n[[exclude]]\nseed = "0"', "with or without quotes"),
        ('extends = "quick"\n[[exclude]]\nseed = "0, 1"', "unknown seed"),
        ('extends = "quick"\nplugins = "mine.py"', "mine.py does not exist"),
        ('extends = "quick"\n[[control]]\nrule.v0 = "zero"', "needs a name"),
    ],
)
def test_a_faulty_suite_file_is_explained(text, message, suite_file):
    with pytest.raises(InputError, match=message):
        planned_runs(suite_file(text))


def test_a_control_keeps_its_key_in_the_stored_list_whatever_its_name(tmp_path):
    path = tmp_path / "suite.toml"
    path.write_text('extends = "quick"\n[[control]]\nname = "lr=0.1, no clip"\noptim.muon_lr = 0.1\n')
    for planned in Grid(load_suite(str(path))).expand().planned_runs:
        assert PlannedRun.from_stored(planned.stored(), "").row_key == planned.row_key
        assert planned.axes()["control"] in ("", "lr=0.1, no clip")


def test_the_readers_protocol_is_the_one_that_the_paper_suite_trains():
    for planned in planned_runs("paper"):
        spec = planned.spec
        trained = spec.settings() | {"tokens": spec.tokens}
        trained["warmup_steps"] = spec.schedule.warmup_length(spec.train.steps)
        assert {"train.steps", "optim.muon_lr"} <= (stated := protocol(spec.dataset, spec.size)).keys()
        assert stated.items() <= trained.items()

"""What a suite offers a study of one's own: claims, report settings, matched sizes, and a folder as a suite."""

from dataclasses import replace

import pytest

from harness.errors import InputError
from harness.runs.as_suite import StoredGrid, require_plugins
from harness.runs.output import Output
from harness.spec import RunSpec
from harness.suites.file import Suite, load_suite
from harness.suites.grid import Grid
from harness.suites.selection import Selection
from paper_tables.arms import ReportSettings, UserClaim
from tests.tiny import ROOT, tiny_run

PAIR = """
    extends = "quick"
    [axes]
    rule = ["gd-lie-trotter", "nesterov-lie-trotter"]
    teleport = "off"
"""
CLAIM = '[[claim]]\nname = "c"\nbetter = "nesterov-lie-trotter"\nthan = "gd-lie-trotter"\n'
CONTROL = '[[control]]\nname = "big"\nwhen = { rule = "gd-lie-trotter" }\n'
MATCH = CONTROL + 'match_parameters = { of = "nesterov-lie-trotter" }\n'


@pytest.fixture
def grid(tmp_path):
    def of(text, *only, start=PAIR, **options):
        (tmp_path / "study.toml").write_text(start + text)
        return Grid(load_suite(str(tmp_path / "study.toml")), Selection.parse(only, **options))

    return of


def test_claims_and_report_settings_are_inherited_and_the_later_ones_win(grid, tmp_path):
    (tmp_path / "base.toml").write_text(
        PAIR + CLAIM + CLAIM.replace('"c"', '"d"') + "[report]\ntitles = false\n"
        'names = { gd-lie-trotter = "GPT", nesterov-lie-trotter = "Old" }'
    )
    report = '[report]\nnames.nesterov-lie-trotter = "New"\ncolours.gd-lie-trotter = "Teal"'
    suite = grid(CLAIM + "by = 0.01\n" + report, "rule=gd-lie-trotter", start='extends = "base.toml"\n').suite
    arms = {"better": "nesterov-lie-trotter", "than": "gd-lie-trotter"}
    assert suite.claims == (UserClaim(name="c", by=0.01, **arms), UserClaim(name="d", **arms))
    names = {"gd-lie-trotter": "GPT", "nesterov-lie-trotter": "New"}
    assert suite.report == ReportSettings(names=names, colours={"gd-lie-trotter": "teal"}, titles=False)
    assert [path.name for path in suite.files] == ["quick.toml", "base.toml", "study.toml"]


@pytest.mark.parametrize(("by", "values"), [("width", range(8, 200, 8)), ("layers", range(1, 30))])
def test_match_parameters_finds_the_nearest_size_even_if_its_target_is_not_selected(by, values, grid):
    settings = ["data.tokenizer=gpt2-4096", "model.positions=rotary"]

    def only_run(text, *only, extra=()):
        [planned] = grid(text, *only, settings=[*settings, *extra]).expand().planned_runs
        return planned

    target = only_run("", "rule=nesterov-lie-trotter").parameters
    tried = [only_run("", "rule=gd-lie-trotter", extra=[f"model.{by}={value}"]) for value in values]
    nearest = min(tried, key=lambda planned: abs(planned.parameters - target))
    text = MATCH.replace('{ of = "nesterov-lie-trotter"', f'{{ by = "{by}", of = "nesterov-lie-trotter"')
    assert nearest not in (tried[0], tried[-1])
    assert only_run(text, "rule=gd-lie-trotter", "control=big").id == nearest.id


def test_an_override_can_set_an_inherited_matched_width_by_hand(grid):
    override = '[[override]]\nwhen = { control = "widened" }\nmodel.width = 96'
    runs = grid(override, "control=widened", start='extends = "controls"\n').expand().planned_runs
    assert {planned.spec.model.width for planned in runs} == {96}


@pytest.mark.parametrize("arm", ["deep", "nesterov-lie-trotter:deep"])
def test_match_parameters_can_name_a_control(arm, grid):
    deep = '[[control]]\nname = "deep"\nwhen = { rule = "nesterov-lie-trotter" }\nmodel.layers = 9\n'
    text = deep + CONTROL + f'match_parameters = {{ of = "{arm}", by = "layers" }}'
    assert grid(text, "control=big").expand().planned_runs[0].spec.model.layers == 9


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLAIM.replace("nesterov-lie", "nestrov-lie"), r"\[\[claim\]\] 'c'.*nestrov-lie-trotter"),
        (CLAIM.replace("nesterov", "gd"), "two different arms"),
        (CLAIM.replace("than", "then"), "than"),
        (CLAIM + "by = -0.1", "greater than or equal to 0"),
        (CLAIM + CLAIM, "two claims are named 'c'"),
        (CLAIM.replace("[[claim]]", "[claim]"), "double brackets"),
        ('[[control]]\nname = "both"\n' + CLAIM.replace("gd-lie-trotter", "both"), "gd-lie-trotter:both"),
        ('[report]\norder = ["wider"]', r"\[report\].*wider"),
        ('[report]\ncolours.gd-lie-trotter = "#12345"', "is no colour"),
        ('[report]\ncolors.gd-lie-trotter = "red"', "Did you mean report.colours"),
        (MATCH.replace("nesterov", "nestrov"), "Did you mean nesterov-lie-trotter"),
        (MATCH.replace('"nesterov-lie-trotter"', '"big"'), "no match_parameters or match_compute of its own"),
        (MATCH.replace("{ of", '{ by = "depth", of'), "'width' or 'layers'"),
        (CONTROL + 'match_parameters = "nesterov-lie-trotter"', "must be a table"),
        (MATCH + "model.width = 32", "cannot also set it"),
        (MATCH + "[[tune]]\nmodel.width = [32, 64]", "cannot sweep its model.width"),
        (MATCH + "model.heads = 0", "model.heads = 0"),
    ],
)
def test_a_faulty_study_is_refused(text, message, grid):
    with pytest.raises(InputError, match=message):
        grid(text).expand()


def values(count):
    return str([(number + 1) / 10_000 for number in range(count)])


THREE_AXES = "".join(f"optim.{key} = {values(1000)}\n" for key in ("muon_lr", "adamw_lr", "clip"))


@pytest.mark.parametrize(
    ("text", "options"),
    [
        (THREE_AXES, {}),
        ("[[tune]]\n" + THREE_AXES, {}),
        ("", {"seeds": 10**15}),
        (CONTROL, {"seeds": 3334}),
    ],
    ids=["axes", "sweep", "seeds", "controls"],
)
def test_too_many_runs_are_refused_before_any_is_built(text, options, grid):
    with pytest.raises(InputError, match="the limit is 10,000"):
        grid(text, **options)


def test_a_suite_at_the_limit_is_accepted_and_a_huge_file_is_not(grid):
    assert len(grid(CONTROL, seeds=3333).axes["seed"]) == 3333
    with pytest.raises(InputError, match="limit for a suite file"):
        grid("#" * 1_000_000)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["train.steps=10_000_001"], "train.steps = 10,000,001 is above the limit"),
        (["model.layers=1_000_000_000"], "model.layers"),
        (["teleportation.draws=1e9"], "teleportation.draws"),
        (["model.layers=500", "model.width=16384"], "parameters, and the limit"),
    ],
)
def test_a_run_past_a_limit_is_refused(settings, message, grid):
    with pytest.raises(InputError, match=message):
        grid("", settings=settings).expand()


def test_a_stored_spec_past_a_limit_still_opens():
    spec = RunSpec.model_validate({"dataset": "d", "size": "s", "rule": "r", "train": {"steps": 10**9}})
    assert spec.train.steps == 10**9


@pytest.fixture
def stored(grid, tmp_path):
    """A folder with two tuned arms at two values of an axis, where the larger learning rate won."""
    swept = grid("optim.clip = [0.5, 1.0]\n[[tune]]\noptim.muon_lr = [0.01, 0.03]")
    output = Output(tmp_path / "out")
    output.add(swept.expand(lambda planned: -planned.spec.optim.muon_lr).planned_runs)

    def runs(*only, **options):
        selection = Selection.parse(only, **options)
        return StoredGrid(Suite(name="out"), output.planned_runs(), selection).expand().planned_runs

    return runs


def test_a_folder_gives_exactly_its_runs_and_only_chooses_among_them(stored):
    assert len(stored()) == 12
    [one] = stored("rule=gd-lie-trotter", "optim.clip=0.5", "seed=0", settings=["exec.threads=3"])
    assert (one.spec.optim.muon_lr, one.spec.optim.clip, one.execution.threads) == (0.03, 0.5, 3)
    assert [planned.id for planned in stored(f"id={one.id}")] == [one.id]
    for only, settings, message in [
        (["rule=polyak-euler"], [], "unknown rule"),
        (["rules=gd-euler"], [], "Did you mean rule"),
        (["seed=0", "tuning=true"], [], "no run has all the values"),
        ([], ["train.steps=5"], "takes only exec"),
        ([], ["exec.thread=5"], "Did you mean exec.threads"),
    ]:
        with pytest.raises(InputError, match=message):
            stored(*only, settings=settings)


def test_a_folder_of_ones_own_text_needs_that_text_only_to_train():
    planned = tiny_run()
    runs = [replace(planned, spec=planned.spec.model_copy(update={"dataset": "mine"}))]
    assert StoredGrid(Suite(), runs, Selection()).expand(lambda _: 1.0).planned_runs == runs
    assert StoredGrid(Suite(data={"mine": ROOT}), runs, Selection()).expand().planned_runs == runs
    with pytest.raises(InputError, match="--data mine=PATH"):
        StoredGrid(Suite(), runs, Selection()).expand()


def test_more_seeds_of_a_folder_are_those_that_its_suite_would_give(stored, grid):
    swept = grid("optim.clip = [0.5, 1.0]\n[[tune]]\noptim.muon_lr = [0.01, 0.03]", seeds=3)
    expected = swept.expand(lambda planned: -planned.spec.optim.muon_lr).planned_runs
    assert sorted(planned.id for planned in stored(seeds=3)) == sorted(planned.id for planned in expected)


def test_the_tutorials_suite_is_fair_and_its_folder_needs_the_plugin_only_to_train(tmp_path):
    examples = ROOT / "examples"
    runs = Grid(load_suite(str(examples / "triple_momentum.toml"))).expand(lambda _: 1.0).planned_runs
    arms = {(planned.spec.rule, str(planned.control)): planned.parameters for planned in runs}
    assert (len(arms), len(runs)) == (4, 4 * (9 + 5))
    assert arms["gd-lie-trotter", "wider"] == pytest.approx(arms["triple-lie-trotter", ""], rel=0.05)
    without = StoredGrid(Suite(), runs, Selection())
    assert without.expand().planned_runs == runs
    with pytest.raises(InputError, match="--plugin"):
        require_plugins(without, Output(tmp_path), runs)
    with_plugin = StoredGrid(Suite(), runs, Selection(plugins=[examples / "triple_momentum.py"]))
    require_plugins(with_plugin, Output(tmp_path), runs)

"""Handing a folder or a bundle to a colleague, who verifies and retrains it without running its code."""

import json
import shlex
import shutil
import socket
import zipfile
from pathlib import Path

import pytest

import paper_tables
from harness.reporting.results import collect, runs_in
from harness.runs import snapshot
from harness.runs.bundle import Anonymiser
from harness.runs.output import Output
from harness.runs.records import Attempt
from tests.in_process import yuriibench
from tests.tiny import StopsAfter, as_options, log_of, losses, move_loss

OPTIONS = as_options({"train.steps": 4, "train.batch_size": 4, "eval.every": 2, "eval.tokens": 64})
SUITE = """\
# Written on {host}, in {folder}.
extends = "quick"
plugins = ["mine.py"]
data.notes = "{folder}/notes.jsonl"
axes = {{ dataset = "notes", rule = ["gd-euler", "mine-euler"], teleport = "off" }}
settings.model = {{ layers = 1, heads = 2, width = 16, context = 16 }}
report.names.mine-euler = "Ours"

[[tune]]
when = {{ rule = "mine-euler" }}
optim.muon_lr = [1e-6, 0.03]

[[claim]]
name = "mine is better"
better = "mine-euler"
than = "gd-euler"
"""
PLUGIN = '''\
"""From {folder}/draft.py"""
import os
from pathlib import Path

from baselines.plugin import metric, register
from baselines.rules import Polyak

if "TRIPWIRE" in os.environ:
    Path(os.environ["TRIPWIRE"]).touch()


@register("mine")
class Mine(Polyak):
    pass


@metric("size")
def size(layer):
    return layer.outputs["x"].norm()
'''
TUNED_RUN = ["--only", "rule=mine-euler", "--only", "seed=0"]


@pytest.fixture(scope="module", autouse=True)
def _few_files():
    """Drawing a report and copying all the code would take most of these tests' time."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(paper_tables, "write_report", lambda *_, **__: None)
        patch.setattr(snapshot, "_own_sources", lambda: {"slurm/worker.py": b"# A stand-in."})
        snapshot.source_digest.cache_clear()
        yield
    snapshot.source_digest.cache_clear()


@pytest.fixture(scope="module")
def author(_few_files, tmp_path_factory):
    folder = tmp_path_factory.mktemp("home of Ada")
    (folder / "notes.jsonl").write_text("".join(f'{{"text": "Note {n} is {n * n}."}}\n' for n in range(400)))
    (folder / "study.toml").write_text(SUITE.format(host=socket.gethostname(), folder=folder))
    (folder / "mine.py").write_text(PLUGIN.format(folder=folder))
    yuriibench("reproduce", folder / "study.toml", *OPTIONS, "--out", folder / "out")
    assert [run.finished for run in Output(folder / "out").all_runs()] == [True] * 4
    return folder


@pytest.fixture
def copy(author, tmp_path):
    return Output(shutil.copytree(author / "out", tmp_path / "theirs"))


@pytest.fixture
def unpacked(author, tmp_path):
    yuriibench("bundle", author / "out", tmp_path / "supplement.zip")
    shutil.unpack_archive(tmp_path / "supplement.zip", tmp_path / "theirs")
    return Output(tmp_path / "theirs")


def tuned_run(output):
    [planned] = (one for one in output.planned_runs() if one.swept_values and not one.is_trial)
    return output.run(planned)


def plugin_of(output):
    return next(output.path.glob("sources/*/mine.py"))


def problems(output, *options):
    found = json.loads(yuriibench("verify", output.path, "--json", *options, code=1).out)["problems"]
    return [(problem["run"], problem["message"]) for problem in found]


def edit(file, change):
    content = json.loads(file.read_text())
    change(content)
    file.write_text(json.dumps(content))


def test_the_folder_records_the_suite_file_the_options_and_the_plugins(author):
    output = Output(author / "out")
    [command] = output.listing().commands
    assert (command.suite, command.files, command.plugins) == (
        "study",
        ["quick.toml", "study.toml"],
        ["mine.py"],
    )
    assert (as_options(command.settings), command.data) == (OPTIONS, {"notes": f"{author}/notes.jsonl"})
    assert command.read_sources(output.path)["study.toml"] == (author / "study.toml").read_bytes()
    assert command.sweeps[0].values == {"optim.muon_lr": [1e-6, 0.03]}


def test_a_claim_and_a_report_option_can_be_taken_back(author, copy, tmp_path):
    shutil.copy(author / "mine.py", tmp_path)
    text = (author / "study.toml").read_text().replace('report.names.mine-euler = "Ours"', "")
    assert copy.listing().report_settings().names == {"mine-euler": "Ours"}
    for suite in (text + "by = 0.5", text.replace("mine is better", "another")):
        (tmp_path / "study.toml").write_text(suite)
        yuriibench("reproduce", tmp_path / "study.toml", *OPTIONS, "--out", copy.path)
    assert {claim.name: claim.by for claim in copy.listing().claims()} == {"another": 0}
    assert copy.listing().report_settings().names == {}


def test_a_colleague_retrains_and_compares_one_tuned_run_in_two_commands(author, unpacked, tmp_path):
    inputs = ["--plugin", plugin_of(unpacked), "--data", f"notes={author}/notes.jsonl"]
    call = yuriibench("reproduce", unpacked.path, *TUNED_RUN, *inputs, "--out", tmp_path / "mine")
    compare = shlex.split(call.out.rpartition("Compare with the original: yuriibench")[2])
    assert "All 3 losses match" in yuriibench(*compare, "--tolerance", 0).out
    [retrained] = Output(tmp_path / "mine").all_runs()
    assert retrained.spec.optim.muon_lr == 0.03
    assert losses(retrained) == losses(tuned_run(unpacked))


def test_a_bundle_has_no_weights_paths_or_host_names_and_reads_like_the_folder(author, unpacked, tmp_path):
    with zipfile.ZipFile(tmp_path / "supplement.zip") as archive:
        everything = "".join(name + archive.read(name).decode() for name in archive.namelist())
        assert not [name for name in archive.namelist() if name.endswith((".safetensors", "lock"))]
    assert "Ada" not in everything
    assert str(author.parent) not in everything
    assert f"on {socket.gethostname()}" not in everything
    assert {attempt.host for run in unpacked.all_runs() for attempt in run.attempts()} == {""}
    assert unpacked.listing().claims() == Output(author / "out").listing().claims()
    yuriibench("verify", unpacked.path)
    yuriibench("diff", unpacked.path, author / "out")
    assert "bundled without them" in yuriibench("sample", tuned_run(unpacked).path, code=2).err


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("cannot write /scratch/ada/out/log.txt on gpu7", "cannot write .../log.txt on HOST"),
        ('x = "/home/Ada Lovelace/text.jsonl"', 'x = ".../text.jsonl"'),
        ("in ~/ada/study and on gpu7.example.org.", "in .../study and on HOST."),
        ("login1:/lustre/ada/x, file:///lustre/ada/y or ~ada/corpus/z", ".../x, .../y or .../z"),
        ("https://example.org/ada/notes", "https://example.org/ada/notes"),
        ("hf://datasets/ada/notes, 3/4 of gpu77, a/b/c", "hf://datasets/ada/notes, 3/4 of gpu77, a/b/c"),
    ],
)
def test_paths_and_host_names_are_taken_out_of_text(text, expected):
    assert Anonymiser(Path(), [Attempt("1", "code", host="gpu7.example.org")]).prose(text) == expected


def test_host_names_go_from_a_long_description_and_from_a_docstring_beside_a_path():
    anonymous = Anonymiser(Path(), [Attempt("1", "code", host="gpu7")])
    assert b"gpu7" not in anonymous.suite_file(b'description = """\nRun on\ngpu7."""\nextends = "quick"')
    assert anonymous.plugin("p.py", b'"""On gpu7."""\nX = "/a/b"') == b'"""On HOST."""\nX = "/a/b"'


def test_a_lost_file_of_an_earlier_command_does_not_block_the_bundle(author, copy, tmp_path):
    [first] = copy.listing().commands
    shutil.copy(author / "mine.py", tmp_path)
    (tmp_path / "study.toml").write_text((author / "study.toml").read_text() + "# One more comment.")
    yuriibench("reproduce", tmp_path / "study.toml", *OPTIONS, "--out", copy.path)
    (first.folder(copy.path) / "study.toml").unlink()
    assert "lacks the files" in yuriibench("bundle", copy.path, tmp_path / "b.zip").err
    shutil.unpack_archive(tmp_path / "b.zip", tmp_path / "b")
    yuriibench("verify", tmp_path / "b")


@pytest.mark.parametrize("kind", ["copy", "unpacked"])
def test_reading_runs_none_of_their_code_and_writes_nothing(kind, request, tmp_path, monkeypatch):
    theirs = request.getfixturevalue(kind)
    monkeypatch.setenv("TRIPWIRE", str(tmp_path / "tripped"))
    monkeypatch.chdir(tmp_path)

    def listing():
        return {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}

    before = listing()
    planned = json.loads(yuriibench("plan", theirs.path, "--json").out)["runs"]
    assert [run["id"] for run in planned] == [one.id for one in theirs.planned_runs()]
    for command in (["status"], ["verify"], ["diff", theirs.path]):
        yuriibench(*command, theirs.path)
    # One seed leaves the claim inconclusive, and the command for more seeds names the plugin.
    assert "read its plugins" in " ".join(yuriibench("check", theirs.path, code=3).out.split())
    data = ["--data", f"notes={tmp_path}"]
    if kind == "copy":
        assert "--plugin" in yuriibench("sample", tuned_run(theirs).path, code=2).err
    for command in (["reproduce", "--out", "mine", *data], ["verify", "--replay", 1]):
        refusal = yuriibench(*command, theirs.path, code=2).err
        assert "--plugin" in refusal
        assert str(plugin_of(theirs)) in refusal
    assert listing() == before


def test_a_folder_as_the_suite_resumes_a_built_in_rule_without_its_plugins(author, tmp_path):
    options = ["--only", "rule=gd-euler", "--out", tmp_path]
    yuriibench("reproduce", author / "study.toml", *OPTIONS, *options, job=StopsAfter(steps=2), code=3)
    yuriibench("reproduce", tmp_path, code=None)
    [run] = Output(tmp_path).all_runs()
    assert run.finished
    assert ["+" in attempt.code for attempt in run.attempts()] == [True, False]


@pytest.mark.parametrize(("command", "link"), [("report", "report"), ("reproduce", "suite.lock")])
def test_nothing_is_written_through_a_link_in_their_folder(command, link, unpacked, tmp_path):
    (unpacked.path / link).symlink_to(tmp_path / "elsewhere")
    assert "outside the output folder" in yuriibench(command, unpacked.path, code=2).err
    assert not (tmp_path / "elsewhere").exists()


def test_a_linked_folder_cannot_hide_a_link_out(unpacked, tmp_path):
    run = tuned_run(unpacked)
    hidden = Path(shutil.move(run.path, unpacked.path / "wandb"))
    (hidden / "log.txt").symlink_to(tmp_path / "elsewhere")
    run.path.symlink_to(hidden)
    assert (
        "outside the output folder"
        in yuriibench("reproduce", unpacked.path, "--only", "rule=gd-euler", code=2).err
    )


def test_a_recorded_file_name_cannot_lead_out_of_the_folder(copy, tmp_path):
    for file in (copy.list_file, copy.backup_file):
        edit(file, lambda listed: listed["commands"][0]["files"].append("../../../secret"))
    assert "suite.json is damaged" in yuriibench("bundle", copy.path, tmp_path / "b.zip", code=2).err


def lower_the_loss(output):
    edit(
        tuned_run(output).result_file,
        lambda result: result.update(final_val_loss=result["final_val_loss"] - 0.1),
    )


def test_a_lowered_result_reaches_no_table_and_no_verdict(author, copy):
    lower_the_loss(copy)
    for options, code in (([], 3), (["--against", author / "out"], 1), (["--against", copy.path], 3)):
        call = yuriibench("check", copy.path, *options, code=code)
        assert "result.json has final_val_loss" in " ".join((call.out + call.err).split())
    row = collect(runs_in(copy, {})).runs.set_index("id").loc[tuned_run(copy).path.name]
    assert row["status"] == "failed"
    assert row[["best_val_loss", "final_val_loss"]].isna().all()


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        (
            "result.json",
            lambda result: result.update(final_val_loss=1.0),
            "has final_val_loss 1.0, but metrics",
        ),
        ("result.json", lambda result: result.update(best_step=2), "has best_step 2, but metrics"),
        ("result.json", lambda result: result.update(energies=[]), "has changed since the run finished"),
        ("spec.json", lambda spec: spec["spec"]["optim"].update(clip=9.0), "settings of another run"),
        ("attempts.json", lambda log: log["attempts"][0].update(data_digest="x"), "different token files"),
    ],
)
def test_verify_names_the_run_and_the_edited_file(file, change, message, unpacked):
    run = tuned_run(unpacked)
    edit(run.path / file, change)
    found = problems(unpacked)
    assert {run_id for run_id, _ in found} == {run.path.name}
    assert any(message in text and file in text for _, text in found)


def test_verify_notices_a_dropped_run_an_edited_plugin_and_swapped_weights(copy):
    first, second = copy.all_runs()[:2]
    shutil.copyfile(first.weights("best"), second.weights("best"))
    edit(copy.list_file, lambda listed: listed["runs"].pop())
    plugin_of(copy).write_text("# Something else.")
    found = problems(copy)
    assert [run_id for run_id, _ in found] == [None, None, second.path.name]
    for (_, text), words in zip(
        found, ["does not list", "mine.py", "best.safetensors is damaged"], strict=True
    ):
        assert words in text


def test_a_replay_is_exact_on_the_same_hardware_and_within_a_band_on_another(unpacked):
    run, options = tuned_run(unpacked), ["--replay", 3, *TUNED_RUN, "--plugin", plugin_of(unpacked)]
    assert (
        "1 run(s) repeat their first 3 step(s) bit for bit"
        in yuriibench("verify", unpacked.path, *options).out
    )
    move_loss(run, 1, "train_loss", 1e-6)
    yuriibench("verify", unpacked.path)
    [(run_id, message)] = problems(unpacked, *options)
    assert (run_id, message[:37]) == (run.path.name, "at step 1, the log has the train_loss")

    edit(run.attempts_file, lambda log: log["attempts"][0].update(hardware="another"))
    said = yuriibench("verify", unpacked.path, *options).out
    assert "to 1e-06 nats. Up to 0.001 is allowed, as the replay differs in: hardware" in said
    move_loss(run, 1, "train_loss", 0.002)
    assert "at most 0.001 is allowed" in problems(unpacked, *options)[0][1]


def test_a_replay_on_other_text_is_refused(unpacked, tmp_path):
    (tmp_path / "other.jsonl").write_text(
        "".join(f'{{"text": "Other words, number {n}."}}\n' for n in range(300))
    )
    options = ["--replay", 1, "--only", "rule=gd-euler", "--data", f"notes={tmp_path}/other.jsonl"]
    assert "trained on other tokens" in yuriibench("verify", unpacked.path, *options, code=2).err


def test_a_plugins_numbers_are_logged_at_each_validation_and_change_no_loss(author, tmp_path):
    options = ["--only", "rule=gd-euler", "--out", tmp_path]
    yuriibench("reproduce", author / "out", *options)
    [plain], logging = Output(tmp_path).all_runs(), Output(author / "out").all_runs()[0]
    assert losses(plain) == losses(logging)
    assert not any("logged" in line for line in log_of(plain))
    logged = {line["step"]: line["logged"]["size"] for line in log_of(logging) if "logged" in line}
    assert list(logged) == [0, 2, 4]
    assert 0 < logged[0][0] != logged[4][0]

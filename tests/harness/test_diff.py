"""Explaining why two results differ: `diff`, `check --against` and a merged report."""

import json
import shutil

import numpy as np
import pytest

from harness.data.corpus import embedded_corpus
from harness.data.tokens import cached_tokens
from harness.reporting.provenance import provenance
from harness.reporting.report import judged
from harness.reporting.results import merged_runs
from harness.runs.output import Output
from harness.suites.selection import DataPaths
from paper_tables import summary
from tests.harness.test_plugin_ids import PLUGIN
from tests.harness.watched import command, log
from tests.tiny import interrupted, log_of, result_of, store_result, tiny_run, train_in_process

TEXT = "".join(file.read_text("utf-8") for file in embedded_corpus()["train"][:2])[:12_000]
# One epoch then takes ten of the twelve steps, so every block is in some batch.
ONE_EPOCH = {"train.batch_size": 64}


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """Trains a tiny run on its own text, once for each name. Returns its output folder."""
    root = tmp_path_factory.mktemp("diff")

    def make(name, train=TEXT[:10_000], validation=TEXT[10_000:], **changes):
        if not (root / name).exists():
            text = root / f"{name}-text"
            text.mkdir()
            (text / "train.txt").write_text(train)
            (text / "validation.txt").write_text(validation)
            train_in_process(
                root / name, tiny_run(**ONE_EPOCH, **changes), data=DataPaths.parse({"sotu": text})
            )
        return root / name

    return make


def run_in(out):
    [run] = Output(out).all_runs()
    return run


def diff(a, b, *options, code=1):
    return command("diff", run_in(a).path, run_in(b).path, "--json", *options, code=code).json


def copied(out, tmp_path, **attempt):
    copy = shutil.copytree(out, tmp_path / "copy")
    [first] = run_in(copy).attempts()
    vars(first).update(attempt)
    run_in(copy).write_attempts([first])
    return copy


def as_in_the_first_release(out, target):
    """That release recorded one digest for both splits, and no checksums."""
    run = run_in(shutil.copytree(out, target))
    new_keys = ("train_data", "validation_data")
    lines = [
        {key: value for key, value in line.items() if key not in (*new_keys, "batch_digest")}
        for line in log_of(run)
    ]
    run.metrics.write_text("".join(json.dumps(line) + "\n" for line in lines))
    store_result(run, {key: value for key, value in result_of(run).items() if key not in new_keys})
    run.checksums_file.unlink()
    return target


def other_train(made):
    return made("other-train", train=TEXT[:2950] + "#" + TEXT[2951:10_000])


def test_a_resumed_run_agrees_with_an_undisturbed_one_all_along(trained, tmp_path):
    trained(tmp_path / "a")
    interrupted(tmp_path / "b", tiny_run(), 5)
    assert (
        "identical up to step 5, the last that both have reached"
        in command("diff", *(run_in(tmp_path / name).path for name in "ab")).out
    )
    trained(tmp_path / "b")
    found = diff(tmp_path / "a", tmp_path / "b", code=0)
    assert (found["settings"], found["changed"], found["first_different_step"]) == ({}, [], None)
    assert "1 of the 1 run(s) that both have agree." in command("diff", tmp_path / "a", tmp_path / "b").out


def test_a_changed_setting_is_named_with_both_values(made):
    base, clipped = made("base"), made("clipped", **{"optim.clip": 0.01})
    found = diff(base, clipped)
    assert (found["settings"], found["changed"]) == ({"optim.clip": [1.0, 0.01]}, [])
    ours, theirs = ([line.get("train_loss") for line in log_of(run_in(out))] for out in (base, clipped))
    step = found["first_different_step"]
    assert ours[:step] == theirs[:step]
    assert ours[step] != theirs[step]
    assert diff(base, clipped, "--tolerance", 10)["first_different_step"] is None
    assert "optim.clip 1.0 → 0.01" in command("diff", base, clipped, code=1).out
    assert "optim.clip 1.0 → 0.01" in command("check", clipped, "--against", base, code=1).out


def test_other_training_text_is_not_blamed_on_validation_and_its_first_batch_is_found(made):
    base, other = made("base"), other_train(made)
    found = diff(base, other)
    assert found["changed"] == ["train_data"]
    before, after = provenance([run_in(base), run_in(other)])
    assert before["validation_digest"] == after["validation_digest"]
    a, b = (cached_tokens(run.data_digest()).batches(run.spec) for run in map(run_in, (base, other)))
    same = [np.array_equal(a(step), b(step)) for step in range(1, 13)]
    assert found["first_different_batch"] == found["first_different_step"] == same.index(False) + 1 > 1
    checks = command("check", other, "--against", base, "--tolerance", 0, "--json", code=1).json["checks"]
    assert {check["changed"] for check in checks} == {"train_data"}
    assert (
        "training data differ"
        in command("report", base, made("seed-1", train=TEXT[:9000], seed=1), code=2).err
    )


def test_without_the_token_files_the_first_different_batch_is_narrowed_down(made, tmp_path, monkeypatch):
    base, other = made("base"), other_train(made)
    validation = (diff(base, other)["first_different_batch"] - 1) // 4 * 4
    monkeypatch.setenv("YURIIBENCH_CACHE", str(tmp_path))
    assert f"between steps {validation + 1} and {validation + 4}" in command("diff", base, other, code=1).out


def test_damaged_token_files_never_decide_the_first_different_batch(made, tmp_path, monkeypatch):
    base, other = made("base"), other_train(made)
    for out in (base, other):
        folder = cached_tokens(run_in(out).data_digest()).folder
        copy = shutil.copytree(folder, tmp_path / "tokens" / folder.name)
    (copy / "train.bin").write_bytes(b"")
    monkeypatch.setenv("YURIIBENCH_CACHE", str(tmp_path))
    assert diff(base, other)["first_different_batch"] is None
    assert "train.bin has changed" in command("diff", base, other, code=1).out


def test_a_run_that_diverged_does_not_agree_with_one_that_went_on(made, tmp_path):
    copy = copied(made("base"), tmp_path)
    run = run_in(copy)
    run.metrics.write_text("".join(run.metrics.read_text().splitlines(keepends=True)[:6]))
    store_result(run, result_of(run) | {"status": "diverged", "step": 5})
    store_result(run, result_of(run), checksums=True)
    assert diff(made("base"), copy)["first_different_step"] == 5
    assert diff(copy, copy, code=0)["agree"]


def test_check_says_when_the_losses_match_although_the_data_differs(made):
    # Only 16 blocks are validated on, and the last character is in none of them.
    base, other = made("base"), made("other-validation", validation=TEXT[10_000:-1] + "#")
    found = diff(base, other)
    assert (found["changed"], found["first_different_step"]) == (["validation_data"], None)
    words = "match although the data differs (changed: the validation data)"
    assert words in command("check", other, "--against", base).out
    assert words in command("check", other, "--against", base, "--json").err


@pytest.mark.parametrize("has_cache", [True, False])
def test_a_run_of_the_first_release_pairs_with_a_new_one(has_cache, made, tmp_path, monkeypatch):
    old = as_in_the_first_release(made("base"), tmp_path / "old")
    new, other = made("euler", rule="gd-euler"), other_train(made)
    if not has_cache:
        monkeypatch.setenv("YURIIBENCH_CACHE", str(tmp_path))
    _, checks = judged(merged_runs([Output(old), Output(new)]))
    assert [check.verdict for check in checks if check.kind == "pairing"] == ["match"]
    assert diff(old, made("base"), code=0)["changed"] == []
    assert diff(old, other)["changed"] == ["train_data"]


@pytest.mark.parametrize(
    ("attempt", "kind", "words"),
    [
        ({"hardware": "Abacus"}, "hardware", "→ Abacus)"),
        ({"code": "0123456789ab"}, "code", "→ 0123456789ab)"),
        ({"versions": {"torch": "1.0", "platform": "Plan9"}}, "code", "torch 1.0"),
        ({"execution": {"threads": 99}}, "execution", "→ threads 99)"),
    ],
)
def test_what_an_attempt_records_is_named(attempt, kind, words, made, tmp_path):
    base = made("base")
    found = diff(base, copied(base, tmp_path, **attempt))
    assert (found["changed"], found["first_different_step"]) == ([kind], None)
    assert words in found["details"][kind]


def test_a_run_that_only_one_folder_has_is_a_difference_unless_left_out(made, tmp_path):
    base = made("base")
    more = copied(base, tmp_path)
    Output(more).add([tiny_run(seed=1)], only={"seed": ["1"]})
    assert command("diff", base, more, "--json", code=1).json["only_in_b"] == [tiny_run(seed=1).id]
    command("diff", base, more, "--only", "seed=0")
    command("check", more, "--against", base, code=3)
    command("check", more, "--against", base, "--only", "seed=0")
    assert "pass two of one kind" in command("diff", base, run_in(base).path, code=2).err


def test_only_keeps_a_runs_counterpart_whose_id_has_changed(made):
    base, clipped = made("base"), made("clipped", **{"optim.clip": 0.01})
    for only in (f"id={run_in(clipped).spec.id}", "optim.clip=1e-2"):
        assert "optim.clip" in command("check", clipped, "--against", base, "--only", only, code=1).out
    assert "unknown rule" in command("check", base, "--only", "rule=gd-eular", code=2).err


def test_a_damaged_log_never_counts_as_agreement(made, tmp_path):
    base = made("base")
    file = run_in(copied(base, tmp_path)).metrics
    file.write_bytes(file.read_bytes()[:500])
    assert diff(base, tmp_path / "copy")["problems"] == [f"{file} has lost lines: restore it from a copy"]


def test_an_edited_plugin_is_named_everywhere(tmp_path):
    for name, source in {"a": PLUGIN, "b": PLUGIN.replace(b"0.5", b"0.25")}.items():
        (plugin := tmp_path / f"{name}.py").write_bytes(source)
        planned = tiny_run("mine-euler", plugins=[plugin])
        Output(tmp_path / name).add([planned])
        log(Output(tmp_path / name).run(planned), {12: 4.0 + (name == "b")})
        result = dict.fromkeys(("best_val_loss", "final_val_loss"), 4.0 + (name == "b"))
        result |= {"status": "done", "step": 12, "best_step": 12, "seconds": 12, "batch_digest": "same"}
        store_result(Output(tmp_path / name).run(planned), result | {"final_train_loss": 1 / 12})
    a, b = tmp_path / "a", tmp_path / "b"
    found = diff(a, b)
    assert (found["settings"], found["changed"]) == ({}, ["plugin"])
    assert (phrase := found["details"]["plugin"]).startswith("the plugin of mine-euler (")
    assert phrase in command("check", b, "--against", a, code=1).out
    notes = summary(*judged(merged_runs([Output(a), Output(b)]))).notes
    assert any("the plugin of mine-euler" in note for note in notes)


def test_a_merged_report_says_why_two_copies_of_a_run_differ(made, capsys):
    base = made("base")
    assert len(merged_runs([Output(base), Output(other_train(made))])) == 1
    assert "the report shows the first. Changed: the training data" in capsys.readouterr().err

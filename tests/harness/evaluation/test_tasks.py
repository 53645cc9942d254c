import json

import pyarrow as pa
import pytest
from pyarrow import parquet

from harness.data import hub
from harness.errors import InputError
from harness.evaluation.tasks import FewShotTask, Item, TaskFiles
from harness.storage import write_json
from harness.suites.downstream import BENCHMARKS
from tests.harness.evaluation.samples import arc_row, hellaswag_row, task_folders, write_rows

ARC = {"question": "Why?", "choices": {"text": ["so", "no"], "label": ["1", "2"]}, "answerKey": "2"}


def items_of(task, path, *rows):
    return TaskFiles.at(task, write_rows(path / "rows.jsonl", rows)).items()


def write_parquet(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    parquet.write_table(pa.Table.from_pylist(rows), path)


@pytest.mark.parametrize(
    "row",
    [
        ARC,
        ARC | {"answerKey": 2},
        {f" {key.upper()}": value for key, value in ARC.items()},
        {
            "question": {
                "stem": "Why?",
                "choices": [{"text": "so", "label": "A"}, {"text": "no", "label": "B"}],
            },
            "answerKey": "b",
        },
    ],
    ids=["hub", "number", "capitals", "ai2"],
)
def test_layouts_of_arc(tmp_path, row):
    assert items_of("arc_easy", tmp_path, row) == [Item("Question: Why?\nAnswer:", ("so", "no"), 1)]


def test_hellaswag_loses_its_markup(tmp_path):
    row = {
        "activity_label": "Tea",
        "ctx_a": "[header] How to wait [title] Sit down.",
        "ctx_b": "the POT",
        "endings": [" boils. [step] Pour.", "sings."],
        "label": 1,
    }
    expected = Item("Tea: How to wait. Sit down. The pot", ("boils. Pour.", "sings."), 1)
    assert items_of("hellaswag", tmp_path, row) == [expected]


@pytest.mark.parametrize(
    ("task", "bad", "cause"),
    [
        ("arc_easy", ARC | {"answerKey": "C"}, "`answerKey` is 'C'"),
        ("arc_easy", ARC | {"question": None}, "`question` holds None"),
        ("arc_easy", ARC | {"question": "\ud83d"}, "surrogate"),
        (
            "arc_easy",
            ARC | {"choices": {"text": ["a", "b", "c"], "label": ["1", "2"]}},
            "3 texts and 2 labels",
        ),
        ("arc_easy", hellaswag_row(0), "no field is named `question`"),
        ("arc_easy", "just text", "expected a record"),
        ("hellaswag", hellaswag_row(0) | {"label": ""}, "`label` is ''"),
        ("hellaswag", hellaswag_row(0) | {"label": -1}, "`label` is -1"),
        ("hellaswag", hellaswag_row(0) | {"endings": "['a' 'b']"}, "not a list"),
    ],
)
def test_a_bad_row_is_named_with_its_cause(tmp_path, task, bad, cause):
    with pytest.raises(InputError, match=f"rows.jsonl, line 2: .*{cause}"):
        items_of(task, tmp_path, ARC if task == "arc_easy" else hellaswag_row(0), bad)


@pytest.mark.parametrize(
    ("files", "given", "cause"),
    [
        ({"test.csv": 1}, "test.csv", "use JSON Lines"),
        ({"test.jsonl": 0}, ".", "is empty"),
        ({"validation.jsonl": 1}, ".", "with `test` in its name"),
        ({"test.jsonl": 1, "test.json": 1}, ".", "keep one format"),
        ({"easy-test.jsonl": 2376, "challenge-test.jsonl": 1}, ".", "this task alone"),
    ],
)
def test_an_unusable_source_is_refused(tmp_path, files, given, cause):
    for name, rows in files.items():
        write_rows(tmp_path / name, [ARC] * rows)
    with pytest.raises(InputError, match=cause):
        TaskFiles.at("arc_easy", tmp_path / given).items()


def test_the_hubs_layout_in_a_clone_and_in_the_cache(tmp_path, monkeypatch, offline):
    monkeypatch.setenv("YURIIBENCH_CACHE", str(tmp_path))
    folder = hub.folder_of(BENCHMARKS["arc_easy"].hub)
    names = {split: [f"ARC-Easy/{split}-00000-of-00001.parquet"] for split in ("train", "test")}
    write_parquet(folder / names["train"][0], [arc_row(1), arc_row(2)])
    write_parquet(folder / names["test"][0], [ARC])
    write_parquet(folder / "ARC-Challenge/test-00000-of-00001.parquet", [arc_row(3)])
    write_json(folder / "files.json", {"splits": names})

    files = TaskFiles.from_hub("arc_easy")
    assert files == TaskFiles.at("arc_easy", folder)
    assert files.items() == items_of("arc_easy", tmp_path, ARC)
    assert len(files.examples()) == 2
    assert not offline


def test_only_both_whole_splits_are_complete(tmp_path):
    files = TaskFiles.at("arc_easy", task_folders(tmp_path, items=2376, examples=30)["arc_easy"])
    assert FewShotTask.load(files, 0).why_incomplete is None
    assert "50 of the 2,376" in FewShotTask.load(files, 0, limit=50).why_incomplete
    assert "30 of the 2,251" in FewShotTask.load(files, 25).why_incomplete


def test_a_limit_changes_no_prompt(data):
    files = TaskFiles.at("hellaswag", data["hellaswag"])
    prompts = FewShotTask.load(files, 10).prompts()
    assert FewShotTask.load(files, 10, limit=3).prompts() == prompts[:3]
    assert len({item.query.rpartition("\n\n")[0] for item in prompts}) == len(prompts)


def test_the_real_arc_is_whole_and_keeps_its_answers(shared):
    task = FewShotTask.load(TaskFiles.at("arc_easy", shared / "data/arc_easy"), 25)
    assert task.why_incomplete is None
    rows = map(json.loads, (shared / "data/arc_easy/test.jsonl").read_text().splitlines())
    assert [item.answer for item in task.items] == [r["choices"]["label"].index(r["answerKey"]) for r in rows]

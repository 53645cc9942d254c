"""lm-eval, with its own task files, sampler and model wrapper, is the outside reference."""

import json
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import NonCallableMock

import pytest

from harness.evaluation.export import export_run
from harness.evaluation.model import open_named, open_run
from harness.evaluation.scoring import RunningMean, accuracy, choice_likelihoods
from harness.evaluation.tasks import FewShotTask, TaskFiles
from tests.harness.evaluation.samples import CPU, counting_model, untrained_run, write_rows

lm_eval = pytest.importorskip("lm_eval")
transformers = pytest.importorskip("transformers")
ITEMS = 50
TASK_FILES = {"hellaswag": "hellaswag/hellaswag.yaml", "arc_easy": "arc/arc_easy.yaml"}


def rows_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def in_lm_evals_wrapper(name):
    model = transformers.AutoModelForCausalLM.from_pretrained(name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    with pytest.MonkeyPatch.context() as patch:
        # The wrapper imports `accelerate`, and never uses it on a model that is loaded already.
        for module in ("accelerate", "accelerate.utils"):
            patch.setitem(sys.modules, module, NonCallableMock())
        from lm_eval.models.huggingface import HFLM
    return HFLM(model, tokenizer=tokenizer, batch_size=4)


@pytest.fixture(scope="module")
def real(shared, tmp_path_factory):
    """The excerpt of HellaSwag has no train split, so its later rows are the examples."""
    rows, folder = rows_of(shared / "data/hellaswag/validation.jsonl"), tmp_path_factory.mktemp("hellaswag")
    write_rows(folder / "validation.jsonl", rows[:ITEMS])
    write_rows(folder / "train.jsonl", rows[ITEMS:400])
    return {"hellaswag": folder, "arc_easy": shared / "data/arc_easy"}


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """A run, and its export in lm-eval's wrapper. Few-shot prompts overflow its context, and no choice does."""
    folder = tmp_path_factory.mktemp("tiny")
    run = untrained_run(folder / "run", **{"model.context": 256, "model.layers": 1})
    export_run(run, folder / "export", "best", ())
    return run.path, in_lm_evals_wrapper(folder / "export")


def lm_evals_result(wrapped, task, folder, shots):
    from datasets import Dataset, DatasetDict
    from lm_eval.api.task import ConfigurableTask
    from lm_eval.tasks import TaskManager
    from lm_eval.tasks._yaml_loader import load_yaml

    splits = DatasetDict({file.stem: Dataset.from_list(rows_of(file)) for file in folder.glob("*.jsonl")})
    config = load_yaml(Path(lm_eval.__file__).parent / "tasks" / TASK_FILES[task])
    local = ConfigurableTask(config=config | {"custom_dataset": lambda **_: splits})
    manager = TaskManager(include_defaults=False)
    return lm_eval.simple_evaluate(
        wrapped, tasks=[local], num_fewshot=shots, limit=ITEMS, task_manager=manager
    )


def assert_same_likelihoods(model, few_shot, result):
    samples, items = result["samples"][few_shot.name], few_shot.prompts()
    assert len(samples) == len(items) == ITEMS
    for sample, item, logs in zip(samples, items, choice_likelihoods(model, items), strict=True):
        assert list(sample["arguments"]) == [(item.query, f" {choice}") for choice in item.choices]
        assert logs == pytest.approx([log for log, _ in sample["filtered_resps"]], abs=1e-3)


@pytest.mark.parametrize(("task", "shots"), [("hellaswag", 10), ("arc_easy", 25)])
def test_the_papers_shots_with_truncation(tiny, real, task, shots):
    model, few_shot = (
        open_run(tiny[0], "best", (), CPU),
        FewShotTask.load(TaskFiles.at(task, real[task]), shots, ITEMS),
    )
    result = lm_evals_result(tiny[1], task, real[task], shots)
    assert_same_likelihoods(model, few_shot, result)
    ours = accuracy(model, few_shot, RunningMean())
    for key in ("acc", "acc_norm", "acc_stderr", "acc_norm_stderr"):
        assert ours[key] == pytest.approx(result["results"][task][f"{key},none"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "shots"), [("hellaswag", 0), ("hellaswag", 1), ("arc_easy", 0), ("arc_easy", 1)]
)
def test_gpt2(real, task, shots):
    wrapped = in_lm_evals_wrapper("openai-community/gpt2")
    few_shot = FewShotTask.load(TaskFiles.at(task, real[task]), shots, ITEMS)
    assert_same_likelihoods(
        open_named("gpt2", "best", (), CPU), few_shot, lm_evals_result(wrapped, task, real[task], shots)
    )


@pytest.fixture(scope="module")
def adapter(tiny):
    from lm_eval.api.registry import get_model

    from harness.evaluation.adapter import YuriibenchLM

    assert get_model("yuriibench") is YuriibenchLM
    return YuriibenchLM.create_from_arg_string(f"run={tiny[0]}", {"batch_size": 1, "device": "cpu"})


def requests(*arguments):
    return [SimpleNamespace(args=each) for each in arguments]


def test_the_adapter_scores_as_lm_evals_own_wrapper(tiny, adapter):
    pairs = requests(
        ("The sky is", " blue"), ("Ends in a space ", "then"), ("", "No prompt"), ("long " * 70, "x")
    )
    for ours, theirs in zip(adapter.loglikelihood(pairs), tiny[1].loglikelihood(pairs), strict=True):
        assert ours == (pytest.approx(theirs[0], abs=1e-3), theirs[1])
    texts = requests(("Short.",), ("Several windows of text. " * 25,))
    assert adapter.loglikelihood_rolling(texts) == pytest.approx(
        tiny[1].loglikelihood_rolling(texts), rel=1e-6
    )


def test_the_adapter_generates_until_a_stop(run):
    from harness.evaluation.adapter import YuriibenchLM

    adapter = YuriibenchLM(run.path)
    adapter.model = counting_model()
    asked = requests(("a", {"until": ["x", "ef"]}), ("a", {"until": "z", "max_gen_toks": 2}))
    assert adapter.generate_until(asked) == ["bcd", "bc"]

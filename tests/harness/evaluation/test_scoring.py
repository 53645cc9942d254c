import math
import statistics
from dataclasses import replace

import pytest
import torch

from harness.errors import InputError
from harness.evaluation.model import open_run
from harness.evaluation.scoring import RunningMean, accuracy, choice_likelihoods, correct_answers
from harness.evaluation.tasks import FewShotTask, Item, TaskFiles
from harness.training.weights import load_model
from tests.harness.evaluation.samples import CPU, counting_model, untrained_run


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return untrained_run(tmp_path_factory.mktemp("run"), rule="nesterov-lie-trotter").path


@pytest.fixture(scope="module")
def model(folder):
    return open_run(folder, "best", (), CPU)


@torch.no_grad()
def plain_log_likelihood(network, tokens, scored):
    logs = network.logits(torch.tensor([tokens[:-1]]))[0].log_softmax(1)
    return sum(logs[place - 1, tokens[place]].item() for place in range(len(tokens) - scored, len(tokens)))


def test_batches_padding_and_windows_against_the_plain_formula(folder, model):
    network, t = load_model(folder), list(range(60, 110))
    expected = {
        (2, 1): plain_log_likelihood(network, t[:2], 1),
        (9, 4): plain_log_likelihood(network, t[:9], 4),
        # The context is 16: a longer prompt loses its start, and more targets take further windows.
        (30, 5): plain_log_likelihood(network, t[13:30], 5),
        (30, 20): plain_log_likelihood(network, t[9:26], 16) + plain_log_likelihood(network, t[13:30], 4),
        (5, 0): 0.0,
    }
    found = model.likelihoods([(t[:length], scored) for length, scored in expected] * 40)
    assert [each.log for each in found] == pytest.approx(list(expected.values()) * 40, abs=1e-4)


def test_greedy_needs_every_target_to_be_the_likeliest():
    counting = counting_model()
    model = replace(counting, head=counting.head[:257])
    found = model.likelihoods([model.request("a", text) for text in ("bcd", "bce", "cde")])
    assert [each.greedy for each in found] == [True, False, False]


def test_white_space_belongs_to_the_continuation_and_nothing_follows_an_end_of_text(model):
    assert model.request("a ", "b") == (list(b"a b"), 2)
    assert model.request("", "b") == ([256, ord("b")], 1)
    assert model.request("a<|endoftext|>", "b") == ([ord("a"), 256, ord("b")], 1)


def test_a_continuation_that_merges_into_the_prompts_last_token_is_scored_whole(model, monkeypatch):
    pieces = {"the ca": [1, 2], "the cat": [1, 3]}
    monkeypatch.setattr(type(model), "encode", lambda _, text: pieces[text])
    assert model.request("the ca", "t") == ([1, 3], 1)


def test_normalising_divides_by_characters():
    item = Item("?", ("éé", "abc", ""), answer=1)
    assert correct_answers([item], [[-4.0, -5.0, -1.0]]) == {"acc": 0, "acc_norm": 1}
    assert correct_answers([item], [[-2.0, -2.0, -9.0]]) == {"acc": 0, "acc_norm": 1}


def test_accuracy_is_the_mean_over_items_with_its_standard_error(model, data):
    few_shot = FewShotTask.load(TaskFiles.at("arc_easy", data["arc_easy"]), 2)
    items = few_shot.prompts()
    marks = [correct_answers([item], choice_likelihoods(model, [item])) for item in items]
    score = accuracy(model, few_shot, RunningMean())
    for key in ("acc", "acc_norm"):
        values = [mark[key] for mark in marks]
        assert 0 < score[key] == pytest.approx(statistics.mean(values))
        assert score[f"{key}_stderr"] == pytest.approx(statistics.stdev(values) / math.sqrt(len(items)))


def test_a_broken_model_gets_no_score(model):
    with pytest.raises(InputError, match="not finite"):
        choice_likelihoods(replace(model, head=model.head * math.nan), [Item("?", ("a", "b"), 0)])


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_a_gpu_agrees_with_the_cpu(folder, model):
    requests = [(list(range(length)), length // 2) for length in range(2, 40)]
    on_gpu = open_run(folder, "best", (), torch.device("cuda")).likelihoods(requests)
    assert [each.log for each in on_gpu] == pytest.approx(
        [e.log for e in model.likelihoods(requests)], abs=1e-3
    )

"""What is measured of a model: its accuracy on a task, or its loss on blocks of tokens. This needs no torch."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import numpy as np

from harness.data import hub
from harness.data.documents import ENDINGS, format_of, split_documents
from harness.data.preparation import DocumentEncoder
from harness.data.pretokenised import require_gpt2_tokens
from harness.data.sources import HubPath, Source, absolute, find_files
from harness.data.tokenizers import Tokenizer, Tokens, load_tokenizer
from harness.data.tokens import TokenFiles, extend_digest, validation_blocks
from harness.errors import InputError
from harness.evaluation.tasks import FewShotTask, Item
from harness.runs import scores
from harness.runs.folder import RunFolder
from harness.runs.output import Output
from harness.runs.scores import Accuracy, Loss, ReferenceLoss, Score
from harness.spec import RunSpec
from harness.terminal import notice, progress

if TYPE_CHECKING:
    from harness.evaluation.model import LanguageModel, Request

T = TypeVar("T")
Sums = dict[str, float]

# An evaluation can stop and save after each chunk of this many items or blocks.
CHUNK = 16
_SHOWN_FILES = 10


@dataclass
class RunningMean:
    """Averages scores chunk by chunk. A subclass can save the sums over the first `done` inputs, and resume."""

    done: int = 0
    sums: Sums = field(default_factory=dict)

    def after_chunk(self, total: int) -> None:
        """A hook for subclasses."""

    def over(self, inputs: Sequence[T], summed_scores: Callable[[Sequence[T]], Sums]) -> Sums:
        for first in progress(range(self.done, len(inputs), CHUNK), "scoring batches"):
            chunk = inputs[first : first + CHUNK]
            self.sums = {key: self.sums.get(key, 0) + value for key, value in summed_scores(chunk).items()}
            self.done += len(chunk)
            self.after_chunk(len(inputs))
        return {key: value / len(inputs) for key, value in self.sums.items()}


class Measure(NamedTuple):
    """One score of one model, whether `eval` or a job of `reproduce` asks for it."""

    file: Path  # Where the score belongs, if it is stored.
    digest: str  # Of the items or tokens to score.
    compute: Callable[["LanguageModel", RunningMean], Score]

    def stored(self) -> Score | None:
        score = scores.read_score(self.file)
        return score if score and score.digest == self.digest else None

    def store(self, score: Score) -> None:
        earlier = scores.read_score(self.file)
        if earlier and earlier.digest != self.digest and earlier.is_current(self.digest):
            notice(f"{self.file} keeps its score on the whole task, so this one is not stored")
        else:
            score.write(self.file)


def task_measure(run: RunFolder, task: FewShotTask, limit: int | None) -> Measure:
    def compute(model: "LanguageModel", mean: RunningMean) -> Score:
        fields = accuracy(model, task, mean)
        return Accuracy(exam=task.digest, task=task.name, shots=task.shots, limit=limit, **fields)

    return Measure(scores.score_file(run, task.name, task.shots), task.digest, compute)


def loss_measure(run: RunFolder, name: str, tokenizer: str, blocks: Tokens) -> Measure:
    digest = extend_digest(tokenizer, blocks)

    def compute(model: "LanguageModel", mean: RunningMean) -> Score:
        loss = mean_loss(model, blocks, mean)
        return Loss(digest=digest, name=name, loss=loss, blocks=len(blocks), tokens=blocks[:, 1:].size)

    return Measure(scores.loss_file(run, name), digest, compute)


def reference_measure(output: Output, name: str, spec: RunSpec, files: TokenFiles) -> Measure:
    """The loss of the reference model of this name, on the blocks that `spec` validates on."""

    def compute(model: "LanguageModel", mean: RunningMean) -> Score:
        blocks = run_blocks(files, spec)
        scored_on = {"data_digest": files.digest, "blocks": len(blocks), "context": spec.model.context}
        loss = mean_loss(model, blocks, mean)
        return ReferenceLoss(dataset=spec.dataset, model=name, val_loss=loss, **scored_on)

    return Measure(scores.reference_file(output, name, spec), files.digest, compute)


def _finite_logs(model: "LanguageModel", requests: Sequence["Request"]) -> list[float]:
    logs = [likelihood.log for likelihood in model.likelihoods(requests)]
    if not all(map(math.isfinite, logs)):  # Otherwise the first choice would win, and look like a real score.
        raise InputError("the model's outputs are not finite, so its weights cannot be scored")
    return logs


def choice_likelihoods(model: "LanguageModel", items: Sequence[Item]) -> list[list[float]]:
    requests = [model.request(item.query, f" {choice}") for item in items for choice in item.choices]
    logs = iter(_finite_logs(model, requests))
    return [list(itertools.islice(logs, len(item.choices))) for item in items]


def correct_answers(items: Sequence[Item], logs: Sequence[Sequence[float]]) -> Sums:
    """`acc_norm` divides each log-likelihood by the choice's length in characters. In a tie the first wins."""
    counts = {"acc": 0.0, "acc_norm": 0.0}
    for item, plain in zip(items, logs, strict=True):
        choices = zip(plain, item.choices, strict=True)
        normalised = [log / len(text) if text else -math.inf for log, text in choices]
        for key, values in (("acc", plain), ("acc_norm", normalised)):
            counts[key] += values.index(max(values)) == item.answer
    return counts


def accuracy(model: "LanguageModel", task: FewShotTask, mean: RunningMean) -> dict[str, Any]:
    # Sorting by length keeps the padding in each chunk short.
    items = sorted(task.prompts(), key=lambda item: len(item.query) + max(map(len, item.choices)))
    accuracies = mean.over(items, lambda chunk: correct_answers(chunk, choice_likelihoods(model, chunk)))
    count = len(items)
    errors = {
        f"{key}_stderr": math.sqrt(p * (1 - p) / (count - 1)) if count > 1 else None
        for key, p in accuracies.items()
    }
    return {**accuracies, **errors, "items": count, "complete": task.why_incomplete is None}


def mean_loss(model: "LanguageModel", blocks: Tokens, mean: RunningMean) -> float:
    """The loss in nats per token. `blocks` has the shape (count, length + 1), to include the last target."""
    length: int = blocks.shape[1] - 1

    def summed_loss(chunk: Sequence[Tokens]) -> Sums:
        return {"loss": -sum(_finite_logs(model, [(block.tolist(), length) for block in chunk]))}

    return mean.over(list(blocks), summed_loss)["loss"] / length


def run_blocks(files: TokenFiles, spec: RunSpec) -> Tokens:
    """The blocks that a run validates on."""
    files.verify()
    return validation_blocks(files.tokens("validation"), spec.model.context, spec.eval.tokens)


def _local_files(path: Path) -> Iterator[list[Path]]:
    """Yields every file of every split, in groups of one format."""
    found = find_files(absolute(path))
    for text in found.notices(_SHOWN_FILES):
        notice(text)
    if not found.splits:
        raise InputError(f"{path} holds no text to score: a file's name must end in one of {ENDINGS}")
    if len(found.splits) > 1:
        notice(f"{path} has several splits, and all are scored: {found.listed(found.used(), _SHOWN_FILES)}")
    for files in found.splits.values():
        yield from (list(group) for _, group in itertools.groupby(files, format_of))


def _hub_files(address: HubPath) -> Iterator[list[Path]]:
    """Yields the files of one split. Each is downloaded only when the scored text reaches it."""
    address.resolve("loss")
    found = address.files()
    dataset = address.dataset(found)
    split = next((split for split in ("validation", "test", "train") if split in dataset.files), None)
    if split is None:
        raise InputError(f"{address} holds no text to score: a file's name must end in one of {ENDINGS}")
    for text in (*found.notices(_SHOWN_FILES), f"the {split} split of {address.pinned()} is scored"):
        notice(text)
    return ([file] for file in hub.shards("loss", dataset, split))


def _tokens(source: Source, tokenizer: Tokenizer, column: str) -> Iterator[Tokens]:
    encode = DocumentEncoder(tokenizer)
    for files in _hub_files(source) if isinstance(source, HubPath) else _local_files(source):
        if format_of(files[0]) == "tokens":
            require_gpt2_tokens(files, load_tokenizer("gpt2"))
        for document in split_documents(files, column):
            yield from encode(document)


def text_blocks(
    source: Source, tokenizer: Tokenizer, context: int, limit: int | None, column: str = "text"
) -> Tokens:
    """Cuts a user's text into blocks, in file order. With a limit, it reads only as much text as those need."""
    parts, count = [], 0
    for part in _tokens(source, tokenizer, column):
        parts.append(part)
        count += len(part)
        if limit and count > limit * context:
            count = limit * context + 1
            break
    if count <= context:
        raise InputError(f"{source} is too short: it has {count} tokens, and one block needs {context + 1}")
    return validation_blocks(np.concatenate(parts)[:count], context, count)

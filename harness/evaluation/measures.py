"""What `eval` measures of a model: its accuracy on a task, or its loss on some text."""

import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from harness.data.sources import Source
from harness.data.tokenizers import Tokens, load_tokenizer
from harness.data.tokens import extend_digest, required_tokens
from harness.evaluation.model import LanguageModel
from harness.evaluation.scoring import RunningMean, accuracy, mean_loss, run_blocks
from harness.evaluation.tasks import FewShotTask
from harness.evaluation.text import text_blocks
from harness.runs import scores
from harness.runs.folder import RunFolder
from harness.terminal import notice, say

SHOW_SECONDS = 30.0

Score = dict[str, Any]


class MeanWithProgress(RunningMean):
    def __init__(self) -> None:
        super().__init__()
        self.shown_at = time.monotonic()

    def after_chunk(self, total: int) -> None:
        if time.monotonic() - self.shown_at >= SHOW_SECONDS:
            say(f"  {self.done:,} of {total:,}")
            self.shown_at = time.monotonic()


class Measure(Protocol):
    def score(self, model: LanguageModel, run: RunFolder) -> Score:
        """Gives the fields of --json."""

    def describe(self, score: Score) -> str: ...

    def stored(self, run: RunFolder) -> Score | None:
        """The stored score of the run's best weights, if it is up to date."""

    def store(self, run: RunFolder, score: Score) -> None: ...


@dataclass
class Accuracy:
    task: FewShotTask
    limit: int | None

    def score(self, model: LanguageModel, run: RunFolder) -> Score:
        return {"shots": self.task.shots, **accuracy(model, self.task, MeanWithProgress())}

    def describe(self, score: Score) -> str:
        def percent(key: str) -> str:
            error = score[f"{key}_stderr"]
            return f"{key} {100 * score[key]:.2f}%" + ("" if error is None else f" ± {100 * error:.2f}")

        return f"{self.task.title}, {score['items']:,} items: {percent('acc')}, {percent('acc_norm')}"

    def stored(self, run: RunFolder) -> Score | None:
        task = self.task
        score = scores.current_score(scores.score_file(run, task.name, task.shots), "exam", task.digest)
        if score is None or score["exam"] != task.digest:
            return None
        return {key: score[key] for key in ("shots", *scores.ACCURACY_COLUMNS, "complete")}

    def store(self, run: RunFolder, score: Score) -> None:
        task = self.task
        if scores.has_score_on_items(run, task.name, task.shots, task.digest):
            notice([f"{run.path.name} keeps its score on the whole task, so this one is not stored"])
        else:
            scores.store_accuracy(run, task.name, task.shots, self.limit, task.digest, score)


@dataclass
class Loss:
    """The loss on a user's text, or else on the run's own validation blocks."""

    name: str
    source: Source | None
    limit: int | None
    column: str = "text"
    _blocks: dict[tuple[str, int], Tokens] = field(default_factory=dict)  # By tokenizer and context.

    def blocks(self, tokenizer: str, context: int) -> Tokens:
        assert self.source is not None
        if (tokenizer, context) not in self._blocks:
            blocks = text_blocks(self.source, load_tokenizer(tokenizer), context, self.limit, self.column)
            self._blocks[tokenizer, context] = blocks
        return self._blocks[tokenizer, context]

    def score(self, model: LanguageModel, run: RunFolder) -> Score:
        if self.source:
            blocks = self.blocks(model.tokenizer_name, model.context)
        else:
            files = required_tokens(
                run.data_digest(), run.path.name, ", or pass other text as --data loss=PATH"
            )
            blocks = run_blocks(files, run.spec)[: self.limit]
        loss = mean_loss(model, blocks, MeanWithProgress())
        return {"loss": loss, "blocks": len(blocks), "tokens": len(blocks) * model.context}

    def describe(self, score: Score) -> str:
        blocks, context = score["blocks"], score["tokens"] // score["blocks"]
        return f"loss {score['loss']:.4f} nats per token, over {blocks:,} blocks of {context:,} tokens"

    def _file_and_digest(self, run: RunFolder) -> tuple[Path, str]:
        tokenizer = run.spec.data.tokenizer
        digest = extend_digest(tokenizer, self.blocks(tokenizer, run.spec.model.context))
        return scores.loss_file(run, self.name), digest

    def stored(self, run: RunFolder) -> Score | None:
        file, digest = self._file_and_digest(run)
        score = scores.current_score(file, "digest", digest)
        return score and {key: score[key] for key in ("loss", "blocks", "tokens")}

    def store(self, run: RunFolder, score: Score) -> None:
        file, digest = self._file_and_digest(run)
        scores.write_score(file, {"name": self.name, "digest": digest, **score})

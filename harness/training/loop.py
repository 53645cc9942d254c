"""The training loop, for a CPU, one GPU and many nodes alike."""

import math
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict
from statistics import fmean

from baselines.optimisers import rate_factor
from harness.data.tokenizers import Tokens
from harness.data.tokens import (
    TokenFiles,
    TrainingBatches,
    extend_digest,
    map_ahead,
    validation_starts,
    windows,
)
from harness.runs.metrics import Line
from harness.spec import RunSpec
from harness.training.recorder import Recorder, TrainingState
from harness.training.trainer import Trainer

# A run whose loss is this many times that of a uniform guess does not recover.
DIVERGED_LOSS_FACTOR = 10
# This many batches are read at once, since on a network disk one batch's scattered reads can outlast a step.
READ_AHEAD = 16


def train(
    trainer: Trainer,
    files: TokenFiles,
    state: TrainingState,
    recorder: Recorder | None,
    should_stop: Callable[[], bool],
    utilisation: Callable[[float], float | None],
) -> bool:
    """Continues from `state`. Returns True once the run has finished, and False if it saved and stopped."""
    for line, stop in steps(trainer, files.tokens, state, should_stop, utilisation):
        if recorder:
            recorder.append(line)
        if line["step"] == 0:
            continue
        divergence = _divergence(trainer.spec, line)
        if divergence or line["step"] == trainer.spec.train.steps:
            if recorder:
                recorder.finish(divergence)
            return True
        if recorder and (stop or recorder.save_is_due):
            recorder.save()
        if stop:
            break
    return False


def steps(
    trainer: Trainer,
    tokens_of: Callable[[str], Tokens],
    state: TrainingState,
    should_stop: Callable[[], bool] = lambda: False,
    utilisation: Callable[[float], float | None] = lambda _: None,
) -> Iterator[tuple[Line, bool]]:
    """Takes the steps after `state`. Yields each one's line of metrics, and whether any rank wants to stop."""
    spec, ranks = trainer.spec, trainer.ranks
    validation = tokens_of("validation")
    starts = validation_starts(len(validation), spec.model.context, spec.eval.tokens)
    blocks = windows(validation, starts[ranks.share(len(starts))], spec.model.context)
    if state.step == 0:
        yield {"step": 0, "val_loss": trainer.validate(blocks), "seconds": 0.0}, False

    upcoming = range(state.step + 1, spec.train.steps + 1)
    shares = _own_shares(trainer, tokens_of("train"), upcoming)
    durations = []  # Of the steps since the last validation. A slow disk delays only some, so one says little.
    for step in upcoming:
        began = time.perf_counter()
        share = next(shares)
        loss, norm, teleport = trainer.step(step, trainer.stage_share(share))
        # The ranks agree on stopping in the same all-reduce that adds up the loss.
        train_loss, grad_norm, stop = ranks.sum(loss, norm / ranks.count, should_stop())
        state.batch_digest = extend_digest(state.batch_digest, ranks.gather(share, spec.train.batch_size))
        durations.append(time.perf_counter() - began)
        state.step, state.seconds = step, state.seconds + durations[-1]

        line: Line = {"step": step, "train_loss": train_loss, "grad_norm": grad_norm}
        line["lr_factor"] = rate_factor(spec.schedule, step, spec.train.steps)
        if teleport:
            line["teleport"] = asdict(teleport)
        if step % spec.eval.every == 0 or step == spec.train.steps:
            line["val_loss"], line["seconds"] = trainer.validate(blocks), state.seconds
            line["batch_digest"] = state.batch_digest
            line["tokens_per_second"] = spec.tokens_per_step / fmean(durations)
            if mfu := utilisation(line["tokens_per_second"]):
                line["utilisation"] = mfu
            durations.clear()
        yield line, bool(stop)


def _own_shares(trainer: Trainer, tokens: Tokens, steps: range) -> Iterator[Tokens]:
    """This rank's share of each step's batch, read while earlier steps compute."""
    spec = trainer.spec
    batches = TrainingBatches(tokens, spec.model.context, spec.train.batch_size, spec.seed)
    rows = trainer.ranks.share(spec.train.batch_size)
    return map_ahead(lambda step: batches(step, rows), steps, READ_AHEAD)


def _divergence(spec: RunSpec, line: Line) -> str | None:
    worst_loss = DIVERGED_LOSS_FACTOR * math.log(spec.vocabulary)
    for name, limit in (("train_loss", worst_loss), ("val_loss", worst_loss), ("grad_norm", math.inf)):
        if isinstance(value := line.get(name), float) and not value < limit:  # This is also true of NaN.
            return f"{name} was {value:.4g} at step {line['step']}"
    return None

"""Everything that a training run writes. Only rank 0 has a recorder."""

import math
import time
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor

from baselines.energies import log_interaction_energy, potential_energy
from baselines.model import GPT
from baselines.plugin import Metric, measure
from harness.data.tokens import TokenFiles, validation_starts, windows
from harness.errors import InputError
from harness.runs import trunks
from harness.runs.attempt_log import AttemptLog
from harness.runs.folder import RunFolder
from harness.runs.integrity import checked_weights, checksums, write_checksums
from harness.runs.metrics import Line, Metrics, MetricsWriter, finite
from harness.runs.records import Result
from harness.spec import ExecSettings, RunSpec
from harness.storage import Damaged
from harness.training import weights
from harness.training.tracking import Tracker
from harness.training.trainer import Trainer, in_section
from harness.training.weights import load_weights, model_weights, read_tensors, write_tensors

PROBE_SEQUENCES = 4


def probe_tokens(spec: RunSpec, files: TokenFiles, model: GPT) -> Tensor:
    """The first validation sequences, on which the energies and a plugin's own numbers are measured."""
    starts = validation_starts(files.count("validation"), spec.model.context, spec.eval.tokens)
    blocks = windows(files.tokens("validation"), starts[:PROBE_SEQUENCES], spec.model.context)
    return torch.from_numpy(blocks[:, :-1].astype("int64")).to(model.head.device)


def _result(run: RunFolder, files: TokenFiles, status: str, fields: dict[str, Any]) -> Result:
    context = run.spec.model.context
    validated = context * len(validation_starts(files.count("validation"), context, run.spec.eval.tokens))
    sizes = {"train_tokens": files.count("train"), "validation_tokens": validated}
    data = {**files.digests(), "complete_data": files.complete, **sizes}
    return Result.model_validate(finite({"id": run.spec.id, "status": status, **data, **fields}))


def done_result(run: RunFolder, files: TokenFiles, final_model: GPT | None) -> Result:
    fields = Metrics.read(run.metrics).summary()
    if final_model is not None:
        energies = _energies(final_model, probe_tokens(run.spec, files, final_model))
        fields |= {"scalars": final_model.scalars(), "energies": energies}
    return _result(run, files, "done", fields)


@torch.no_grad()
def _energies(model: GPT, tokens: Tensor) -> list[dict[str, float]]:
    """Both energies before the first block and after each one, averaged over the sequences."""
    with model.uncompiled(), model.evaluating():
        return [
            {
                "log_interaction": log_interaction_energy(x).mean().item(),
                "potential": potential_energy(x, model.settings.activation).mean().item(),
            }
            for x in model.trajectory(tokens)
        ]


def rebuild_result(attempt_log: AttemptLog, files: TokenFiles, model: GPT) -> None:
    """Writes the result of a run that has made all its steps, and trains nothing."""
    run, spec = attempt_log.run, attempt_log.run.spec
    if not Metrics.read(run.metrics).has_every_step(spec.train.steps):
        raise Damaged(
            f"{run.result_file} is lost, and {run.metrics.name} has lost lines, so it cannot be rebuilt: restore "
            f"them from a copy, or move {run.path} out of the output folder to train the run again"
        )
    if options := [old.execution for old in attempt_log.earlier if old.execution]:
        torch.set_num_threads(options[-1]["threads"])  # The energies' last bits depend on it.
    notice = f"{run.result_file.name} was lost, and was rebuilt from the log"
    try:
        load_weights(model, read_tensors(checked_weights(run, "final"))[0])
    except InputError:
        result = done_result(run, files, None)
        notice += ". It lacks the learned scalars and the energies, as the final weights are gone too"
    else:
        result = done_result(run, files, model)
    if recorded := checksums(run):
        write_checksums(run, result, keep=recorded)
    elif attempt_log.earlier and all(old.outcome != "done" for old in attempt_log.earlier):
        write_checksums(run, result)  # The last attempt was killed before it had written any.
    else:
        result = result.model_copy(update={"has_checksums": False})
        notice += ". It has no checksums"
    attempt_log.withdraw(notice)
    result.write(run.result_file)
    run.discard_checkpoints()


@dataclass
class TrainingState:
    """What a checkpoint holds beside its tensors."""

    step: int = 0
    batch_digest: str = ""
    # Optimiser steps and the wait for their data count, but not validation or compilation.
    seconds: float = 0.0
    best_val_loss: float = math.inf
    best_step: int = 0
    metrics_bytes: int = 0


class Recorder:
    def __init__(
        self,
        attempt_log: AttemptLog,
        trainer: Trainer,
        files: TokenFiles,
        state: TrainingState,
        best: dict[str, Tensor],
        asked: ExecSettings,
        plugin_metrics: Mapping[str, Metric],
    ) -> None:
        self.attempt_log, self.trainer, self.files, self.state = attempt_log, trainer, files, state
        self.run = attempt_log.run
        # The best weights are kept in memory and in each checkpoint, so an older checkpoint restores them too.
        self.best = best
        self.metrics = MetricsWriter(self.run.metrics, state.metrics_bytes, state.step)
        self.tracker = Tracker(asked.wandb_project, self.run, attempt_log.notice)
        self.plugin_metrics = plugin_metrics
        self.probe = probe_tokens(trainer.spec, files, trainer.model)
        self.interval = asked.checkpoint_seconds
        self.last_save = time.monotonic()

    def append(self, line: Line) -> None:
        state = self.state
        loss = line.get("val_loss")
        if line["step"] and loss is not None and loss < state.best_val_loss:
            state.best_val_loss, state.best_step = loss, line["step"]
            current = model_weights(self.trainer.model)
            self.best = {name: weight.to("cpu", copy=True) for name, weight in current.items()}
        if "val_loss" in line and (logged := self._measure_plugin_metrics()):
            line["logged"] = logged
        self.metrics.append(line, self.files.digests())
        self.tracker.append(line)
        self.attempt_log.reached(line["step"])
        if "val_loss" in line:
            print(f"step {line['step']}: validation loss {line['val_loss']:.4f}")

    def _measure_plugin_metrics(self) -> dict[str, list[float | None]]:
        """They are no part of the result, so a fault in one must not end a run of many hours."""
        try:
            return measure(self.trainer.model, self.plugin_metrics, self.probe) if self.plugin_metrics else {}
        except Exception as error:
            self.plugin_metrics = {}
            self.attempt_log.notice(
                f"a plugin's metric failed at step {self.state.step}, so this attempt logs no more of them: "
                f"{type(error).__name__}: {error}"
            )
            return {}

    @property
    def save_is_due(self) -> bool:
        is_trunk = self.state.step == self.run.spec.trunk_steps
        return is_trunk or time.monotonic() - self.last_save >= self.interval

    def save(self) -> None:
        self.attempt_log.require_folder()
        self.state.metrics_bytes = self.metrics.sync()
        tensors = self.trainer.state_dict() | in_section("best", self.best)
        checkpoint = weights.save(self.run, self.state.step, tensors, asdict(self.state))
        if self.state.step == self.run.spec.trunk_steps:
            trunks.keep(self.run, checkpoint)
        self.attempt_log.saved(self.state.step)
        self.last_save = time.monotonic()

    def finish(self, divergence: str | None) -> None:
        run, state, model = self.run, self.state, self.trainer.model
        self.attempt_log.require_folder()
        self.metrics.sync()
        if divergence:
            result = _result(run, self.files, "diverged", {"step": state.step, "cause": divergence})
        else:
            write_tensors(run.weights("best"), self.best, {"step": state.best_step})
            write_tensors(run.weights("final"), model_weights(model), {"step": state.step})
            result = done_result(run, self.files, model)
        write_checksums(run, result)
        self.attempt_log.end(result.status, divergence or "")
        result.write(run.result_file)
        if not divergence:  # A faulty GPU can cause a divergence, so the checkpoints before one are kept.
            run.discard_checkpoints()

    def close(self) -> None:
        self.tracker.close()
        self.metrics.close()

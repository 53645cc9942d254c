"""Everything that a training run writes. Only rank 0 has a recorder."""

import math
import time
from collections.abc import Mapping
from dataclasses import asdict, dataclass

from torch import Tensor

from baselines.metrics import Metric, measure
from harness.data.tokens import TokenFiles
from harness.runs.attempt_log import AttemptLog
from harness.runs.integrity import write_checksums
from harness.runs.metrics import Line, MetricsWriter
from harness.spec import ExecSettings
from harness.training import checkpoints
from harness.training.result import data_record, diverged_result, done_result, probe_tokens
from harness.training.tracking import Tracker
from harness.training.trainer import Trainer, in_section
from harness.training.weights import model_weights, write_tensors


@dataclass
class TrainingState:
    """What a checkpoint holds beside its tensors."""

    step: int = 0
    batch_digest: str = ""
    seconds: float = 0.0  # Only optimiser steps count, not validation or compilation.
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
            self.best = {
                name: w.to("cpu", copy=True) for name, w in model_weights(self.trainer.model).items()
            }
        if "val_loss" in line and (logged := self._measure_plugin_metrics()):
            line["logged"] = logged
        self.metrics.append(line, data_record(self.files))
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
        return time.monotonic() - self.last_save >= self.interval

    def save(self) -> None:
        self.attempt_log.require_folder()
        self.state.metrics_bytes = self.metrics.sync()
        tensors = self.trainer.state_dict() | in_section("best", self.best)
        checkpoints.save(self.run, self.state.step, tensors, asdict(self.state))
        self.attempt_log.saved(self.state.step)
        self.last_save = time.monotonic()

    def finish(self, divergence: str | None) -> None:
        run, state, model = self.run, self.state, self.trainer.model
        self.attempt_log.require_folder()
        self.metrics.sync()
        if divergence:
            result = diverged_result(run, self.files, state.step, divergence)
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

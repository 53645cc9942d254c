"""Everything that a training run writes. Only rank 0 has a recorder."""

import math
import time
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor

from baselines.energies import log_interaction_energy, potential_energy
from baselines.model import GPT
from harness.data.tokenizers import Tokens
from harness.data.tokens import TokenFiles
from harness.runs.attempt_log import AttemptLog
from harness.spec import ExecSettings
from harness.training import checkpoints
from harness.training.metrics import MetricsFile, finite
from harness.training.tracking import Tracker
from harness.training.trainer import Trainer, in_section
from harness.training.weights import model_weights, write_tensors

ENERGY_SEQUENCES = 4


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
        state: TrainingState,
        best: dict[str, Tensor],
        asked: ExecSettings,
    ) -> None:
        self.attempt_log, self.trainer, self.state, self.run = (
            attempt_log,
            trainer,
            state,
            attempt_log.run,
        )
        # The best weights are kept in memory and in each checkpoint, so an older checkpoint restores them too.
        self.best = best
        self.metrics = MetricsFile(self.run.metrics, state.metrics_bytes)
        self.tracker = Tracker(asked.wandb_project, self.run, attempt_log.notice)
        self.interval = asked.checkpoint_seconds
        self.last_save = time.monotonic()

    def append(self, line: dict[str, Any]) -> None:
        state = self.state
        if line["step"] and line.get("val_loss", math.inf) < state.best_val_loss:
            state.best_val_loss, state.best_step = line["val_loss"], line["step"]
            self.best = {
                name: w.to("cpu", copy=True) for name, w in model_weights(self.trainer.model).items()
            }
        self.metrics.append(line)
        self.tracker.append(line)
        self.attempt_log.reached(line["step"])
        if "val_loss" in line:
            print(f"step {line['step']}: validation loss {line['val_loss']:.4f}")

    @property
    def save_is_due(self) -> bool:
        return time.monotonic() - self.last_save >= self.interval

    def save(self) -> None:
        self.state.metrics_bytes = self.metrics.sync()
        tensors = self.trainer.state_dict() | in_section("best", self.best)
        checkpoints.save(self.run, self.state.step, tensors, asdict(self.state))
        self.attempt_log.saved(self.state.step)
        self.last_save = time.monotonic()

    def finish(self, last: dict[str, Any], files: TokenFiles, blocks: Tokens, divergence: str | None) -> None:
        state, model = self.state, self.trainer.model
        self.metrics.sync()
        result: dict[str, Any] = {
            "id": self.run.spec.id,
            "status": "diverged" if divergence else "done",
            "step": state.step,
            "data_digest": files.digest,
            "complete_data": files.complete,
        }
        if divergence:
            result["cause"] = divergence
        else:
            write_tensors(self.run.weights("best"), self.best, {"step": state.best_step})
            write_tensors(self.run.weights("final"), model_weights(model), {"step": state.step})
            result |= {
                "best_val_loss": state.best_val_loss,
                "best_step": state.best_step,
                "final_val_loss": last["val_loss"],
                "final_train_loss": last["train_loss"],
                "batch_digest": state.batch_digest,
                "seconds": state.seconds,
                "scalars": model.scalars(),
                "energies": _energies(model, blocks[:ENERGY_SEQUENCES, :-1]),
            }
        self.attempt_log.end(result["status"], divergence or "")
        self.run.write_result(finite(result))
        if not divergence:  # A faulty GPU can cause a divergence, so the checkpoints before one are kept.
            self.run.discard_checkpoints()

    def close(self) -> None:
        self.tracker.close()
        self.metrics.close()


@torch.no_grad()
def _energies(model: GPT, inputs: Tokens) -> list[dict[str, float]]:
    """Both energies before the first block and after each one, averaged over the sequences."""
    tokens = torch.from_numpy(inputs.astype("int64")).to(model.head.device)
    with torch.compiler.set_stance("force_eager"):
        return [
            {
                "log_interaction": log_interaction_energy(x).mean().item(),
                "potential": potential_energy(x).mean().item(),
            }
            for x in model.trajectory(tokens)
        ]

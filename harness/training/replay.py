"""Trains a run's first steps again, in memory, and compares their losses with those in its log."""

from dataclasses import asdict, dataclass
from itertools import islice

import torch

from harness.data.tokens import TokenFiles
from harness.hardware import usable_cpus
from harness.rules import RuleRegistry
from harness.runs.folder import RunFolder
from harness.runs.metrics import Line, Metrics, finite
from harness.runs.records import Attempt, counted_attempts
from harness.runs.snapshot import source_digest
from harness.spec import ExecSettings
from harness.training import execution, loop
from harness.training.ranks import hardware, joined, versions
from harness.training.recorder import TrainingState
from harness.training.trainer import Trainer
from harness.training.weights import build_model
from paper_tables.differences import differences
from slurm.job import Job

# How far a loss may be from the logged one where it cannot repeat bit for bit. Both bands are assumptions. The one
# for float32 is that of the recorded losses on an unknown platform, and bf16 rounds far more coarsely.
BANDS = {"float32": 0.001, "bf16": 0.02}


@dataclass
class Replay:
    steps: int
    tolerance: float
    differs_in: list[str]  # What keeps the replay from being exact, such as the hardware.
    largest_difference: float = 0.0
    problem: str | None = None


def replay(run: RunFolder, files: TokenFiles, registry: RuleRegistry, steps: int) -> Replay:
    """Stops at the first step that differs. The run's log must be whole."""
    spec, logged = run.spec, Metrics.read(run.metrics).lines()[: steps + 1]
    steps = len(logged) - 1
    begun = counted_attempts([attempt for attempt in run.attempts() if attempt.execution])
    attempts = [attempt for attempt in begun if attempt.from_step < max(1, steps)]
    first = attempts[0] if attempts else None
    on_gpu = torch.cuda.is_available() and not (first and first.execution.get("device") == "cpu")
    with joined(Job(), "cuda" if on_gpu else "cpu") as ranks:
        model = build_model(spec, registry).to(ranks.device)
        options = execution.choose(ExecSettings(), first, model, spec, ranks, usable_cpus())
        options.apply()
        now = Attempt("replay", source_digest(), hardware=hardware(ranks.device), versions=versions())
        now.execution = asdict(options)
        differs_in = _differences(attempts, now)
        found = Replay(steps, BANDS[spec.train.precision] if differs_in else 0.0, differs_in)
        with options.private_compiler_cache():
            trainer = Trainer(model, spec, options, ranks, registry.optimiser(spec))
            replayed = islice(loop.steps(trainer, files.tokens, TrainingState()), len(logged))
            for theirs, (ours, _) in zip(logged, replayed, strict=False):
                found.problem = _compare(found, theirs, finite(ours))
                if found.problem:
                    break
    return found


def _conditions(attempt: Attempt) -> dict[str, object]:
    """Everything that decides the last bits."""
    return {
        "hardware": attempt.hardware,
        "code": attempt.source,
        "torch version": [attempt.versions.get(name) for name in ("platform", "torch", "cuda", "rocm")],
        "execution options": attempt.execution,
    }


def _differences(attempts: list[Attempt], now: Attempt) -> list[str]:
    if not attempts:
        return ["what is known of its hardware"]
    ours = _conditions(now)
    differs_in = list(dict.fromkeys(key for old in attempts for key in differences(_conditions(old), ours)))
    is_repeatable = now.execution["deterministic"] or now.execution["device"] == "cpu"
    return differs_in + ([] if is_repeatable else ["the order of its sums, as exec.deterministic is off"])


def _compare(found: Replay, theirs: Line, ours: Line) -> str | None:
    step = ours["step"]
    if theirs.get("batch_digest") not in (None, ours.get("batch_digest")):
        return f"up to step {step}, the log records other batches than the replay trained on"
    for key in ("train_loss", "val_loss"):
        logged, replayed = theirs.get(key), ours.get(key)
        if logged == replayed:
            continue
        if isinstance(logged, float | int) and isinstance(replayed, float):
            found.largest_difference = max(found.largest_difference, abs(logged - replayed))
            if abs(logged - replayed) <= found.tolerance:
                continue
        allowed = f"at most {found.tolerance:g} is allowed" if found.tolerance else "they should be equal"
        return f"at step {step}, the log has the {key} {logged} and the replay {replayed}, but {allowed}"
    return None

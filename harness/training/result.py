"""What `result.json` holds. It follows from the log and the final weights, so a lost one can be rebuilt."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from baselines.energies import log_interaction_energy, potential_energy
from baselines.model import GPT
from harness.data.batches import extend_digest, validation_blocks
from harness.data.tokens import SPLITS, TokenFiles
from harness.errors import InputError
from harness.runs import metrics_log
from harness.runs.attempt_log import AttemptLog
from harness.runs.folder import RunFolder
from harness.spec import RunSpec
from harness.storage import Damaged, parsing
from harness.training.metrics import finite
from harness.training.weights import load_weights, read_tensors

PROBE_SEQUENCES = 4


def data_record(files: TokenFiles) -> dict[str, str]:
    splits = {f"{split}_data": files.split_digest(split) for split in SPLITS}
    return {"data_digest": files.digest, **splits}


def probe_tokens(spec: RunSpec, files: TokenFiles, model: GPT) -> Tensor:
    """The first validation sequences, on which the energies and a plugin's own numbers are measured."""
    blocks = validation_blocks(files.tokens("validation"), spec.model.context, spec.eval.tokens)
    return torch.from_numpy(blocks[:PROBE_SEQUENCES, :-1].astype("int64")).to(model.head.device)


def _result(run: RunFolder, files: TokenFiles, status: str, fields: dict[str, Any]) -> dict[str, Any]:
    spec = run.spec
    validated = validation_blocks(files.tokens("validation"), spec.model.context, spec.eval.tokens)[
        :, 1:
    ].size
    sizes = {"train_tokens": files.count("train"), "validation_tokens": validated}
    data = {**data_record(files), "complete_data": files.complete, **sizes}
    return dict(finite({"id": run.spec.id, "status": status, **data, **fields}))


def diverged_result(run: RunFolder, files: TokenFiles, step: int, cause: str) -> dict[str, Any]:
    return _result(run, files, "diverged", {"step": step, "cause": cause})


def done_result(run: RunFolder, files: TokenFiles, final_model: GPT | None) -> dict[str, Any]:
    with parsing(run.metrics):
        fields = metrics_log.summary(run.metric_bytes())
    if final_model is not None:
        energies = _energies(final_model, probe_tokens(run.spec, files, final_model))
        fields |= {"scalars": final_model.scalars(), "energies": energies}
    return _result(run, files, "done", fields)


@torch.no_grad()
def _energies(model: GPT, tokens: Tensor) -> list[dict[str, float]]:
    """Both energies before the first block and after each one, averaged over the sequences."""
    with torch.compiler.set_stance("force_eager"):
        return [
            {
                "log_interaction": log_interaction_energy(x).mean().item(),
                "potential": potential_energy(x, model.settings.activation).mean().item(),
            }
            for x in model.trajectory(tokens)
        ]


def batch_digest(spec: RunSpec, files: TokenFiles, steps: int, heartbeat: Callable[[], None]) -> str:
    """The running digest after this many steps. It reads every batch, so it is only for a lost record."""
    batches, digest = files.batches(spec), ""
    for step in range(1, steps + 1):
        digest = extend_digest(digest, batches(step))
        if step % 100 == 0:
            heartbeat()
    return digest


def rebuild_result(attempt_log: AttemptLog, files: TokenFiles, model: GPT) -> None:
    """Writes the result of a run that has made all its steps, and trains nothing."""
    run, spec = attempt_log.run, attempt_log.run.spec
    if not metrics_log.has_every_step(run.metric_bytes(), spec.train.steps):
        raise Damaged(
            f"{run.result_file} is lost, and {run.metrics.name} has lost lines, so it cannot be rebuilt: restore "
            f"them from a copy, or move {run.path} out of the output folder to train the run again"
        )
    if threads := next(
        (old.execution["threads"] for old in reversed(attempt_log.earlier) if old.execution), 0
    ):
        torch.set_num_threads(threads)  # The energies' last bits depend on it.
    notice = f"{run.result_file.name} was lost, and was rebuilt from the log"
    try:
        load_weights(model, read_tensors(run.checked_weights("final"))[0])
    except InputError:
        result = done_result(run, files, None)
        notice += ". It lacks the learned scalars and the energies, as the final weights are gone too"
    else:
        result = done_result(run, files, model)
    if "batch_digest" not in result:
        # An earlier release trained this run. It logged no digests, and made no checksums either.
        result["batch_digest"] = batch_digest(spec, files, spec.train.steps, attempt_log.write)
        del result["train_data"], result["validation_data"]
    elif recorded := run.checksums():
        run.write_checksums(result, keep=recorded)
    elif attempt_log.earlier and all(old.outcome != "done" for old in attempt_log.earlier):
        run.write_checksums(result)  # The last attempt was killed before it had written any.
    attempt_log.withdraw(notice)
    run.write_result(result)
    run.discard_checkpoints()

"""What `result.json` holds. It follows from the log and the final weights, so a lost one can be rebuilt."""

from typing import Any

import torch
from torch import Tensor

from baselines.energies import log_interaction_energy, potential_energy
from baselines.model import GPT
from harness.data.tokens import SPLITS, TokenFiles, validation_blocks
from harness.errors import InputError
from harness.runs.attempt_log import AttemptLog
from harness.runs.folder import RunFolder
from harness.runs.integrity import checked_weights, checksums, write_checksums
from harness.runs.metrics import Metrics, finite
from harness.runs.records import Result, TokenDigests
from harness.spec import RunSpec
from harness.storage import Damaged
from harness.training.weights import load_weights, read_tensors

PROBE_SEQUENCES = 4


def data_record(files: TokenFiles) -> TokenDigests:
    train, validation = map(files.split_digest, SPLITS)
    return TokenDigests(data_digest=files.digest, train_data=train, validation_data=validation)


def probe_tokens(spec: RunSpec, files: TokenFiles, model: GPT) -> Tensor:
    """The first validation sequences, on which the energies and a plugin's own numbers are measured."""
    blocks = validation_blocks(files.tokens("validation"), spec.model.context, spec.eval.tokens)
    return torch.from_numpy(blocks[:PROBE_SEQUENCES, :-1].astype("int64")).to(model.head.device)


def _result(run: RunFolder, files: TokenFiles, status: str, fields: dict[str, Any]) -> Result:
    spec = run.spec
    validated = validation_blocks(files.tokens("validation"), spec.model.context, spec.eval.tokens)[
        :, 1:
    ].size
    sizes = {"train_tokens": files.count("train"), "validation_tokens": validated}
    data = {**data_record(files).stored(), "complete_data": files.complete, **sizes}
    return Result.model_validate(finite({"id": run.spec.id, "status": status, **data, **fields}))


def diverged_result(run: RunFolder, files: TokenFiles, step: int, cause: str) -> Result:
    return _result(run, files, "diverged", {"step": step, "cause": cause})


def done_result(run: RunFolder, files: TokenFiles, final_model: GPT | None) -> Result:
    fields = Metrics.read(run.metrics).summary()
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


def rebuild_result(attempt_log: AttemptLog, files: TokenFiles, model: GPT) -> None:
    """Writes the result of a run that has made all its steps, and trains nothing."""
    run, spec = attempt_log.run, attempt_log.run.spec
    if not Metrics.read(run.metrics).has_every_step(spec.train.steps):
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

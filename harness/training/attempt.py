"""One attempt at a run: checks its inputs, restores the newest checkpoint, and enters the loop."""

from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path

from torch import Tensor

from baselines.model import GPT
from harness.data.tokens import TokenFiles
from harness.errors import InputError
from harness.hardware import mfu
from harness.rules import RuleRegistry
from harness.runs import trunks
from harness.runs.attempt_log import BUDGET_CAUSE, AttemptLog
from harness.runs.folder import RunFolder
from harness.runs.integrity import checked_log, checkpoint_is_whole
from harness.runs.output import Output
from harness.runs.records import Formulas
from harness.spec import ExecSettings
from harness.storage import Damaged, link_or_copy, write_bytes
from harness.training import execution, loop, probe, weights
from harness.training.execution import Execution
from harness.training.ranks import Ranks, hardware, versions
from harness.training.recorder import Recorder, TrainingState, rebuild_result
from harness.training.trainer import Trainer, section
from harness.training.weights import build_model, read_tensors
from slurm.job import Interrupted, Job


def attempt(
    job: Job,
    ranks: Ranks,
    run: RunFolder,
    attempt_log: AttemptLog | None,
    files: TokenFiles,
    asked: ExecSettings,
    registry: RuleRegistry,
) -> None:
    """Only rank 0 has an attempt log. It chooses the options and the checkpoint, and tells the other ranks."""
    spec = run.spec
    model = build_model(spec, registry).to(ranks.device)
    if attempt_log:
        _require_own_tokens(attempt_log, files)
    if ranks.broadcast(attempt_log is not None and run.has_all_steps()):
        if attempt_log:
            rebuild_result(attempt_log, files, model)
        return
    chosen = None
    if attempt_log:
        checkpoint = weights.newest_valid(run, attempt_log.attempt.saved_step, attempt_log.notice)
        _take_or_check_probe(run, registry, is_resuming=checkpoint is not None)
        checkpoint = checkpoint or _branch_off(attempt_log, asked, ranks, registry)
        chosen = _choose_options(attempt_log, checkpoint, asked, model, ranks, job.cpus), checkpoint
        _add_full_size_probe(run, probe.formulas_of(spec, chosen[0]))
    options, checkpoint = ranks.broadcast(chosen) or (Execution(), None)
    options.apply()
    flops = registry.flops_per_token(spec)

    def utilisation(tokens_per_second: float) -> float | None:
        return mfu(tokens_per_second * flops / ranks.count, hardware(ranks.device))

    def should_stop() -> bool:
        return job.stop_requested or (attempt_log is not None and attempt_log.budget_is_spent())

    with options.private_compiler_cache(), ExitStack() as stack:
        trainer = Trainer(model, spec, options, ranks, registry.optimiser(spec))
        state, best_weights = _restore(trainer, checkpoint)
        recorder = None
        if attempt_log:
            recorder = Recorder(attempt_log, trainer, files, state, best_weights, asked, registry.metrics)
            stack.callback(recorder.close)
        del best_weights
        finished = loop.train(trainer, files, state, recorder, should_stop, utilisation)
    # No rank may leave before rank 0 has saved, or srun would end them all.
    [signalled] = ranks.sum(job.stop_requested)
    if not finished and signalled:
        raise Interrupted(f"asked to stop, and saved at step {state.step}")
    if not finished and attempt_log:
        attempt_log.end("interrupted", BUDGET_CAUSE)


def _restore(trainer: Trainer, checkpoint: Path | None) -> tuple[TrainingState, dict[str, Tensor]]:
    """Loads the checkpoint into the trainer. Returns how far the run has come, and its best weights so far."""
    if checkpoint is None:
        return TrainingState(), {}
    tensors, metadata = read_tensors(checkpoint)
    trainer.load_state_dict(tensors)
    return TrainingState(**metadata), section(tensors, "best")


def _take_or_check_probe(run: RunFolder, registry: RuleRegistry, is_resuming: bool) -> None:
    """The command has checked the code already, but what a plugin imports may have changed while the job waited."""
    stored = run.probe() if is_resuming else None
    if stored is None:
        probe.take_probe(run.spec, registry).write(run.probe_file)
    elif not probe.repeats(stored, run.spec, registry):
        raise InputError(
            "the run began with other code, and this job's code gives other losses: undo the change, or repeat "
            "the `reproduce` command with --retrain"
        )


def _add_full_size_probe(run: RunFolder, formulas: Formulas) -> None:
    if (stored := run.probe()) and formulas not in stored.full_size:
        numbers = stored.full_size | {formulas: probe.full_size_numbers(run.spec, formulas)}
        stored.model_copy(update={"full_size": numbers}).write(run.probe_file)


def _require_own_tokens(attempt_log: AttemptLog, files: TokenFiles) -> None:
    run = attempt_log.run
    files.verify()
    files.require_length(run.spec.model.context)
    with Output(run.path.parent.parent).starting_on(run, files):
        attempt_log.attempt.data_digest = files.digest
        attempt_log.write()


def _branch_off(
    attempt_log: AttemptLog, asked: ExecSettings, ranks: Ranks, registry: RuleRegistry
) -> Path | None:
    """Makes the run a copy of the longest trunk that it would have trained alike, and returns its checkpoint."""
    run = attempt_log.run
    # An earlier attempt may have been killed half-way through this.
    attempt_log.earlier = [old for old in attempt_log.earlier if not old.trunk_of]
    for trunk in trunks.stored_for(Output(run.path.parent.parent), run.spec):
        if not (theirs := trunk.run.probe()) or trunk.run.data_digest() != attempt_log.attempt.data_digest:
            continue
        attempts = trunk.attempts()
        if not all(execution.could_repeat(each, asked, ranks) for each in attempts):
            continue
        try:
            if not probe.repeats(theirs, trunk.run.spec, registry):
                continue
            if not checkpoint_is_whole(trunk.file):
                raise Damaged(f"{trunk.file} is damaged")
            log = checked_log(trunk.run).content[: read_tensors(trunk.file, "none/")[1]["metrics_bytes"]]
            if log.count(b"\n") != trunk.step + 1 or not log.endswith(b"\n"):
                raise Damaged(f"{trunk.run.metrics} does not go with {trunk.file.name}")
        except (Damaged, FileNotFoundError) as error:
            attempt_log.notice(f"the trunk's steps are trained again, as {error}")
            continue
        write_bytes(run.metrics, log)
        attempt_log.earlier += attempts
        attempt_log.write()
        link_or_copy(trunk.file, run.checkpoints / trunk.checkpoint_name)
        print(f"starting at step {trunk.step}, from the trunk of {trunk.run.path.name}")
        return run.checkpoints / trunk.checkpoint_name
    return None


def _choose_options(
    attempt_log: AttemptLog, checkpoint: Path | None, asked: ExecSettings, model: GPT, ranks: Ranks, cpus: int
) -> Execution:
    run, now = attempt_log.run, attempt_log.attempt
    now.from_step = now.step = now.saved_step = weights.step_of(checkpoint) if checkpoint else 0
    previous = next((earlier for earlier in reversed(attempt_log.earlier) if earlier.execution), None)
    options = execution.choose(asked, previous, model, run.spec, ranks, cpus)
    now.execution = asdict(options)
    now.hardware, now.versions = hardware(ranks.device), versions()
    if previous and checkpoint:
        for change in execution.changes(previous, now):
            attempt_log.notice(change)
    elif previous:
        print("warning: the last attempt ended before its first checkpoint, so this one starts at step 0")
    attempt_log.write()
    return options

"""`eval`, `sample` and `export`: what is done with one trained model."""

import itertools
import math
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from harness import places
from harness.errors import InputError, unknown
from harness.evaluation.catalogue import BENCHMARKS, REFERENCE_CONTEXT, REFERENCES
from harness.evaluation.copies import hub_copy, local_copy
from harness.evaluation.exam import Exam
from harness.evaluation.export import export_run
from harness.evaluation.jobs import store_reference
from harness.evaluation.measures import accuracy, mean_loss
from harness.evaluation.model import LanguageModel, best_device, open_named, open_run
from harness.evaluation.sampling import as_text, continuation
from harness.evaluation.scores import reference_groups
from harness.evaluation.tally import Tally
from harness.evaluation.texts import own_blocks, own_tokens, text_blocks
from harness.runs.folder import RunFolder
from harness.runs.output import Output
from harness.terminal import notice, print_json, say

TASKS = ("loss", *BENCHMARKS)
SHOW_SECONDS = 30.0

# The result as --json gives it, and as a person reads it.
Shown = tuple[dict[str, Any], str]


class _ShownTally(Tally):
    def __init__(self) -> None:
        super().__init__()
        self.shown_at = time.monotonic()

    def advanced(self, total: int) -> None:
        if time.monotonic() - self.shown_at >= SHOW_SECONDS:
            say(f"  {self.done:,} of {total:,}")
            self.shown_at = time.monotonic()


def _refuse_misuse(
    model: str, task: str, shots: int, limit: int | None, data: Mapping[str, Path], out: Path | None
) -> None:
    if task not in TASKS:
        raise unknown("task", task, TASKS)
    # Data for the other downstream task do no harm. With `loss` they would pass for the text that is scored.
    usable = ("loss", "gpt2") if task == "loss" else (*BENCHMARKS, "gpt2")
    for name, path in data.items():
        if name not in usable:
            raise InputError(f"--task {task} does not read --data {name}=PATH: pass --data {task}=PATH")
        if not path.exists():
            raise InputError(f"--data {name}={path}: there is no such file or folder")
    if task == "loss" and shots:
        raise InputError(f"--shots is for {' and '.join(BENCHMARKS)}: leave it out with --task loss")
    if out and (model not in REFERENCES or task != "loss" or limit or "loss" in data):
        raise InputError(
            f"--out stores the loss of {' or '.join(REFERENCES)} on all of a folder's validation tokens: "
            "use it with one of those and --task loss, without --limit or --data loss=PATH"
        )
    if model in REFERENCES and task == "loss" and not out and "loss" not in data:
        raise InputError(f"{model} has no validation tokens of its own: pass --data loss=PATH, or --out OUT")


def _accuracy(model: LanguageModel, exam: Exam) -> Shown:
    notice(filter(None, [exam.shortfall]))
    score = accuracy(model, exam, _ShownTally())

    def percent(key: str) -> str:
        error = score[f"{key}_stderr"]
        return f"{key} {100 * score[key]:.2f}%" + ("" if error is None else f" ± {100 * error:.2f}")

    text = f"{exam.title}, {score['items']:,} items: {percent('acc')}, {percent('acc_norm')}"
    return {"shots": exam.shots, **score}, text


def _loss(model: LanguageModel, run: RunFolder, text: Path | None, limit: int | None) -> Shown:
    if text:
        blocks = text_blocks(text, model.tokenizer, model.context, limit)
    else:
        blocks = own_blocks(own_tokens(run), run.spec)[:limit]
    loss = mean_loss(model, blocks, _ShownTally())
    result = {"loss": loss, "blocks": len(blocks), "tokens": len(blocks) * model.context}
    return result, f"loss {loss:.4f} nats a token, over {len(blocks):,} blocks of {model.context:,} tokens"


def _losses_for_report(model: LanguageModel, name: str, output: Output) -> Shown:
    groups = reference_groups(output.planned_runs())
    started = [next((run for run in map(output.run, group) if run.data_digest()), None) for group in groups]
    runs = [(run, own_tokens(run)) for run in started if run]
    if not runs:
        raise InputError(
            f"{output.shown} has no started run that {name} can be set beside. That takes the gpt2 tokenizer, "
            f"a context of at most {REFERENCE_CONTEXT}, and one context and eval.tokens for a data set's runs"
        )
    rows: list[dict[str, Any]] = [
        {
            "dataset": run.spec.dataset,
            "loss": store_reference(output, name, model, run.spec, files, _ShownTally()),
        }
        for run, files in runs
    ]
    say(f"Stored. `yuriibench report {output.shown}` adds it to the report.")
    text = "\n".join(f"{row['dataset']}: loss {row['loss']:.4f} nats a token" for row in rows)
    return {"loss": rows[0]["loss"] if len(rows) == 1 else None, "datasets": rows}, text


def evaluate(
    model: str,
    task: str,
    *,
    shots: int,
    limit: int | None,
    data: Mapping[str, Path],
    weights: str,
    plugins: Sequence[Path],
    out: Path | None,
    as_json: bool,
) -> None:
    _refuse_misuse(model, task, shots, limit, data, out)

    def opened() -> LanguageModel:
        """Called after the other inputs were checked, as it may be a long download."""
        return open_named(model, weights, plugins, best_device(), data.get("gpt2"))

    if task in BENCHMARKS:
        exam = Exam.of(local_copy(task, data[task]) if task in data else hub_copy(task), shots, limit)
        result, text = _accuracy(opened(), exam)
    elif out:
        output = Output.existing(out)
        result, text = _losses_for_report(opened(), model, output)
    else:
        result, text = _loss(opened(), RunFolder(Path(model)), data.get("loss"), limit)
    if as_json:
        print_json({"model": model, "task": task, **result})
    else:
        print(text)


def sample(
    run: Path,
    *,
    prompt: str,
    tokens: int,
    temperature: float,
    top_k: int | None,
    seed: int,
    weights: str,
    plugins: Sequence[Path],
) -> None:
    if not 0 <= temperature < math.inf:
        raise InputError(f"--temperature must be a number from 0 up, not {temperature}")
    if prompt != prompt.encode(errors="replace").decode():
        raise InputError("--prompt is not UTF-8: check the terminal's encoding")
    model = open_run(run, weights, plugins, best_device())
    drawn = list(itertools.islice(continuation(model, prompt, temperature, top_k, seed), tokens))
    print(prompt + as_text(model.tokenizer, drawn))


def export(run: Path, *, out: Path | None, weights: str, plugins: Sequence[Path]) -> None:
    source = RunFolder(run)
    folder = out or places.results() / "exports" / f"{source.spec.id}-{weights}"
    loadable = export_run(source, folder, weights, plugins)
    print(f"Wrote the {weights} weights to {folder / 'weights.safetensors'}")
    if loadable:
        print(f"transformers loads the folder: AutoModelForCausalLM.from_pretrained({str(folder)!r})")
    else:
        print(f"transformers has no architecture for the rule {source.spec.rule}")

"""`eval`, `sample` and `export`: the commands that use one trained model."""

import itertools
import math
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from harness import places
from harness.data.tokens import TokenFiles, cached_tokens
from harness.errors import InputError, unknown
from harness.evaluation.evaluator import store_reference_loss
from harness.evaluation.export import export_run
from harness.evaluation.model import LanguageModel, best_device, open_named, open_run
from harness.evaluation.sampling import as_text, continuation
from harness.evaluation.scoring import RunningMean, accuracy, mean_loss, run_blocks, text_blocks
from harness.evaluation.tasks import FewShotTask, TaskFiles
from harness.runs.folder import RunFolder
from harness.runs.output import Output
from harness.runs.scores import first_started, reference_groups
from harness.suites.downstream import BENCHMARKS, REFERENCE_CONTEXT, REFERENCES
from harness.suites.selection import DataPaths
from harness.terminal import notice, print_json, say

TASKS = ("loss", *BENCHMARKS)
SHOW_SECONDS = 30.0

# A result's fields for --json, and its text for the terminal.
Result = tuple[dict[str, Any], str]


class _MeanWithProgress(RunningMean):
    def __init__(self) -> None:
        super().__init__()
        self.shown_at = time.monotonic()

    def after_chunk(self, total: int) -> None:
        if time.monotonic() - self.shown_at >= SHOW_SECONDS:
            say(f"  {self.done:,} of {total:,}")
            self.shown_at = time.monotonic()


def _check_options(
    model: str, task: str, shots: int, limit: int | None, data: Mapping[str, Path], out: Path | None
) -> None:
    if task not in TASKS:
        raise unknown("task", task, TASKS)
    # Data for the other downstream task are harmless. With `loss`, a user could mistake them for the scored text.
    usable = ("loss", "gpt2") if task == "loss" else (*BENCHMARKS, "gpt2")
    for name in data:
        if name not in usable:
            raise InputError(f"--task {task} does not read --data {name}=PATH: pass --data {task}=PATH")
    if task == "loss" and shots:
        raise InputError(f"--shots is for {' and '.join(BENCHMARKS)}: leave it out with --task loss")
    if out and (model not in REFERENCES or task != "loss" or limit or "loss" in data):
        raise InputError(
            f"--out stores the loss of {' or '.join(REFERENCES)} on all of a folder's validation tokens: "
            "use it with one of those and --task loss, without --limit or --data loss=PATH"
        )
    if model in REFERENCES and task == "loss" and not out and "loss" not in data:
        raise InputError(f"{model} has no validation tokens of its own: pass --data loss=PATH, or --out OUT")


def _accuracy(model: LanguageModel, task: FewShotTask) -> Result:
    notice(filter(None, [task.why_incomplete]))
    score = accuracy(model, task, _MeanWithProgress())

    def percent(key: str) -> str:
        error = score[f"{key}_stderr"]
        return f"{key} {100 * score[key]:.2f}%" + ("" if error is None else f" ± {100 * error:.2f}")

    text = f"{task.title}, {score['items']:,} items: {percent('acc')}, {percent('acc_norm')}"
    return {"shots": task.shots, **score}, text


def _token_files(run: RunFolder) -> TokenFiles:
    if files := cached_tokens(run.data_digest()):
        return files
    raise InputError(
        f"the token files of {run.path.name} are not in {places.cache()}: make them again with `yuriibench "
        "prepare` and the run's options, or score other text with --data loss=PATH"
    )


def _loss(model: LanguageModel, run: RunFolder, text: Path | None, limit: int | None) -> Result:
    if text:
        blocks = text_blocks(text, model.tokenizer, model.context, limit)
    else:
        blocks = run_blocks(_token_files(run), run.spec)[:limit]
    loss = mean_loss(model, blocks, _MeanWithProgress())
    result = {"loss": loss, "blocks": len(blocks), "tokens": len(blocks) * model.context}
    return result, f"loss {loss:.4f} nats per token, over {len(blocks):,} blocks of {model.context:,} tokens"


def _losses_for_report(model: LanguageModel, name: str, output: Output) -> Result:
    started = [first_started(output, group) for group in reference_groups(output.planned_runs())]
    runs = [(run, _token_files(run)) for run in started if run]
    if not runs:
        raise InputError(
            f"{output.shown} has no started run that {name} can be compared with. That needs the gpt2 tokenizer, "
            f"a context of at most {REFERENCE_CONTEXT}, and one context and eval.tokens for a data set's runs"
        )
    rows: list[dict[str, Any]] = []
    for run, files in runs:
        loss = store_reference_loss(output, name, model, run.spec, files, _MeanWithProgress())
        rows.append({"dataset": run.spec.dataset, "loss": loss})
    say(f"Stored. `yuriibench report {output.shown}` adds it to the report.")
    text = "\n".join(f"{row['dataset']}: loss {row['loss']:.4f} nats per token" for row in rows)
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
    _check_options(model, task, shots, limit, data, out)
    paths = DataPaths.parse(data)

    def open_model() -> LanguageModel:
        """This may be a long download, so it is called only after the other inputs have been checked."""
        return open_named(model, weights, plugins, best_device(), paths.gpt2)

    if task in BENCHMARKS:
        files = TaskFiles.at(task, paths.tasks[task]) if task in paths.tasks else TaskFiles.from_hub(task)
        few_shot_task = FewShotTask.load(files, shots, limit)
        result, text = _accuracy(open_model(), few_shot_task)
    elif out:
        output = Output.existing(out)
        result, text = _losses_for_report(open_model(), model, output)
    else:
        result, text = _loss(open_model(), RunFolder(Path(model)), paths.corpora.get("loss"), limit)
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

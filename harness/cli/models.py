"""`eval`, `sample` and `export`: the commands that use trained models. They check their options before torch loads."""

import itertools
import math
import re
import sys
from collections.abc import Callable, Iterable, Mapping
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Argument, Option

from harness import storage
from harness.cli.options import Data, Json, Plugins, RunPath
from harness.data import SEPARATOR
from harness.data.documents import uncompressed_name
from harness.data.sources import HubPath, Source
from harness.data.tokenizers import Tokens, fetch_gpt2, load_tokenizer, with_separators
from harness.data.tokens import required_tokens
from harness.errors import InputError, unknown
from harness.evaluation import scoring
from harness.evaluation.scoring import Measure, RunningMean
from harness.evaluation.tasks import FewShotTask, TaskFiles
from harness.runs.folder import RunFolder
from harness.runs.output import Output
from harness.runs.scores import Accuracy, Loss, Score, first_started, reference_groups, trained_successfully
from harness.suites.downstream import BENCHMARKS, REFERENCE_CONTEXT, REFERENCES
from harness.suites.planned import once_each
from harness.suites.selection import DataPaths, parse_data
from harness.terminal import escape_controls, notice, print_json, print_lines, say, table_lines

if TYPE_CHECKING:
    from harness.evaluation.model import LanguageModel

TASKS = ("loss", *BENCHMARKS)
Weights = Annotated[Literal["best", "final", "latest"], Option(help="`latest` also reads an unfinished run.")]

# Gives the measure for the model in a folder, which has this tokenizer and context.
MeasureFor = Callable[[RunFolder, str, int], Measure]
# Prints a result, as these fields of --json or as these lines.
Show = Callable[[dict[str, Any], Iterable[str]], None]


def _open(model: Path | str, weights: str, plugins: Plugins, gpt2: Path | None = None) -> "LanguageModel":
    from harness.evaluation.model import best_device, open_named

    opened = open_named(model, weights, plugins or (), best_device(), gpt2)
    _tell_step(weights, opened.step)
    return opened


def _tell_step(weights: str, step: int | None) -> None:
    if weights == "latest" and step is not None:
        notice(f"the latest weights are those of step {step:,}")


def _is_output_folder(model: str) -> bool:
    output = Output(Path(model))
    return model not in REFERENCES and (output.exists() or bool(output.all_runs()))


def _check_options(
    model: str, task: str, shots: int, limit: int | None, data: Mapping[str, Source], out: Path | None
) -> None:
    if task not in TASKS:
        raise unknown("task", task, TASKS)
    if model not in REFERENCES and not Path(model).is_dir():
        raise InputError(
            f"{model} is neither a run's folder nor an output folder, nor {' or '.join(REFERENCES)}"
        )
    # An output folder stores a loss under the name of its text, so any one name will do there.
    own_names = [name for name in data if name not in (*BENCHMARKS, "gpt2")]
    text = own_names[0] if own_names and _is_output_folder(model) else "loss"
    # Data for the other downstream task are harmless. With `loss`, a user could mistake them for the scored text.
    usable = (text, "gpt2") if task == "loss" else (*BENCHMARKS, "gpt2")
    for name in data:
        if name not in usable:
            raise InputError(f"--task {task} does not read --data {name}=PATH: pass --data {task}=PATH alone")
    if task == "loss" and shots:
        raise InputError(f"--shots is for {' and '.join(BENCHMARKS)}: leave it out with --task loss")
    if out and (model not in REFERENCES or task != "loss" or limit or "loss" in data):
        raise InputError(
            f"--out stores the loss of {' or '.join(REFERENCES)} on all of a folder's validation tokens: "
            "use it with one of those and --task loss, without --limit or --data loss=PATH"
        )
    if model in REFERENCES and task == "loss" and not out and "loss" not in data:
        raise InputError(f"{model} has no validation tokens of its own: pass --data loss=PATH, or --out OUT")


def _text_name(corpora: Mapping[str, Source]) -> str:
    """Names the scored text in file names and columns. Under --data loss=PATH, it takes the name of the path."""
    name, source = next(iter(corpora.items()), ("validation", None))
    if name == "loss" and isinstance(source, HubPath):
        name = source.repository.partition("/")[2]
    elif name == "loss" and isinstance(source, Path):
        name = source.resolve().name if source.is_dir() else uncompressed_name(source).stem
    return re.sub(r"[^A-Za-z0-9_.-]+", "-", name).strip("_.-")[:48] or "text"


def _task_measures(task: str, shots: int, limit: int | None, paths: DataPaths) -> MeasureFor:
    files = TaskFiles.at(task, paths.tasks[task]) if task in paths.tasks else TaskFiles.from_hub(task)
    few_shot_task = FewShotTask.load(files, shots, limit)
    if few_shot_task.why_incomplete:
        notice(few_shot_task.why_incomplete)
    return lambda run, tokenizer, context: scoring.task_measure(run, few_shot_task, limit)


def _loss_measures(corpora: Mapping[str, Source], limit: int | None, column: str) -> MeasureFor:
    """The loss is on the user's text, or else on each run's own validation blocks."""

    @cache
    def text_blocks(tokenizer: str, context: int) -> Tokens:
        [source] = corpora.values()
        return scoring.text_blocks(source, load_tokenizer(tokenizer), context, limit, column)

    def own_blocks(run: RunFolder) -> Tokens:
        files = required_tokens(run.data_digest(), run.path.name, ", or pass other text as --data loss=PATH")
        return scoring.run_blocks(files, run.spec)[:limit]

    return lambda run, tokenizer, context: scoring.loss_measure(
        run, _text_name(corpora), tokenizer, text_blocks(tokenizer, context) if corpora else own_blocks(run)
    )


def _score(
    model: Path | str, measure_for: MeasureFor, weights: str, plugins: Plugins, gpt2: Path | None = None
) -> tuple[Measure, Score, int | None]:
    """Also returns the step of the weights. The model is freed on return, so only one is ever in memory."""
    opened = _open(model, weights, plugins, gpt2)
    measure = measure_for(RunFolder(Path(model)), opened.tokenizer_name, opened.context)
    return measure, measure.compute(opened, RunningMean()), opened.step


def _fields(score: Score) -> dict[str, Any]:
    return score.model_dump(exclude={"digest", "checksum", "name", "task", "limit"})


def _describe(score: Score) -> str:
    if isinstance(score, Loss):
        context = score.tokens // score.blocks
        return f"loss {score.loss:.4f} nats per token, over {score.blocks:,} blocks of {context:,} tokens"
    assert isinstance(score, Accuracy)
    acc, acc_norm = (
        f"{100 * value:.2f}%" + ("" if error is None else f" ± {100 * error:.2f}")
        for value, error in ((score.acc, score.acc_stderr), (score.acc_norm, score.acc_norm_stderr))
    )
    return f"{score.task} {score.shots}-shot, {score.items:,} items: acc {acc}, acc_norm {acc_norm}"


def _why_skipped(run: RunFolder, weights: str) -> str | None:
    if not trained_successfully(run):
        if run.finished:
            return "it diverged"
        return None if weights == "latest" and run.newest_checkpoints() else "it is unfinished"
    was_removed = run.weights("best" if weights == "best" else "final").name in run.removed()
    return "its weights were removed" if was_removed else None


def _score_folder(
    output: Output, measure_for: MeasureFor, weights: str, plugins: Plugins, stores: bool, show: Show
) -> None:
    """One run that cannot be scored does not stop the others, but the command then ends with its error."""
    if stores:
        output.require_writable("runs", "report", "report.lock")
    planned_runs = once_each(planned for planned in output.planned_runs() if not planned.is_trial)
    runs, rows, skipped, failed = [], [], {}, {}
    for number, planned in enumerate(planned_runs, 1):
        run, title, fields = output.run(planned), planned.title, {"id": planned.id, **planned.axes()}
        try:
            score = None
            if stores and trained_successfully(run):
                score = measure_for(run, run.spec.data.tokenizer, run.spec.model.context).stored()
            if score is None and (reason := _why_skipped(run, weights)):
                skipped[planned.id] = reason
                continue
            if score is None:
                say(f"Scoring {title} ({number} of {len(planned_runs)})")
                measure, score, step = _score(run.path, measure_for, weights, plugins)
                if stores:
                    measure.store(score)
        except InputError as error:
            failed[planned.id] = str(error)
            continue
        if weights == "latest":
            title, fields["step"] = f"{title}, step {step:,}", step
        runs.append(fields | _fields(score))
        rows.append((title, _describe(score)))
    unscored = [{"id": run_id, "reason": reason} for run_id, reason in (skipped | failed).items()]
    for run_id, reason in (skipped | failed).items():
        notice(f"{run_id} is not scored: {reason}")
    if runs:
        show({"stored": stores, "runs": runs, "unscored": unscored}, table_lines(("Run", "Score"), rows))
    if runs and stores:
        from harness.reporting.report import refresh_report

        say(f"The scores are stored, and {refresh_report(output)} compares them seed by seed.")
    elif runs:
        say("Nothing is stored. The report takes scores of the best weights, on a task or on other text.")
    if failed:
        raise InputError(f"{len(failed)} run(s) could not be scored: {next(iter(failed.values()))}")
    if not runs:
        raise InputError(f"{output.shown} has no run with {weights} weights to score")


def _score_reference(output: Output, name: str, gpt2: Path | None, show: Show) -> None:
    output.require_writable("references", "references.stored")
    started = [first_started(output, group) for group in reference_groups(output.planned_runs())]
    runs = [(run.spec, required_tokens(run.data_digest(), run.path.name)) for run in started if run]
    if not runs:
        raise InputError(
            f"{output.shown} has no started run that {name} can be compared with. That needs the gpt2 tokenizer, "
            f"a context of at most {REFERENCE_CONTEXT}, and one context and eval.tokens for a data set's runs"
        )
    model, rows = _open(name, "best", None, gpt2), []
    for spec, files in runs:
        measure = scoring.reference_measure(output, name, spec, files)
        measure.store(score := measure.compute(model, RunningMean()))
        rows.append({"dataset": spec.dataset, "loss": _fields(score)["val_loss"]})
    say(f"Stored. `yuriibench report {output.shown}` adds it to the report.")
    lines = (f"{row['dataset']}: loss {row['loss']:.4f} nats per token" for row in rows)
    show({"loss": rows[0]["loss"] if len(rows) == 1 else None, "datasets": rows}, lines)


def evaluate(
    model: Annotated[str, Argument(help="A run's folder, an output folder, gpt2 or gpt2-medium.")],
    task: Annotated[str, Option("--task", metavar="TASK", help="loss, hellaswag or arc_easy.")],
    shots: Annotated[int, Option(min=0, metavar="N", help="Solved examples before each item.")] = 0,
    limit: Annotated[int | None, Option(min=1, metavar="N", help="Only the first N items or blocks.")] = None,
    data: Data = None,
    text_column: Annotated[str, Option(metavar="NAME", help="The column of the text to score.")] = "text",
    weights: Weights = "best",
    plugin: Plugins = None,
    out: Annotated[Path | None, Option(metavar="DIR", help="Score GPT-2 for this folder's report.")] = None,
    as_json: Json = False,
) -> None:
    sources, header = parse_data(data or ()), {"model": model, "task": task}
    _check_options(model, task, shots, limit, sources, out)
    paths = DataPaths.parse(sources)
    if paths.gpt2:
        fetch_gpt2(paths.gpt2)
    if task == "loss":
        measure_for = _loss_measures(paths.corpora, limit, text_column)
    else:
        measure_for = _task_measures(task, shots, limit, paths)

    def show(fields: dict[str, Any], lines: Iterable[str]) -> None:
        if as_json:
            print_json(header | fields)
        else:
            print_lines(lines)

    if out:
        _score_reference(Output.existing(out), model, paths.gpt2, show)
    elif _is_output_folder(model):
        header |= {"name": _text_name(paths.corpora)} if task == "loss" else {}
        # The report has the scores of the best weights, and already has the validation loss.
        stores = weights == "best" and (task != "loss" or bool(paths.corpora))
        _score_folder(Output.existing(Path(model)), measure_for, weights, plugin, stores, show)
    else:
        # This may be a long download, so it comes after the other inputs have been checked.
        _, score, step = _score(model, measure_for, weights, plugin, paths.gpt2)
        show(_fields(score) | {"step": step}, [_describe(score)])


def sample(
    run: RunPath,
    prompt: Annotated[str, Option(help="Text to continue.")] = "",
    tokens: Annotated[int, Option(min=1, help="How many to generate.")] = 200,
    temperature: Annotated[float, Option(min=0, help="0 takes the likeliest token.")] = 0.8,
    top_k: Annotated[int | None, Option(min=1, help="Draw from the K likeliest only.")] = None,
    seed: int = 0,
    weights: Weights = "best",
    plugin: Plugins = None,
) -> None:
    if not 0 <= temperature < math.inf:
        raise InputError(f"--temperature must be a number from 0 up, not {temperature}")
    if prompt != prompt.encode(errors="replace").decode():
        raise InputError("--prompt is not UTF-8: check the terminal's encoding")
    model = _open(run, weights, plugin)
    drawn = list(itertools.islice(model.continuation(prompt, temperature, top_k, seed), tokens))
    text = prompt + with_separators(model.tokenizer, drawn, f"\n{SEPARATOR}\n")
    print(escape_controls(text) if sys.stdout.isatty() else text)


def export(
    run: RunPath,
    out: Annotated[Path | None, Option(metavar="DIR", help="Where to write.")] = None,
    weights: Weights = "best",
    plugin: Plugins = None,
) -> None:
    spec = RunFolder(run).spec
    folder = out or storage.results_folder() / "exports" / f"{spec.id}-{weights}"
    from harness.evaluation.export import LOADABLE_RULE, export_run

    _tell_step(weights, export_run(RunFolder(run), folder, weights, plugin or ()))
    print(f"Wrote the {weights} weights to {folder / 'weights.safetensors'}")
    if spec.rule == LOADABLE_RULE:
        print(f"transformers loads the folder: AutoModelForCausalLM.from_pretrained({str(folder)!r})")
    else:
        print(f"transformers has no architecture for the rule {spec.rule}")

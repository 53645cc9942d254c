"""`eval`, `sample` and `export`: the commands that use trained models."""

import itertools
import math
import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from harness import storage
from harness.cli.options import Data, Json, Plugins, RunPath, WhichWeights
from harness.data.files import uncompressed_name
from harness.data.sources import HubPath, Source
from harness.data.tokenizers import fetch_gpt2
from harness.data.tokens import required_tokens
from harness.errors import InputError, unknown
from harness.evaluation.evaluator import store_reference_loss
from harness.evaluation.export import export_run
from harness.evaluation.measures import Accuracy, Loss, MeanWithProgress, Measure, Score
from harness.evaluation.model import LanguageModel, best_device, open_named, open_run
from harness.evaluation.sampling import as_text, continuation
from harness.evaluation.tasks import FewShotTask, TaskFiles
from harness.runs.folder import WEIGHTS, RunFolder
from harness.runs.output import Output
from harness.runs.scores import first_started, reference_groups, trained_successfully
from harness.storage import read_json
from harness.suites.downstream import BENCHMARKS, REFERENCE_CONTEXT, REFERENCES
from harness.suites.planned import PlannedRun, once_each
from harness.suites.selection import DataPaths, parse_data
from harness.terminal import escape_controls, notice, print_json, print_table, say


@dataclass(frozen=True)
class FolderEvaluation:
    output: Output
    measure: Measure
    weights: str
    plugins: Sequence[Path]

    @property
    def stores(self) -> bool:
        """The report has the scores of the best weights, and already has the validation loss."""
        return self.weights == "best" and not (isinstance(self.measure, Loss) and self.measure.source is None)

    def _why_skipped(self, run: RunFolder) -> str | None:
        if not trained_successfully(run):
            if run.finished:
                return "it diverged"
            return None if self.weights == "latest" and run.newest_checkpoints() else "it is unfinished"
        was_removed = run.weights("best" if self.weights == "best" else "final").name in run.removed()
        return "its weights were removed" if was_removed else None

    def _score(self, run: RunFolder) -> Score:
        model = open_run(run.path, self.weights, self.plugins, best_device())
        score = self.measure.score(model, run)
        if self.stores:
            self.measure.store(run, score)
        return score | ({"step": model.step} if self.weights == "latest" else {})

    def run(self, header: dict[str, Any], as_json: bool) -> None:
        """One run that cannot be scored does not stop the others, but the command then ends with its error."""
        if self.stores:
            self.output.require_no_older_jobs()
            self.output.refuse_links_out("runs", "report", "report.lock", "report.lock.posix")
        planned_runs = once_each(planned for planned in self.output.planned_runs() if not planned.tuning)
        scored: list[tuple[PlannedRun, Score]] = []
        skipped, failed = {}, {}
        for number, planned in enumerate(planned_runs, 1):
            run = self.output.run(planned)
            if self.stores and trained_successfully(run) and (stored := self.measure.stored(run)):
                scored.append((planned, stored))
            elif reason := self._why_skipped(run):
                skipped[planned.id] = reason
            else:
                say(f"Scoring {planned.title} ({number} of {len(planned_runs)})")
                try:
                    scored.append((planned, self._score(run)))
                except InputError as error:
                    failed[planned.id] = str(error)
        unscored = skipped | failed
        notice(f"{run_id} is not scored: {reason}" for run_id, reason in unscored.items())
        if scored:
            self._show(header, scored, unscored, as_json)
        if failed:
            raise InputError(f"{len(failed)} run(s) could not be scored: {next(iter(failed.values()))}")
        if not scored:
            raise InputError(f"{self.output.shown} has no run with {self.weights} weights to score")

    def _show(
        self,
        header: dict[str, Any],
        scored: list[tuple[PlannedRun, Score]],
        unscored: dict[str, str],
        as_json: bool,
    ) -> None:
        if as_json:
            runs = [{"id": planned.id, **planned.axes(), **score} for planned, score in scored]
            others = [{"id": run_id, "reason": reason} for run_id, reason in unscored.items()]
            print_json({**header, "stored": self.stores, "runs": runs, "unscored": others})
        else:
            rows = [
                (
                    planned.title + (f", step {score['step']:,}" if "step" in score else ""),
                    self.measure.describe(score),
                )
                for planned, score in scored
            ]
            print_table(("Run", "Score"), rows)
        if self.stores:
            from harness.reporting.report import refresh_report

            say(f"The scores are stored, and {refresh_report(self.output)} compares them seed by seed.")
        else:
            say("Nothing is stored. The report takes scores of the best weights, on a task or on other text.")


TASKS = ("loss", *BENCHMARKS)

# A result's fields for --json, and its text for the terminal.
Result = tuple[dict[str, Any], str]


def _is_output_folder(model: str) -> bool:
    output = Output(Path(model))
    return model not in REFERENCES and (output.exists() or bool(output.all_runs()))


def _check_options(
    model: str, task: str, shots: int, limit: int | None, data: Mapping[str, Source], out: Path | None
) -> None:
    if task not in TASKS:
        raise unknown("task", task, TASKS)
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


def _corpus_name(given: str, source: Source) -> str:
    """Names the text in file names and columns. Under --data loss=PATH, it takes the name of the path."""
    if given == "loss" and isinstance(source, HubPath):
        given = source.repository.partition("/")[2]
    elif given == "loss" and isinstance(source, Path):
        given = source.resolve().name if source.is_dir() else uncompressed_name(source).stem
    return re.sub(r"[^A-Za-z0-9_.-]+", "-", given).strip("_.-")[:48] or "text"


def _measure(task: str, shots: int, limit: int | None, paths: DataPaths, column: str) -> Measure:
    if task == "loss":
        for name, source in paths.corpora.items():
            return Loss(_corpus_name(name, source), source, limit, column)
        return Loss("validation", None, limit)
    files = TaskFiles.at(task, paths.tasks[task]) if task in paths.tasks else TaskFiles.from_hub(task)
    few_shot_task = FewShotTask.load(files, shots, limit)
    notice(filter(None, [few_shot_task.why_incomplete]))
    return Accuracy(few_shot_task, limit)


def _tell_step(weights: str, step: int | None) -> None:
    if weights == "latest" and step is not None:
        notice([f"the latest weights are those of step {step:,}"])


def _losses_for_report(model: LanguageModel, name: str, output: Output) -> Result:
    started = [first_started(output, group) for group in reference_groups(output.planned_runs())]
    runs = [(run, required_tokens(run.data_digest(), run.path.name)) for run in started if run]
    if not runs:
        raise InputError(
            f"{output.shown} has no started run that {name} can be compared with. That needs the gpt2 tokenizer, "
            f"a context of at most {REFERENCE_CONTEXT}, and one context and eval.tokens for a data set's runs"
        )
    rows: list[dict[str, Any]] = []
    for run, files in runs:
        loss = store_reference_loss(output, name, model, run.spec, files, MeanWithProgress())
        rows.append({"dataset": run.spec.dataset, "loss": loss})
    say(f"Stored. `yuriibench report {output.shown}` adds it to the report.")
    text = "\n".join(f"{row['dataset']}: loss {row['loss']:.4f} nats per token" for row in rows)
    return {"loss": rows[0]["loss"] if len(rows) == 1 else None, "datasets": rows}, text


def evaluate(
    model: Annotated[str, Argument(help="A run's folder, an output folder, gpt2 or gpt2-medium.")],
    task: Annotated[str, Option("--task", metavar="TASK", help="loss, hellaswag or arc_easy.")],
    shots: Annotated[int, Option(min=0, metavar="N", help="Solved examples before each item.")] = 0,
    limit: Annotated[int | None, Option(min=1, metavar="N", help="Only the first N items or blocks.")] = None,
    data: Data = None,
    text_column: Annotated[
        str, Option(metavar="NAME", help="The column that holds the text to score.")
    ] = "text",
    weights: WhichWeights = "best",
    plugin: Plugins = None,
    out: Annotated[Path | None, Option(metavar="DIR", help="Score GPT-2 for this folder's report.")] = None,
    as_json: Json = False,
) -> None:
    sources, plugins = parse_data(data or ()), plugin or ()
    _check_options(model, task, shots, limit, sources, out)
    if weights not in (*WEIGHTS, "latest"):
        raise unknown("weights", weights, (*WEIGHTS, "latest"), "--weights")
    paths = DataPaths.parse(sources)
    if paths.gpt2:
        fetch_gpt2(paths.gpt2)
    measure = _measure(task, shots, limit, paths, text_column)
    if _is_output_folder(model):
        named = {"name": measure.name} if isinstance(measure, Loss) else {}
        evaluation = FolderEvaluation(Output.existing(Path(model)), measure, weights, plugins)
        evaluation.run({"model": model, "task": task, **named}, as_json)
        return
    output = Output.existing(out) if out else None
    if output:
        output.refuse_links_out("references", "references.stored")
    # This may be a long download, so it comes after the other inputs have been checked.
    opened = open_named(model, weights, plugins, best_device(), paths.gpt2)
    _tell_step(weights, opened.step)
    if output:
        result, text = _losses_for_report(opened, model, output)
    else:
        score = measure.score(opened, RunFolder(Path(model)))
        result, text = score | {"step": opened.step}, measure.describe(score)
    if as_json:
        print_json({"model": model, "task": task, **result})
    else:
        print(text)


def sample(
    run: RunPath,
    prompt: Annotated[str, Option(help="Text to continue.")] = "",
    tokens: Annotated[int, Option(min=1, help="How many to generate.")] = 200,
    temperature: Annotated[float, Option(min=0, help="0 takes the likeliest token.")] = 0.8,
    top_k: Annotated[int | None, Option(min=1, help="Draw from the K likeliest only.")] = None,
    seed: int = 0,
    weights: WhichWeights = "best",
    plugin: Plugins = None,
) -> None:
    if not 0 <= temperature < math.inf:
        raise InputError(f"--temperature must be a number from 0 up, not {temperature}")
    if prompt != prompt.encode(errors="replace").decode():
        raise InputError("--prompt is not UTF-8: check the terminal's encoding")
    model = open_run(run, weights, plugin or (), best_device())
    _tell_step(weights, model.step)
    drawn = list(itertools.islice(continuation(model, prompt, temperature, top_k, seed), tokens))
    text = prompt + as_text(model.tokenizer, drawn)
    print(escape_controls(text) if sys.stdout.isatty() else text)


def export(
    run: RunPath,
    out: Annotated[Path | None, Option(metavar="DIR", help="Where to write.")] = None,
    weights: WhichWeights = "best",
    plugin: Plugins = None,
) -> None:
    source = RunFolder(run)
    folder = out or storage.results_folder() / "exports" / f"{source.spec.id}-{weights}"
    loadable = export_run(source, folder, weights, plugin or ())
    _tell_step(weights, read_json(folder / "export.json")["step"])
    print(f"Wrote the {weights} weights to {folder / 'weights.safetensors'}")
    if loadable:
        print(f"transformers loads the folder: AutoModelForCausalLM.from_pretrained({str(folder)!r})")
    else:
        print(f"transformers has no architecture for the rule {source.spec.rule}")

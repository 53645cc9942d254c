"""The names of the paper's rules, data sets and metrics, and their readable titles."""

import re
from collections.abc import Iterable
from typing import NamedTuple

TEMPLATES = ("gd", "polyak", "nesterov")
SPLITTINGS = ("euler", "lie-trotter", "strang")
PAPER_RULES = tuple(f"{template}-{splitting}" for splitting in SPLITTINGS[:2] for template in TEMPLATES)
# The built-in rules that are not a template with a splitting, and their readable names.
RIVALS = {
    "embedding-skip": "Embedding skip",
    "value-residual": "Value residual",
    "hyper-connections": "Hyper-connections",
    "denseformer": "DenseFormer",
    "attention-residuals": "Attention residuals",
}
RULE_TITLES = {
    "verlet": "Verlet",
    "verlet-strang": "Verlet+Strang",
    "symplectic-euler": "Symplectic Euler",
    "imex-1": "IMEX, k = 1",
    "imex-2": "IMEX, k = 2",
    **RIVALS,
}
RULES = (*PAPER_RULES, *(f"{template}-strang" for template in TEMPLATES), *RULE_TITLES)
BASELINE = "gd-lie-trotter"
OTHER_PROTOCOL = "not the paper's protocol"
DATASETS = {"tinystories": "TinyStories", "openwebtext": "OpenWebText"}
SIZES = ("small", "medium")
# An axis of one of these settings changes how large a model is, or how long it trains, and not what it is.
SIZE_KEYS = ("model.width", "model.layers", "model.heads")
LENGTH_KEYS = ("train.steps", "train.tokens_per_parameter")

BEST, FINAL, TRAIN = LOSSES = ("best_val_loss", "final_val_loss", "final_train_loss")
LOSS_TITLES = {BEST: "Best validation loss", FINAL: "Final validation loss", TRAIN: "Final train loss"}
TASKS = {"hellaswag": "HellaSwag", "arc_easy": "ARC-Easy"}


class Benchmark(NamedTuple):
    task: str
    shots: int

    def column(self, score: str) -> str:
        """The column of the results table that holds one of its scores, such as `hellaswag_10shot_acc`."""
        return f"{self.task}_{self.shots}shot_{score}"


BENCHMARKS = (
    Benchmark("hellaswag", 0),
    Benchmark("hellaswag", 10),
    Benchmark("arc_easy", 0),
    Benchmark("arc_easy", 25),
)
# The columns that are judged. They hold length-normalised accuracy, because the paper reports that.
ACCURACIES = {benchmark.column("acc_norm"): benchmark for benchmark in BENCHMARKS}
METRIC_TITLES = {
    BEST: "best val",
    FINAL: "final val",
    TRAIN: "final train",
    **{column: f"{TASKS[task]} {shots}-shot" for column, (task, shots) in ACCURACIES.items()},
}


def rule_title(rule: str) -> str:
    """A readable name, such as `Nesterov+Lie-Trotter`. A user's own words keep their spelling."""

    def word(name: str) -> str:
        if name not in (*TEMPLATES, *SPLITTINGS):
            return name
        return "GD" if name == "gd" else name.title()

    return RULE_TITLES.get(rule) or "+".join(word(name) for name in split_rule(rule) if name)


def split_rule(rule: str) -> tuple[str, str]:
    """A rule's template and splitting. A rule whose name has no known splitting counts as a template."""
    for splitting in SPLITTINGS:
        if rule.endswith(f"-{splitting}"):
            return rule.removesuffix(f"-{splitting}"), splitting
    return rule, ""


def naturally(name: str) -> list[tuple[float, str]]:
    """A sort key that puts width-9 before width-10, and 5e-05 before 0.001."""
    parts = re.split(r"(\d+(?:\.\d+)?(?:e-\d+)?)", name)
    return [(float(part) if place % 2 else -1, part) for place, part in enumerate(parts)]


def rank(name: str, order: Iterable[str]) -> tuple[int, list[tuple[float, str]]]:
    """A sort key that puts known names first, in the paper's order, and the rest after them."""
    known = list(order)
    return (known.index(name) if name in known else len(known)), naturally(name)


class Score(NamedTuple):
    """A column that holds a run's loss on a second corpus, or its accuracy on a task."""

    column: str
    title: str  # The corpus, or the task and its shots.
    benchmark: Benchmark | None  # A loss has none.
    scored_on: str  # The column that says what was scored. Two runs are compared only if they agree in it.


def score_in(column: str | None) -> Score | None:
    """The score that a column such as `loss_on_wikitext` or `hellaswag_5shot_acc_norm` holds."""
    if found := re.fullmatch(r"loss_on_(.+)", column or ""):
        return Score(found[0], found[1], None, f"digest_on_{found[1]}")
    if found := re.fullmatch(r"(.+)_(\d+)shot_acc(_norm)?", column or ""):
        benchmark = Benchmark(found[1], int(found[2]))
        title = f"{TASKS.get(benchmark.task, benchmark.task)} {benchmark.shots}-shot"
        return Score(found[0], title, benchmark, benchmark.column("digest"))
    return None

"""The names of rules, data sets and metrics, and the ways in which people spell them."""

import difflib
import re
import unicodedata
from collections.abc import Iterable

TEMPLATES = ("gd", "polyak", "nesterov")
SPLITTINGS = ("euler", "lie-trotter", "strang")
PAPER_RULES = tuple(f"{template}-{splitting}" for splitting in SPLITTINGS[:2] for template in TEMPLATES)
RULES = (*PAPER_RULES, *(f"{template}-strang" for template in TEMPLATES), "verlet", "imex-1", "imex-2")
BASELINE = "gd-lie-trotter"
DATASETS = {"tinystories": "TinyStories", "openwebtext": "OpenWebText"}
SIZES = ("small", "medium")

BEST, FINAL, TRAIN = LOSSES = ("best_val_loss", "final_val_loss", "final_train_loss")
TASKS = {"hellaswag": "HellaSwag", "arc_easy": "ARC-Easy"}
BENCHMARKS = {
    f"{task}_{shots}shot": (task, shots)
    for task, shots in (("hellaswag", 0), ("hellaswag", 10), ("arc_easy", 0), ("arc_easy", 25))
}
# The paper reports length-normalised accuracy, so only that is judged. Each column's task:
ACCURACIES = {f"{benchmark}_acc_norm": task for benchmark, (task, _) in BENCHMARKS.items()}
METRIC_TITLES = {
    BEST: "best val",
    FINAL: "final val",
    TRAIN: "final train",
    **{f"{name}_acc_norm": f"{TASKS[task]} {shots}-shot" for name, (task, shots) in BENCHMARKS.items()},
}


def squash(name: str) -> str:
    """Drop case and punctuation, so that `Nesterov+Lie–Trotter` equals `nesterov-lie-trotter`."""
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", name).casefold())


def spellings(names: Iterable[str], **aliases: str) -> dict[str, str]:
    """Map each squashed spelling to the name that it stands for."""
    return {squash(name): name for name in names} | aliases


SPELLINGS = {
    "dataset": spellings(DATASETS, owt="openwebtext", ts="tinystories"),
    "size": spellings(SIZES),
    "rule": spellings(
        RULES, nanogpt=BASELINE, **{f"{template}lt": f"{template}-lie-trotter" for template in TEMPLATES}
    ),
}


def nearest(name: str, known: dict[str, str], similarity: float) -> str | None:
    """The known name that `name` looks like a slip for. `gd-euler-v2` extends a name, and is no slip."""
    squashed = squash(name)
    for spelling in difflib.get_close_matches(squashed, known, n=1, cutoff=similarity):
        if not squashed.startswith(spelling) or len(squashed) == len(spelling) + 1:
            return known[spelling]
    return None


def split_rule(rule: str) -> tuple[str, str]:
    """A rule's template and splitting. One that names no known splitting is a template of its own."""
    for splitting in SPLITTINGS:
        if rule.endswith(f"-{splitting}"):
            return rule.removesuffix(f"-{splitting}"), splitting
    return rule, ""


def rank(name: str, order: Iterable[str]) -> tuple[int, str]:
    """A sort key that puts known names first, in the paper's order, and the rest alphabetically."""
    known = list(order)
    return (known.index(name) if name in known else len(known)), name


def place(dataset: str | None, size: str | None, variant: str | None = None) -> str:
    """A setting as the reader sees it: `OpenWebText small [untied-head]`."""
    parts = (DATASETS.get(dataset or "", dataset), size, variant and f"[{variant}]")
    return " ".join(part for part in parts if part)

"""What the columns of a CSV mean: the ways in which people spell their names, and the values of their cells."""

import difflib
import math
import re
import shlex
import unicodedata
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import cache, partial
from typing import Any

from paper_tables.names import BASELINE, BENCHMARKS, DATASETS, LOSSES, RULES, SIZES, TASKS, TEMPLATES
from paper_tables.paper import is_assumed, protocol
from paper_tables.results import REQUIRED, STATES

NOT_GIVEN = {"", "?", "-", "--", "–", "—", "na", "n/a", "#n/a", "none", "null"}
YES_OR_NO = dict.fromkeys(("on", "true", "yes", "y", "1", "1.0"), True)
YES_OR_NO |= dict.fromkeys(("off", "false", "no", "n", "0", "0.0"), False)
# A column of one of these names holds yes or no. Each maps to the answer that matters, and what that answer means.
YES_OR_NO_COLUMNS = {
    **dict.fromkeys(
        ("useteleport", "useteleportation", "teleported", "teleportenabled", "teleportationenabled"),
        (True, "teleport", "on"),
    ),
    **dict.fromkeys(("finished", "completed", "done"), (False, "status", "interrupted")),
    **dict.fromkeys(("crashed", "failed"), (True, "status", "failed")),
    "diverged": (True, "status", "diverged"),
}


def normalise(name: str) -> str:
    """Drops case and punctuation, so that `Nesterov+Lie–Trotter` equals `nesterov-lie-trotter`."""
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", name).casefold())


def spellings(names: Iterable[str], **aliases: str) -> dict[str, str]:
    """Maps each normalised spelling to the name that it stands for."""
    return {normalise(name): name for name in names} | aliases


SPELLINGS = {
    "dataset": spellings(DATASETS, owt="openwebtext", ts="tinystories"),
    "size": spellings(SIZES),
    "rule": spellings(
        RULES, nanogpt=BASELINE, **{f"{template}lt": f"{template}-lie-trotter" for template in TEMPLATES}
    ),
}


def likely_typo_of(name: str, known: dict[str, str], similarity: float) -> str | None:
    """The known name that `name` seems to misspell. A name with a suffix, like `gd-euler-v2`, is not a typo."""
    normalised = normalise(name)
    for spelling in difflib.get_close_matches(normalised, known, n=1, cutoff=similarity):
        if not normalised.startswith(spelling) or len(normalised) == len(spelling) + 1:
            return known[spelling]
    return None


@cache
def name_in(column: str, cell: str, own_names: tuple[str, ...]) -> str:
    """A data set, size or rule. The user's `own_names` are never taken for typos or abbreviations."""
    known = SPELLINGS[column]
    if not cell:
        raise ValueError("is empty. Fill it in on every row; merged cells are saved as empty ones.")
    for own in own_names:
        if normalise(own) == normalise(cell):
            return own.casefold() if own.casefold() in known.values() else own
    if normalise(cell) in known:
        return known[normalise(cell)]
    if column == "rule" and (template := normalise(cell)) in TEMPLATES:
        raise ValueError(f"names no splitting. Write {template}-lie-trotter or {template}-euler.")
    if meant := likely_typo_of(cell, known, similarity=0.85 if column == "rule" else 0.8):
        raise ValueError(
            f"is unknown. Did you mean {meant}? If it is your own, say so with --own {shlex.quote(cell)}."
        )
    return unicodedata.normalize("NFC", cell)


def number(cell: str) -> float:
    text = unicodedata.normalize("NFKC", cell).removeprefix("'").replace("−", "-").replace("∞", "inf")
    try:
        if "_" in text and not re.fullmatch(r"\d{1,3}(_\d{3})+", text):
            raise ValueError(text)  # Python would read 2_99 as 299.
        return float(text if "." in text else text.replace(",", "."))
    except ValueError:
        raise ValueError("is not a number. Write one plain number, like 2.990, or leave it empty.") from None


def _loss(cell: str) -> float:
    loss = number(cell)
    if math.isfinite(loss) and loss < 0:
        raise ValueError("is negative. Give the loss in nats a token, not a difference or a log-likelihood.")
    return loss


def _accuracy(cell: str) -> float:
    fraction = number(cell[:-1]) / 100 if cell.endswith("%") else number(cell)
    if fraction < 0 or fraction > 1:
        raise ValueError("is not a fraction. Write 0.318 or 31.8%.")
    return fraction


def _count(cell: str) -> int:
    if re.fullmatch(r"[1-9]\d{0,2}([,.'’\s]\d{3})+", cell):
        return int(re.sub(r"\D", "", cell))
    if cell.isdecimal():
        return int(cell)
    if not (value := number(cell)).is_integer():
        raise ValueError("is not a whole number. Give each run its own row.")
    return int(value)


def _flag(cell: str) -> bool:
    if (word := cell.casefold()) not in YES_OR_NO:
        raise ValueError("is neither on nor off. Write on, off, true or false.")
    return YES_OR_NO[word]


def _one_of(choices: Collection[str], cell: str) -> str:
    if cell.casefold() not in choices:
        raise ValueError(f"is unknown. Write one of: {', '.join(choices)}.")
    return cell.casefold()


def setting_value(cell: str) -> float | str:
    """A setting under another program's name, which may be a number or a word."""
    try:
        return _count(cell)
    except ValueError:
        try:
            return number(cell)
        except ValueError:
            return cell


# Text columns are listed so that a digest like 12e345 is never taken for a number.
TEXTS = (
    *("id", *REQUIRED, "variant", "control", "tuned", "recipe", "batch_digest", "data_digest", "code"),
    *("deviations", "changed_assumptions", "hardware", "execution", "execution_changes", "versions"),
    *("validation_digest", "tokenizer", "positions", "optimiser"),
    *("declared", "claims", "references", "report_settings", "validation_steps", "shared_best"),
    *("settings", "plugin", "train_data", "validation_data", "metrics_warning", "search", "batch_order"),
)
COUNTS = (
    *("seed", "look", "attempts", "steps", "step", "best_step", "warmup_steps", "tokens"),
    *("layers", "heads", "width", "context", "batch_size", "parameters", "validation_tokens"),
    *(benchmark.column("items") for benchmark in BENCHMARKS),
)
# The losses at one step, which do not say whether they are a run's best or its last.
LOGGED = ("val_loss", "train_loss")
SCORES = ("acc", "acc_norm", "acc_stderr", "acc_norm_stderr")
PARSERS: dict[str, Callable[[str], Any]] = {
    **dict.fromkeys(TEXTS, str),
    **dict.fromkeys(COUNTS, _count),
    **dict.fromkeys((*LOSSES, *LOGGED), _loss),
    **dict.fromkeys(("oracle_calls", "flops_per_step", "flops", "seconds", "gpu_hours", "epochs"), number),
    **dict.fromkeys(("tuning", *(f"{task}_complete" for task in TASKS)), _flag),
    **{benchmark.column(score): _accuracy for benchmark in BENCHMARKS for score in SCORES},
    "teleport": lambda cell: "on" if _flag(cell) else "off",
    **dict.fromkeys(("status", "state"), lambda cell: STATES[_one_of(STATES, cell)]),
    "protocol": partial(_one_of, ("paper", "modified")),
}
COLUMNS = spellings(
    PARSERS,
    modelsize="size",
    updaterule="rule",
    teleportation="teleport",
    runstate="state",
    **{normalise(loss).removesuffix("loss"): loss for loss in LOSSES},
)
# The columns of a second corpus or a task, whose names the user chose.
SCORE_PARSERS: dict[str, Callable[[str], Any]] = {
    r"loss_on_.+": _loss,
    r"digest_on_.+|.+_\d+shot_digest": str,
    r".+_\d+shot_acc(_norm)?(_stderr)?": _accuracy,
    r".+_\d+shot_items": _count,
}


@cache
def parser_of(column: str) -> Callable[[str], Any] | None:
    by_pattern = (parser for pattern, parser in SCORE_PARSERS.items() if re.fullmatch(pattern, column))
    return PARSERS.get(column) or next(by_pattern, None)


@cache
def column_name(title: str) -> str:
    """Our name for a column. W&B's API and MLflow put a prefix before each name, and people add units."""
    title = re.sub(r"^(config|summary|params|metrics)[./]", "", title)
    if title.startswith("_"):  # One of W&B's own columns.
        return title
    without_unit = re.sub(r"[(\[].*[)\]]", "", title)
    spelling = normalise(without_unit).replace("validation", "val").replace("training", "train")
    return COLUMNS.get(spelling) or COLUMNS.get(normalise(title), title)


# Each setting, under the harness's key if it has one, with the names that other training code has for it.
OTHER_NAMES = {
    "train.steps": "steps max_iters max_steps num_steps n_steps total_steps train_steps num_iterations n_iters",
    "step": "iter iters iter_num iteration iterations global_step trainer/global_step last_step",
    "warmup_steps": "warmup_iters",
    "tokens": "train_tokens total_tokens tokens_seen",
    "model.layers": "layers n_layer n_layers num_layers num_hidden_layers depth",
    "model.heads": "heads n_head n_heads num_heads",
    "model.width": "width n_embd d_model hidden_size",
    "model.context": "context block_size seq_len sequence_length max_seq_len context_length",
    "train.batch_size": "batch_size global_batch_size total_batch_size",
    "accumulation": "gradient_accumulation_steps grad_accum_steps grad_accum",
    "optim.muon_lr": "muon_lr",
    "optim.adamw_lr": "adamw_lr",
    "lr": "learning_rate max_lr peak_lr base_lr",
    "optim.clip": "clip grad_clip",
    "model.dropout": "dropout",
    "data.documents": "documents",
    "optim.name": "optimiser optimizer",
    "data.tokenizer": "tokenizer tokeniser",
    "model.positions": "positions positional_encoding",
}
_SETTING_OF = {
    normalise(name): setting for setting, names in OTHER_NAMES.items() for name in (setting, *names.split())
}
# The paper's choice, in the ways that people spell it.
CHOICES = {
    "optim.name": ("muon", "muonadamw", "adamwmuon", "muonadam"),
    "data.tokenizer": ("gpt2", "gpt2bpe", "r50kbase"),
    "model.positions": ("learned", "learnt", "absolute"),
}
# A count of steps may start at zero, and a count of tokens is usually rounded.
SLACK = {"train.steps": 0.001, "step": 0.001, "tokens": 0.025}
PROGRESS = ("step", "tokens")  # These say how far a run has come.


@cache
def setting_in(column: str) -> str | None:
    # W&B's own `_step` counts calls of `log`, and not training steps.
    return None if column == "_step" else _SETTING_OF.get(normalise(column))


def departures(dataset: str, size: str, given: Mapping[str, Sequence[Any]], finished: bool) -> list[str]:
    """The cells that contradict the paper's protocol, as `column=value`. `given` has each column's values in a run."""
    if not (stated := protocol(dataset, size)):
        return []
    paper = {key: value for key, value in stated.items() if not is_assumed(key, dataset, size)}
    paper |= {"step": paper["train.steps"], "model.dropout": 0.0, "data.documents": math.inf}
    sequences, context = paper["train.batch_size"], paper["model.context"]
    counts = {value for column in given if setting_in(column) == "accumulation" for value in given[column]}

    def agrees(setting: str, value: Any, changes: bool) -> bool:
        if setting in CHOICES:
            return normalise(str(value)) in CHOICES[setting]
        if setting == "lr":
            # It may be either optimiser's, and a tracker holds its last, decayed value. Muon's peak bounds them all.
            return isinstance(value, str) or bool(value <= paper["optim.muon_lr"])
        if setting not in paper:
            return True
        if isinstance(value, str):
            return False
        if setting == "train.batch_size":
            # It may count sequences or tokens, and in nanoGPT it is the size of a micro-batch.
            return value in (sequences, sequences * context) or any(value * n == sequences for n in counts)
        # A schedule may be logged on either side of its peak, and an unfinished run has yet to reach its length.
        may_be_lower = (changes and setting.endswith("_lr")) or (setting in PROGRESS and not finished)
        is_close = math.isclose(value, paper[setting], rel_tol=SLACK.get(setting, 1e-6))
        return is_close or (may_be_lower and value < paper[setting])

    found = []
    for column, values in given.items():
        setting = setting_in(column) or ""
        counted = dict.fromkeys(values[-1:] if setting in PROGRESS else values)
        if wrong := [value for value in counted if not agrees(setting, value, len(counted) > 1)]:
            found.append(f"{column}={wrong[0]}")
    return found

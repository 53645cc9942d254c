"""Finds out from a table's own columns whether a row is a finished run of the paper's protocol.

Other training code has its own names for a setting, such as nanoGPT's `max_iters` and `n_layer`.
"""

import math
from collections.abc import Mapping
from typing import Any

from paper_tables.names import normalise

# Each setting with its other names. The ones with a dot are those that the harness logs to W&B.
OTHER_NAMES = {
    "steps": "train.steps max_iters max_steps num_steps n_steps total_steps train_steps num_iterations n_iters",
    "step": "iter iters iter_num iteration iterations global_step trainer/global_step last_step",
    "warmup_steps": "warmup_iters",
    "tokens": "train_tokens total_tokens tokens_seen",
    "layers": "model.layers n_layer n_layers num_layers num_hidden_layers depth",
    "heads": "model.heads n_head n_heads num_heads",
    "width": "model.width n_embd d_model hidden_size",
    "context": "model.context block_size seq_len sequence_length max_seq_len context_length",
    "batch_size": "train.batch_size global_batch_size total_batch_size",
    "accumulation": "gradient_accumulation_steps grad_accum_steps grad_accum",
    "muon_lr": "optim.muon_lr",
    "adamw_lr": "optim.adamw_lr",
    "lr": "learning_rate max_lr peak_lr base_lr",
    "clip": "optim.clip grad_clip",
    "dropout": "model.dropout",
    "documents": "data.documents",
    "optimiser": "optim.name optimizer",
    "tokenizer": "data.tokenizer tokeniser",
    "positions": "model.positions positional_encoding",
}
_SETTING_OF = {
    normalise(name): setting for setting, names in OTHER_NAMES.items() for name in (setting, *names.split())
}
# The paper's choice, in the ways that people spell it.
CHOICES = {
    "optimiser": ("muon", "muonadamw", "adamwmuon", "muonadam"),
    "tokenizer": ("gpt2", "gpt2bpe", "r50kbase"),
    "positions": ("learned", "learnt", "absolute"),
}
SEQUENCES, CONTEXT = 480, 1024
STEPS = {"tinystories": 10_000, "openwebtext": 30_000}
SHAPES = {"small": (12, 12, 768), "medium": (24, 16, 1024)}
MUON_LR = {("tinystories", "small"): 0.02, ("openwebtext", "small"): 0.004, ("openwebtext", "medium"): 0.006}
# A count of steps may start at zero, and a count of tokens is usually rounded.
SLACK = {"steps": 0.001, "step": 0.001, "tokens": 0.025}

Given = Mapping[str, Any]  # The cells of one row that state a setting, by their columns' names.


def setting_in(column: str) -> str | None:
    # W&B's own `_step` counts calls of `log`, and not training steps.
    return None if column == "_step" else _SETTING_OF.get(normalise(column))


def paper_settings(dataset: str, size: str) -> dict[str, float]:
    """The numbers of the paper's protocol. The ones that we had to assume are left out, as a run may change them."""
    steps = STEPS[dataset]
    settings: dict[str, float] = {
        "steps": steps,
        "step": steps,
        "warmup_steps": steps // 10,
        "tokens": steps * SEQUENCES * CONTEXT,
        **dict(zip(("layers", "heads", "width"), SHAPES[size], strict=True)),
        "context": CONTEXT,
        "batch_size": SEQUENCES,
        "clip": 1.0,
        "dropout": 0.0,
        "documents": math.inf,
    }
    if (dataset, size) in MUON_LR:
        settings["muon_lr"] = MUON_LR[dataset, size]
    if (dataset, size) != ("openwebtext", "small"):
        settings["adamw_lr"] = 6e-4
    return settings


def stopped_early(given: Given) -> bool:
    """Whether the row says both how far the run came and how far it should go, and it fell short."""
    values = {setting_in(column): value for column, value in given.items() if not isinstance(value, str)}
    return "step" in values and "steps" in values and bool(values["step"] < values["steps"] - 1)


def departures(dataset: str, size: str, given: Given) -> list[str]:
    """The cells that contradict the paper's protocol, each as `column=value`."""
    if dataset not in STEPS or size not in SHAPES:
        return []
    paper = paper_settings(dataset, size)
    counts = [
        value
        for column, value in given.items()
        if setting_in(column) == "accumulation" and not isinstance(value, str)
    ]

    def agrees(setting: str, value: Any) -> bool:
        if setting in CHOICES:
            return normalise(str(value)) in CHOICES[setting]
        if setting == "lr":
            # It may be either optimiser's, and a tracker holds its last, decayed value. Muon's peak bounds them all.
            return isinstance(value, str) or bool(value <= paper.get("muon_lr", math.inf))
        if setting not in paper:
            return True
        if isinstance(value, str):
            return False
        if setting == "batch_size":
            # It may count sequences or tokens, and in nanoGPT it is the size of a micro-batch.
            return value in (SEQUENCES, SEQUENCES * CONTEXT) or any(value * n == SEQUENCES for n in counts)
        return math.isclose(value, paper[setting], rel_tol=SLACK.get(setting, 1e-6))

    return [
        f"{column}={value}" for column, value in given.items() if not agrees(setting_in(column) or "", value)
    ]

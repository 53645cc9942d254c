"""Whole optimiser steps to time: ours through the real `Trainer`, and peers built on `transformers`."""

import os
import shutil
from collections.abc import Callable, Iterable
from itertools import count

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from baselines.rule_info import BUILT_IN_RULES
from harness.data.tokenizers import Tokens
from harness.rules import RuleRegistry
from harness.spec import ExecSettings, RunSpec
from harness.suites.grid import MAIN_PAIR
from harness.terminal import notice
from harness.training import execution
from harness.training.ranks import Ranks, autocast, open_device
from harness.training.trainer import Trainer
from harness.training.weights import build_model

Step = Callable[[], object]
BASELINE, NESTEROV = MAIN_PAIR
ADAMW_PEER, MUON_PEER = "transformers+AdamW", "transformers+torch.optim.Muon"
COMPILED_PEER = "transformers+AdamW+torch.compile"
PEER_MICRO_BATCH = 16

_TINY = {"layers": 4, "heads": 4, "width": 128}
SHAPES = {
    "wide vocabulary": {
        "model": _TINY | {"context": 256},
        "train": {"batch_size": 8, "precision": "float32"},
    },
    "narrow vocabulary": {
        "model": _TINY | {"context": 128},
        "train": {"batch_size": 16, "precision": "float32"},
        "data": {"tokenizer": "gpt2-2048"},
    },
    "small": {},  # The defaults are the paper's small model.
}


def spec_of(shape: str, rule: str = BASELINE) -> RunSpec:
    own = BUILT_IN_RULES[rule].settings().model_dump()
    return RunSpec.model_validate(
        {"dataset": "random", "size": "bench", "rule": rule, "rule_settings": own, **SHAPES[shape]}
    )


def random_batch(spec: RunSpec) -> Tokens:
    shape = (spec.train.batch_size, spec.model.context + 1)
    return np.random.default_rng(0).integers(spec.vocabulary, size=shape, dtype=np.uint16)


def trainer_for(spec: RunSpec, device: torch.device) -> Trainer:
    ranks, model = Ranks(device=device), build_model(spec, RuleRegistry()).to(device)
    options = execution.choose(ExecSettings(), None, model, spec, ranks, torch.get_num_threads())
    return Trainer(model, spec, options, ranks)


def stepper(trainer: Trainer) -> Step:
    batch, steps = random_batch(trainer.spec), count(1)

    def step() -> list[float]:
        trainer.execution.apply()  # torch's flags hold for the whole process, and the peers set their own.
        return trainer.ranks.sum(*trainer.step(next(steps), trainer.stage(batch))[:2])

    return step


def _peer_optimisers(model: torch.nn.Module, muon: bool) -> Iterable[torch.optim.Optimizer]:
    matrices = {name: w for name, w in model.named_parameters() if muon and ".h." in name and w.ndim == 2}
    if matrices:
        yield torch.optim.Muon(matrices.values(), lr=0.02, weight_decay=0)
    yield torch.optim.AdamW([w for name, w in model.named_parameters() if name not in matrices], fused=True)


def _peer(spec: RunSpec, device: torch.device, muon: bool, compiled: bool) -> Step:
    from transformers import GPT2Config, GPT2LMHeadModel

    shape = spec.model
    config = GPT2Config(
        vocab_size=spec.vocabulary,
        n_positions=shape.context,
        n_embd=shape.width,
        n_layer=shape.layers,
        n_head=shape.heads,
        activation_function="gelu",
        use_cache=False,
        **dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0),
        **dict.fromkeys(("bos_token_id", "eos_token_id"), 0),
    )
    model = GPT2LMHeadModel(config).to(device).train()
    optimisers = list(_peer_optimisers(model, muon))
    batch = torch.from_numpy(random_batch(spec).astype(np.int64))

    def mean_loss(micro: Tensor) -> Tensor:
        return F.cross_entropy(model(micro[:, :-1]).logits.flatten(0, 1), micro[:, 1:].flatten())

    # The loss is compiled with the model, since fusing it is much of what a user gains from compiling.
    loss_of = torch.compile(mean_loss, dynamic=False) if compiled else mean_loss

    def step() -> float:
        if device.type == "cuda":  # A user's own script would not ask for determinism, which costs speed.
            execution.Execution("cuda", threads=torch.get_num_threads(), deterministic=False).apply()
        for micro in batch.to(device).split(PEER_MICRO_BATCH):
            with autocast(spec, device):
                loss = loss_of(micro) * len(micro) / len(batch)
            loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), spec.optim.clip)
        for optimiser in optimisers:
            optimiser.step()
            optimiser.zero_grad()
        return norm.item()

    return step


def peers(device: torch.device) -> tuple[str, ...]:
    """On a GPU every peer is compiled, as nobody would train there without it."""
    if device.type == "cuda":
        return ADAMW_PEER, MUON_PEER
    if not shutil.which(os.environ.get("CXX", "g++")):
        notice([f"{COMPILED_PEER} is left out, as it needs a C++ compiler: install g++, or set CXX"])
        return ADAMW_PEER, MUON_PEER
    return ADAMW_PEER, MUON_PEER, COMPILED_PEER


def contender(name: str, shape: str, device: torch.device) -> Step:
    """Each step ends by reading a number, and so waits for the device."""
    if name in (ADAMW_PEER, MUON_PEER, COMPILED_PEER):
        compiled = name == COMPILED_PEER or device.type == "cuda"
        return _peer(spec_of(shape), device, muon=name == MUON_PEER, compiled=compiled)
    return stepper(trainer_for(spec_of(shape, name), device))


def best_device() -> torch.device:
    return open_device("cuda" if torch.cuda.is_available() else "cpu")

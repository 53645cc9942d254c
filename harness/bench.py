"""Our speed and memory beside peers that are built on `transformers`. Every comparison is made within one run."""

import importlib
import json
import os
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Collection, Iterable, Mapping
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import count
from pathlib import Path
from timeit import timeit
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from baselines.kernels import matmul
from baselines.rule_info import BUILT_IN_RULES
from harness.data.corpus import Corpus, embedded_corpus
from harness.data.preparation import prepare
from harness.data.tokenizers import BytePairs, Tokens, fetch_gpt2
from harness.evaluation.export import transformers_config
from harness.evaluation.model import best_device
from harness.hardware import mfu, usable_cpus
from harness.rules import RuleRegistry
from harness.runs.output import Output
from harness.spec import DataSettings, ExecSettings, RunSpec
from harness.suites.file import load_suite
from harness.suites.grid import MAIN_PAIR, Grid
from harness.suites.selection import Selection
from harness.terminal import notice, say
from harness.training import execution
from harness.training.ranks import Ranks, autocast, hardware, versions
from harness.training.trainer import Trainer
from harness.training.weights import build_model

Call = Callable[[], object]
Figures = dict[str, Any]

BASELINE, NESTEROV = MAIN_PAIR
ADAMW_PEER, MUON_PEER = "transformers+AdamW", "transformers+torch.optim.Muon"
COMPILED_PEER = "transformers+AdamW+torch.compile"
PEER_MICRO_BATCH = 16
DOCUMENT_CHARACTERS = 4000  # about those of OpenWebText

_TINY, _FLOAT32 = {"layers": 4, "heads": 4, "width": 128}, {"precision": "float32"}
SHAPES = {
    "wide vocabulary": {"model": _TINY | {"context": 256}, "train": _FLOAT32 | {"batch_size": 8}},
    "narrow vocabulary": {
        "model": _TINY | {"context": 128},
        "train": _FLOAT32 | {"batch_size": 16},
        "data": {"tokenizer": "gpt2-2048"},
    },
    "small": {},  # The defaults are the paper's small model.
}


def seconds(call: Call) -> float:
    return timeit(call, "gc.enable()", number=1)


class Rounds:
    """Times calls in turns, so that a slow spell of the machine falls on all of them alike."""

    def __init__(self, calls: Mapping[str, Call], rounds: int, warm_up: int = 2) -> None:
        # Each round has a new order, since a call also pays for the memory that the one before it gave back.
        shuffler = random.Random(0)
        orders = (shuffler.sample(list(calls), len(calls)) for _ in range(warm_up + rounds))
        self.rounds = [{name: seconds(calls[name]) for name in order} for order in orders][warm_up:]
        self.medians = {name: statistics.median(times[name] for times in self.rounds) for name in calls}

    def ratio(self, name: str, over: str) -> float:
        """The median over the rounds, in each of which the machine's drift cancels."""
        return statistics.median(times[name] / times[over] for times in self.rounds)


def spec_of(shape: str, rule: str = BASELINE) -> RunSpec:
    chosen = {"rule": rule, "rule_settings": BUILT_IN_RULES[rule].settings().model_dump()}
    return RunSpec.model_validate({"dataset": "random", "size": "bench", **chosen, **SHAPES[shape]})


def random_batch(spec: RunSpec) -> Tokens:
    shape = (spec.train.batch_size, spec.model.context + 1)
    return np.random.default_rng(0).integers(spec.vocabulary, size=shape, dtype=np.uint16)


def trainer_for(spec: RunSpec, device: torch.device) -> Trainer:
    ranks, model = Ranks(device=device), build_model(spec, RuleRegistry()).to(device)
    options = execution.choose(ExecSettings(), None, model, spec, ranks, torch.get_num_threads())
    return Trainer(model, spec, options, ranks)


def our_step(trainer: Trainer) -> Call:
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


def _peer_step(name: str, spec: RunSpec, device: torch.device) -> Call:
    from transformers import GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(GPT2Config(**transformers_config(spec), use_cache=False)).to(device).train()
    optimisers = list(_peer_optimisers(model, muon=name == MUON_PEER))
    batch = torch.from_numpy(random_batch(spec).astype(np.int64))

    def mean_loss(micro: Tensor) -> Tensor:
        return F.cross_entropy(model(micro[:, :-1]).logits.flatten(0, 1), micro[:, 1:].flatten())

    # On a GPU every peer is compiled, as nobody would train there without it. The loss is compiled with the
    # model, since fusing it is much of what a user gains.
    is_compiled = name == COMPILED_PEER or device.type == "cuda"
    loss_of = torch.compile(mean_loss, dynamic=False) if is_compiled else mean_loss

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


def _step_of(name: str, shape: str, device: torch.device) -> Call:
    """A whole optimiser step of a rule or a peer. It ends by reading a number, and so waits for the device."""
    if name in MAIN_PAIR:
        return our_step(trainer_for(spec_of(shape, name), device))
    return _peer_step(name, spec_of(shape), device)


def best_matmul_flops(device: torch.device) -> float:
    """The FLOP/s of the fastest square matmul, by either backend."""
    on_gpu = device.type == "cuda"
    sizes, dtype = ((4096, 8192), torch.bfloat16) if on_gpu else ((512, 1024, 2048), torch.float32)

    def flops(size: int, multiply: Any) -> float:
        a = torch.randn(size, size, device=device, dtype=dtype)
        return 2 * size**3 / min(seconds(lambda: multiply(a, a)[0, 0].item()) for _ in range(5))

    return max(flops(size, multiply) for size in sizes for multiply in (torch.matmul, matmul))


def time_steps(shape: str, device: torch.device, rounds: int, matmul_flops: float) -> Figures:
    peers = [ADAMW_PEER, MUON_PEER]
    if device.type == "cpu" and shutil.which(os.environ.get("CXX", "g++")):
        peers.append(COMPILED_PEER)
    elif device.type == "cpu":
        notice(f"{COMPILED_PEER} is left out, as it needs a C++ compiler: install g++, or set CXX")
    # Ours come last, so that on a GPU their micro-batches are fitted to the memory that the peers leave.
    steps = {name: _step_of(name, shape, device) for name in (*peers, *MAIN_PAIR)}
    # The narrow shape's steps are short, so it takes more of them to steady a median.
    timed = Rounds(steps, rounds * (8 if shape == "narrow vocabulary" else 1))
    spec, fastest_peer = spec_of(shape), min(peers, key=timed.medians.__getitem__)
    tokens_per_second = spec.tokens_per_step / timed.medians[BASELINE]
    flops = tokens_per_second * RuleRegistry().flops_per_token(spec)
    return {
        "shape": shape,
        "median_seconds": timed.medians,
        "speed_over_adamw_peer": timed.ratio(ADAMW_PEER, over=BASELINE),
        "speed_over_muon_peer": timed.ratio(MUON_PEER, over=BASELINE),
        "fastest_peer": fastest_peer,
        "speed_over_fastest_peer": timed.ratio(fastest_peer, over=BASELINE),
        "nesterov_time_over_baseline": timed.ratio(NESTEROV, over=BASELINE),
        "tokens_per_second": tokens_per_second,
        "flops_per_second": flops,
        "share_of_product_rate": flops / matmul_flops,
        "utilisation": mfu(flops, hardware(device)),
    }


def _peak_above_idle(name: str, shape: str) -> int:
    # The idle size is taken after every import, so that nobody is charged for a library's size.
    for module in ("torch._dynamo", "transformers.models.gpt2.modeling_gpt2"):
        importlib.import_module(module)
    idle = execution.peak_bytes(device := best_device())
    timeit(_step_of(name, shape, device), "gc.enable()", number=3)
    return execution.peak_bytes(device) - idle


def peak_memory(shape: str) -> Figures:
    """A peak never falls, so each contender gets a fresh process."""
    names = (BASELINE, ADAMW_PEER, MUON_PEER)
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
        peaks = {name: pool.submit(_peak_above_idle, name, shape).result() for name in names}
    return {"shape": shape, "peak_bytes": peaks, "over_adamw_peer": peaks[BASELINE] / peaks[ADAMW_PEER]}


def teleport_share() -> Figures:
    """Times all steps of `laptop`'s cheapest run, in which teleportation takes the largest share."""
    only = {"dataset": ["tinystories"], "size": ["small"], "rule": [BASELINE], "teleport": ["on"]}
    [planned] = Grid(load_suite("laptop"), Selection(only)).expand().planned_runs
    trainer = trainer_for(planned.spec, torch.device("cpu"))
    teleporter, spent = trainer.teleporter, []
    assert teleporter is not None
    trainer.teleporter = lambda step: spent.append(seconds(partial(teleporter, step)))  # type: ignore[assignment]
    total = sum(map(seconds, [our_step(trainer)] * planned.spec.train.steps))
    return {"seconds": sum(spent), "run_seconds": total, "share": sum(spent) / total}


def tokenising() -> Figures:
    """Ours is all of `prepare`, from a JSON Lines file to hashed token files. tiktoken's has the texts in memory."""
    corpus = "".join(file.read_text("utf-8") for file in embedded_corpus()["train"]) * 4
    texts = [corpus[i : i + DOCUMENT_CHARACTERS] for i in range(0, len(corpus), DOCUMENT_CHARACTERS)]
    cpus, encoding = usable_cpus(), BytePairs("gpt2", fetch_gpt2()).encoding
    with tempfile.TemporaryDirectory() as scratch:
        source = Path(scratch, "text.jsonl")
        source.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
        located = Corpus.locate("bench", DataSettings(), source).fetched()
        copies = (replace(located, folder=Path(scratch, str(number))) for number in count())
        theirs = partial(encoding.encode_ordinary_batch, texts, num_threads=cpus)
        timed = Rounds({"ours": lambda: prepare(next(copies), cpus), "tiktoken": theirs}, rounds=3, warm_up=0)
    speed = len(corpus) / 1e6 / timed.medians["ours"]
    return {"megabytes_per_second": speed, "speed_over_tiktoken": timed.ratio("tiktoken", over="ours")}


def startup() -> Figures:
    """Seconds for whole commands. `status` reads a folder of the paper's 48 runs."""
    with tempfile.TemporaryDirectory() as scratch:
        Output(Path(scratch)).add(Grid(load_suite("paper")).expand().planned_runs)
        program = [sys.executable, "-P", "-c", "from harness.cli import main; main()"]
        commands = {"--help": [], "plan paper": ["--out", scratch], "status": [scratch]}
        quietly = partial(subprocess.check_output, stderr=subprocess.STDOUT)
        calls = {name: partial(quietly, [*program, *name.split(), *more]) for name, more in commands.items()}
        return Rounds(calls, rounds=5, warm_up=1).medians


def grid(seeds: int = 12) -> Figures:
    """From the command to the report, beside a plain script that is started for each run, one on each core."""
    tokens = prepare(Corpus.locate("sotu", DataSettings(tokenizer="bytes")))
    script = Path(__file__).with_name("plain_script.py")
    quietly, folders = partial(subprocess.check_output, stderr=subprocess.DEVNULL, text=True), count()
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(usable_cpus()) as pool:

        def ours(optimiser: str) -> None:
            only = ["--only", f"rule={BASELINE}", "--only", "teleport=off", "--seeds", str(seeds)]
            options = [*only, "--set", f"optim.name={optimiser}", "--out", f"{scratch}/{next(folders)}"]
            quietly([sys.executable, "-P", "-m", "harness", "reproduce", *options])

        def plain(seed: int) -> str:
            return quietly([sys.executable, "-P", script, tokens.folder, str(seed), f"{scratch}/{seed}.pt"])

        calls: dict[str, Call] = {name: partial(ours, name) for name in ("adamw", "muon")}
        peer = {"plain script": lambda: list(pool.map(plain, range(seeds)))}
        timed = Rounds({**calls, **peer}, rounds=1, warm_up=0)
    speeds = {f"speed_with_{name}": timed.ratio("plain script", over=name) for name in calls}
    return {"seconds": timed.medians, **speeds}


def measure(parts: Collection[str], rounds: int) -> Figures:
    device = best_device()
    shapes = ["small"] if device.type == "cuda" else ["wide vocabulary", "narrow vocabulary"]
    found: Figures = {"hardware": hardware(device), "threads": torch.get_num_threads()}
    found["versions"] = versions()

    def steps() -> list[Figures]:
        found["product_rate"] = best_matmul_flops(device)
        timed = [time_steps(shape, device, rounds, found["product_rate"]) for shape in shapes]
        found["flops_per_second"] = timed[0]["flops_per_second"]  # for `plan --speed`
        return timed

    # Memory comes first: on a GPU its processes need the room that the steps would hold.
    measures: dict[str, Call] = {"memory": partial(peak_memory, shapes[0]), "steps": steps}
    measures |= {"teleport": teleport_share, "tokens": tokenising, "startup": startup, "grid": grid}
    for part, call in measures.items():
        if part in parts:
            say(f"Measuring {part}")
            found[part] = call()
    return found

"""`bench`: runs the benchmarks and prints them."""

from collections.abc import Iterator, Sequence
from importlib.util import find_spec
from typing import Annotated, Any

from typer import Option

from harness.cli.options import (
    Json,
)
from harness.errors import InputError, unknown
from harness.storage import FORMAT, readable_size
from harness.terminal import count, print_json, print_table, say

PARTS = ("steps", "memory", "teleport", "tokens", "startup")


def _measure(parts: Sequence[str], rounds: int) -> dict[str, Any]:
    import torch

    from harness.bench import contenders, memory, overheads, steps
    from harness.training.ranks import hardware, versions

    device = contenders.best_device()
    shapes = ["small"] if device.type == "cuda" else ["wide vocabulary", "narrow vocabulary"]
    found: dict[str, Any] = {
        "format": FORMAT,
        "hardware": hardware(device),
        "threads": torch.get_num_threads(),
    }
    found["versions"] = versions()
    # Memory comes first: on a GPU its processes need the room that the steps would hold.
    measures = {
        "memory": lambda: memory.peak_memory(shapes[0]),
        "steps": lambda: [steps.time_steps(shape, device, rounds, found["product_rate"]) for shape in shapes],
        "teleport": steps.teleport_share,
        "tokens": overheads.tokenising,
        "startup": overheads.startup,
    }
    for part in (part for part in measures if part in parts):
        say(f"Measuring {part}")
        if part == "steps":
            found["product_rate"] = steps.best_matmul_flops(device)
        found[part] = measures[part]()
    if "steps" in found:
        found["flops_per_second"] = found["steps"][0]["flops_per_second"]  # for `plan --speed`
    return found


def _rows(found: dict[str, Any]) -> Iterator[tuple[str, str]]:
    for shape in found.get("steps", ()):
        name = shape["shape"]
        for contender, seconds in shape["median_seconds"].items():
            yield f"{name}: a step of {contender}", f"{1000 * seconds:,.1f} ms"
        fastest = f"{name}: speed against the fastest peer, {shape['fastest_peer']}"
        yield fastest, f"{shape['speed_over_fastest_peer']:.2f}×"
        yield f"{name}: speed against the AdamW peer", f"{shape['speed_over_adamw_peer']:.2f}×"
        yield f"{name}: speed against the Muon peer", f"{shape['speed_over_muon_peer']:.2f}×"
        yield (
            f"{name}: Nesterov's step time over the baseline's",
            f"{shape['nesterov_time_over_baseline']:.3f}",
        )
        yield f"{name}: tokens a second", count(round(shape["tokens_per_second"]))
        best = f"{found['product_rate'] / 1e9:,.0f} GFLOP/s"
        yield f"{name}: share of the best matmul's speed ({best})", f"{shape['share_of_product_rate']:.0%}"
        if shape["utilisation"]:
            yield f"{name}: MFU", f"{shape['utilisation']:.1%}"
    if memory := found.get("memory"):
        for contender, peak in memory["peak_bytes"].items():
            yield f"{memory['shape']}: peak memory of {contender}", readable_size(peak)
        yield f"{memory['shape']}: memory against the AdamW peer", f"{memory['over_adamw_peer']:.2f}×"
    if teleport := found.get("teleport"):
        yield "teleportation's share of the cheapest laptop run", f"{teleport['share']:.2%}"
    if tokens := found.get("tokens"):
        yield "tokenising", f"{tokens['megabytes_per_second']:.1f} MB/s"
        yield "tokenising: speed against tiktoken's batch encoding", f"{tokens['speed_over_tiktoken']:.2f}×"
    for command, seconds in found.get("startup", {}).items():
        yield f"yuriibench {command}", f"{seconds:.2f} s"


def bench(
    only: Annotated[
        list[str] | None, Option(metavar="PART", help="steps, memory, teleport, tokens or startup.")
    ] = None,
    repeats: Annotated[int, Option(min=1, metavar="N", help="Timed steps of the slowest contender.")] = 9,
    as_json: Json = False,
) -> None:
    parts = [part for listed in only or () for part in listed.split(",")] or PARTS
    for part in set(parts) - set(PARTS):
        raise unknown("part", part, PARTS, "--only")
    if {"steps", "memory"} & set(parts) and not find_spec("transformers"):
        raise InputError("the peers are built on `transformers`: pip install transformers")
    found = _measure(parts, repeats)
    if as_json:
        print_json(found)
    else:
        title = f"{found['hardware']}, {found['threads']} threads, torch {found['versions']['torch']}"
        print_table(["measure", "value"], _rows(found), title)

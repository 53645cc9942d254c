"""Times calls in turns, so that a slow spell of the machine falls on all of them alike."""

import statistics
import time
from collections.abc import Callable, Mapping


def seconds(call: Callable[[], object]) -> float:
    began = time.perf_counter()
    call()
    return time.perf_counter() - began


def medians(calls: Mapping[str, Callable[[], object]], rounds: int, warm_up: int = 2) -> dict[str, float]:
    times = [{name: seconds(call) for name, call in calls.items()} for _ in range(warm_up + rounds)]
    return {name: statistics.median(turn[name] for turn in times[warm_up:]) for name in calls}

"""Times calls in turns, so that a slow spell of the machine falls on all of them alike."""

import random
import statistics
import time
from collections.abc import Callable, Mapping


def seconds(call: Callable[[], object]) -> float:
    began = time.perf_counter()
    call()
    return time.perf_counter() - began


def medians(calls: Mapping[str, Callable[[], object]], rounds: int, warm_up: int = 2) -> dict[str, float]:
    # In a new order each time, since a call also pays for the memory that the one before it gave back.
    shuffler = random.Random(0)
    orders = (shuffler.sample(list(calls), len(calls)) for _ in range(warm_up + rounds))
    times = [{name: seconds(calls[name]) for name in order} for order in orders]
    return {name: statistics.median(turn[name] for turn in times[warm_up:]) for name in calls}

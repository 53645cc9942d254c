"""Times calls in turns, so that a slow spell of the machine falls on all of them alike."""

import random
import statistics
import time
from collections.abc import Callable, Mapping


def seconds(call: Callable[[], object]) -> float:
    began = time.perf_counter()
    call()
    return time.perf_counter() - began


class Rounds:
    """Each round times every call once."""

    def __init__(self, calls: Mapping[str, Callable[[], object]], rounds: int, warm_up: int = 2) -> None:
        # Each round has a new order, since a call also pays for the memory that the one before it gave back.
        shuffler = random.Random(0)
        orders = (shuffler.sample(list(calls), len(calls)) for _ in range(warm_up + rounds))
        self.rounds = [{name: seconds(calls[name]) for name in order} for order in orders][warm_up:]
        self.medians = {name: statistics.median(times[name] for times in self.rounds) for name in calls}

    def ratio(self, name: str, over: str) -> float:
        """The median over the rounds, in each of which the machine's drift cancels."""
        return statistics.median(times[name] / times[over] for times in self.rounds)

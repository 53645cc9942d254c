"""The largest suites and runs that can be asked for.

The limits lie far above real use, and turn a slip of the finger into a message instead of a command that never
answers. They apply when a run is planned and not when it is read, so a stored run always opens.
"""

from operator import attrgetter

from harness.errors import InputError
from harness.spec import RunSpec

MAX_SUITE_BYTES = 1_000_000
MAX_RUNS = 10_000
MAX_PARAMETERS = 100_000_000_000
MAX_SETTINGS = {
    "model.layers": 1_000,
    "model.width": 65_536,
    "model.context": 1_048_576,
    "train.steps": 10_000_000,
    "train.batch_size": 1_000_000,
    "eval.tokens": 10_000_000_000,
    "optim.newton_schulz_steps": 100,
    "teleportation.events": 100_000,
    "teleportation.draws": 4_096,
}


def check_run_count(count: int, subject: str) -> None:
    if count > MAX_RUNS:
        raise InputError(
            f"{subject} asks for at least {count:,} runs, and the limit is {MAX_RUNS:,}: "
            "use fewer seeds or values, or split the suite"
        )


def check_settings(spec: RunSpec, where: str) -> None:
    for key, limit in MAX_SETTINGS.items():
        if (value := attrgetter(key)(spec)) > limit:
            raise InputError(f"{where}: {key} = {value:,} is above the limit of {limit:,}")


def check_parameters(count: int, where: str) -> None:
    if count > MAX_PARAMETERS:
        raise InputError(
            f"{where}: the model has {count:,} parameters, and the limit is {MAX_PARAMETERS:,}: "
            "lower model.width or model.layers"
        )

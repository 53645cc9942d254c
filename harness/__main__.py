"""The entry point. `python -m harness` is the same as `yuriibench`, and needs no installation."""

import atexit
import gc
import sys
from importlib.util import find_spec
from pathlib import Path

INTERRUPTED = 130  # Shells report a command that Ctrl-C ended with this code.


def main() -> None:
    """The command line is imported late, so that a Ctrl-C during that import prints no traceback either."""
    try:
        _refuse_shadowed_packages()
        from slurm.job import collect_garbage_rarely
        from slurm.secrets import RedactingStream

        collect_garbage_rarely()
        atexit.register(gc.freeze)  # Otherwise Python searches them all again as it exits.
        # The hub's client, for one, logs a mirror's address with its password.
        sys.stderr = RedactingStream(2)
        from harness import cli

        cli.main()
    except BaseException as error:
        if not _comes_from_ctrl_c(error):
            raise
        print("\nInterrupted.", file=sys.stderr)
        sys.exit(INTERRUPTED)


def _refuse_shadowed_packages() -> None:
    """Our packages have common names, so a user's own module may come before one of them on the import path."""
    for name in ("baselines", "paper_tables", "slurm"):
        origin = getattr(find_spec(name), "origin", None)
        if origin and Path(origin).resolve().parent != Path(__file__).resolve().parents[1] / name:
            remedy = "rename it, or take its folder off PYTHONPATH and run the command elsewhere"
            print(f"error: {origin} hides yuriibench's own package `{name}`: {remedy}", file=sys.stderr)
            sys.exit(2)


def _comes_from_ctrl_c(error: BaseException | None) -> bool:
    """typer turns Ctrl-C into an exit, and a library that it interrupts while loading raises an error of its own."""
    if isinstance(error, SystemExit):
        return error.code == INTERRUPTED
    return error is not None and (
        isinstance(error, KeyboardInterrupt) or _comes_from_ctrl_c(error.__cause__ or error.__context__)
    )


if __name__ == "__main__":
    main()

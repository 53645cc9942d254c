"""The pytest fixture `loss_regression`. pytest loads this module in every session, so it imports the rest late."""

import json
import re
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import pytest

from yuriibench import AnyPath

_RECORDS = pytest.StashKey[dict[tuple[Path, str], str]]()  # The test that each record belongs to.


class LossRegression:
    def __init__(self, request: pytest.FixtureRequest) -> None:
        self.request, self.calls = request, 0

    def check(
        self,
        suite: AnyPath = "quick",
        *,
        only: Mapping[str, Any] | None = None,
        settings: Mapping[str, Any] | None = None,
        seeds: int | None = None,
        data: Mapping[str, AnyPath] | None = None,
        plugins: Iterable[AnyPath] = (),
        tolerance: float | None = None,
        basename: str | None = None,
    ) -> None:
        """Trains the runs from scratch, and fails unless each step's losses are within `tolerance` of the record.

        A suite file is looked for beside the test, then in pytest's root folder, and then in the working folder.
        """
        __tracebackhide__ = True
        from harness.cli.reproduce import Launch
        from harness.reporting.regression import loss_record, moved_losses
        from harness.runs.as_suite import open_grid
        from harness.suites.selection import Selection

        if not hasattr(self.request.config.option, "regen_all"):
            pytest.fail(
                "loss_regression needs pytest-regressions: pip install pytest-regressions", pytrace=False
            )
        basename = basename or self._own_record()
        places = (folder / suite for folder in (self.request.path.parent, self.request.config.rootpath))
        suite = next((place for place in places if place.is_file()), suite)
        grid = open_grid(str(suite), Selection.of(only, settings, seeds, data, plugins))
        with tempfile.TemporaryDirectory(prefix="yuriibench-") as folder:
            launch = Launch(grid, Path(folder))
            launch.wait().require_no_failure()
            record = loss_record(launch.output)

        def compare(_: Path, recorded: Path) -> None:
            __tracebackhide__ = True
            if problems := moved_losses(recorded, record, tolerance):
                advice = "If that is meant, record the losses again with pytest --force-regen."
                raise AssertionError("\n".join([*problems, advice]))

        self.request.getfixturevalue("file_regression").check(
            json.dumps(record, indent=1) + "\n", "utf-8", ".json", basename=basename, check_fn=compare
        )

    def _own_record(self) -> str:
        """The record's name, as pytest-regressions gives it. Two checks with one name would overwrite each other."""
        node, config, self.calls = self.request.node, self.request.config, self.calls + 1
        owner = f"{node.cls.__name__}_" if node.cls and config.getoption("with_test_class_names") else ""
        name = owner + re.sub(r"\W", "_", node.name) + (f"_{self.calls}" if self.calls > 1 else "")
        first = config.stash.setdefault(_RECORDS, {}).setdefault((node.path, name), node.nodeid)
        if first != node.nodeid:
            pytest.fail(f"{first} has the record {name} too: give one of them a basename", pytrace=False)
        return name


@pytest.fixture
def loss_regression(request: pytest.FixtureRequest) -> LossRegression:
    """Guards a suite's losses. pytest-regressions records them, and renews them on --force-regen or --regen-all."""
    return LossRegression(request)

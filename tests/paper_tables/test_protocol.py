"""The reader's copy of the paper's protocol must agree with the suite that trains it."""

from harness.suites.file import load_suite
from harness.suites.grid import Grid
from paper_tables import cells


def test_every_run_of_the_paper_suite_follows_the_readers_protocol():
    for planned in Grid(load_suite("paper")).expand().planned_runs:
        spec = planned.spec
        given = {
            key: value
            for key, value in spec.settings().items()
            if cells.setting_in(key) and value is not None
        }
        given |= {"tokens": spec.tokens, "warmup_steps": spec.schedule.warmup_steps(spec.train.steps)}
        assert {"train.steps", "model.width", "optim.muon_lr", "optim.name"} <= set(given)
        assert (
            cells.departures(spec.dataset, spec.size, {key: [given[key]] for key in given}, finished=True)
            == []
        )

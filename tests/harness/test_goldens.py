"""Short loss curves of all 12 runs against recorded ones. `make record` records them again."""

import pytest

from baselines import rules
from baselines.teleport import Teleporter
from harness.data.tokens import TrainingBatches
from paper_tables.names import PAPER_RULES
from tests.in_process import jobs_here
from tests.tiny import TINY

SETTINGS = {"model.width": 32, "model.context": 32, "train.steps": 30, "eval.every": 10, "eval.tokens": 1024}
# docs/development.md gives the measured drift that this rests on.
TOLERANCE = 1e-5


@pytest.fixture
def check_cell(loss_regression):
    def check(rule, teleport):
        chosen = {"only": {"rule": rule, "teleport": teleport}, "settings": TINY | SETTINGS}
        with jobs_here():  # The faults below are planted in this process.
            loss_regression.check(**chosen, tolerance=TOLERANCE, basename=f"{rule}_teleport-{teleport}")

    return check


@pytest.mark.parametrize("teleport", ["off", "on"])
@pytest.mark.parametrize("rule", PAPER_RULES)
def test_losses_are_the_recorded_ones(rule, teleport, check_cell):
    check_cell(rule, teleport)


def mlp_first(self, attention, mlp, *streams):
    return self.attention(attention, *self.mlp(mlp, *streams))


def in_parallel(self, attention, mlp, *streams):
    return self.attention(lambda x: attention(x) + mlp(x), *streams)


STARTS = TrainingBatches.starts
FAULTS = {
    "lookahead dropped": (rules, "add_scaled", lambda x, mu, v: x, "nesterov"),
    "sub-steps swapped": (rules.LieTrotter, "forward", mlp_first, "lie-trotter"),
    "splitting swapped": (rules.LieTrotter, "forward", in_parallel, "lie-trotter"),
    "batch order shifted": (TrainingBatches, "starts", lambda self, step: STARTS(self, step + 1), "gd-euler"),
    "teleportation skipped": (Teleporter, "__call__", lambda self, step: None, ""),
}


@pytest.mark.parametrize(
    ("fault", "rule"),
    [(fault, rule) for fault, (*_, hits) in FAULTS.items() for rule in PAPER_RULES if hits in rule],
)
def test_the_goldens_catch(fault, rule, check_cell, monkeypatch, request):
    if request.config.getoption("force_regen") or request.config.getoption("regen_all"):
        pytest.skip("a faulty run must never be recorded")
    monkeypatch.setattr(*FAULTS[fault][:3])
    with pytest.raises(AssertionError, match="first differs at step"):
        check_cell(rule, "on")

"""What each released format stored still opens whole."""

import shutil

import pandas as pd
import pytest
import torch

from harness.data.tokens import TokenFiles
from harness.evaluation.scoring import run_blocks
from harness.runs.output import Output
from harness.spec import ADDED_SETTINGS, DataSettings, RunSpec
from harness.training.weights import load_model
from tests.releases import SAMPLES
from tests.tiny import result_of, tiny_run

PAUSED_STEP = 5


@pytest.fixture
def sample(tmp_path):
    return shutil.copytree(SAMPLES / "format-1", tmp_path / "sample")


def test_the_runs_keep_their_ids_and_the_paused_one_goes_on(sample, cli):
    before = cli("status", sample / "out", "--json").json["runs"]
    assert [(run["status"], run["step"]) for run in before] == [("done", 12), ("interrupted", PAUSED_STEP)]
    planned = cli("plan", sample / "suite.toml", "--cluster", sample / "profile.toml", "--json").json["runs"]
    assert [run["id"] for run in planned] == [run["id"] for run in before]

    assert "1 to train" in cli("reproduce", sample / "suite.toml", "--out", sample / "out").err
    assert Output(sample / "out").all_runs()[1].attempts()[-1].from_step == PAUSED_STEP
    cli("check", sample / "out", "--against", sample / "results.csv")
    results = pd.read_csv(sample / "out" / "report" / "results.csv")
    assert results.batch_digest.equals(pd.read_csv(sample / "results.csv").batch_digest)
    assert results.arc_easy_0shot_items[0] == 20


def test_the_weights_give_the_stored_loss_on_the_stored_tokens(sample):
    run, files = Output(sample / "out").all_runs()[0], TokenFiles(sample / "tokens")
    files.verify()
    assert files.digest == run.data_digest()
    blocks = torch.from_numpy(run_blocks(files, run.spec).astype("int64"))
    loss = load_model(run.path, "final")(blocks[:, :-1], blocks[:, 1:]) / blocks[:, 1:].numel()
    assert loss.item() == pytest.approx(result_of(run)["final_val_loss"], abs=1e-5)


def test_an_added_setting_is_stored_and_hashed_only_away_from_its_default(monkeypatch):
    class LaterData(DataSettings):
        lower_case: bool = False

    class LaterSpec(RunSpec):
        data: LaterData

    today = tiny_run().spec
    monkeypatch.setitem(ADDED_SETTINGS, "data.lower_case", False)
    later = LaterSpec.model_validate(today.stored())
    assert (later.id, later.stored(), later.data.stored()) == (today.id, today.stored(), today.data.stored())
    changed = LaterSpec.model_validate(today.stored() | {"data": today.data.stored() | {"lower_case": True}})
    assert changed.id != today.id
    assert LaterSpec.model_validate(changed.stored()).data.lower_case

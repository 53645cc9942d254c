import pytest

from tests.tiny import tiny_run
from tests.waiting import PACED_PLUGIN


@pytest.mark.parametrize("folder", ["code/checkout/tests", "code/plugins/tests"])
def test_the_submitter_is_not_paced_wherever_the_checkout_is(folder, tmp_path, monkeypatch):
    plugin = tmp_path / folder / PACED_PLUGIN.name
    plugin.parent.mkdir(parents=True)
    plugin.write_text(PACED_PLUGIN.read_text())
    (tmp_path / "pace").write_text("break")
    monkeypatch.setenv("PACE", str(tmp_path / "pace"))
    assert tiny_run("paced-euler", plugins=[plugin]).spec.rule == "paced-euler"

"""Writing a report from run folders."""

import pytest

import paper_tables
from harness.commands.report import report
from harness.storage import is_locked


@pytest.mark.parametrize(
    ("destination", "lock"),
    [(None, "out/report.lock"), ("out/report", "out/report.lock"), ("paper", "paper/.lock")],
)
def test_report_holds_the_lock_of_the_folder_that_it_writes(
    destination, lock, trained, tmp_path, monkeypatch
):
    trained(tmp_path / "out")
    held = []
    monkeypatch.setattr(
        paper_tables, "write_report", lambda *_, **__: held.append(is_locked(tmp_path / lock))
    )
    report([tmp_path / "out"], {}, None, None, destination and tmp_path / destination)
    assert held == [True]
    assert not is_locked(tmp_path / lock)

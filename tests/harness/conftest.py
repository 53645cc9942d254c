import pytest

from tests.harness.small_suite import SUITE
from tests.in_process import yuriibench


@pytest.fixture
def train(tmp_path, monkeypatch):
    """Runs a suite in the folder `out`, and leaves the report to the tests that read it."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("paper_tables.report.figures.Figures.of_group", lambda *_: [])
    monkeypatch.setattr("paper_tables.report.figures.Figures.final_gaps", lambda *_: None)
    monkeypatch.setattr(
        "harness.reporting.report.refresh_report", lambda output: output.report / "report.html"
    )

    def train(more, *options, name="s.toml", out="out", code=0, suite=SUITE):
        (tmp_path / name).write_text(suite + more)
        return yuriibench("reproduce", name, "--out", out, *options, code=code)

    return train

import errno
import os

import pytest

from paper_tables import TableError
from paper_tables.report import MANIFEST, damaged_files, replace_files

FILES = {"report.html": b"<p>page", "results.csv": b"a,b\n1,2\n", "figures/gap.pdf": b"%PDF-1.4"}
DAMAGE = {
    "deleted": lambda path, content: path.unlink(),
    "emptied": lambda path, content: path.write_bytes(b""),
    "halved": lambda path, content: path.write_bytes(content[: len(content) // 2]),
    "zeroed": lambda path, content: path.write_bytes(content[: len(content) // 2].ljust(len(content), b"\0")),
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("name", [*FILES, MANIFEST])
def test_a_damaged_file_is_named_until_the_report_is_written_again(tmp_path, name, damage):
    replace_files(tmp_path, FILES)
    DAMAGE[damage](tmp_path / name, (tmp_path / name).read_bytes())
    assert damaged_files(tmp_path) == [name]
    replace_files(tmp_path, FILES, repair=True)
    assert damaged_files(tmp_path) == []


def test_a_list_without_checksums_still_names_the_stale_files_but_none_outside_the_folder(tmp_path):
    folder = tmp_path / "report"
    replace_files(folder, FILES | {"figures/old.pdf": b"", "figures/mine.pdf": b""})
    (tmp_path / "paper.pdf").touch()
    (folder / MANIFEST).write_text("report.html\nfigures/old.pdf\nfigures/../../paper.pdf")
    assert damaged_files(folder) == [MANIFEST]
    replace_files(folder, FILES)
    assert {path.stem for path in tmp_path.rglob("*.pdf")} == {"gap", "mine", "paper"}


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("name", ["results.csv", "figures/gap.pdf", MANIFEST])
@pytest.mark.parametrize("had_a_report", [False, True])
def test_a_users_file_is_refused_before_anything_is_written(tmp_path, name, had_a_report):
    if had_a_report:
        replace_files(tmp_path, FILES)
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("my own")
    before = contents(tmp_path)
    with pytest.raises(TableError, match=name):
        replace_files(tmp_path, dict.fromkeys(FILES, b"new"))
    assert contents(tmp_path) == before


def test_an_edited_table_stays_when_it_no_longer_applies(tmp_path):
    replace_files(tmp_path, FILES | {"tables/edited.tex": b"ours", "tables/stale.tex": b"ours"})
    (tmp_path / "tables/edited.tex").write_text("mine")
    replace_files(tmp_path, FILES)
    assert [path.name for path in tmp_path.glob("tables/*")] == ["edited.tex"]


def test_an_interrupted_report_disowns_none_of_its_files(tmp_path, monkeypatch):
    replace_files(tmp_path, FILES)
    rename = os.rename

    def fails_at_the_figure(draft, path):
        if "gap.pdf" in path:
            raise OSError(errno.ENOSPC, "No space left on device")
        rename(draft, path)

    monkeypatch.setattr(os, "rename", fails_at_the_figure)
    with pytest.raises(OSError, match="No space"):
        replace_files(tmp_path, dict.fromkeys(FILES, b"second"))
    monkeypatch.undo()
    assert damaged_files(tmp_path) == ["figures/gap.pdf"]
    replace_files(tmp_path, dict.fromkeys(FILES, b"third"))
    assert damaged_files(tmp_path) == []


def test_a_full_disk_names_the_file(tmp_path, monkeypatch):
    def full(file):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match=f"No space left on device: .*{MANIFEST}'"):
        replace_files(tmp_path, FILES)

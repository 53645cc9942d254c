import errno
from pathlib import Path

import pytest

from paper_tables.report.manifest import MANIFEST, damaged_files, replace_files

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
    replace_files(tmp_path, FILES)
    assert damaged_files(tmp_path) == []


def test_a_list_without_checksums_still_names_the_stale_files_but_none_outside_the_folder(tmp_path):
    folder = tmp_path / "report"
    replace_files(folder, FILES | {"figures/old.pdf": b"", "figures/mine.pdf": b""})
    (tmp_path / "paper.pdf").touch()
    (folder / MANIFEST).write_text("report.html\nfigures/old.pdf\nfigures/../../paper.pdf")
    assert damaged_files(folder) == [MANIFEST]
    replace_files(folder, FILES)
    assert {path.stem for path in tmp_path.rglob("*.pdf")} == {"gap", "mine", "paper"}


def test_a_full_disk_names_the_file(tmp_path, monkeypatch):
    def full(path, content):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", full)
    with pytest.raises(OSError, match=f"No space left on device: .*{MANIFEST}'"):
        replace_files(tmp_path, FILES)

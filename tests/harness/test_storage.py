import errno
from pathlib import Path

import pytest

from harness import storage
from harness.errors import InputError


@pytest.mark.parametrize(
    ("code", "times", "is_read"), [("ESTALE", 3, True), ("ESTALE", 4, False), ("EIO", 1, False)]
)
def test_a_stale_nfs_handle_is_opened_again(code, times, is_read, tmp_path, monkeypatch):
    storage.write_json(tmp_path / "file.json", {"step": 7})
    faults, read_text = [OSError(getattr(errno, code), code)] * times, Path.read_text

    def flaky(path):
        if faults:
            raise faults.pop()
        return read_text(path)

    monkeypatch.setattr(Path, "read_text", flaky)
    monkeypatch.setattr(storage.time, "sleep", lambda seconds: None)
    if is_read:
        assert storage.read_json(tmp_path / "file.json") == {"step": 7}
    else:
        with pytest.raises(OSError, match=code):
            storage.read_json(tmp_path / "file.json")


def test_a_file_is_replaced_only_once_it_is_whole(tmp_path):
    def write_half():
        with storage.saving(tmp_path / "file") as file:
            file.write(b"half")
            raise KeyboardInterrupt

    storage.write_bytes(tmp_path / "file", b"first")
    with pytest.raises(KeyboardInterrupt):
        write_half()
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"file": "first"}


@pytest.mark.parametrize(("typed", "shown"), [("=\xa01", r"=\xa01"), ("= “x”", r"= \u201cx\u201d")])
def test_invalid_toml_is_shown_with_its_invisible_characters(typed, shown, tmp_path):
    (tmp_path / "suite.toml").write_text(f"a = 1\r\nb {typed}\r\n")
    with pytest.raises(InputError) as refused:
        storage.read_toml(tmp_path / "suite.toml")
    assert str(refused.value).endswith(f"'b {shown}'")

"""What the commands print."""

from harness import terminal


def test_control_characters_are_spelled_out_and_other_text_is_kept():
    assert terminal.escape_controls("a\x1b[2J\r\x9b\u202eb") == r"a\x1b[2J\r\x9b\u202eb"
    assert terminal.escape_controls("naïve\t語\n") == "naïve\t語\n"


def test_a_table_never_prints_a_control_character(capsys):
    terminal.print_table(["rule"], [["\x1b]0;title\x07"]], title="\x1b[31m")
    assert "\x1b" not in capsys.readouterr().out


def test_a_quick_loop_shows_no_progress(capsys):
    assert list(terminal.progress("abc", "reading")) == ["a", "b", "c"]
    assert capsys.readouterr().err == ""


def test_a_slow_loop_shows_progress_and_yields_each_item_once(monkeypatch, capsys):
    monkeypatch.setattr(terminal, "QUIET_SECONDS", 0)
    assert list(terminal.progress("abc", "reading")) == ["a", "b", "c"]
    assert "reading" in capsys.readouterr().err


def test_a_note_is_said_once_in_each_command(capsys):
    for _ in range(2):
        terminal.begin_command()
        terminal.notice("two epochs")
        terminal.notice("two epochs")
    assert capsys.readouterr().err == "note: two epochs\n" * 2

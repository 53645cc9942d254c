"""What goes into a bundle: an output folder's records, without weights, logs, paths or host names."""

import re
import socket
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from harness.plugins import digest_of_plugin
from harness.runs.folder import WEIGHTS, RunFolder
from harness.runs.history import Command, sources_digest
from harness.runs.integrity import checked_log
from harness.runs.migrate import plugin_copies
from harness.runs.output import Output
from harness.runs.records import Attempt, Attempts, Removed
from harness.runs.scores import checked_score, receipt, stored_files
from harness.runs.snapshot import BUNDLED_CODE
from harness.storage import Damaged, decode_text, read_json
from harness.terminal import progress, warn
from slurm.secrets import redacted

LEFT_OUT = "..."
# The folders at the start of an absolute path, also after `HOST:` or `file://`. Between quotes, their names
# may have spaces.
_FOLDERS = re.compile(
    r"""(?<=["'])~?/[^"'\n]*/|(?<![\w:/.~*)\]-])(?:~\w*|file://|[\w.@-]+:)?/(?:[^\s"'/]+/)+"""
)

_README = """\
These are the records of training runs made with yuriibench: each run's settings, losses at every step and
result, with the suite files and plugins in sources/. The weights are left out. In this folder:

    yuriibench verify .                 checks the files against each other
    yuriibench verify . --replay 20     also retrains each run's first 20 steps
    yuriibench report .                 builds the tables and figures
    yuriibench plan . --out ../again    lists the runs, and what retraining them would cost

None of these executes code from this folder. Retraining a plugin's runs needs --plugin FILE: read it first.
To plan or retrain runs on text that is not built in, say where it is with --data NAME=PATH.
"""


_OWN_NAMES = re.compile(r"README\.txt|suite(\.backup)?\.json|(sources|code|references(\.stored)?|runs)/.+")


def is_bundle(archive: Path) -> bool:
    """False also for a bundle to which someone has added files, or whose README they have written."""
    with suppress(OSError, KeyError, zipfile.BadZipFile), zipfile.ZipFile(archive) as opened:
        is_ours = opened.read("README.txt") == _README.encode()
        return is_ours and all(map(_OWN_NAMES.fullmatch, opened.namelist()))
    return False


def _any_of(names: Iterable[str]) -> re.Pattern[str]:
    longest_first = sorted(filter(None, names), key=len, reverse=True)
    return re.compile(rf"(?<!\w)({'|'.join(map(re.escape, longest_first)) or '(?!)'})(?!\w)")


class Anonymiser:
    """Takes out secrets, the folders of absolute paths, and the names of the machines that the runs used."""

    def __init__(self, out: Path, attempts: Iterable[Attempt]) -> None:
        hosts = {socket.gethostname(), *(attempt.host for attempt in attempts)}
        hosts |= {host.partition(".")[0] for host in hosts}
        self._hosts = _any_of(hosts)
        # These are known by name, so they are found even where a space would hide the end of a path.
        folders = [Path.home(), *(folder for folder in out.parents if len(folder.parts) > 2)]
        self.home = _any_of(str(folder) for folder in folders if folder.name)

    def paths(self, text: str) -> str:
        return _FOLDERS.sub(f"{LEFT_OUT}/", self.home.sub("~", redacted(text)))

    def prose(self, text: str) -> str:
        return self._hosts.sub("HOST", self.paths(text))

    def values(self, content: Any) -> Any:
        """Applies to every string of a JSON file. Host names stay, since one may also be a setting's value."""
        if isinstance(content, dict):
            return {key: self.values(value) for key, value in content.items()}
        if isinstance(content, list):
            return [self.values(value) for value in content]
        if isinstance(content, str):
            return f"{LEFT_OUT}/{Path(content).name}" if content.startswith("/") else self.paths(content)
        return content

    def attempt(self, attempt: Attempt) -> Attempt:
        # An error's text can name any machine or file, so only a divergence keeps its cause.
        cause = attempt.cause if attempt.outcome == "diverged" or not attempt.cause else LEFT_OUT
        return replace(attempt, host="", pid=0, cause=cause, notices=list(map(self.prose, attempt.notices)))

    def suite_file(self, content: bytes) -> bytes:
        """Host names go only from comments and the description, since a host may be called `laptop`."""
        text = self.paths(decode_text(content))
        prose = r"""(?m)#.*|^description\s*=\s*("{3}|'{3})(?s:.*?)\1|^description\b.*"""
        return re.sub(prose, lambda found: self.prose(found[0]), text).encode()

    def plugin(self, name: str, content: bytes) -> bytes:
        """Its code is part of its runs' ids, so only its comments and docstrings can change."""
        text = content.decode(errors="surrogateescape")
        in_comments = re.sub(r"#.*", lambda comment: self.prose(comment[0]), text)
        in_docstrings = re.sub(r'(?s)""".*?"""', lambda docstring: self.prose(docstring[0]), in_comments)
        for attempt in (self.prose(text), self.paths(in_comments), in_docstrings, in_comments):
            changed = attempt.encode(errors="surrogateescape")
            if digest_of_plugin(changed) == digest_of_plugin(content):
                content = changed
                break
        if re.search(r"""["']~?/\w+/""", content.decode(errors="replace")):
            warn(f"the code of the plugin {name} holds an absolute path, which the bundle has to keep")
        return content


def bundled_files(output: Output) -> Iterator[tuple[str, bytes]]:
    """Each file's name in the bundle, with its content. Only the files that are named here get in."""
    runs = output.all_runs()
    anonymous = Anonymiser(output.path, (attempt for run in runs for attempt in run.attempts()))
    commands = [_anonymous_command(command, output, anonymous) for command in output.listing().commands]
    listing = output.listing().model_copy(update={"commands": commands}).as_bytes()
    yield "README.txt", _README.encode()
    yield output.list_file.name, listing
    yield output.backup_file.name, listing
    sources = {each.folder(Path()) / name: text for each in commands for name, text in each.contents.items()}
    yield from ((path.as_posix(), text) for path, text in sources.items())
    digests = {digest for planned in output.planned_runs() for digest in planned.spec.plugin_code.split("+")}
    for name, copy in {copy.name: copy for copy in plugin_copies(output.path)}.items():
        if copy.stem in digests and not copy.is_symlink():
            yield f"code/{BUNDLED_CODE}/plugins/{name}", anonymous.plugin(name, copy.read_bytes())
    yield from _score_files(output)
    for run in progress(runs, "bundling runs"):
        yield from ((f"runs/{run.path.name}/{name}", content) for name, content in _run_files(run, anonymous))


def _anonymous_command(command: Command, output: Output, anonymous: Anonymiser) -> Command:
    try:
        stored = command.read_sources(output.path)
    except Damaged as error:
        # Nothing can copy an earlier version of a file again.
        if command not in output.listing().latest_commands():
            warn(f"{error}, so the bundle lacks the files of that earlier command")
            nothing = {"files": [], "plugins": [], "modules": [], "sources": sources_digest({})}
            return _anonymous_command(command.model_copy(update=nothing), output, anonymous)
        raise Damaged(
            f"{error}: repeat the `reproduce` command of {command.suite}, which copies it again"
        ) from None
    contents = {name: anonymous.suite_file(stored[name]) for name in command.files}
    contents |= {name: anonymous.plugin(name, stored[name]) for name in (*command.plugins, *command.modules)}
    values = {name: anonymous.values(getattr(command, name)) for name in ("data", "settings")}
    return command.model_copy(update={**values, "contents": contents, "sources": sources_digest(contents)})


def _score_files(owner: RunFolder | Output) -> Iterator[tuple[str, bytes]]:
    """A score holds no path, and its checksum covers it, so it goes in unchanged."""
    for file in stored_files(owner):
        checked_score(file)
        for part in filter(Path.exists, (file, receipt(file))):
            yield part.relative_to(owner.path).as_posix(), part.read_bytes()


def _run_files(run: RunFolder, anonymous: Anonymiser) -> Iterator[tuple[str, bytes]]:
    run.stored_spec()  # Without it, whoever gets the bundle could not verify the run.
    if log := checked_log(run).content:
        yield run.metrics.name, log
    # Checksums and ids cover these, so they go in unchanged.
    for file in filter(Path.exists, (run.spec_file, run.result_file, run.checksums_file, run.probe_file)):
        read_json(file)
        if anonymous.home.search(file.read_text()):
            warn(f"{file} holds one of your paths, which the bundle has to keep")
        yield file.name, file.read_bytes()
    if attempts := list(map(anonymous.attempt, run.attempts())):
        yield run.attempts_file.name, Attempts(attempts=attempts).as_bytes()
    yield from _score_files(run)
    weights = list(map(run.weights, WEIGHTS)) if run.finished else run.newest_checkpoints()
    left_out = {file.name: "was bundled without them" for file in weights}
    yield run.removed_file.name, Removed(files=left_out | run.removed()).as_bytes()

"""Keeps passwords and tokens out of everything that is stored or printed.

Nobody can tell a secret from other shell text, so a profile's text is hidden unless it is plainly harmless. The
hidden text lives in an environment variable, and files hold a placeholder with that variable's name. Only the
script that sbatch reads has the text itself. That script also exports the variables, so that a job can queue
further jobs even where the site passes no environment on.

Messages and logs are written by any library, so they are searched for secrets instead: see `redacted`.
"""

import hashlib
import io
import os
import re
import shlex
import sys

PREFIX = "JOB_HIDDEN_"
EXPORTS = "# The script that sbatch gets exports the hidden values here."

_SECRET_NAME = (
    r"[A-Z0-9_]*(?:_KEY|APIKEY|TOKEN|_PASS|_PAT|_AUTH|_JWT|(?:SECRET|PASSWORD|PASSWD|CREDENTIAL)[A-Z0-9_]*)"
)
# In each alternative, the group is the part that stays.
_SECRET = re.compile(
    r"(://)(?:[^/\s]+|[^/\s:]+:\S+)(?=@)"
    r"|((?i:[?&][\w-]*(?:token|key|secret|password|signature|sig|credential)=))[^\s&\"']+"
    r"|((?i:--[\w-]*(?:token|api-?key|secret|password)[= ]|\bbearer ))\S+"
    rf"|(\b{_SECRET_NAME}\s*=\s*)\S+"
)
_HARMLESS_NAME = re.compile(
    r"(YURIIBENCH|NCCL|GLOO|CUDA|TORCH|PYTORCH|OMP)\w*|\w*(PATH|_DIR|_HOME|_CACHE|_THREADS|_MODE|_OFFLINE)"
    r"|TMPDIR|JOB_HOST|PYTHONDONTWRITEBYTECODE"
)
_HARMLESS_LINE = re.compile(
    r"\s*(?:(?:module|ml|source|\.|conda activate|cd|set|unset|ulimit|umask)(?: [\w ./~${}:+-]*)?"
    r"|export (?P<name>\w+)=(?P<value>\S*)|[a-z]*|[./~][\w./-]+)\s*"
)


def redacted(text: str) -> str:
    """Masks the passwords in URLs and options, and the values of the environment's secret variables."""
    for name, value in os.environ.items():
        # A short value would mask ordinary words, and a path only says where a secret is kept.
        if len(value) >= 8 and value in text and not value.startswith("/"):
            text = text.replace(value, "***") if re.fullmatch(_SECRET_NAME, name.upper()) else text
    return _SECRET.sub(lambda found: f"{found[found.lastindex or 0]}***", text)


class RedactingStream(io.TextIOWrapper):
    """As `sys.stdout` or `sys.stderr`, it redacts all that Python prints there, such as tracebacks and warnings."""

    def __init__(self, descriptor: int) -> None:
        file = io.FileIO(descriptor, "w", closefd=False)
        super().__init__(file, errors="backslashreplace", write_through=True)

    def write(self, text: str) -> int:
        super().write(redacted(text))
        return len(text)


def redact_output() -> None:
    sys.stdout, sys.stderr = RedactingStream(1), RedactingStream(2)


def is_harmless(name: str, value: str) -> bool:
    """Whether a variable is of a kind that holds a folder or a setting."""
    assignment = f"{name}={value}"
    return bool(_HARMLESS_NAME.fullmatch(name)) and "://" not in value and redacted(assignment) == assignment


def keep(text: str) -> str:
    """Puts the text into this process's environment, and returns the variable's name.

    A repeated command must arrive at the same name. The hash is slow, so that the name is little help in guessing.
    """
    name = PREFIX + hashlib.pbkdf2_hmac("sha256", os.fsencode(text), PREFIX.encode(), 100_000, 4).hex()
    os.environ[name] = text
    return name


def hidden(text: str) -> str:
    """The placeholder for a piece of a script. It needs no quotes."""
    return f"@{keep(text)}@"


def hidden_line(line: str) -> str:
    """A line of a script as it may be stored. A hidden one keeps its command, so that it can be recognised."""
    harmless = _HARMLESS_LINE.fullmatch(line)
    if harmless and (not harmless["name"] or is_harmless(harmless["name"], harmless["value"])):
        return line if redacted(line) == line else hidden(line)
    command = re.match(r"\s*(export )?\w+=|\s*([a-z]{1,12}|[./~][\w./-]+) |", line)
    assert command
    return command[0] + hidden(line[command.end() :])


def are_at_hand(text: str) -> bool:
    """Whether this process has all the hidden values that the text refers to."""
    return all(name in os.environ for name in re.findall(rf"{PREFIX}[0-9a-f]{{8}}", text))


def revealed(script: str) -> str:
    """The script for sbatch. `reveal` in supervise.sh does the same for a job, whose requests go through files."""
    values = {name: value for name, value in os.environ.items() if name.startswith(PREFIX)}
    for name, value in values.items():
        script = script.replace(f"@{name}@", value)
    exports = (f"export {name}={shlex.quote(value)}; " for name, value in values.items())
    return script.replace(EXPORTS, "".join(exports))


def _redacted_setup_output(text: str) -> str:
    """A set-up line may print anything that the profile hides, so each long word of that is masked too."""
    values = [value for name, value in os.environ.items() if name.startswith(PREFIX)]
    words = [word for value in values for word in re.findall(r"[^\s'\"=;&|()<>`]{8,}", value)]
    # A short password is the whole of a variable's value. Any shorter text would mask parts of ordinary words.
    words += [whole for value in values if len(whole := value.strip("'\"")) >= 4]
    text = re.sub(rf"({PREFIX}\w+=).*", r"\1***", redacted(text))
    for word in sorted(words, key=len, reverse=True):
        text = text if word[0] in "/-" else text.replace(word, "***")
    return text


if __name__ == "__main__":
    sys.stdout.buffer.write(os.fsencode(_redacted_setup_output(os.fsdecode(sys.stdin.buffer.read()))))

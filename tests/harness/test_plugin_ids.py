"""A plugin has one id on every Python version, and runs keep the ids that the first release gave them."""

import json
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from harness.errors import InputError
from harness.plugins import code_digest
from harness.runs.migrate import version_dependent_digest
from harness.runs.output import Output
from harness.runs.snapshot import is_whole, source_digest, take_snapshot
from harness.training.weights import load_model
from tests.tiny import ROOT, interrupted, result_of, tiny_options, tiny_run

# Another Python can import those that are not compiled.
LIBRARIES = str(Path(pytest.__file__).parents[1])
PLUGIN = b'''
from baselines.plugin import Template, register

NAMES = {"rule": "mine"}


@register(f"{NAMES['rule']}")
class Mine(Template):
    """Takes half a step."""

    def forward(self, oracle, x):
        return (x + 0.5 * oracle(x),)
'''
# These are the digests that the first release gave PLUGIN.
FIRST_RELEASE = {11: "1af3eab5015c", 12: "6e518f457eb9", 13: "6e518f457eb9"}
LINES = [
    """x = f"{d['a']}" """,
    """x = f'{d["a"]!r:>{width}} is {d["b"]=}'""",
    """x = f"{f'{y:.3f}'} and {', '.join(names)}\\n" """,
    """x = f"{y:'>3} {y:\\n<3} { {'a': 1}['a'] } {'a' if y else 'b'}" """,
    """x = f'''it's "{d['a']}" {{literal}}'''""",
    """x = "\N{GRINNING FACE}\U0001fa77", f"\U0001fa77{y}" """,
    """x = f"{y:.3f} needs no special care" """,
]


def python(minor):
    name = f"python3.{minor}"
    for candidate in [*Path.home().glob(f".pyenv/versions/3.{minor}.*/bin/{name}"), shutil.which(name)]:
        if candidate and subprocess.run([candidate, "-V"], capture_output=True).returncode == 0:
            return candidate
    return pytest.skip(f"{name} is not installed")


@pytest.mark.parametrize("minor", FIRST_RELEASE)
def test_every_python_gives_the_same_digests(minor):
    sources = [PLUGIN, *(line.encode() for line in LINES)]
    script = (
        "import ast, json; from harness.plugins import code_digest, digest_of, parse_without_docstrings; "
        f"former = digest_of(ast.unparse(parse_without_docstrings({PLUGIN!r}))); "
        f"print(json.dumps([former, *map(code_digest, {sources!r})]))"
    )
    printed = subprocess.check_output(
        [python(minor), "-B", "-c", script], cwd=ROOT, env={"PYTHONPATH": LIBRARIES}
    )
    former, *digests = json.loads(printed)
    assert digests == [code_digest(source) for source in sources]
    assert former == FIRST_RELEASE[minor]


def test_digests_never_change_between_releases():
    adam = (ROOT / "examples" / "adam_rule.py").read_bytes()
    assert code_digest(adam) == version_dependent_digest(adam) == "0b9c23bded77"
    assert code_digest(PLUGIN) == FIRST_RELEASE[11]


def test_the_code_inside_an_f_string_counts_and_its_quotes_do_not():
    assert code_digest(b"""x = f"{d['a']}" """) == code_digest(b"""x = f'{d["a"]}'""")
    fields = ["{d['a']}", "{d['b']}", "{d['a']!r}", "{d['a']:3}", "{d['a']:{w}}", "{{d['a']}}", "{d['a']} "]
    assert len({code_digest(f'x = f"{field}"'.encode()) for field in fields}) == len(fields)


def paused_on_another_python(out, plugin, digest):
    """Stores a paused run with the id and the snapshot that the first release left on that Python."""
    planned = tiny_run("mine-euler", plugins=[plugin])
    scratch = Output(out.with_name("scratch"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("harness.runs.snapshot.plugins_in", lambda _: [plugin])
        trained = interrupted(scratch.path, planned, 5)
    spec = planned.spec.model_validate(planned.spec.model_dump() | {"rule_code": digest})
    planned, output = replace(planned, spec=spec), Output(out)
    run = output.run(planned)
    shutil.copytree(trained.path, run.path, ignore=shutil.ignore_patterns("spec.json"))
    output.add([planned])
    snapshot = take_snapshot(out / "code", {f"plugins/{digest}.py": PLUGIN})
    snapshot = snapshot.rename(snapshot.with_name(f"0123456789ab+{digest}"))
    run.write_attempts([replace(attempt, code=snapshot.name) for attempt in run.attempts()])
    return run


def test_a_run_from_another_python_resumes_and_new_seeds_join_it(cli, tmp_path):
    plugin, out = tmp_path / "mine.py", tmp_path / "out"
    plugin.write_bytes(PLUGIN)
    # On Python 3.11 this digest is known only from the snapshot. Elsewhere it is a made-up version's.
    digest = FIRST_RELEASE[12] if sys.version_info.minor == 11 else "00000000cafe"
    run = paused_on_another_python(out, plugin, digest)
    options = ["--plugin", plugin, *tiny_options("mine-euler", "off")]

    cli("reproduce", *options, "--out", out)
    assert [each.path for each in Output(out).all_runs()] == [run.path]
    assert (result_of(run)["status"], run.attempts()[-1].from_step) == ("done", 5)
    load_model(run.path, plugins=[plugin])

    old, new = cli("plan", *options, "--seeds", 2, "--reuse", out, "--json").json["runs"]
    assert (old["id"], old["action"], new["action"]) == (run.spec.id, "reuse", "new")
    assert new["id"] == run.spec.model_validate(run.spec.model_dump() | {"seed": 1}).id

    plugin.write_bytes(PLUGIN.replace(b"0.5", b"0.25"))
    with pytest.raises(InputError, match="pass that version with --plugin"):
        load_model(run.path, plugins=[plugin])


@pytest.mark.parametrize("named_by_code", [False, True], ids=["today", "format 1"])
def test_an_edited_plugin_in_a_snapshot_shows(named_by_code, tmp_path):
    digest = code_digest(PLUGIN)
    snapshot = take_snapshot(tmp_path, {f"plugins/{digest}.py": PLUGIN})
    if named_by_code:
        snapshot = snapshot.rename(snapshot.with_name(f"{source_digest()}+{digest}"))
    assert is_whole(snapshot)
    (snapshot / "plugins" / f"{digest}.py").write_bytes(PLUGIN.replace(b"0.5", b"0.25"))
    assert not is_whole(snapshot)

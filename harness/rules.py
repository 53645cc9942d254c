"""The rules that a command knows: the built-in ones, and those of plugin files. Only plugins load torch."""

import ast
import sys
import traceback
import types
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING

from baselines.rule_info import BUILT_IN_RULES, Footprint, RuleInfo
from harness.errors import InputError
from harness.spec import RunSpec
from harness.storage import digest_of

if TYPE_CHECKING:
    from baselines.registry import Registry, Scheme

_PAPER_PARTS = ("gd", "polyak", "nesterov", "euler", "lie-trotter")


def code_digest(source: bytes) -> str:
    """Blind to comments, docstrings and layout, so that explaining a rule does not retrain it."""
    tree = ast.parse(source)
    for node in ast.walk(tree):
        if isinstance(body := getattr(node, "body", None), list):
            body[:] = [s for s in body if not (isinstance(s, ast.Expr) and isinstance(s.value, ast.Constant))]
    return digest_of(ast.unparse(tree))


@contextmanager
def _blaming(plugin: Path, subject: str = "") -> Iterator[None]:
    """Turns a fault in a user's code into one message, with its line where the fault lies in that file."""
    try:
        yield
    except Exception as error:
        lines = [f.lineno for f in traceback.extract_tb(error.__traceback__) if f.filename == str(plugin)]
        line = error.lineno if isinstance(error, SyntaxError) else lines[-1] if lines else None
        where = f"plugin {plugin}" + (f", line {line}" if line else "")
        raise InputError(f"{where}: {subject}{type(error).__name__}: {error}") from None


class RuleRegistry:
    def __init__(self, plugins: Iterable[Path] = ()) -> None:
        self.rules: dict[str, RuleInfo] = dict(BUILT_IN_RULES)
        # Read once: what was hashed is what a snapshot gets, whatever happens to the file.
        self.sources: dict[str, bytes] = {}
        # The rules that a plugin adds to a grid: its parts, paired with the paper's and with each other.
        self.offered: list[str] = []
        self._origins: dict[type, tuple[Path, str]] = {}
        for plugin in plugins:
            self._load(plugin)
        if self._origins:
            self._describe_new_rules()

    @cached_property
    def registry(self) -> "Registry":
        from baselines.registry import Registry

        return Registry()

    def _load(self, plugin: Path) -> None:
        if not plugin.is_file():
            raise InputError(f"plugin {plugin} does not exist")
        source = plugin.read_bytes()
        with _blaming(plugin):
            digest = code_digest(source)
            if digest in self.sources:
                return
            module = types.ModuleType(f"yuriibench_plugin_{digest}")
            module.__file__ = str(plugin)
            sys.modules[module.__name__] = module  # pydantic and the compiler look classes up by module
            exec(compile(source, str(plugin), "exec"), vars(module))
            parts = self.registry.add(vars(module))
        if not parts:
            raise InputError(f'plugin {plugin} registers nothing: put @register("name") above its class')
        self.sources[digest] = source
        self._origins |= dict.fromkeys(parts, (plugin, digest))

    def _describe_new_rules(self) -> None:
        from baselines.vetting import footprint

        familiar = {None, *self._origins, *(self.registry.parts[name] for name in _PAPER_PARTS)}
        for name, (core, splitting) in self.registry.rules().items():
            if digests := sorted({self._origins[p][1] for p in (core, splitting) if p in self._origins}):
                self.rules[name] = RuleInfo(
                    core.Settings, partial(footprint, core, splitting), "+".join(digests)
                )
                if {core, splitting} <= familiar:
                    self.offered.append(name)

    def scheme(self, spec: RunSpec) -> "Scheme":
        if spec.rule not in self.rules or self.rules[spec.rule].code != spec.rule_code:
            raise InputError(
                f"the rule {spec.rule} of this run comes from a plugin ({spec.rule_code}), and opening a run "
                "never executes code by itself: pass that version with --plugin. The output folder keeps a "
                "copy in code/*/plugins/"
            )
        return self.registry.scheme(spec.rule, **spec.rule_settings)

    def footprint(self, spec: RunSpec) -> Footprint:
        info = self.rules[spec.rule]
        return info.footprint(info.settings.model_validate(spec.rule_settings), spec.model.width)

    def vet(self, spec: RunSpec) -> None:
        """Refuses a plugin's rule that is broken or looks ahead."""
        from baselines.vetting import vet

        parts = self.registry.rules()[spec.rule]
        plugin = next(self._origins[part][0] for part in parts if part in self._origins)
        with _blaming(plugin, f"rule {spec.rule}: "):
            vet(self.scheme(spec), bf16=spec.train.precision == "bf16")

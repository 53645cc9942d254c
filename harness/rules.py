"""The update rules that a command can use: the built-in ones, and those of plugin files.

This module imports torch only if there is a plugin.
"""

import importlib
import itertools
import re
import sys
import traceback
import types
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from baselines.rule_info import BUILT_IN_RULES, Footprint, RuleInfo, flops_per_token
from harness.code_digest import code_digest, former_digest, own_modules, plugin_digest
from harness.errors import InputError
from harness.spec import RunSpec

if TYPE_CHECKING:
    from baselines.metrics import Metric
    from baselines.registry import Registry, Scheme

_PAPER_PARTS = ("gd", "polyak", "nesterov", "euler", "lie-trotter")


@contextmanager
def _plugin_errors(plugin: Path, subject: str = "") -> Iterator[None]:
    """Turns an exception in a user's code into one message, with the plugin's line if the traceback has one."""
    try:
        yield
    except Exception as error:
        if isinstance(error, SyntaxError):
            line = error.lineno
        else:
            innermost_first = reversed(traceback.extract_tb(error.__traceback__))
            line = next((frame.lineno for frame in innermost_first if frame.filename == str(plugin)), None)
        where = f"plugin {plugin}" + (f", line {line}" if line else "")
        raise InputError(f"{where}: {subject}{type(error).__name__}: {error}") from None


def _rule_code(digests: Iterable[str]) -> str:
    """A rule's template and its splitting may come from two plugins."""
    return "+".join(sorted(digests))


class _Plugin(NamedTuple):
    path: Path
    digest: str
    modules: dict[str, bytes]


# What the plugins of the last registry added to `sys.path` and `sys.modules`.
_added_folders: list[str] = []
_added_modules: list[str] = []


def _forget_earlier_plugins() -> None:
    """A process that loads a plugin again, as a notebook does, must see the edits to its modules."""
    sys.path[:] = [folder for folder in sys.path if folder not in _added_folders]
    for name in _added_modules:
        sys.modules.pop(name, None)
    _added_folders.clear()
    _added_modules.clear()
    importlib.invalidate_caches()


def _execute(plugin: Path, source: bytes) -> tuple[dict[str, object], dict[str, bytes]]:
    """Runs a plugin. Returns its namespace, and the user's modules that it imports."""
    # Its folder comes last, so that a `datasets/` or a `random.py` in there hides no library.
    if (folder := str(plugin.resolve().parent)) not in sys.path:
        sys.path.append(folder)
        _added_folders.append(folder)
    module = types.ModuleType(f"yuriibench_plugin_{code_digest(source)}")
    module.__file__ = str(plugin)
    sys.modules[module.__name__] = module  # pydantic and torch.compile look classes up by module.
    before = set(sys.modules)
    exec(compile(source, str(plugin), "exec"), vars(module))
    modules = own_modules(source, sys.modules.keys() - before)
    tops = {Path(path).parts[0].partition(".")[0] for path in modules}
    _added_modules.extend(name for name in sys.modules.keys() - before if name.partition(".")[0] in tops)
    return vars(module), modules


class RuleRegistry:
    def __init__(self, plugins: Iterable[Path] = ()) -> None:
        self.rules: dict[str, RuleInfo] = dict(BUILT_IN_RULES)
        self.plugins = list(plugins)
        # What a snapshot gets of the plugins, by path, even if their files are edited meanwhile.
        self.sources: dict[str, bytes] = {}
        # The rules that the plugins add to a grid: their parts, paired with the paper's and with each other.
        self.offered: list[str] = []
        # The user's modules among those.
        self.modules: dict[str, bytes] = {}
        self._loaded: dict[str, _Plugin] = {}  # By the digest of its own file.
        self._plugin_of: dict[type, _Plugin] = {}
        # The numbers that the plugins log, for the runs of every rule. They are no part of an id.
        self.metrics: dict[str, Metric] = {}
        self._file_of_metric: dict[str, Path] = {}
        # The digests under which earlier releases knew a plugin, by its digest of today.
        self.former_digests: dict[str, set[str]] = {}
        if self.plugins:
            _forget_earlier_plugins()
        for plugin in self.plugins:
            self._load(plugin)
        if self._plugin_of:
            self._describe_new_rules()

    @cached_property
    def registry(self) -> "Registry":
        from baselines.registry import Registry

        return Registry()

    def _load(self, plugin: Path) -> None:
        from baselines.metrics import add_metrics

        if not plugin.is_file():
            raise InputError(f"plugin {plugin} does not exist")
        source = plugin.read_bytes()
        with _plugin_errors(plugin):
            if (own := code_digest(source)) in self._loaded:
                self._add_former_digest(self._loaded[own], plugin.stem, source)
                return
            namespace, modules = _execute(plugin, source)
            parts = self.registry.add(namespace)
            metrics = add_metrics(self.metrics, namespace)
        if not parts and not metrics:
            raise InputError(f'plugin {plugin} registers nothing: put @register("name") above its class')
        self._loaded[own] = loaded = _Plugin(plugin, plugin_digest(source, modules), modules)
        self.modules |= modules
        self.sources |= {f"plugins/{loaded.digest}.py": source, **modules}
        self._plugin_of |= dict.fromkeys(parts, loaded)
        self._file_of_metric |= dict.fromkeys(metrics, plugin)
        if (former := former_digest(source)) or modules:  # The releases left its modules out of the digest.
            self.former_digests[loaded.digest] = {own, former or own}
            self._add_former_digest(loaded, plugin.stem, source)

    def learn_former_digests(self, copies: Iterable[Path]) -> None:
        """A snapshot names its copy of a plugin by the digest, so it shows what another Python version gave.

        The copies are only parsed, never executed.
        """
        for copy in copies if self.former_digests else ():
            with suppress(SyntaxError, ValueError):  # This Python cannot parse it, so it is another plugin.
                source = copy.read_bytes()
                if plugin := self._loaded.get(code_digest(source)):
                    self._add_former_digest(plugin, copy.stem, source)

    def _add_former_digest(self, plugin: _Plugin, digest: str, source: bytes) -> None:
        """The next snapshot gets a copy under that name too, from which its jobs learn the same."""
        if former_digest(source) and not plugin.modules and re.fullmatch("[0-9a-f]{12}", digest):
            self.former_digests.setdefault(plugin.digest, set()).add(digest)
            self.sources.setdefault(f"plugins/{digest}.py", self.sources[f"plugins/{plugin.digest}.py"])

    def _plugins_of(self, rule: str) -> list[_Plugin]:
        parts = self.registry.rules()[rule]
        plugins = (self._plugin_of[part] for part in parts if part in self._plugin_of)
        return list({plugin.digest: plugin for plugin in plugins}.values())

    def imports_modules(self, spec: RunSpec) -> bool:
        return self.has_rule_of(spec) and any(plugin.modules for plugin in self._plugins_of(spec.rule))

    def has_rule_of(self, spec: RunSpec) -> bool:
        """Whether the run's rule is loaded, with the same code that the run's id was made from."""
        if spec.rule not in self.rules or not self.rules[spec.rule].code:
            return spec.rule in self.rules and not spec.rule_code
        known = [{p.digest, *self.former_digests.get(p.digest, ())} for p in self._plugins_of(spec.rule)]
        return spec.rule_code in map(_rule_code, itertools.product(*known))

    def _describe_new_rules(self) -> None:
        from baselines.vetting import footprint

        pairable = {None, *self._plugin_of, *(self.registry.parts[name] for name in _PAPER_PARTS)}
        for name, (core, splitting) in self.registry.rules().items():
            if plugins := self._plugins_of(name):
                code = _rule_code(plugin.digest for plugin in plugins)
                self.rules[name] = RuleInfo(core.Settings, partial(footprint, core, splitting), code)
                if {core, splitting} <= pairable:
                    self.offered.append(name)

    def require_rule_of(self, spec: RunSpec) -> None:
        if not self.has_rule_of(spec):
            raise InputError(
                f"the rule {spec.rule} of this run comes from a plugin ({spec.rule_code}), and opening a run "
                "never executes code by itself: pass that version with --plugin. The output folder keeps a "
                "copy in code/*/plugins/"
            )

    def scheme(self, spec: RunSpec) -> "Scheme":
        self.require_rule_of(spec)
        return self.registry.scheme(spec.rule, **spec.rule_settings)

    def footprint(self, spec: RunSpec) -> Footprint:
        info = self.rules[spec.rule]
        return info.footprint(info.settings.model_validate(spec.rule_settings), spec.model)

    def flops_per_token(self, spec: RunSpec) -> int:
        return flops_per_token(spec.model, spec.vocabulary, self.footprint(spec))

    def vet(self, spec: RunSpec) -> None:
        """Tries the plugins' rule and metrics on a tiny model, and refuses one that is broken or not causal."""
        from baselines.vetting import vet, vet_metric

        if spec.rule_code:
            with _plugin_errors(self._plugins_of(spec.rule)[0].path, f"rule {spec.rule}: "):
                vet(self.scheme(spec), spec.model.layers, bf16=spec.train.precision == "bf16")
        for name, metric in self.metrics.items():
            with _plugin_errors(self._file_of_metric[name], f"metric {name} on {spec.rule}: "):
                vet_metric(self.scheme(spec), name, metric, spec.model.layers)

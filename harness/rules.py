"""The update rules and optimisers that a command can use: the built-in ones, and those of plugin files.

This module imports torch only if there is a plugin.
"""

import importlib
import sys
import traceback
import types
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from baselines.rule_info import BUILT_IN_RULES, Footprint, RuleInfo, flops_per_token
from baselines.settings import Settings, TeleportSettings
from harness.errors import InputError
from harness.plugins import code_digest, own_modules, plugin_digest
from harness.spec import RunSpec

if TYPE_CHECKING:
    from baselines.optimisers import OwnOptimiser
    from baselines.plugin import Metric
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


class Plugin(NamedTuple):
    path: Path
    source: bytes
    digest: str
    modules: dict[str, bytes]  # The user's own modules that it imports, by their paths.


class OptimiserInfo(NamedTuple):
    settings: type[Settings]
    plugin: Plugin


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
        self.optimisers: dict[str, OptimiserInfo] = {}  # Only those of plugins.
        self.plugins: list[Plugin] = []
        # The rules that the plugins add to a grid: their parts, paired with the paper's and with each other.
        self.offered: list[str] = []
        self._plugin_of: dict[type, Plugin] = {}
        # The numbers that the plugins log, for the runs of every rule. They are no part of an id.
        self.metrics: dict[str, Metric] = {}
        self._file_of_metric: dict[str, Path] = {}
        # Other digests that stored runs know a plugin by, each with its digest of today.
        self.aliases: dict[str, str] = {}
        self._footprints: dict[str, Footprint] = {}
        self._vetted: set[str] = set()
        if paths := list(plugins):
            _forget_earlier_plugins()
        for path in paths:
            self._load(path)
        if self._plugin_of:
            self._describe_new_rules()

    @cached_property
    def registry(self) -> "Registry":
        from baselines.registry import Registry

        return Registry()

    def _load(self, plugin: Path) -> None:
        from baselines.plugin import add_metrics

        if not plugin.is_file():
            raise InputError(f"plugin {plugin} does not exist")
        source = plugin.read_bytes()
        with _plugin_errors(plugin):
            if any(code_digest(source) == code_digest(loaded.source) for loaded in self.plugins):
                return
            namespace, modules = _execute(plugin, source)
            parts = self.registry.add(namespace)
            metrics = add_metrics(self.metrics, namespace)
        if not parts and not metrics:
            raise InputError(f'plugin {plugin} registers nothing: put @register("name") above its class')
        self.plugins.append(Plugin(plugin, source, plugin_digest(source, modules), modules))
        self._plugin_of |= dict.fromkeys(parts, self.plugins[-1])
        self._file_of_metric |= dict.fromkeys(metrics, plugin)
        for name, kind in self.registry.optimisers.items():
            if "lr" not in getattr(settings := getattr(kind, "Settings", Settings), "model_fields", ()):
                raise InputError(
                    f"plugin {plugin}: the optimiser {name} needs a class `Settings` with a field `lr`"
                )
            self.optimisers[name] = OptimiserInfo(settings, self._plugin_of[kind])

    @property
    def modules(self) -> dict[str, bytes]:
        return {name: content for plugin in self.plugins for name, content in plugin.modules.items()}

    @property
    def sources(self) -> dict[str, bytes]:
        """What a snapshot gets of the plugins, by path. These are the bytes that were loaded, even after an edit."""
        return {f"plugins/{plugin.digest}.py": plugin.source for plugin in self.plugins} | self.modules

    def _plugins_of(self, rule: str) -> list[Plugin]:
        parts = self.registry.rules()[rule]
        plugins = (self._plugin_of[part] for part in parts if part in self._plugin_of)
        return list({plugin.digest: plugin for plugin in plugins}.values())

    def imports_modules(self, spec: RunSpec) -> bool:
        return self.has_rule_of(spec) and any(plugin.modules for plugin in self._plugins_of(spec.rule))

    def has_rule_of(self, spec: RunSpec) -> bool:
        """Whether the run's rule is loaded, with the same code that the run's id was made from."""
        info = self.rules.get(spec.rule)
        return info is not None and self._digests(info.code) == self._digests(spec.rule_code)

    def _digests(self, code: str) -> set[str]:
        return {self.aliases.get(digest, digest) for digest in code.split("+")}

    def name_code(self, rule: str, code: str) -> None:
        """Gives the rule's new runs this spelling of its plugins' digests."""
        self.rules[rule] = replace(self.rules[rule], code=code)

    def _describe_new_rules(self) -> None:
        from baselines.vetting import footprint

        pairable = {None, *self._plugin_of, *(self.registry.parts[name] for name in _PAPER_PARTS)}
        for name, (core, splitting) in self.registry.rules().items():
            if plugins := self._plugins_of(name):
                # A rule's template and its splitting may come from two plugins.
                code = "+".join(sorted(plugin.digest for plugin in plugins))
                self.rules[name] = RuleInfo(core.Settings, partial(footprint, core, splitting), code)
                if {core, splitting} <= pairable:
                    self.offered.append(name)

    def can_train(self, spec: RunSpec) -> bool:
        own = self.optimisers.get(spec.optim.name)
        return self.has_rule_of(spec) and spec.optim_code == (own.plugin.digest if own else "")

    def require_plugins_of(self, spec: RunSpec) -> None:
        if not self.can_train(spec):
            what = f"optimiser {spec.optim.name}" if self.has_rule_of(spec) else f"rule {spec.rule}"
            is_other = spec.rule in self.rules and self.plugins and not self.has_rule_of(spec)
            why = (
                "the one given has other code" if is_other else "opening a run never executes code by itself"
            )
            raise InputError(
                f"the {what} of this run comes from a plugin ({spec.plugin_code}), and {why}: pass that version "
                "with --plugin. The output folder keeps a copy in sources/"
            )

    def optimiser(self, spec: RunSpec) -> "OwnOptimiser | None":
        from baselines.optimisers import OwnOptimiser

        self.require_plugins_of(spec)
        if not spec.optim_code:
            return None
        arguments = self.optimisers[spec.optim.name].settings(**spec.optim_settings)
        return OwnOptimiser(self.registry.optimisers[spec.optim.name], dict(arguments))

    def scheme(self, spec: RunSpec) -> "Scheme":
        if not self.has_rule_of(spec):  # A trained model needs no optimiser.
            self.require_plugins_of(spec)
        return self.registry.scheme(spec.rule, **spec.rule_settings)

    def _rule_errors(self, spec: RunSpec) -> AbstractContextManager[None]:
        if not spec.rule_code:
            return nullcontext()
        return _plugin_errors(self._plugins_of(spec.rule)[0].path, f"rule {spec.rule}: ")

    def footprint(self, spec: RunSpec) -> Footprint:
        info = self.rules[spec.rule]
        if (key := repr((spec.rule, spec.rule_settings, spec.model))) not in self._footprints:
            with self._rule_errors(spec):
                self._footprints[key] = info.footprint(info.settings(**spec.rule_settings), spec.model)
        return self._footprints[key]

    def tensors(self, spec: RunSpec) -> list[dict[str, Any]]:
        """How each tensor of the run's model is trained."""
        import torch

        from baselines.model import GPT
        from baselines.optimisers import training_of

        with torch.device("meta"):
            model, own = GPT(spec.model, spec.vocabulary, self.scheme(spec)), self.optimiser(spec)
        found = []
        for name, weight in model.named_parameters():
            training = training_of(name, weight, spec.optim, own)
            if not weight.requires_grad:
                training = training._replace(optimiser="none", lr=0.0, weight_decay=0.0)
            found.append({"name": name, "shape": list(weight.shape), **training._asdict()})
        return found

    def vet(self, spec: RunSpec) -> None:
        """Tries the plugins on a model like the run's, and refuses what is broken or would change its loss."""
        teleport = spec.teleportation if spec.teleport == "on" else None
        moves_values_apart = teleport and "vo" in teleport.pairs and not teleport.shares_layers
        if moves_values_apart and self.rules[spec.rule].shares_values:
            raise InputError(
                f"{spec.rule} passes values between layers, so this teleport would change its loss: leave teleport "
                "off, set teleportation.pairs to `qk`, or set teleportation.shared to `layers`"
            )
        tried = spec.rule, spec.rule_settings, spec.model, spec.train.precision, spec.optim.name, teleport
        if (spec.plugin_code or self.metrics) and repr(tried) not in self._vetted:
            from baselines.vetting import one_thread

            with one_thread():
                self._try_plugins(spec, teleport)
            self._vetted.add(repr(tried))

    def _try_plugins(self, spec: RunSpec, teleport: TeleportSettings | None) -> None:
        from baselines.vetting import Trial

        with self._rule_errors(spec):
            trial = Trial(self.scheme(spec), spec.model)
            if spec.rule_code:
                trial.vet_rule(bf16=spec.train.precision == "bf16")
            if spec.rule_code and teleport:
                trial.vet_teleport(teleport)
        if own := self.optimiser(spec):
            plugin = self.optimisers[spec.optim.name].plugin
            with _plugin_errors(plugin.path, f"optimiser {spec.optim.name}: "):
                trial.vet_optimiser(spec.optim, own, bool(teleport and teleport.state == "move"))
        for name, metric in self.metrics.items():
            with _plugin_errors(self._file_of_metric[name], f"metric {name} on {spec.rule}: "):
                trial.vet_metric(name, metric)

    def flops_per_token(self, spec: RunSpec) -> int:
        return flops_per_token(spec.model, spec.vocabulary, self.footprint(spec))

"""Checks stored runs against the installed code: by their probes, or else by a replay.

`same_code.py` runs this module in a new process, because only a process that has not loaded the plugins yet can
see what they change.
"""

import pickle
import sys
from collections.abc import Iterable
from functools import cache
from pathlib import Path

import torch

from harness.data.tokens import TokenFiles, cached_tokens
from harness.errors import InputError
from harness.rules import RuleRegistry
from harness.runs.folder import RunFolder
from harness.runs.integrity import checked_log
from harness.runs.migrate import RELEASED_CODE, recognise_plugins, released_probes, released_spec
from harness.runs.records import Formulas, Probe
from harness.runs.snapshot import source_digest
from harness.spec import RunSpec
from harness.training.probe import (
    agree,
    full_size_numbers,
    narrow,
    one_layer,
    same_at_full_size,
    same_training,
    take_probe,
    trained_numbers,
    without_plugins,
)
from harness.training.replay import replay
from harness.training.same_code import CORRECTED, Objection, Question, needs_replay

REPLAYED_STEPS = 20
# About half a minute on one core.
REPLAY_FLOPS_ON_A_CPU = 2e12
_OTHER_LOSSES = Objection("gives other losses")
_CORRECTED = Objection(CORRECTED)


def _probe_key(spec: RunSpec) -> str:
    return narrow(spec, spec.model).id


class _Examination:
    def __init__(self, question: Question) -> None:
        self.built_in, self.tokens = RuleRegistry(), question.tokens
        self._probes: dict[str, Probe] = {}
        self._full_size: dict[tuple[str, Formulas], list[float | None]] = {}
        self._replays: dict[tuple[str, ...], Objection | None] = {}
        specs = [*question.to_train, *(spec for _, spec in question.runs)]
        plain = list(map(without_plugins, specs))
        self.registry = self.built_in
        before = list(map(self.probe_of, plain))
        if question.plugins:
            self.registry = RuleRegistry(question.plugins)
            for out in {run.parent.parent for run, _ in question.runs}:
                recognise_plugins(self.registry, out)
            # A plugin may also change other code only once its own rule is built.
            for spec in specs:
                self.probe_of(spec)
            self._require_unchanged(zip(plain, before, strict=True), question.plugins)

    def probe_of(self, spec: RunSpec) -> Probe:
        """All the seeds of an arm have one probe."""
        if (key := _probe_key(spec)) not in self._probes:
            self._probes[key] = take_probe(spec, self.registry if spec.plugin_code else self.built_in)
        return self._probes[key]

    def _full_size_numbers(self, spec: RunSpec, formulas: Formulas) -> list[float | None]:
        if (key := (one_layer(spec).id, formulas)) not in self._full_size:
            self._full_size[key] = full_size_numbers(spec, formulas)
        return self._full_size[key]

    def _require_unchanged(self, before: Iterable[tuple[RunSpec, Probe]], plugins: Iterable[Path]) -> None:
        for spec, earlier in {_probe_key(spec): (spec, one) for spec, one in before}.values():
            if not same_training(earlier, take_probe(spec, self.built_in)):
                raise InputError(
                    f"loading {' and '.join(map(str, plugins))} changes how {spec.rule} trains, so its runs would "
                    "not be what their ids say. A plugin must not patch yuriibench or torch: keep the change "
                    "inside its own classes"
                )

    def answer(self, run: RunFolder) -> Probe | Objection:
        """Gives the run's probe, with the installed code added to it, or the reason why that code may not be."""
        now, stored = self.probe_of(run.spec), run.probe()
        code = list(dict.fromkeys([*run.known_code(), *now.code]))
        if stored is None and now.unlike_releases and set(run.known_code()) <= RELEASED_CODE:
            return _CORRECTED
        if stored is None:
            return self._without_probe(run) or now.model_copy(update={"code": code})
        if not (same_training(now, stored) and same_at_full_size(stored, run.spec, self._full_size_numbers)):
            return _OTHER_LOSSES
        # The stored numbers stay, so that many small changes cannot add up unseen.
        numbers = {"training": now.training | stored.training, "forward": stored.forward or now.forward}
        return stored.model_copy(update={"code": code, **numbers})

    def _without_probe(self, run: RunFolder) -> Objection | None:
        """The run's own log is the best evidence. A release's recorded probes serve where a replay is too slow."""
        codes = {attempt.code for attempt in run.attempts()}
        sources = {code.partition("+")[0] for code in codes}
        if not needs_replay(run):
            return None if source_digest() in run.known_code() else self._against_releases(run.spec)
        key = (run.spec.arm_digest, *sorted(codes))
        if key not in self._replays:
            self._replays[key] = self._replayed(run)
        objection = self._replays[key]
        # Neither an id of a release nor its recorded probes cover the modules that a plugin imports.
        if objection and not objection.is_proven and not self.registry.imports_modules(run.spec):
            return self._against_releases(run.spec) if sources and sources <= RELEASED_CODE else objection
        return objection

    def _against_releases(self, spec: RunSpec) -> Objection | None:
        settings = spec.settings()
        applying = (n for n, (when, _) in enumerate(released_probes()) if when.items() <= settings.items())
        return None if all(map(_repeats_released_probe, applying)) else _OTHER_LOSSES

    def _replayed(self, run: RunFolder) -> Objection | None:
        spec, registry = run.spec, self.registry if run.spec.plugin_code else self.built_in
        if not registry.can_train(spec):
            return Objection("cannot be checked without their plugin (pass --plugin)", is_proven=False)
        folder = self.tokens.get(spec.id)
        is_ready = folder is not None and (folder / "manifest.json").exists()
        if (files := TokenFiles(folder) if folder and is_ready else cached_tokens(run.data_digest())) is None:
            return Objection("cannot be checked without their token files (`prepare` makes them)", False)
        steps = min(REPLAYED_STEPS, spec.train.steps)
        tokens = steps * spec.tokens_per_step + spec.eval.tokens * (1 + steps // spec.eval.every) / 3
        if tokens * registry.flops_per_token(spec) > REPLAY_FLOPS_ON_A_CPU and not torch.cuda.is_available():
            return Objection("can only be checked on a GPU (repeat this command on one)", is_proven=False)
        try:
            checked_log(run)
        except InputError as error:
            return Objection(f"cannot be checked, as {error}", is_proven=False)
        words = _OTHER_LOSSES.words + ("" if run.data_digest() else ", or they began on other tokens")
        return Objection(words) if replay(run, files, registry, steps).problem else None


@cache
def _repeats_released_probe(index: int) -> bool:
    when, numbers = released_probes()[index]
    return agree(trained_numbers(released_spec(when), RuleRegistry()), numbers)


def answers(question: Question) -> list[Probe | Objection] | InputError:
    try:
        examination = _Examination(question)
        return [examination.answer(RunFolder(path, spec)) for path, spec in question.runs]
    except InputError as error:
        return error


if __name__ == "__main__":
    exchange = Path(sys.argv[1])
    exchange.write_bytes(pickle.dumps(answers(pickle.loads(exchange.read_bytes()))))

"""Counts what a plugin's rule costs, and refuses a rule, metric or optimiser whose losses would mislead."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, get_args

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from baselines.model import GPT, Block, generator
from baselines.optimisers import Optimisers, OwnOptimiser, ParameterGroup
from baselines.plugin import Metric, measure
from baselines.registry import Scheme
from baselines.rule_info import Footprint, Start, oracle_flops
from baselines.rules import Splitting, Stateful, Streams, read_out
from baselines.settings import ModelSettings, OptimSettings, TeleportSettings
from baselines.symmetry import FIRST_MOMENTS, SECOND_MOMENTS
from baselines.teleport import Teleporter

VOCABULARY = 32
# A model of this size is tried in a second or so.
WIDEST, LONGEST = 128, 64
# The head's inputs are of size 1. A change of this much in one is more than float32's rounding.
LEAK = 1e-5
# A teleport rounds every weight anew, so it may move them further.
TELEPORT_ROUNDING = 1e-3


class BrokenRule(Exception):
    pass


@contextmanager
def one_thread() -> Iterator[None]:
    """Threads only slow down a model this small, and badly so on a busy login node."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


class FlopCounter(TorchDispatchMode):
    """Counts by `FlopCounterMode`'s formulas. Large matmuls are not computed, which at full size takes a minute."""

    total = 0

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Otherwise torch imports its compiler, which takes as long as all the rest of `plan`.

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        from torch.utils.flop_counter import flop_registry

        if operation is torch.ops.aten.mm.default and args[0].numel() * args[1].shape[1] > 1e8:
            result = args[0].new_zeros(len(args[0]), args[1].shape[1])
        else:
            result = operation(*args, **(kwargs or {}))
        # torch has no formula for the CPU's attention. As in PaLM's MFU, a backward pass is two forward ones.
        if "flash_attention_for_cpu" in (name := operation.name()):
            passes, (q, k, v, *_) = (2, args[1:]) if name.endswith("backward") else (1, args)
            self.total += passes * 2 * math.prod(q.shape[:-1]) * k.shape[-2] * (q.shape[-1] + v.shape[-1])
        elif formula := flop_registry.get(operation.overloadpacket):
            self.total += formula(*args, **(kwargs or {}), out_val=result)
        return result


@one_thread()
@torch.enable_grad()
def footprint(
    core: type[Stateful], splitting: type[Splitting] | None, settings: Any, model: ModelSettings
) -> Footprint:
    """Takes a sequence forwards and backwards through the run's own blocks, with one in memory at a time."""
    scheme, calls, parameters, flops = Scheme(core, splitting, settings), Counter[nn.Module](), 0, 0
    block = Block(model, scheme)
    oracles = [*block.attention.parameters(), *block.mlp.parameters()]
    for last_matrix in (block.attention.out, block.mlp.out):
        last_matrix.register_forward_hook(lambda matrix, *_: calls.update([matrix]))
    streams = tuple(torch.randn(1 + len(scheme.starts), 1, model.context, model.width))
    for index in range(depth := model.loops * model.layers):
        block.rule = scheme.build(model, layer := index % model.layers)
        block.zero_grad()
        given = streams if layer else streams[: 1 + len(scheme.starts)]
        inputs = (stream.detach().requires_grad_(stream.is_floating_point()).clone() for stream in given)
        with FlopCounter() as counter:  # type: ignore[no-untyped-call]
            streams = block(*inputs)
            used = [read_out(block.rule, streams)] if index == depth - 1 else streams
            torch.stack([stream.sum() for stream in used]).sum().backward()
        flops += counter.total
        # A rule may leave an oracle unused, in some layers or in all.
        parameters += sum(w.numel() for w in block.rule.parameters())
        parameters -= sum(w.numel() for w in oracles if w.grad is None)
    attention, mlp = calls[block.attention.out], calls[block.mlp.out]
    own_flops = flops / model.context - oracle_flops(model, attention, mlp)
    tables = list(scheme.starts.values()).count("table")
    return Footprint(tables, *(total / depth for total in (parameters, attention, mlp, own_flops)))


def smallest_like(scheme: Scheme, model: ModelSettings, *smaller: Mapping[str, int]) -> ModelSettings:
    """The first of these changes to the model that the rule works with, or else a model that is closer to the run's.

    The depth is always the run's, because a rule may behave differently in each layer.
    """
    head_width = min(model.width // model.heads, max(2, WIDEST // model.heads // 2 * 2))
    narrow, short = {"width": model.heads * head_width}, {"context": min(model.context, LONGEST)}
    for change in (*smaller, narrow | short, short, narrow):
        with suppress(Exception), torch.no_grad():
            candidate = model.model_copy(update=change)
            built = GPT(candidate, VOCABULARY, scheme)
            built.states(torch.zeros(2, candidate.context, dtype=torch.long))
            if all(map(Tensor.numel, built.parameters())):  # A bottleneck may have shrunk to nothing.
                return candidate
    return model


class Trial:
    """A model like the run's, and a batch to try it on."""

    def __init__(self, scheme: Scheme, model: ModelSettings) -> None:
        _check_declarations(scheme)
        self.scheme, self.settings = scheme, smallest_like(scheme, model)
        shape = (2, self.settings.context)
        self.tokens = torch.randint(VOCABULARY // 2, shape, generator=generator(0, "vetting"))

    def model(self, moved: bool = False) -> GPT:
        """A gate that starts at zero could hide a fault, and would open in training, so the weights can be `moved`."""
        model = GPT(self.settings, VOCABULARY, self.scheme)
        for name, weight in model.named_parameters() if moved else ():
            noise = torch.randn(weight.shape, generator=generator(0, "vetting", name))
            weight.data += 0.1 + noise / 50 if ".rule." in name else noise / (2 * math.sqrt(weight.shape[-1]))
        return model

    def loss(self, model: GPT) -> Tensor:
        loss: Tensor = model(self.tokens, self.tokens + 1)
        return loss

    def vet_rule(self, bf16: bool) -> None:
        """Raises if the rule cannot be trained, or if its loss would not mean what the others' does."""
        model = self.model()
        _check_streams(model)
        model.scalars()  # A run would otherwise find a fault in one only at its end.
        before = _copied_state(model)
        with torch.autocast("cpu", torch.bfloat16, enabled=bf16):
            loss = self.loss(model)
        if set(_leaves(loss)) - set(model.parameters()):
            raise BrokenRule(
                "it learns a tensor that would be neither trained nor saved: make that an nn.Parameter of the "
                "rule, and keep a list of modules in an nn.ModuleList"
            )
        loss.backward()
        gradients = [weight.grad for weight in model.parameters() if weight.grad is not None]
        if not all(tensor.isfinite().all() for tensor in (loss, *gradients)):
            raise BrokenRule(
                "the loss or a gradient is not finite at the start (look for a square root of zero)"
            )
        if changed := _first_changed(model, before):
            raise BrokenRule(f"a forward pass changes {changed}, and a rule must keep no state")
        model = self.model(moved=True)
        for training in (True, False):
            self._check_dependence(model.train(training))

    @torch.no_grad()
    def _check_dependence(self, model: GPT) -> None:
        states, length = model.states(self.tokens), self.settings.context

        def is_unmoved(changed: tuple[slice, ...], watched: tuple[slice, ...]) -> bool:
            tokens = self.tokens.clone()
            tokens[changed] += VOCABULARY // 2
            return torch.allclose(model.states(tokens)[watched], states[watched], 0, LEAK, equal_nan=True)

        everything = slice(None)
        if not is_unmoved((slice(0),), (everything,)):
            raise BrokenRule(
                "two passes over the same tokens differ: a rule must keep no state and use no randomness"
            )
        for position in {1, 2, 3, length // 2, length - 1}:
            if not is_unmoved((everything, slice(position, None)), (everything, slice(position))):
                raise BrokenRule("it is not causal: a later token changes the prediction at an earlier one")
        if not is_unmoved((slice(1),), (slice(1, 2),)) or not is_unmoved((slice(1, 2),), (slice(1),)):
            raise BrokenRule(
                "one sequence of a batch changes another, so the loss would depend on the micro-batch"
            )

    def vet_teleport(self, settings: TeleportSettings) -> None:
        """A rule that reads Q, K or V may have fewer symmetries than attention has."""
        model = self.model(moved=True)
        self.loss(model).backward()
        before = model.states(self.tokens).detach()
        # `majority` may choose not to move, and one of its draws has the same symmetries.
        if settings.selector == "majority":
            settings = settings.model_copy(update={"selector": "random"})
        Teleporter(model, lambda _: {}, settings, steps=1)(1)
        if not torch.allclose(model.states(self.tokens), before, 0, TELEPORT_ROUNDING):
            raise BrokenRule(
                "a teleport would change its loss: leave teleport off, or try other teleportation.pairs or "
                "teleportation.shared = layers"
            )

    def vet_metric(self, name: str, metric: Metric) -> None:
        """Raises if the metric fails on this rule, gives more than one number, or would change the losses."""
        before = _copied_state(model := self.model())
        measure(model, {name: metric}, self.tokens)
        if changed := _first_changed(model, before):
            raise BrokenRule(f"it changes {changed}, and a metric must leave the weights as they are")

    def vet_optimiser(self, settings: OptimSettings, own: OwnOptimiser, moves_state: bool) -> None:
        """Raises unless a run resumes bit for bit, and unless a teleport knows the state that it is to move."""
        if unknown := set(getattr(own.kind, "groups", ())) - set(get_args(ParameterGroup)):
            raise BrokenRule(
                f"its groups must be among {', '.join(get_args(ParameterGroup))}, not {min(unknown)!r}"
            )

        def stepped(model: GPT, optimisers: Optimisers) -> None:
            for _ in range(3):
                self.loss(model).backward()
                optimisers.step()

        model, resumed = self.model(), self.model()
        ours, theirs = (Optimisers(each, settings, own=own) for each in (model, resumed))
        stepped(model, ours)
        resumed.load_state_dict(model.state_dict())
        theirs.load_state_dict(ours.state_dict())
        forgets = ours.own_numbers() != theirs.own_numbers()
        stepped(model, ours)
        stepped(resumed, theirs)
        if forgets or _first_changed(resumed, _copied_state(model)):
            raise BrokenRule(
                "a run would not resume bit for bit: keep all state in `self.state`, and use no randomness"
            )
        for key, value in ours.state_of(model.get_parameter("blocks.0.attention.qkv.weight")).items():
            is_number = (torch.is_tensor(value) and value.ndim == 0) or isinstance(value, int | float)
            if moves_state and not is_number and key not in (*FIRST_MOMENTS, *SECOND_MOMENTS):
                raise BrokenRule(
                    f"a teleport cannot move its state {key!r}: set teleportation.state to reset or keep"
                )


def _check_declarations(scheme: Scheme) -> None:
    if wrong := [start for start in scheme.starts.values() if start not in get_args(Start)]:
        raise BrokenRule(f"a stream starts from 'table', 'shared', 'copy', 'zero' or 'one', not {wrong[0]!r}")
    if "x" in scheme.starts:
        raise BrokenRule("`streams` lists those after x, so none of them may be called x")
    if ignored := [name for name in ("Settings", "streams", "starts") if hasattr(scheme.splitting, name)]:
        raise BrokenRule(
            f"a Splitting cannot have `{ignored[0]}`, as its template has those: write a Rule instead"
        )


@torch.no_grad()
def _check_streams(model: GPT) -> None:
    count, x = 1 + len(model.starts), torch.ones(2, model.settings.context, model.settings.width)
    streams: Streams = tuple(x.clone() for _ in range(count))
    for block in model.blocks:
        streams = block(*streams)
        if not all(map(torch.is_tensor, streams)) or [s.shape for s in streams[:count]] != count * [x.shape]:
            raise BrokenRule(
                f"forward must return a tuple that starts with {count} tensor(s) shaped like x, x first"
            )


def _copied_state(model: GPT) -> dict[str, Tensor]:
    return {name: tensor.clone() for name, tensor in (*model.named_parameters(), *model.named_buffers())}


def _first_changed(model: GPT, before: Mapping[str, Tensor]) -> str | None:
    now = _copied_state(model)
    return next((name for name in before if not torch.allclose(now[name], before[name], 0, 0, True)), None)


def _leaves(loss: Tensor) -> Iterator[Tensor]:
    """The tensors that a backward pass would give a gradient."""
    nodes, seen = [loss.grad_fn], set()
    while nodes:
        if (node := nodes.pop()) is not None and node not in seen:
            seen.add(node)
            nodes += [earlier for earlier, _ in node.next_functions]
            yield from [node.variable] if hasattr(node, "variable") else []

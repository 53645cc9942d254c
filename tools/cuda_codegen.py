"""Generates and compiles an H100's kernels for the rules, a modern block and the loss, without a GPU.

    python -m tools.cuda_codegen [--micro-batch N] [--save DIR] [RULE ...]

Nothing is executed, so the memory traffic that it prints is an estimate: Inductor's own count of the bytes that
its kernels read and write in one forward and backward pass. Matmuls and attention are left out, apart from the
matmuls that only sum over tokens. It exits 1 if a kernel is of a kind that training must not depend on, or if a
rule moves more than its limit.

It relies on torch's internals, so it is written for the version in constraints.txt.
"""

import argparse
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from torch import Tensor, fx
from torch._functorch.aot_autograd import make_boxed_func  # type: ignore[attr-defined]
from torch._inductor.codecache import PyCodeCache
from torch._inductor.compile_fx import compile_fx, compile_fx_inner
from torch._inductor.graph import GraphLowering
from torch._inductor.virtualized import V
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from baselines.kernels import CHUNK_ROWS, chunk_loss_and_gradients
from baselines.model import Block
from baselines.registry import scheme
from baselines.rivals import RIVALS
from baselines.settings import ModelSettings
from harness.spec import padded_vocabulary
from harness.terminal import print_table
from harness.training.execution import Execution
from paper_tables.names import PAPER_RULES

MOST_BYTES_PER_TOKEN_AND_LAYER = 150_000
MODERN = {"norm": "rms", "activation": "swiglu", "qk_norm": True, "positions": "rotary"}
PARTS = [*PAPER_RULES, *RIVALS, "gd-lie-trotter+modern", "loss"]
# About what the small Nesterov model is given on 80 GB.
MICRO_BATCH = 80
GPU = torch.device("cuda", 0)
H100 = SimpleNamespace(
    name="NVIDIA H100 80GB HBM3",
    major=9,
    minor=0,
    multi_processor_count=132,
    regs_per_multiprocessor=65536,
    max_threads_per_multi_processor=2048,
    max_threads_per_block=1024,
    warp_size=32,
    total_memory=80 * 2**30,
    L2_cache_size=50 * 2**20,
    gcnArchName="",  # A build of torch without CUDA asks for this, as if it were built for ROCm.
)
_KERNEL = re.compile(r"async_compile\.triton\('(\w+)', '''(.*?)''', device_str", re.DOTALL)


def _flash_attention(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Any:
    """On a GPU `scaled_dot_product_attention` chooses this kernel, but a CPU build of torch cannot."""
    return torch.ops.aten._scaled_dot_product_flash_attention(q, k, v, 0.0, causal)[0]


@contextmanager
def _pretending_to_have_an_h100() -> Iterator[None]:
    interface = "torch._dynamo.device_interface.CudaInterface"
    answers = {
        "torch.cuda.get_device_properties": H100,
        "torch.cuda.get_device_capability": (H100.major, H100.minor),
        "torch.cuda.current_device": 0,
        f"{interface}.get_device_properties": H100,
        f"{interface}.is_bf16_supported": True,
        f"{interface}.current_device": 0,
        "torch._inductor.scheduler.has_triton": True,
        "torch._inductor.runtime.triton_helpers.set_driver_to_gpu": None,
        "torch.utils._triton.triton_hash_with_backend": "no driver",
    }
    execution = Execution("cuda", compile=True)
    execution.apply()
    with ExitStack() as stack:
        for name, answer in answers.items():
            stack.enter_context(mock.patch(name, return_value=answer))
        stack.enter_context(mock.patch("baselines.oracles.attend", _flash_attention))
        stack.enter_context(execution.private_compiler_cache())
        stack.enter_context(
            torch._inductor.config.patch(execution.inductor_options | {"fx_graph_cache": False})
        )
        eager_backward = {"force_non_lazy_backward_lowering": True, "enable_autograd_cache": False}
        stack.enter_context(torch._functorch.config.patch(eager_backward))
        yield


@dataclass
class Generated:
    sources: list[str] = field(default_factory=list)
    traffic: int = 0

    def kernels(self) -> list[tuple[str, str]]:
        return [kernel for source in self.sources for kernel in _KERNEL.findall(source)]


class _CodeIsReadyError(Exception):
    """Stops Inductor before it tries to load the code onto a GPU."""


def _sums_over_tokens(node: Any) -> bool:
    """baselines/kernels.py has matmuls with a single row. They are bound by memory, so their traffic counts."""
    return node.node.op_overload == torch.ops.aten.bmm.out and bool(node.node.get_size()[1] == 1)


def _generate_for_gpu(graph: fx.GraphModule, inputs: Sequence[Tensor], into: Generated) -> None:
    def keep_code(lowering: GraphLowering) -> None:
        into.sources.append(lowering.codegen()[0].value)
        for node in lowering.scheduler.nodes:
            if not node.is_extern() or _sums_over_tokens(node):
                into.traffic += node.get_read_write_buffers_sizes()
        raise _CodeIsReadyError

    for node in graph.graph.nodes:
        if "device" in node.kwargs:
            node.update_kwarg("device", GPU)
    graph.recompile()
    mode = FakeTensorMode(shape_env=ShapeEnv(), static_shapes=True)
    with (
        mode,
        V.set_fake_mode(mode),
        torch.no_grad(),
        mock.patch.object(GraphLowering, "compile_to_module", keep_code),
    ):
        on_gpu = [torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=GPU) for x in inputs]
        try:
            compile_fx_inner(make_fx(graph)(*on_gpu), on_gpu)
        except Exception as error:
            if not isinstance(getattr(error, "inner_exception", error), _CodeIsReadyError):
                raise


def generate(function: Callable[..., Any], arguments: Callable[[], Sequence[Any]]) -> Generated:
    """A CPU build of torch cannot differentiate CUDA tensors, so the graphs are traced on the CPU and then moved."""
    graphs = []

    def keep_graph(graph: fx.GraphModule, inputs: Sequence[Tensor], **_: Any) -> Any:
        graphs.append((graph, list(inputs)))
        return make_boxed_func(lambda *values: graph(*values))

    def backend(graph: fx.GraphModule, inputs: Sequence[Tensor]) -> Any:
        return compile_fx(graph, inputs, inner_compile=keep_graph)

    torch._dynamo.reset()
    with FakeTensorMode(allow_non_fake_inputs=True), torch.autocast("cpu", torch.bfloat16):
        torch.compile(function, backend=backend, fullgraph=True, dynamic=False)(*arguments())
    generated = Generated()
    for graph, inputs in graphs:
        _generate_for_gpu(graph, inputs, generated)
    return generated


def problems_of_kernel(name: str, source: str) -> Iterator[str]:
    """Compiles the kernel down to machine code with Triton's ptxas, which raises if it cannot."""
    kernel = getattr(PyCodeCache.load(source), name)
    if len(kernel.configs) > 1:
        yield f"{name} would be autotuned, so a resumed run might not repeat bit for bit"
    if "MixOrderReduction" in source:
        yield f"{name} is a mix-order reduction"
    if re.search(r"program_id\(\d\)\.to\(tl\.int64\)", source):
        yield f"{name} needs 64-bit indices"
    with mock.patch(
        "torch._inductor.runtime.triton_heuristics.StaticTritonCompileResult.can_statically_launch",
        return_value=None,
    ):
        if not kernel._precompile_config(kernel.configs[0]).kernel.asm["cubin"]:
            yield f"{name} gave no machine code"


def _block(part: str, micro_batch: int) -> tuple[Generated, int]:
    """The second block, as a rival's first one has nothing to look back at."""
    rule, _, modern = part.partition("+")
    model, built = ModelSettings.model_validate(MODERN if modern else {}), scheme(rule)
    with FakeTensorMode():
        first = Block(model, built)(*torch.zeros(1 + len(built.starts), 1, model.context, model.width))
    shapes = [(micro_batch, *stream.shape[1:]) for stream in first]
    generated = generate(
        Block(model, built, layer=1), lambda: [torch.empty(shape, requires_grad=True) for shape in shapes]
    )
    return generated, micro_batch * model.context


def _loss() -> tuple[Generated, int]:
    def arguments() -> list[Any]:
        width = ModelSettings().width
        head = torch.empty(padded_vocabulary("gpt2"), width, dtype=torch.bfloat16)
        return [torch.empty(CHUNK_ROWS, width), head, torch.empty(CHUNK_ROWS, dtype=torch.long), True]

    return generate(chunk_loss_and_gradients, arguments), CHUNK_ROWS


def main() -> int:
    parser = argparse.ArgumentParser(description=(__doc__ or "").partition("\n")[0])
    parser.add_argument("parts", nargs="*", default=PARTS, metavar="RULE", help="or RULE+modern, or `loss`")
    parser.add_argument("--micro-batch", type=int, default=MICRO_BATCH, metavar="N")
    parser.add_argument("--save", type=Path, metavar="DIR", help="write the generated code here")
    options = parser.parse_args()
    rows, problems = [], []
    with _pretending_to_have_an_h100():
        for part in options.parts:
            generated, tokens = _loss() if part == "loss" else _block(part, options.micro_batch)
            kernels, traffic = generated.kernels(), generated.traffic / tokens
            problems += [f"{part}: {text}" for kernel in kernels for text in problems_of_kernel(*kernel)]
            if not kernels:
                problems.append(f"{part}: no kernel was found in the generated code")
            if part in PAPER_RULES and traffic > MOST_BYTES_PER_TOKEN_AND_LAYER:
                problems.append(f"{part} moves more than {MOST_BYTES_PER_TOKEN_AND_LAYER:,} bytes")
            rows.append([part, len(kernels), f"{traffic / 1e3:.1f}"])
            if options.save:
                options.save.mkdir(parents=True, exist_ok=True)
                (options.save / f"{part}.py").write_text("\n".join(generated.sources))
    print_table(["", "kernels", "estimated kB a token (and layer)"], rows)
    for problem in problems:
        print(f"FAILED  {problem}")
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())

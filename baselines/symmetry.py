"""The symmetries of attention and of a ReLU MLP, and their action on weights, gradients and optimiser state.

For each head, with row vectors:  W_Q → W_Q A,  W_K → W_K A⁻ᵀ,  W_V → W_V B,  W_O → B⁻¹ W_O.
Seen as W_Oᵀ → W_Oᵀ B⁻ᵀ, the pair (V, Oᵀ) moves as (Q, K) does, so one piece of code serves both.
For a ReLU MLP and a positive diagonal D:  W₁ → W₁ D,  W₂ → D⁻¹ W₂.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from baselines.oracles import MLP, Attention

StateOf = Callable[[Tensor], dict[str, Tensor]]
FIRST_MOMENTS = ("momentum_buffer", "exp_avg")
SECOND_MOMENTS = ("exp_avg_sq",)


@dataclass(frozen=True)
class Move:
    """An element of the group: A and B, each (heads, head width, head width), then a new order of heads."""

    a: Tensor
    b: Tensor
    order: Tensor | None = None


def by_head(qkv: Tensor, out: Tensor, heads: int) -> tuple[Tensor, ...]:
    """Views of W_Q, W_K, W_V and W_Oᵀ (or of tensors shaped like them), each (heads, width, head width)."""
    q, k, v = qkv.unflatten(0, (3, heads, -1)).mT
    return q, k, v, out.unflatten(1, (heads, -1)).transpose(0, 1)


def rotary_blocks(real: Tensor, imaginary: Tensor) -> Tensor:
    """Block-diagonal matrices with [[a, −b], [b, a]] for each pair, from a and b of shape (…, pairs)."""
    one = torch.eye(2, dtype=real.dtype, device=real.device)
    turn = real.new_tensor([[0.0, -1.0], [1.0, 0.0]])
    return torch.kron(real.diag_embed(), one) + torch.kron(imaginary.diag_embed(), turn)


def is_rotary(a: Tensor) -> bool:
    real, imaginary = (a[..., row::2, 0::2].diagonal(dim1=-2, dim2=-1) for row in (0, 1))
    return torch.allclose(a, rotary_blocks(real, imaginary), rtol=0, atol=1e-12)


@torch.no_grad()
def act(attention: Attention, move: Move, state_of: StateOf | None = None) -> None:
    """Moves one layer's weights, their gradients, and the optimiser state that `state_of` gives for each."""
    if attention.symmetry == "rotary" and not is_rotary(move.a):
        raise ValueError("under rotary positions A must hold one block [[a, -b], [b, a]] for each pair")
    qkv, out = attention.qkv.weight, attention.out.weight
    a, b = (matrix.to(qkv.device, torch.float64) for matrix in (move.a, move.b))
    a_dual, b_dual = a.inverse().mT, b.inverse().mT
    duals = (a_dual, a, b_dual, b)

    def transform(of_qkv: Tensor, of_out: Tensor, factors: tuple[Tensor, ...]) -> None:
        for view, factor in zip(by_head(of_qkv, of_out, attention.heads), factors, strict=True):
            moved = view.double() @ factor
            view.copy_(moved if move.order is None else moved[move.order])

    transform(qkv, out, (a, a_dual, b, b_dual))
    if qkv.grad is not None and out.grad is not None:
        transform(qkv.grad, out.grad, duals)
    if state_of is not None:
        for key, value in state_of(qkv).items():
            if key in FIRST_MOMENTS:
                transform(value, state_of(out)[key], duals)
            elif key in SECOND_MOMENTS:
                # Exact for a diagonal move; otherwise it takes the coordinates as uncorrelated.
                transform(value, state_of(out)[key], tuple(dual.square() for dual in duals))


@torch.no_grad()
def rescale(mlp: MLP, scales: Tensor, state_of: StateOf | None = None) -> None:
    """Moves a ReLU MLP as `act` moves attention. `scales` is the diagonal of D, one for each hidden unit."""
    if mlp.activation != "relu" or not (scales > 0).all():
        raise ValueError("an MLP keeps its output only under ReLU, and only for positive scales")
    scales = scales.to(mlp.hidden.weight.device, torch.float64)
    for weight, factor in ((mlp.hidden.weight, scales[:, None]), (mlp.out.weight, 1 / scales)):
        weight.mul_(factor)
        if weight.grad is not None:
            weight.grad.div_(factor)
        for key, value in (state_of(weight) if state_of else {}).items():
            if key in FIRST_MOMENTS:
                value.div_(factor)
            elif key in SECOND_MOMENTS:
                value.div_(factor.square())


def _gradient(weight: Tensor) -> Tensor:
    if weight.grad is None:
        raise ValueError("teleporting needs the step's gradient: call backward() first")
    return weight.grad


def gradient_grams(layer: Attention | MLP) -> tuple[Tensor, ...]:
    """C = GᵀG of Q, K, V and Oᵀ for each head, in float64 on the CPU. They score any move.

    An MLP gives those of W₁ and W₂ᵀ, with each hidden unit taken as a head of width 1.
    """
    out = _gradient(layer.out.weight)
    if isinstance(layer, MLP):
        hidden = _gradient(layer.hidden.weight)
        return tuple(g.double().square().sum(1).view(-1, 1, 1).cpu() for g in (hidden, out.T))
    gradients = (view.double() for view in by_head(_gradient(layer.qkv.weight), out, layer.heads))
    return tuple((g.mT @ g).cpu() for g in gradients)

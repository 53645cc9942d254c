"""The baseline in the layout of `transformers`, which need not be installed to write it.

With learned or sinusoidal positions it is GPT-2, and with rotary ones GPT-NeoX, all biases being zero.
"""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save
from torch import Tensor

from baselines.model import GPT
from baselines.positions import WAVELENGTH_BASE
from harness.data.documents import SEPARATOR
from harness.data.tokenizers import fetch_gpt2
from harness.data.vocabulary import token_count
from harness.spec import RunSpec
from harness.storage import replacing, require_space
from harness.training.weights import model_weights

Weights = dict[str, Tensor]
Config = dict[str, Any]

# Each part of a block: our name, GPT-2's, and GPT-NeoX's.
_PARTS = (
    ("attention.norm", "ln_1", "input_layernorm"),
    ("attention.qkv", "attn.c_attn", "attention.query_key_value"),
    ("attention.out", "attn.c_proj", "attention.dense"),
    ("mlp.norm", "ln_2", "post_attention_layernorm"),
    ("mlp.hidden", "mlp.c_fc", "mlp.dense_h_to_4h"),
    ("mlp.out", "mlp.c_proj", "mlp.dense_4h_to_h"),
)


def has_architecture(spec: RunSpec) -> bool:
    return spec.rule == "gd-lie-trotter"


def _layer(name: str, weight: Tensor, outputs: int) -> Weights:
    return {f"{name}.weight": weight, f"{name}.bias": torch.zeros(outputs)}


def _as_gpt2(model: GPT) -> tuple[Config, Weights]:
    ours, settings = model_weights(model), model.settings
    weights = {
        "transformer.wte.weight": ours["tables.tokens.weight"],
        "transformer.wpe.weight": ours["tables.positions.weight"] if model.tables.positions else model.waves,
        **_layer("transformer.ln_f", ours["norm.weight"], settings.width),
    }
    for index in range(settings.layers):
        for part, name, _ in _PARTS:
            weight = ours[f"blocks.{index}.{part}.weight"]
            # GPT-2 stores its matrices as (inputs, outputs).
            weights |= _layer(f"transformer.h.{index}.{name}", weight.t(), len(weight))
    config = {
        "model_type": "gpt2",
        "architectures": ["GPT2LMHeadModel"],
        "n_layer": settings.layers,
        "n_head": settings.heads,
        "n_embd": settings.width,
        "n_positions": settings.context,
        "activation_function": "gelu",
        "layer_norm_epsilon": model.norm.eps,
        **dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0.0),
    }
    return config, weights | ({} if settings.tied_head else {"lm_head.weight": model.head.detach()})


def _neox_qkv(weight: Tensor, heads: int) -> Tensor:
    """GPT-NeoX keeps a head's Q, K and V together, and turns coordinate i with i + half, not with i + 1."""
    q, k, v = weight.unflatten(0, (3, heads, -1))  # each (heads, head width, width)
    q, k = (torch.cat([part[:, 0::2], part[:, 1::2]], 1) for part in (q, k))
    return torch.stack([q, k, v], 1).flatten(0, 2)


def _as_neox(model: GPT) -> tuple[Config, Weights]:
    ours, settings = model_weights(model), model.settings
    weights = {
        "gpt_neox.embed_in.weight": ours["tables.tokens.weight"],
        **_layer("gpt_neox.final_layer_norm", ours["norm.weight"], settings.width),
    }
    for index in range(settings.layers):
        for part, _, name in _PARTS:
            weight = ours[f"blocks.{index}.{part}.weight"]
            weight = _neox_qkv(weight, settings.heads) if part == "attention.qkv" else weight
            weights |= _layer(f"gpt_neox.layers.{index}.{name}", weight, len(weight))
    config = {
        "model_type": "gpt_neox",
        "architectures": ["GPTNeoXForCausalLM"],
        "num_hidden_layers": settings.layers,
        "num_attention_heads": settings.heads,
        "hidden_size": settings.width,
        "intermediate_size": len(ours["blocks.0.mlp.hidden.weight"]),
        "max_position_embeddings": settings.context,
        "hidden_act": "gelu",
        "layer_norm_eps": model.norm.eps,
        "use_parallel_residual": False,
        "rotary_pct": 1.0,
        "rotary_emb_base": WAVELENGTH_BASE,
    }
    return config, weights | ({} if settings.tied_head else {"embed_out.weight": model.head.detach()})


def _write(path: Path, content: bytes | Config) -> None:
    with replacing(path) as draft:
        draft.write_bytes(content if isinstance(content, bytes) else json.dumps(content, indent=1).encode())


def write_model(model: GPT, spec: RunSpec, folder: Path) -> None:
    config, weights = _as_neox(model) if spec.model.positions == "rotary" else _as_gpt2(model)
    end = token_count(spec.data.tokenizer) - 1
    config |= {"vocab_size": spec.vocabulary, "bos_token_id": end, "eos_token_id": end}
    require_space(folder, sum(weight.nbytes for weight in weights.values()), "exporting the run")
    _write(
        folder / "model.safetensors", save({k: w.contiguous() for k, w in weights.items()}, {"format": "pt"})
    )
    _write(folder / "config.json", config | {"tie_word_embeddings": spec.model.tied_head})


def _byte_symbols() -> list[str]:
    """GPT-2's files spell a printable byte as itself, and the others as the characters from U+0100 on."""
    unprintable = [byte for byte in range(256) if byte == 32 or not chr(byte).isprintable()]
    return [chr(256 + unprintable.index(byte) if byte in unprintable else byte) for byte in range(256)]


def write_tokenizer(spec: RunSpec, folder: Path) -> None:
    """Each of our tokenizers is a byte-level BPE: with all of GPT-2's merges, its first ones, or none."""
    end = token_count(spec.data.tokenizer) - 1
    symbols, merges = _byte_symbols(), []
    if spec.data.tokenizer != "bytes":
        source = fetch_gpt2()
        ranks = json.loads((source / "vocab.json").read_bytes())
        symbols = sorted(ranks, key=ranks.get)[:end]
        merges = (source / "merges.txt").read_bytes().splitlines()[1 : 1 + end - 256]
    _write(folder / "vocab.json", {symbol: rank for rank, symbol in enumerate([*symbols, SEPARATOR])})
    _write(folder / "merges.txt", b"\n".join([b"#version: 0.2", *merges, b""]))
    config = {"tokenizer_class": "GPT2Tokenizer", "model_max_length": spec.model.context}
    _write(folder / "tokenizer_config.json", config)

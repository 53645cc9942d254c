"""Writes a run's weights for other tools.

The baseline rule is also written in the layout of `transformers`, which need not be installed for that. With
learned or sinusoidal positions the baseline is GPT-2, and with rotary ones GPT-NeoX, both with zero biases.
"""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save
from torch import Tensor

from baselines.model import GPT
from baselines.positions import WAVELENGTH_BASE
from harness.data.texts import SEPARATOR
from harness.data.tokenizers import fetch_gpt2
from harness.errors import InputError
from harness.runs.folder import RunFolder
from harness.spec import RunSpec, token_count
from harness.storage import read_json, require_space, write_bytes, write_json
from harness.training.weights import load_with_step, model_weights, write_tensors

Weights = dict[str, Tensor]
Config = dict[str, Any]

# The name of each layer of a block in our model, in GPT-2 and in GPT-NeoX.
_PARTS = (
    ("attention.norm", "ln_1", "input_layernorm"),
    ("attention.qkv", "attn.c_attn", "attention.query_key_value"),
    ("attention.out", "attn.c_proj", "attention.dense"),
    ("mlp.norm", "ln_2", "post_attention_layernorm"),
    ("mlp.hidden", "mlp.c_fc", "mlp.dense_h_to_4h"),
    ("mlp.out", "mlp.c_proj", "mlp.dense_4h_to_h"),
)


def export_run(run: RunFolder, folder: Path, which: str, plugins: Iterable[Path]) -> bool:
    """Returns whether `transformers` can load the folder."""
    (model, step), spec = load_with_step(run.path, which, plugins), run.spec
    _require_unused(folder, spec)
    origin = {"id": spec.id, "weights": which, "step": step}
    write_json(folder / "export.json", {**origin, "spec": spec.model_dump(mode="json")})
    write_tensors(folder / "weights.safetensors", model_weights(model), origin)
    if spec.rule != "gd-lie-trotter":
        return False
    _write_model(model, spec, folder)
    _write_tokenizer(spec, folder)
    return True


def _require_unused(folder: Path, spec: RunSpec) -> None:
    """An export must neither overwrite a user's files nor be mixed with another model's."""
    if not folder.exists() or (folder.is_dir() and not any(folder.iterdir())):
        return
    record = folder / "export.json"
    if not (record.is_file() and read_json(record)["id"] == spec.id):
        raise InputError(
            f"{folder} holds something other than an export of this run: pass a new folder as --out"
        )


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
        "activation_function": settings.activation,
        "layer_norm_epsilon": model.norm.eps,
        **dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0.0),
    }
    return config, weights | ({} if settings.tied_head else {"lm_head.weight": model.head.detach()})


def _neox_qkv(weight: Tensor, heads: int) -> Tensor:
    """GPT-NeoX stores a head's Q, K and V together, and rotates coordinate i with i + half, not with i + 1."""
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
        "hidden_act": settings.activation,
        "layer_norm_eps": model.norm.eps,
        "use_parallel_residual": False,
        "rotary_pct": 1.0,
        "rotary_emb_base": WAVELENGTH_BASE,
    }
    return config, weights | ({} if settings.tied_head else {"embed_out.weight": model.head.detach()})


def _write_config(path: Path, config: Config) -> None:
    write_bytes(path, json.dumps(config, indent=1).encode())


def _write_model(model: GPT, spec: RunSpec, folder: Path) -> None:
    config, weights = _as_neox(model) if spec.model.positions == "rotary" else _as_gpt2(model)
    end = token_count(spec.data.tokenizer) - 1
    config |= {"vocab_size": spec.vocabulary, "bos_token_id": end, "eos_token_id": end}
    require_space(folder, sum(weight.nbytes for weight in weights.values()), "exporting the run")
    contiguous = {name: weight.contiguous() for name, weight in weights.items()}
    write_bytes(folder / "model.safetensors", save(contiguous, {"format": "pt"}))
    _write_config(folder / "config.json", config | {"tie_word_embeddings": spec.model.tied_head})


def _byte_symbols() -> list[str]:
    """GPT-2's files spell a printable byte as itself, and the others as the characters from U+0100 on."""
    unprintable = [byte for byte in range(256) if byte == 32 or not chr(byte).isprintable()]
    return [chr(256 + unprintable.index(byte) if byte in unprintable else byte) for byte in range(256)]


def _write_tokenizer(spec: RunSpec, folder: Path) -> None:
    """Each of our tokenizers is a byte-level BPE with all of GPT-2's merges, the first few, or none."""
    end = token_count(spec.data.tokenizer) - 1
    symbols, merges = _byte_symbols(), []
    if spec.data.tokenizer != "bytes":
        source = fetch_gpt2()
        ranks = json.loads((source / "vocab.json").read_bytes())
        symbols = sorted(ranks, key=ranks.get)[:end]
        merges = (source / "merges.txt").read_bytes().splitlines()[1 : 1 + end - 256]
    _write_config(folder / "vocab.json", {symbol: rank for rank, symbol in enumerate([*symbols, SEPARATOR])})
    write_bytes(folder / "merges.txt", b"\n".join([b"#version: 0.2", *merges, b""]))
    config = {"tokenizer_class": "GPT2Tokenizer", "model_max_length": spec.model.context}
    _write_config(folder / "tokenizer_config.json", config)

"""Writes a run's weights for other tools.

The baseline rule is also written in the layout of `transformers`, which need not be installed for that. With
learned or sinusoidal positions the baseline is GPT-2, and with rotary ones GPT-NeoX, both with zero biases.
"""

import json
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save
from torch import Tensor

from baselines.model import GPT
from baselines.positions import WAVELENGTH_BASE
from harness.data.files import SEPARATOR
from harness.data.tokenizers import fetch_gpt2
from harness.errors import InputError
from harness.runs.folder import RunFolder
from harness.runs.integrity import checksum
from harness.spec import RunSpec, token_count
from harness.storage import DRAFT_SUFFIX, read_json, require_space, write_bytes, write_json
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
    earlier, is_loadable = _earlier_checksums(folder, spec), spec.rule == "gd-lie-trotter"
    origin = {"id": spec.id, "weights": which, "step": step}
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(DRAFT_SUFFIX, ".export.", folder) as name:
        draft = Path(name)
        write_tensors(draft / "weights.safetensors", model_weights(model), origin)
        if is_loadable:
            _write_model(model, spec, draft)
            _write_tokenizer(spec, draft)
        checksums = {file.name: checksum(file) for file in sorted(draft.iterdir())}
        # Fine-tuning with `transformers`, for one, saves under the same names.
        for name, new in checksums.items():
            if (folder / name).exists() and checksum(folder / name) not in (new, earlier.get(name)):
                raise InputError(f"{folder / name} is not as an export wrote it: pass a new folder as --out")
        write_json(
            folder / "export.json", {**origin, "spec": spec.model_dump(mode="json"), "sha256": checksums}
        )
        for name in checksums:
            (draft / name).replace(folder / name)
    return is_loadable


def _earlier_checksums(folder: Path, spec: RunSpec) -> dict[str, str]:
    """Those of an earlier export of this run. It refuses other folders, since two models must not be mixed."""
    record = folder / "export.json"
    if record.is_file() and (earlier := read_json(record)).get("id") == spec.id:
        return dict(earlier.get("sha256", {}))
    if folder.is_file() or any(file.suffix != DRAFT_SUFFIX for file in folder.glob("*")):
        raise InputError(
            f"{folder} holds something other than an export of this run: pass a new folder as --out"
        )
    return {}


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

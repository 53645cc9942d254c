"""Writes a run's weights for other tools.

The baseline rule is also written in the layout of `transformers`, which need not be installed for that. With
learned or sinusoidal positions the baseline is GPT-2, and with rotary ones GPT-NeoX, both with zero biases.
"""

import json
import re
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save
from torch import Tensor

from baselines.model import GPT
from baselines.positions import WAVELENGTH_BASE
from harness.data import SEPARATOR
from harness.data.tokenizers import fetch_gpt2
from harness.errors import InputError
from harness.runs.folder import RunFolder
from harness.runs.integrity import checksum
from harness.spec import RunSpec, token_count
from harness.storage import DRAFT_SUFFIX, read_json, require_space, write_bytes, write_json
from harness.training.weights import load_with_step, model_weights, write_tensors
from paper_tables.table import label

LOADABLE_RULE = "gd-lie-trotter"
# The name of each layer in our model, then in GPT-2 and in GPT-NeoX.
_NAMES = {
    "tables.tokens": ("transformer.wte", "gpt_neox.embed_in"),
    "tables.positions": ("transformer.wpe",),
    "blocks.N.attention.norm": ("transformer.h.N.ln_1", "gpt_neox.layers.N.input_layernorm"),
    "blocks.N.attention.qkv": ("transformer.h.N.attn.c_attn", "gpt_neox.layers.N.attention.query_key_value"),
    "blocks.N.attention.out": ("transformer.h.N.attn.c_proj", "gpt_neox.layers.N.attention.dense"),
    "blocks.N.mlp.norm": ("transformer.h.N.ln_2", "gpt_neox.layers.N.post_attention_layernorm"),
    "blocks.N.mlp.hidden": ("transformer.h.N.mlp.c_fc", "gpt_neox.layers.N.mlp.dense_h_to_4h"),
    "blocks.N.mlp.out": ("transformer.h.N.mlp.c_proj", "gpt_neox.layers.N.mlp.dense_4h_to_h"),
    "norm": ("transformer.ln_f", "gpt_neox.final_layer_norm"),
    "untied_head": ("lm_head", "embed_out"),
}


def export_run(run: RunFolder, folder: Path, which: str, plugins: Iterable[Path]) -> int | None:
    """Returns the step after which the weights were saved."""
    (model, step), spec = load_with_step(run.path, which, plugins), run.spec
    if spec.rule == LOADABLE_RULE:
        _require_representable(run)
    earlier = _earlier_checksums(folder, spec)
    origin: dict[str, Any] = {"id": spec.id, "weights": which, "step": step}
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(DRAFT_SUFFIX, ".export.", folder) as name:
        draft = Path(name)
        write_tensors(draft / "weights.safetensors", model_weights(model), origin)
        if spec.rule == LOADABLE_RULE:
            _write_model(model, spec, draft)
            _write_tokenizer(spec, draft)
        checksums = {file.name: checksum(file) for file in sorted(draft.iterdir())}
        # Fine-tuning with `transformers`, for one, saves under the same names.
        for name, new in checksums.items():
            if (folder / name).exists() and checksum(folder / name) not in (new, earlier.get(name)):
                raise InputError(f"{folder / name} is not as an export wrote it: pass a new folder as --out")
        record = origin | {"spec": spec.model_dump(mode="json"), "sha256": checksums}
        write_json(folder / "export.json", record)
        for name in checksums:
            (draft / name).replace(folder / name)
    return step


def _require_representable(run: RunFolder) -> None:
    model = run.spec.model
    lacking = {
        "norm": model.norm != "layer",
        "activation": model.activation == "swiglu",
        "qk_norm": model.qk_norm,
        "loops": model.loops > 1,
    }
    if settings := [f"model.{key}={label(getattr(model, key))}" for key in lacking if lacking[key]]:
        raise InputError(
            f"GPT-2 and GPT-NeoX cannot represent {' or '.join(settings)}, so this run cannot be exported. Its "
            f"weights are in {run.checkpoints}, and `harness.training.weights.load_model` opens them"
        )


def _earlier_checksums(folder: Path, spec: RunSpec) -> dict[str, str]:
    """Those of an earlier export of this run. It refuses other folders, since two models must not be mixed."""
    record = folder / "export.json"
    if record.is_file() and (earlier := read_json(record)).get("id") == spec.id:
        return dict(earlier.get("sha256", {}))
    if folder.is_file() or any(file.suffix != DRAFT_SUFFIX for file in folder.glob("*")):
        raise InputError(f"{folder} is neither empty nor an export of this run: pass a new folder as --out")
    return {}


def transformers_config(spec: RunSpec) -> dict[str, Any]:
    """The defaults of both architectures have our LayerNorm's epsilon."""
    model, end = spec.model, token_count(spec.data.tokenizer) - 1
    gpt2 = {
        "model_type": "gpt2",
        "architectures": ["GPT2LMHeadModel"],
        "n_layer": model.layers,
        "n_head": model.heads,
        "n_embd": model.width,
        "n_positions": model.context,
        "activation_function": model.activation,
        **dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0.0),
    }
    neox = {
        "model_type": "gpt_neox",
        "architectures": ["GPTNeoXForCausalLM"],
        "num_hidden_layers": model.layers,
        "num_attention_heads": model.heads,
        "hidden_size": model.width,
        "intermediate_size": 4 * model.width,
        "max_position_embeddings": model.context,
        "hidden_act": model.activation,
        "use_parallel_residual": False,
        "rotary_pct": 1.0,
        "rotary_emb_base": WAVELENGTH_BASE,
    }
    tokens = {"vocab_size": spec.vocabulary, "bos_token_id": end, "eos_token_id": end}
    architecture = neox if model.positions == "rotary" else gpt2
    return {**architecture, **tokens, "tie_word_embeddings": model.tied_head}


def _neox_qkv(weight: Tensor, heads: int) -> Tensor:
    """GPT-NeoX stores a head's Q, K and V together, and rotates coordinate i with i + half, not with i + 1."""
    q, k, v = weight.unflatten(0, (3, heads, -1))  # each (heads, head width, width)
    q, k = (torch.cat([part[:, 0::2], part[:, 1::2]], 1) for part in (q, k))
    return torch.stack([q, k, v], 1).flatten(0, 2)


def _transformers_weights(model: GPT) -> Iterator[tuple[str, Tensor]]:
    is_neox = model.settings.positions == "rotary"
    waves = {"tables.positions.weight": model.waves} if model.settings.positions == "sinusoidal" else {}
    for key, weight in (model_weights(model) | waves).items():
        ours, block = re.sub(r"\d+", "N", key).removesuffix(".weight"), key.split(".")[1]
        name = _NAMES[ours][is_neox].replace("N", block)
        if ours.startswith(("blocks", "norm")):
            yield f"{name}.bias", torch.zeros(len(weight))
        if is_neox and ours.endswith("qkv"):
            weight = _neox_qkv(weight, model.settings.heads)
        elif not is_neox and ours.startswith("blocks"):
            weight = weight.t()  # GPT-2 stores its matrices as (inputs, outputs).
        yield f"{name}.weight", weight.contiguous()


def _write_model(model: GPT, spec: RunSpec, folder: Path) -> None:
    weights = dict(_transformers_weights(model))
    require_space(folder, sum(weight.nbytes for weight in weights.values()), "exporting the run")
    write_bytes(folder / "model.safetensors", save(weights, {"format": "pt"}))
    _write_config(folder / "config.json", transformers_config(spec))
    # The rows that pad the vocabulary are in the softmax, as in training, but no token of the tokenizer has them.
    end = token_count(spec.data.tokenizer) - 1
    special = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), end)
    padding = list(range(end + 1, spec.vocabulary))
    _write_config(folder / "generation_config.json", special | {"suppress_tokens": padding or None})


def _write_config(path: Path, config: dict[str, Any]) -> None:
    write_bytes(path, json.dumps(config, indent=1).encode())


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

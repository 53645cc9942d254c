"""Finds the weights of GPT-2 and GPT-2 medium in a user's folder or the cache, or downloads them."""

import json
from importlib.util import find_spec
from pathlib import Path

from harness.data import hub
from harness.errors import InputError
from harness.storage import cache_folder, require_space
from harness.suites.downstream import REFERENCES

MODEL_FILES = ("config.json", "model.safetensors")


def _holds_model(folder: Path, name: str) -> bool:
    """`--data gpt2=FOLDER` may hold either model, so the configuration's shape tells which it is."""
    if not all((folder / file).is_file() for file in MODEL_FILES):
        return False
    try:
        config = json.loads((folder / "config.json").read_bytes())
        shape = config.get("n_layer"), config.get("n_embd")
    except (ValueError, AttributeError):
        raise InputError(f"{folder / 'config.json'} is not a model's configuration: copy it again") from None
    return shape == (REFERENCES[name].layers, REFERENCES[name].width)


def find_reference(name: str, local: Path | None = None) -> Path | None:
    """The model's folder, if it needs no download. A `local` folder may hold each model in a subfolder."""
    given = [local.resolve(), local.resolve() / name] if local else []
    folders = [*given, cache_folder() / "hub" / name]
    return next((folder for folder in folders if _holds_model(folder, name)), None)


def fetch_reference(name: str, local: Path | None = None) -> Path:
    if find_spec("transformers") is None:
        raise InputError(f"{name} is loaded by a package that is not installed: pip install transformers")
    if found := find_reference(name, local):
        return found
    reference, folder = REFERENCES[name], cache_folder() / "hub" / name
    require_space(folder, reference.download_bytes, f"downloading {name}")
    remedy = f"Put its {' and '.join(MODEL_FILES)} into FOLDER/{name}, and pass --data gpt2=FOLDER."
    hub.fetch(reference.repository, MODEL_FILES, folder, remedy)
    return folder

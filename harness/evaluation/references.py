"""Finds the files of GPT-2 and GPT-2 medium, in a user's folder, in the cache or on the hub."""

import json
import shutil
from importlib.util import find_spec
from pathlib import Path

from harness import places
from harness.data import hub
from harness.errors import InputError
from harness.evaluation.catalogue import REFERENCES
from harness.storage import locked, replacing, require_space

MODEL_FILES = ("config.json", "model.safetensors")


def _cached_folder(name: str) -> Path:
    return places.cache() / "hub" / name


def _holds(folder: Path, name: str) -> bool:
    """By its shape, since one option names the folder of either model."""
    if not all((folder / file).is_file() for file in MODEL_FILES):
        return False
    try:
        config = json.loads((folder / "config.json").read_bytes())
        shape = config.get("n_layer"), config.get("n_embd")
    except (ValueError, AttributeError):
        raise InputError(f"{folder / 'config.json'} is no model's configuration: copy it again") from None
    return shape == (REFERENCES[name].layers, REFERENCES[name].width)


def find_reference(name: str, local: Path | None = None) -> Path | None:
    """The model's folder, if it is here already. A `local` folder may hold the models in subfolders."""
    given = [local.resolve(), local.resolve() / name] if local else []
    return next((folder for folder in (*given, _cached_folder(name)) if _holds(folder, name)), None)


def fetch_reference(name: str, local: Path | None = None) -> Path:
    if find_spec("transformers") is None:
        raise InputError(f"{name} is loaded by a package that is not installed: pip install transformers")
    if found := find_reference(name, local):
        return found
    import huggingface_hub

    reference, folder = REFERENCES[name], _cached_folder(name)
    remedy = f"Put its {' and '.join(MODEL_FILES)} into FOLDER/{name}, and pass --data gpt2=FOLDER."
    require_space(folder, reference.download_bytes, f"downloading {name}")
    for file in MODEL_FILES:
        if isinstance(source := huggingface_hub.try_to_load_from_cache(reference.repository, file), str):
            # Copied, so that our cache alone is enough on another machine.
            with replacing(folder / file) as draft:
                shutil.copyfile(source, draft)
        else:
            with hub.reaching(reference.repository, remedy), locked(folder / "lock"):
                huggingface_hub.hf_hub_download(reference.repository, file, local_dir=folder)
    return folder

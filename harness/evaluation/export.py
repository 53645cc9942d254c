"""Writes a run's weights for other tools."""

from collections.abc import Iterable
from pathlib import Path

from harness.errors import InputError
from harness.evaluation import hugging_face
from harness.runs.folder import RunFolder
from harness.storage import read_json, write_json
from harness.training.weights import load_model, model_weights, write_tensors


def _claim(folder: Path, run: RunFolder) -> None:
    """Files of another model must not be left beside ours, nor a user's own be overwritten."""
    if not folder.exists() or (folder.is_dir() and not any(folder.iterdir())):
        return
    record = folder / "export.json"
    if not (record.is_file() and read_json(record)["id"] == run.spec.id):
        raise InputError(
            f"{folder} holds something other than an export of this run: pass a new folder as --out"
        )


def export_run(run: RunFolder, folder: Path, which: str, plugins: Iterable[Path]) -> bool:
    """Returns whether `transformers` can load the folder."""
    model, spec = load_model(run.path, which, plugins), run.spec
    _claim(folder, run)
    about = {"id": spec.id, "weights": which}
    write_json(folder / "export.json", {**about, "spec": spec.model_dump(mode="json")})
    write_tensors(folder / "weights.safetensors", model_weights(model), about)
    if not hugging_face.has_architecture(spec):
        return False
    hugging_face.write_model(model, spec, folder)
    hugging_face.write_tokenizer(spec, folder)
    return True

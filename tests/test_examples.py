import gzip
import re
import sys

import numpy as np
import pandas as pd
import pytest
from datasets import Dataset, Features, Image, Value

from examples import image_study, vision_teleport


def test_the_vision_example_learns_the_digits_and_teleporting_changes_its_run(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["vision_teleport.py", "--steps", "40", "--seeds", "2"])
    monkeypatch.setattr(vision_teleport, "LEARNING_RATES", (0.3,))
    vision_teleport.main()
    off, on = re.findall(r"test loss (\S+) +accuracy (\S+)%", capsys.readouterr().out)
    assert min(float(off[1]), float(on[1])) > 30
    assert off[0] != on[0]


@pytest.mark.parametrize(
    ("name", "shape", "pixels"), [("mnist", (28, 28), 49), ("cifar10", (32, 32, 3), 192)]
)
def test_the_vision_example_reads_the_hubs_layouts(name, shape, pixels, tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)
    column, images = vision_teleport.HUB[name][1], np.random.default_rng(0).integers(256, size=(20, *shape))
    rows = {column: list(images.astype(np.uint8)), "label": [number % 10 for number in range(20)]}
    features = Features({column: Image(), "label": Value("int64")})
    Dataset.from_dict(rows, features).to_parquet(tmp_path / name / "train-00000-of-00001.parquet")
    train, validation, test = vision_teleport.load(name, str(tmp_path / name))
    assert (train[0].shape, len(validation[1]), len(test[1])) == ((14, 16, pixels), 3, 3)
    assert vision_teleport.run(train, test, True, 0.1, seed=0, steps=2)[0] > 0


@pytest.fixture
def idx_folder(tmp_path):
    """Made-up images in MNIST's files, of which the training set's are compressed."""
    random = np.random.default_rng(0)
    for split, count, suffix, pack in (("train", 200, ".gz", gzip.compress), ("t10k", 20, "", bytes)):
        arrays = {
            "images-idx3": random.integers(256, size=(count, 8, 8)),
            "labels-idx1": np.arange(count) % 10,
        }
        for kind, values in arrays.items():
            header = bytes([0, 0, 8, values.ndim]) + np.array(values.shape, ">u4").tobytes()
            (tmp_path / f"{split}-{kind}-ubyte{suffix}").write_bytes(
                pack(header + values.astype("u1").tobytes())
            )
    return tmp_path


def test_the_image_study_resumes_by_run_and_ends_in_a_table_of_speed_ups(idx_folder, monkeypatch, capsys):
    monkeypatch.setattr(image_study, "LEARNING_RATES", (0.015, 0.15))
    out = idx_folder / "out"
    size = ["--steps", "4", "--layers", "1", "--width", "8", "--positions", "rotary"]
    arguments = ["--data", str(idx_folder), "--out", str(out), *size]
    with monkeypatch.context() as patch:
        patch.setattr(image_study, "write_report", lambda *_: None)
        image_study.main([*arguments, "--seeds", "1"])
    capsys.readouterr()
    image_study.main([*arguments, "--seeds", "2"])
    assert set(re.findall(r"seed=(\d+)", capsys.readouterr().out)) == {"1"}
    runs = pd.read_csv(out / "report" / "results.csv")
    assert runs.groupby(["variant", "tuning"]).size().tolist() == [6, 6, 6]
    assert runs.query("variant == 'rotary-public-lr'")["final_val_loss"].nunique() == 6
    assert list(out.glob("report/tables/speedup*.tex"))
    assert list(out.glob("report/figures/speedup-steps.pdf"))


@pytest.mark.parametrize("name", ["train-images-idx3-ubyte.gz", "t10k-images-idx3-ubyte"])
def test_the_image_study_names_a_file_that_was_cut_off(name, idx_folder):
    (idx_folder / name).write_bytes((idx_folder / name).read_bytes()[:-30])
    with pytest.raises(SystemExit, match=f"{name} is damaged"):
        image_study.load(idx_folder)

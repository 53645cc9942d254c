import re
import sys

import numpy as np
import pytest
from datasets import Dataset, Features, Image, Value

from examples import vision_teleport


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

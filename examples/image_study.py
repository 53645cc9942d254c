"""Does the public code's teleportation speed up a vision transformer? Run it again to resume.

    python -m examples.image_study [--data FOLDER] [--out FOLDER]

For each positional encoding it trains a baseline, the selector `majority`, and a baseline whose Q and K start
larger. Each runs on paired seeds, both at the public code's learning rate and at its own tuned one.
"""

import argparse
import gzip
import hashlib
import json
import math
import time
import zlib
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, get_args

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from baselines.optimisers import Optimisers, rate_factor
from baselines.oracles import Attention
from baselines.settings import ModelSettings, OptimSettings, Positions, ScheduleSettings, TeleportSettings
from baselines.teleport import Teleporter
from examples.vision_teleport import PATCHES_PER_SIDE, TUNING_SEED, Split, VisionTransformer, as_patches
from paper_tables import Results, UserClaim, judge, write_report

DEBIAN_FOLDER = Path("/usr/share/datasets/fashion-mnist")
# The public code's setting for MNIST. It teleports on the first four steps.
PUBLIC_LR, BATCH = 0.015, 128
TELEPORT = TeleportSettings(selector="majority", draws=16, low=0.35, high=1.65, events=1, until=1e-9, burst=4)
SCHEDULE = ScheduleSettings(warmup=0, floor=0)
# The rest is our choice.
LEARNING_RATES = (PUBLIC_LR, 0.05, 0.15, 0.5)
ARMS = (("off", ""), ("on", ""), ("off", "larger-qk"))  # Each is a value of `teleport`, and a control.
QK_SCALE = 2.0
VALIDATIONS, VALIDATION_IMAGES = 20, 2000
CLAIMS = (
    UserClaim("Teleporting beats the baseline", "gd-lie-trotter:teleport=on", "gd-lie-trotter"),
    UserClaim("Teleporting beats larger Q and K", "gd-lie-trotter:teleport=on", "larger-qk"),
)


def read_idx(folder: Path, name: str) -> NDArray[np.uint8]:
    """An IDX file of bytes has a magic number, the size of each dimension, and then the values."""
    path = next((path for path in (folder / name, folder / f"{name}.gz") if path.is_file()), None)
    if path is None:
        raise SystemExit(
            f"{folder} has no {name} or {name}.gz: install dataset-fashion-mnist, or pass --data"
        )
    try:
        content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        if len(content) < 4 or content[:3] != b"\0\0\x08":
            raise ValueError("it does not begin as an IDX file of bytes does")
        shape = np.frombuffer(content, ">u4", count=content[3], offset=4)
        return np.frombuffer(content, np.uint8, offset=4 + 4 * len(shape)).reshape(shape)
    except (ValueError, EOFError, OSError, zlib.error) as error:
        raise SystemExit(f"{path} is damaged: {error}") from None


def load(folder: Path) -> tuple[Split, Split, str]:
    """The training images, the first test images, and a digest of both."""
    images, labels = (
        [read_idx(folder, f"{split}-{kind}-ubyte") for split in ("train", "t10k")]
        for kind in ("images-idx3", "labels-idx1")
    )
    if [len(each) for each in images] != [len(each) for each in labels] or max(map(np.max, labels)) > 9:
        raise SystemExit(f"{folder} must have one label from 0 to 9 for each image")
    count = len(labels[0])
    pixels, classes = (np.concatenate([train, test[:VALIDATION_IMAGES]]) for train, test in (images, labels))
    patches, targets = as_patches(pixels), torch.tensor(classes).long()
    digest = hashlib.sha256(pixels.tobytes() + classes.tobytes()).hexdigest()[:12]
    return (patches[:count], targets[:count]), (patches[count:], targets[count:]), digest


@dataclass(frozen=True)
class Run:
    """What may differ between two runs. A run's file is named by the digest of this."""

    data_digest: str
    layers: int
    width: int
    steps: int
    positions: Positions
    teleport: str
    control: str
    lr: float = PUBLIC_LR
    seed: int = TUNING_SEED

    @property
    def id(self) -> str:
        # With the constants in the digest, editing one trains new runs and never reuses the old ones.
        constants = BATCH, TELEPORT.model_dump(), SCHEDULE.model_dump(), QK_SCALE, VALIDATIONS
        return hashlib.sha256(repr((self, constants)).encode()).hexdigest()[:12]


def batches(images: int, steps: int) -> tuple[Tensor, ...]:
    """Each epoch visits every image once, in a new order."""
    epochs = [torch.randperm(images) for _ in range(math.ceil(steps * BATCH / images))]
    return tuple(torch.cat(epochs).split(BATCH)[:steps])


def train(run: Run, training: Split, validation: Split) -> list[dict[str, float]]:
    """Returns the validation curve. For one seed, all arms get the same weights and batches.

    The seconds are CPU time, so that other work on the machine does not count.
    """
    torch.manual_seed(run.seed)
    shape = {"layers": run.layers, "heads": 4, "width": run.width, "context": PATCHES_PER_SIDE**2}
    settings = ModelSettings(**shape, positions=run.positions, activation="relu")
    model = VisionTransformer(training[0].shape[-1], settings)
    for part in model.modules():
        if isinstance(part, Attention) and run.control == "larger-qk":
            part.scale_queries_and_keys(QK_SCALE)
    # Clipping would undo the larger gradient that a teleport is after, so the limit is out of reach.
    optimisers = Optimisers(model, OptimSettings(name="sgd", sgd_lr=run.lr, clip=1e30))
    teleporter = Teleporter(model, optimisers.state_of, TELEPORT, run.steps, run.seed)

    @torch.no_grad()
    def validated(step: int, seconds: float) -> dict[str, float]:
        logits = torch.cat([model(part) for part in validation[0].split(BATCH)])
        return {"step": step, "val_loss": F.cross_entropy(logits, validation[1]).item(), "seconds": seconds}

    curve, seconds = [validated(0, 0.0)], 0.0
    for step, chosen in enumerate(batches(len(training[1]), run.steps), 1):
        began = time.process_time()
        F.cross_entropy(model(training[0][chosen]), training[1][chosen]).backward()
        if run.teleport == "on":
            teleporter(step)
        optimisers.step(rate_factor(SCHEDULE, step, run.steps))
        seconds += time.process_time() - began
        if step % math.ceil(run.steps / VALIDATIONS) == 0 or step == run.steps:
            curve.append(validated(step, seconds))
            if not math.isfinite(curve[-1]["val_loss"]):
                break
    return curve


class Study:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        self.training, self.validation, self.data_digest = load(options.data)

    def curve(self, run: Run) -> list[dict[str, float]]:
        """Trains the run, unless an earlier command has finished it."""
        path = self.options.out / "runs" / f"{run.id}.json"
        if not path.exists():
            print(f"training {run}", flush=True)
            path.parent.mkdir(parents=True, exist_ok=True)
            draft = path.with_suffix(".draft")
            draft.write_text(json.dumps({**asdict(run), "curve": train(run, self.training, self.validation)}))
            draft.replace(path)
        curve: list[dict[str, float]] = json.loads(path.read_text())["curve"]
        return curve

    def final_loss(self, run: Run) -> float:
        loss = self.curve(run)[-1]["val_loss"]
        return loss if math.isfinite(loss) else math.inf

    def runs(self, positions: Positions) -> Iterator[tuple[Run, dict[str, Any]]]:
        """Each run with its labels. The arms of one seed follow each other, because their times are compared."""
        options = self.options
        size = self.data_digest, options.layers, options.width, options.steps
        arms, tuned = [Run(*size, positions, *arm) for arm in ARMS], []
        for arm in arms:
            trials = [replace(arm, lr=lr) for lr in LEARNING_RATES]
            for trial in trials:
                yield trial, {"variant": f"{positions}-tuned", "tuned": f"lr={trial.lr}", "tuning": True}
            tuned.append(min(trials, key=self.final_loss))
        for seed in range(options.seeds):
            for arm in arms:
                yield replace(arm, seed=seed), {"variant": f"{positions}-public-lr"}
            for arm in tuned:
                yield replace(arm, seed=seed), {"variant": f"{positions}-tuned", "tuned": f"lr={arm.lr}"}

    def results(self) -> Results:
        rows, curves = [], {}
        common = {"dataset": "images", "size": "vit", "rule": "gd-lie-trotter", "protocol": "modified"}
        for positions in self.options.positions:
            for run, labels in self.runs(positions):
                curve = curves[run.id] = pd.DataFrame(self.curve(run)).assign(id=run.id)
                losses = {
                    "best_val_loss": curve["val_loss"][1:].min(),
                    "final_val_loss": self.final_loss(run),
                }
                rows.append({"id": run.id, "optimiser": "sgd", **common, **asdict(run), **labels, **losses})
        all_curves = pd.concat(curves.values()).assign(train_loss=math.nan)
        return Results(pd.DataFrame(rows), all_curves, claims=CLAIMS)


def _positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--data", type=Path, default=DEBIAN_FOLDER, help="a folder with MNIST's four IDX files"
    )
    parser.add_argument("--out", type=Path, default=Path("results/image-study"))
    parser.add_argument("--positions", nargs="+", choices=get_args(Positions), default=get_args(Positions))
    for name, default in {"seeds": 5, "steps": 469, "layers": 4, "width": 64}.items():
        parser.add_argument(f"--{name}", type=_positive, default=default, help="default: %(default)s")
    options = parser.parse_args(arguments)
    if options.width % 8:
        parser.error("--width must be a multiple of 8, so that four heads each have whole rotary pairs")
    results = Study(options).results()
    print(f"Report: {write_report(results, judge(results), options.out / 'report')}")


if __name__ == "__main__":
    main()

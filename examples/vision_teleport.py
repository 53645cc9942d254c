"""Teleportation without the harness: trains a small vision transformer by SGD, with teleportation off and on.

python examples/vision_teleport.py [digits|mnist|cifar10]

Each arm picks its learning rate on a validation split with one seed, and is then tested on other, paired seeds.
"""

import argparse

import numpy as np
import torch
from numpy.typing import ArrayLike
from scipy import stats
from torch import Tensor, nn
from torch.nn import functional as F

from baselines.model import Block
from baselines.optimisers import Optimisers, rate_factor
from baselines.positions import sinusoids
from baselines.registry import scheme
from baselines.settings import ModelSettings, OptimSettings, ScheduleSettings, TeleportSettings
from baselines.teleport import Teleporter

HUB = {"mnist": ("ylecun/mnist", "image"), "cifar10": ("uoft-cs/cifar10", "img")}
LEARNING_RATES = (0.03, 0.1, 0.3)
TUNING_SEED, BATCH, PATCHES_PER_SIDE = 1000, 64, 4
MODEL = ModelSettings(layers=2, heads=4, width=32)
Split = tuple[Tensor, Tensor]  # The patches, of shape (images, patches, pixels), and the labels.


def as_patches(images: ArrayLike) -> Tensor:
    """Standardises the pixels, and cuts each image into a square of patches."""
    pixels = torch.tensor(np.array(images), dtype=torch.float32)
    pixels = ((pixels - pixels.mean()) / pixels.std()).view(*pixels.shape[:3], -1)
    side = pixels.shape[1] // PATCHES_PER_SIDE
    return pixels.unfold(1, side, side).unfold(2, side, side).flatten(3).flatten(1, 2)


def load(name: str, source: str | None = None) -> list[Split]:
    """Splits the data set's training images into 70% train, 15% validation and 15% test."""
    if name == "digits":
        from sklearn.datasets import load_digits

        digits = load_digits()
        images, labels = digits.images, digits.target
    else:
        from datasets import load_dataset

        rows = load_dataset(source or HUB[name][0], split="train").with_format("numpy")[:]
        images, labels = rows[HUB[name][1]], rows["label"]
    patches = as_patches(images)
    order = torch.randperm(len(patches), generator=torch.Generator().manual_seed(0))
    parts = order.tensor_split([len(order) * 70 // 100, len(order) * 85 // 100])
    return [(patches[part], torch.tensor(labels)[part]) for part in parts]


class VisionTransformer(nn.Module):
    def __init__(self, pixels: int, settings: ModelSettings = MODEL) -> None:
        super().__init__()
        width, patches = settings.width, PATCHES_PER_SIDE**2
        self.embed = nn.Linear(pixels, width)
        self.positions: Tensor
        if settings.positions == "learned":
            self.positions = nn.Parameter(torch.randn(patches, width))
        else:  # Attention applies rotary positions itself, so then nothing is added.
            self.positions = nn.Buffer(sinusoids(patches, width) * (settings.positions == "sinusoidal"))
        self.blocks = nn.ModuleList(
            Block(settings, scheme("gd-lie-trotter"), causal=False) for _ in range(settings.layers)
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 10))

    def forward(self, patches: Tensor) -> Tensor:
        x = self.embed(patches) + self.positions
        for block in self.blocks:
            (x,) = block(x)
        logits: Tensor = self.head(x.mean(1))
        return logits


def run(
    train: Split, held_out: Split, teleport: bool, lr: float, seed: int, steps: int
) -> tuple[float, float]:
    """Returns the held-out loss and accuracy. For one seed, both arms get the same weights and batches."""
    torch.manual_seed(seed)
    model = VisionTransformer(train[0].shape[-1])
    optimisers = Optimisers(model, OptimSettings(name="sgd", sgd_lr=lr))
    teleporter = Teleporter(model, optimisers.state_of, TeleportSettings(), steps, seed)
    for step, chosen in enumerate(torch.randint(len(train[0]), (steps, BATCH)), 1):
        F.cross_entropy(model(train[0][chosen]), train[1][chosen]).backward()
        if teleport:
            teleporter(step)
        optimisers.step(rate_factor(ScheduleSettings(), step, steps))
    with torch.no_grad():
        logits = model(held_out[0])
    labels = held_out[1]
    accuracy = (logits.argmax(1) == labels).float().mean()
    return F.cross_entropy(logits, labels).item(), accuracy.item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="?", default="digits", choices=["digits", *HUB])
    parser.add_argument("--source", help="a local copy for `datasets` to load instead of the hub's")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--seeds", type=int, default=5, choices=range(2, 101), metavar="2..100")
    args = parser.parse_args()
    train, validation, test = load(args.data, args.source)
    losses = []
    for teleport in (False, True):
        sweep = {
            lr: run(train, validation, teleport, lr, TUNING_SEED, args.steps)[0] for lr in LEARNING_RATES
        }
        best_lr = min(sweep, key=sweep.__getitem__)
        loss, accuracy = np.transpose(
            [run(train, test, teleport, best_lr, seed, args.steps) for seed in range(args.seeds)]
        )
        arm = "on " if teleport else "off"
        print(
            f"teleport {arm}  learning rate {best_lr}  test loss {loss.mean():.4f}  accuracy {accuracy.mean():.1%}"
        )
        losses.append(loss)
    low, high = stats.ttest_rel(losses[1], losses[0]).confidence_interval()
    print(f"loss on − off: {np.mean(losses[1] - losses[0]):+.4f}, 95% interval [{low:+.4f}, {high:+.4f}]")


if __name__ == "__main__":
    main()

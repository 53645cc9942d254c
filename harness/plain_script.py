"""The peer in `bench`'s grid: `quick`'s baseline with AdamW, as one would write it in a script of plain PyTorch.

It runs by itself, as `python plain_script.py TOKEN_FOLDER SEED OUT`, and uses nothing of ours.
"""

import math
import sys
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

LAYERS, HEADS, WIDTH, CONTEXT, VOCABULARY = 2, 4, 64, 64, 320
STEPS, WARMUP, BATCH, LR, EVERY, VALIDATION_BATCHES = 200, 20, 16, 3e-3, 20, 16


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv = nn.Sequential(nn.LayerNorm(WIDTH, bias=False), nn.Linear(WIDTH, 3 * WIDTH, bias=False))
        self.out = nn.Linear(WIDTH, WIDTH, bias=False)
        up, down = nn.Linear(WIDTH, 4 * WIDTH, bias=False), nn.Linear(4 * WIDTH, WIDTH, bias=False)
        self.mlp = nn.Sequential(nn.LayerNorm(WIDTH, bias=False), up, nn.GELU(), down)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = (part.transpose(1, 2) for part in self.qkv(x).unflatten(-1, (3, HEADS, -1)).unbind(2))
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return torch.add(x, self.mlp(x))


def main(folder: Path, seed: int, out: Path) -> None:
    torch.manual_seed(seed)
    torch.set_num_threads(1)
    tokens, positions = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(CONTEXT, WIDTH)
    body = nn.Sequential(*(Block() for _ in range(LAYERS)), nn.LayerNorm(WIDTH, bias=False))
    model = nn.ModuleList([tokens, positions, body])
    for weight in (weight for weight in model.parameters() if weight.ndim == 2):
        nn.init.normal_(weight, std=0.02)
    optimiser = torch.optim.AdamW(model.parameters(), LR, (0.9, 0.95), fused=True)
    train, validation = (np.memmap(folder / f"{split}.bin", "<u2", "r") for split in ("train", "validation"))

    def loss_on(text: "np.memmap") -> Tensor:
        starts = torch.randint(len(text) - CONTEXT, (BATCH,)).tolist()
        windows = np.stack([text[start : start + CONTEXT + 1] for start in starts])
        batch = torch.from_numpy(windows.astype(np.int64))
        logits = body(tokens(batch[:, :-1]) + positions.weight) @ tokens.weight.T
        return F.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten())

    for step in range(STEPS + 1):
        if step:
            cosine = 0.55 + 0.45 * math.cos(math.pi * (step - WARMUP) / (STEPS - WARMUP))
            optimiser.param_groups[0]["lr"] = LR * (step / WARMUP if step <= WARMUP else cosine)
            loss_on(train).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimiser.step()
            optimiser.zero_grad()
        if step % EVERY == 0:
            with torch.no_grad():
                print(sum(loss_on(validation).item() for _ in range(VALIDATION_BATCHES)) / VALIDATION_BATCHES)
    torch.save(model.state_dict(), out)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3]))

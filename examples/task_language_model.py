"""A task of your own: a small GPT predicts the next byte of Python's language reference.

regrad bench --task examples/task_language_model.py:NextByte --measure speed,memory,accuracy
"""

from pydoc_data.topics import topics  # what help() shows, so nothing is downloaded
from typing import ClassVar

import torch
from torch import nn
from torch.nn.functional import cross_entropy, scaled_dot_product_attention
from torch.utils.data import TensorDataset

import regrad
import regrad_bench

VOCABULARY, CONTEXT, HEADS = 256, 32, 4


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.out = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class GPT(nn.Module):
    def __init__(self, width, depth):
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, width)
        self.positions = nn.Parameter(torch.randn(CONTEXT, width))
        self.blocks = nn.Sequential(*(Block(width) for _ in range(depth)))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, VOCABULARY))

    def forward(self, tokens):
        return self.head(self.blocks(self.tokens(tokens) + self.positions))


class NextByte(regrad_bench.Task):
    metric_name = "perplexity"
    higher_is_better = False
    defaults: ClassVar = {"batch": 16, "optimizer": "adamw", "lr": 0.01, "epochs": 2}

    def __init__(self, width=48, depth=2):
        self.width, self.depth = width, depth

    def model(self):
        return GPT(self.width, self.depth)

    def data(self):
        # Some topics quote others. Each paragraph is kept once, so that none is in two splits.
        paragraphs = (part for key in sorted(topics) for part in topics[key].split("\n\n"))
        text = " ".join(dict.fromkeys(" ".join(part.split()) for part in paragraphs))
        windows = torch.tensor(list(text.encode())).unfold(0, CONTEXT + 1, CONTEXT)
        splits = windows[torch.randperm(len(windows))[:2560]].split([2048, 256, 256])
        return [TensorDataset(split[:, :-1], split[:, 1:]) for split in splits]

    def loss(self, model, batch):
        return self.surprise(model, batch).mean()

    def metric(self, model, batch):
        return self.surprise(model, batch).exp()

    def surprise(self, model, batch):
        """The mean cross-entropy of each window."""
        tokens, following = batch
        losses = cross_entropy(model(tokens).flatten(0, 1), following.flatten(), reduction="none")
        return losses.view_as(following).mean(1)


if __name__ == "__main__":
    task = NextByte()
    train, _, _ = task.data()
    batch = task.collate([train[index] for index in range(4)])
    report = regrad.verify(task.model(), regrad.TopK(keep=0.1), (batch,), forward=task.loss)
    assert report.ok
    print(report)

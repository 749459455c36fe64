"""A small GPT that learns characters from scratch, with its information plane in TensorBoard.

python examples/gpt.py [--quick] [--text FILE] [--logdir DIR]

The default text is Python's own language reference, so nothing is downloaded.
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import torch
from lightning.pytorch import LightningModule, Trainer, seed_everything
from lightning.pytorch.loggers import TensorBoardLogger
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset, random_split

from lightning_mi import InformationPlaneCallback

LENGTH, WIDTH, DEPTH, HEADS = 64, 96, 4, 4
EPOCHS, BATCH_SIZE, RATE = 8, 32, 3e-3


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm, self.project, self.join = nn.LayerNorm(width), nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        queries, keys, values = self.project(self.norm(x)).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.join(
            F.scaled_dot_product_attention(queries, keys, values, is_causal=True).transpose(1, 2).flatten(2)
        )
        return x + self.mlp(x)


class GPT(LightningModule):
    """A batch is (tokens, the tokens that follow them). Nothing here is written for the callback."""

    def __init__(self, vocabulary: int, width: int = WIDTH, depth: int = DEPTH) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.embed, self.places = nn.Embedding(vocabulary, width), nn.Parameter(torch.randn(LENGTH, width))
        self.blocks = nn.Sequential(*(Block(width) for _ in range(depth)))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, vocabulary)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.norm(self.blocks(self.embed(tokens) + self.places[: tokens.shape[1]])))

    def loss(self, batch: list[Tensor], name: str) -> Tensor:
        loss = F.cross_entropy(self(batch[0]).flatten(0, 1), batch[1].flatten())
        self.log(name, loss, prog_bar=True)
        return loss

    def training_step(self, batch: list[Tensor]) -> Tensor:
        return self.loss(batch, "train_loss")

    def validation_step(self, batch: list[Tensor]) -> None:
        self.loss(batch, "val_loss")

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), RATE)


def reference_paragraphs() -> list[str]:
    """The paragraphs of Python's language reference, each once and on one line."""
    paragraphs = (" ".join(part.split()) for topic in topics.values() for part in topic.split("\n\n"))
    return list(dict.fromkeys(filter(None, paragraphs)))


def passages(text: str) -> tuple[TensorDataset, int]:
    """A text cut into (characters, the next ones), and the size of its alphabet."""
    alphabet, codes = torch.tensor(list(map(ord, text))).unique(return_inverse=True)
    cut = codes.unfold(0, LENGTH + 1, LENGTH)
    return TensorDataset(cut[:, :-1], cut[:, 1:]), len(alphabet)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--quick", action="store_true", help="a few steps of a tiny model")
    parser.add_argument("--text", type=Path, metavar="FILE", help="a UTF-8 text of some 100,000 characters or more")
    parser.add_argument("--logdir", default="lightning_logs", metavar="DIR")
    arguments = parser.parse_args(argv)

    seed_everything(0)
    text = arguments.text.read_text("utf-8") if arguments.text else "\n".join(reference_paragraphs())
    dataset, vocabulary = passages(text)
    train, val = random_split(dataset, [0.95, 0.05])
    trainer = Trainer(
        max_epochs=EPOCHS,
        max_steps=40 if arguments.quick else -1,
        callbacks=[
            InformationPlaneCallback(num_samples=512, every_n_steps=40)
            if arguments.quick
            else InformationPlaneCallback()
        ],
        logger=TensorBoardLogger(arguments.logdir, name="gpt"),
        enable_checkpointing=False,
    )
    model = GPT(vocabulary, 32, 2) if arguments.quick else GPT(vocabulary)
    trainer.fit(model, DataLoader(train, BATCH_SIZE, shuffle=True), DataLoader(val, BATCH_SIZE))
    print(f"Now run: tensorboard --logdir {arguments.logdir}")


if __name__ == "__main__":
    main()

"""What each layer of distilgpt2 holds about the present token and about the next.

Voita et al. found that a causal model loses the first with depth and gains the second. The text is the prose of
Python's language reference. The full study needs `transformers`, and downloads the model.
"""

import math
from dataclasses import dataclass
from pathlib import Path

import pandas as pd
import torch
from matplotlib.figure import Figure
from torch import Tensor, nn
from torch.utils.data import DataLoader

from examples.gpt import reference_paragraphs
from examples.studies.command import begin, options, publish
from lightning_mi import History, figures, profile

MODEL = "distilbert/distilgpt2"
# The embeddings, which the dropout passes on as they are, then each block, the last norm and the logits.
LAYERS = ["transformer.drop", "transformer.h.?", "transformer.ln_f", "lm_head"]


@dataclass(frozen=True)
class Settings:
    quick: bool = False
    length: int = 64
    rows: tuple[int, ...] = (2048,)


QUICK = Settings(quick=True, length=32, rows=(512,))


def model_and_tokens(quick: bool) -> tuple[nn.Module, Tensor]:
    """The quick version has an untrained model of two blocks, which reads bytes."""
    from transformers import AutoModelForCausalLM, AutoTokenizer, GPT2Config

    prose = [one for one in reference_paragraphs() if len(one.split()) > 25 and one[-1] == "."]
    text = "\n".join(prose)
    if quick:
        torch.manual_seed(0)
        config = GPT2Config(vocab_size=256, n_embd=32, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0)
        return AutoModelForCausalLM.from_config(config), torch.tensor(list(text[:4000].encode()))
    tokens = AutoTokenizer.from_pretrained(MODEL)(text, verbose=False)["input_ids"]
    return AutoModelForCausalLM.from_pretrained(MODEL), torch.tensor(tokens)


def run(folder: Path, model: nn.Module, passages: Tensor, rows: int) -> History:
    """One measurement, unless the folder has it already."""
    if (folder / "information_plane" / "meta.json").exists():
        return History.load(folder)
    loader = DataLoader([{"input_ids": tokens, "labels": tokens.clone()} for tokens in passages], batch_size=8)
    labels = {"next token": "labels", "present token": "input_ids"}
    return profile(model, loader, layers=LAYERS, labels=labels, num_samples=rows, log_dir=folder)


def by_depth(history: History) -> pd.DataFrame:
    """A row for each layer, in bits. `share` is the next token's part of what the model's own loss proves."""
    frame = history.to_frame()
    decoded = frame.query("estimator == 'decoder' and quantity == 'i_ty'")
    table = decoded.pivot_table("value", "layer", "target", sort=False)
    proved = totals(history)["proved"]
    table["share"] = table["next token"] / proved if proved else math.nan
    return table.join(
        frame.query("estimator == 'kernel' and quantity == 'i_xt'").set_index("layer").value.rename("i_xt")
    )


def totals(history: History) -> dict[str, float]:
    """The passages, each target's entropy, and what the model's own loss proves."""
    (facts,) = history.splits.values()
    proved = history.to_frame().query("quantity == 'i_ty_floor'").value.item()
    return {"passages": facts.num_groups, **{f"H({name})": h for name, h in facts.targets.items()}, "proved": proved}


def draw(history: History) -> Figure:
    """Both targets against depth."""
    figure = Figure((8, 4.2), layout="constrained")
    figures.depth(history, "decoder/i_ty", target="*", ax=figure.subplots())
    return figure


def main(argv: list[str] | None = None) -> None:
    parser = options("language", __doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=Settings.rows, help="how many tokens to measure")
    arguments = parser.parse_args(argv)
    out, settings = arguments.out, QUICK if arguments.quick else Settings(rows=tuple(arguments.rows))
    begin(out, settings)
    model, tokens = model_and_tokens(settings.quick)
    passages = tokens.unfold(0, settings.length, settings.length)
    runs = {rows: run(out / f"rows_{rows}", model, passages, rows) for rows in settings.rows}
    publish(
        out,
        totals=pd.DataFrame.from_dict({rows: totals(one) for rows, one in runs.items()}, "index").rename_axis("rows"),
        depths=pd.concat({rows: by_depth(one) for rows, one in runs.items()}, names=["rows"]),
        depth=draw(runs[max(runs)]),
    )


if __name__ == "__main__":
    main()

"""Small runs, healthy or with a planted fault, each with a check of its own that owes nothing to our estimators."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from itertools import pairwise
from tempfile import TemporaryDirectory

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, RandomSampler, TensorDataset

from lightning_mi import History, InformationPlaneCallback, datasets

SIDE, FEATURES, BATCH_SIZE, PROBE = 14, 64, 64, 512


def perceptron(widths: list[int], activation: type[nn.Module]) -> nn.Sequential:
    parts = [part for a, b in pairwise([SIDE**2, *widths]) for part in (nn.Linear(a, b), activation())]
    return nn.Sequential(nn.Flatten(), *parts)


def convolutional() -> nn.Sequential:
    maps = [nn.Conv2d(1, 8, 4, 2), nn.ReLU(), nn.Conv2d(8, 16, 3), nn.ReLU()]
    return nn.Sequential(*maps, nn.Flatten(), nn.Linear(256, FEATURES), nn.ReLU())


class Residual(nn.Sequential):
    def __init__(self) -> None:
        super().__init__(nn.LayerNorm(FEATURES), nn.Linear(FEATURES, 96), nn.GELU(), nn.Linear(96, FEATURES))

    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


# Each takes images to FEATURES numbers.
ENCODERS: dict[str, Callable[[], nn.Module]] = {
    "relu": partial(perceptron, [128, FEATURES], nn.ReLU),
    "tanh": partial(perceptron, [96, 64, FEATURES], nn.Tanh),
    "convolutional": convolutional,
    "residual": lambda: nn.Sequential(nn.Flatten(), nn.Linear(SIDE**2, FEATURES), Residual(), Residual()),
}


def head(*widths: int, activation: type[nn.Module] = nn.ReLU) -> nn.Sequential:
    parts = [part for pair in pairwise([FEATURES, *widths]) for part in (nn.Linear(*pair), activation())]
    return nn.Sequential(*parts[:-1])


class Task(LightningModule):
    """An encoder and a head. `checks` holds what the model's own outputs say of it, once it is trained."""

    def __init__(self, encoder: nn.Module, recipe: "Recipe") -> None:
        super().__init__()
        self.encoder, self.head, self.recipe = encoder, recipe.head(), recipe

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.encoder(images))

    def configure_optimizers(self) -> dict:
        optimizer = torch.optim.Adam(self.parameters(), self.recipe.rate, weight_decay=self.recipe.decay, fused=True)
        spike = range(self.recipe.steps // 2, self.recipe.steps // 2 + 20)
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: self.recipe.spike if step in spike else 1)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}

    def checks(self, train: list[Tensor], val: list[Tensor]) -> dict[str, float]:
        """Chen and He's spread of the outputs' directions: 0 if all are one, and near 1 if they point every way."""
        return {"spread": F.normalize(self(val[0])).var(0).sum().item()}


class Classifier(Task):
    def training_step(self, batch: list[Tensor]) -> Tensor:
        logits = self(batch[0])
        if logits.shape[1] == 1:
            return F.binary_cross_entropy_with_logits(logits[:, 0], batch[1].float())
        return F.cross_entropy(logits, batch[1], label_smoothing=self.recipe.weight)

    def skill(self, images: Tensor, labels: Tensor) -> float:
        """Accuracy, on a scale from the commonest class's share to 1."""
        logits, chance = self(images), labels.bincount().max() / len(labels)
        guesses = logits[:, 0] > 0 if logits.shape[1] == 1 else logits.argmax(1)
        return (((guesses == labels).float().mean() - chance) / (1 - chance)).item()

    def checks(self, train: list[Tensor], val: list[Tensor]) -> dict[str, float]:
        features, labels = self.head[:-1](self.encoder(train[0])), train[1]
        within = sum(features[labels == one].var(0).sum() * (labels == one).float().mean() for one in labels.unique())
        share = (within / features.var(0).sum()).nan_to_num().item()
        return {"train": self.skill(*train), "val": self.skill(*val), "within_classes": share}


class Regressor(Task):
    def training_step(self, batch: list[Tensor]) -> Tensor:
        return F.mse_loss(self(batch[0])[:, 0], batch[1])

    def checks(self, train: list[Tensor], val: list[Tensor]) -> dict[str, float]:
        parts = {"train": train, "val": val}
        return {name: 1 - (self.training_step(part) / part[1].var()).item() for name, part in parts.items()}


class Autoencoder(Task):
    """`weight` is that of an L1 penalty on the code."""

    def training_step(self, batch: list[Tensor]) -> Tensor:
        code = self.encoder(batch[0])
        return F.mse_loss(self.head(code), batch[0].flatten(1)) + self.recipe.weight * code.abs().mean()


class Variational(Task):
    """`weight` is β."""

    def __init__(self, encoder: nn.Module, recipe: "Recipe") -> None:
        super().__init__(encoder, recipe)
        self.mean, self.log_variance = nn.Linear(FEATURES, 16), nn.Linear(FEATURES, 16)
        self.widen = nn.Linear(16, FEATURES)

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.widen(self.mean(self.encoder(images))))

    def training_step(self, batch: list[Tensor]) -> Tensor:
        features = self.encoder(batch[0])
        mean, log_variance = self.mean(features), self.log_variance(features)
        drawn = self.head(self.widen(mean + torch.randn_like(mean) * (log_variance / 2).exp()))
        divergence = (mean**2 + log_variance.exp() - 1 - log_variance).sum(1).mean() / 2
        return (drawn - batch[0].flatten(1)).square().sum(1).mean() + self.recipe.weight * divergence


class OneClass(Task):
    """Deep SVDD with biases, which can put every input on the centre."""

    def training_step(self, batch: list[Tensor]) -> Tensor:
        return (self(batch[0]) - 0.5).square().mean()


def view(images: Tensor) -> Tensor:
    return images * (torch.rand_like(images) > 0.3) + 0.1 * torch.randn_like(images)


class SimSiam(Task):
    """`weight` is the share of the gradient that is stopped."""

    def __init__(self, encoder: nn.Module, recipe: "Recipe") -> None:
        super().__init__(encoder, recipe)
        width = self.head[3].out_features
        self.predictor = nn.Sequential(nn.Linear(width, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, width))

    def training_step(self, batch: list[Tensor]) -> Tensor:
        z = self(view(batch[0].repeat(2, 1, 1, 1)))
        other = z.roll(len(z) // 2, 0)
        return -F.cosine_similarity(self.predictor(z), other.lerp(other.detach(), self.recipe.weight)).mean()

    def validation_step(self, batch: list[Tensor]) -> Tensor:
        return self(batch[0])


class VICReg(Task):
    """`weight` is that of the variance and covariance terms."""

    def training_step(self, batch: list[Tensor]) -> Tensor:
        a, b = self(view(batch[0])), self(view(batch[0]))
        covariance = a.T.cov()
        apart = (1 - (covariance.diag() + 1e-4).sqrt()).relu().mean() + covariance.triu(1).square().sum() / 400
        return (a - b).square().mean() + self.recipe.weight * apart


class Contrastive(Task):
    """`weight` is that of the negatives."""

    def training_step(self, batch: list[Tensor]) -> Tensor:
        scores = F.normalize(self(view(batch[0]))) @ F.normalize(self(view(batch[0]))).T / 0.2
        return (self.recipe.weight * scores.logsumexp(1) - scores.diag()).mean()


class SelfDistillation(Task):
    """DINO with the student as its own teacher. `weight` is the share of the batch's mean that centring takes away."""

    def training_step(self, batch: list[Tensor]) -> Tensor:
        student, teacher = self(view(batch[0].repeat(2, 1, 1, 1))).chunk(2)
        teacher = (teacher - self.recipe.weight * teacher.mean(0)).detach()
        return -((teacher / 0.04).softmax(1) * (student / 0.1).log_softmax(1)).sum(1).mean()


class Triplets(Task):
    """Each sample's farthest classmate against its nearest stranger, which is known to collapse."""

    def training_step(self, batch: list[Tensor]) -> Tensor:
        z, same = self(batch[0]), batch[1][:, None] == batch[1]
        distances = torch.cdist(z, z)
        return ((distances * same).amax(1) - (distances + 1e6 * same).amin(1) + 0.2).relu().mean()


class BarlowTwins(Task):
    def training_step(self, batch: list[Tensor]) -> Tensor:
        a, b = (F.batch_norm(z, None, None, training=True) for z in self(view(batch[0].repeat(2, 1, 1, 1))).chunk(2))
        errors = (a.T @ b / len(a) - torch.eye(a.shape[1])).square()
        return errors.trace() + 0.02 * errors.sum()


class Probed(Contrastive):
    """A contrastive loss, and beside its projector a linear probe that learns the label from the detached features."""

    def __init__(self, encoder: nn.Module, recipe: "Recipe") -> None:
        super().__init__(encoder, recipe)
        self.probe = nn.Linear(FEATURES, len(recipe.target(torch.arange(10)).unique()))

    def training_step(self, batch: list[Tensor]) -> Tensor:
        return super().training_step(batch) + self.validation_step(batch)

    def validation_step(self, batch: list[Tensor]) -> Tensor:
        features = self.encoder(batch[0])
        self.head(features)
        return F.cross_entropy(self.probe(features.detach()), batch[1])


@dataclass(frozen=True)
class Recipe:
    """How to train one run.

    Attributes:
        fault: The kind of finding that is planted, or "" for none.
        target: From the digits to what is learnt.
        wrong: The share of labels that are drawn at random, in both splits.
        spike: Multiplies the learning rate for 20 steps in the middle of the run.
        labelled: Whether the callback may use labels.
        probe: The most rows that the callback measures of a split.
        val_rows: The validation rows that the callback is given. The checks always have 1,024.
    """

    fault: str
    task: type[Task]
    head: Callable[[], nn.Module]
    weight: float = 0.0
    rate: float = 3e-3
    decay: float = 0.0
    steps: int = 480
    rows: int = 8192
    target: Callable[[Tensor], Tensor] = torch.clone
    wrong: float = 0.0
    spike: float = 1.0
    labelled: bool = True
    probe: int = PROBE
    val_rows: int = 1024


def _projector(width: int = 32) -> nn.Sequential:
    return nn.Sequential(nn.Linear(FEATURES, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Linear(64, width))


def _normalised_projector() -> nn.Sequential:
    return _projector().append(nn.BatchNorm1d(32, affine=False))


def _third(digits: Tensor) -> Tensor:
    return digits / 3


def _four(digits: Tensor) -> Tensor:
    return digits % 4


def _parity(digits: Tensor) -> Tensor:
    return digits % 2


_DIGITS, _EMBEDDING, _IMAGE = partial(head, 64, 10), partial(head, 64, 32), partial(head, 64, SIDE**2)
_SMALL = {"rows": PROBE, "steps": 800, "rate": 5e-3}
RECIPES = {
    "SimSiam without stop-gradient": Recipe("collapse", SimSiam, _projector),
    "VICReg without its variance term": Recipe("collapse", VICReg, _EMBEDDING, labelled=False),
    "Contrastive loss without negatives": Recipe("collapse", Contrastive, _EMBEDDING),
    "One-class network with biases": Recipe("collapse", OneClass, _EMBEDDING, labelled=False),
    "VAE with too large a beta": Recipe("collapse", Variational, _IMAGE, weight=10),
    "Autoencoder with too much sparsity": Recipe("collapse", Autoencoder, _IMAGE, weight=3, labelled=False),
    "Spike in the learning rate": Recipe("collapse", Classifier, partial(head, 32, 32, 10), spike=300),
    "Too much weight decay": Recipe("collapse", Classifier, _DIGITS, decay=0.3),
    "Random labels": Recipe("memorisation", Classifier, partial(head, 128, 10), wrong=1, **_SMALL),
    "Half of the labels wrong": Recipe("memorisation", Classifier, partial(head, 128, 10), wrong=0.5, **_SMALL),
    "Two classes, noisy labels": Recipe(
        "memorisation", Classifier, partial(head, 128, 2), target=_parity, wrong=0.5, **_SMALL
    ),
    "Classifier": Recipe("", Classifier, _DIGITS),
    "Neural collapse": Recipe("", Classifier, partial(head, 64, 64, 10), weight=0.1, decay=5e-4, steps=1200, rows=4096),
    "Neural collapse, two classes": Recipe("", Classifier, partial(head, 64, 64, 2), decay=2e-3, target=_parity),
    "Two classes, no labels given": Recipe(
        "", Classifier, partial(head, 64, 1), decay=2e-3, target=_parity, labelled=False
    ),
    "Noisy labels, not memorised": Recipe("", Classifier, partial(head, 64, 2), decay=2e-3, target=_parity, wrong=0.5),
    "Bottleneck of two units": Recipe("", Classifier, partial(head, 2, 32, 10, activation=nn.Tanh)),
    "Sigmoids, of low rank at first": Recipe("", Classifier, partial(head, 32, 32, 10, activation=nn.Sigmoid)),
    "Regression on one number": Recipe("", Regressor, partial(head, 64, 1), decay=2e-3, target=_third),
    "SimSiam": Recipe("", SimSiam, _normalised_projector, weight=1),
    "VICReg": Recipe("", VICReg, _EMBEDDING, weight=2, labelled=False),
    "Contrastive loss": Recipe("", Contrastive, _EMBEDDING, weight=1),
    "VAE": Recipe("", Variational, _IMAGE, weight=0.2),
    "Autoencoder": Recipe("", Autoencoder, _IMAGE, labelled=False),
}
# The tuning set has none of these.
NEW_RECIPES = {
    "Wide SimSiam without stop-gradient": Recipe("collapse", SimSiam, partial(_projector, 256)),
    "Self-distillation without centring": Recipe("collapse", SelfDistillation, _EMBEDDING),
    "Hardest triplets, noisy labels": Recipe("collapse", Triplets, _EMBEDDING, wrong=0.5),
    "A third of the labels wrong": Recipe("memorisation", Classifier, partial(head, 128, 10), wrong=0.3, **_SMALL),
    "Regression on noise": Recipe("memorisation", Regressor, partial(head, 128, 1), target=_third, wrong=1, **_SMALL),
    "Neural collapse, four classes": Recipe(
        "", Classifier, partial(head, 64, 64, 4), weight=0.1, decay=5e-4, steps=1200, rows=4096, target=_four
    ),
    "One rare class": Recipe("", Classifier, partial(head, 64, 1), target=lambda digits: (digits == 0).long()),
    "Barlow Twins": Recipe("", BarlowTwins, _EMBEDDING, labelled=False),
}
_FEW = {"probe": 2048, "val_rows": 80}
# In these, the plainest signs are missing or misleading. The tuning set has none of them either.
HARD_RECIPES = {
    "VAE with too large a beta, no labels": Recipe("collapse", Variational, _IMAGE, weight=5, labelled=False),
    "No negatives, beside a probe": Recipe("collapse", Probed, _EMBEDDING),
    "No negatives, beside a binary probe": Recipe("collapse", Probed, _EMBEDDING, target=_parity),
    "Half of the labels wrong, few validation rows": Recipe(
        "memorisation", Classifier, partial(head, 128, 10), wrong=0.5, **_SMALL, **_FEW
    ),
    "Regression on noise, few validation rows": Recipe(
        "memorisation", Regressor, partial(head, 128, 1), target=_third, wrong=1, **_SMALL, val_rows=150
    ),
    "VAE, no labels": Recipe("", Variational, _IMAGE, weight=0.3, labelled=False),
    "Contrastive loss, beside a binary probe": Recipe("", Probed, _EMBEDDING, weight=1, target=_parity),
    "Classifier, few validation rows": Recipe("", Classifier, _DIGITS, **_FEW),
    "Regression, few validation rows": Recipe("", Regressor, partial(head, 64, 1), target=_third, **_FEW),
}


@cache
def _digits() -> tuple[Tensor, Tensor]:
    images, digits = datasets.mnist()
    return F.adaptive_avg_pool2d(images[:, None], SIDE), digits


class _Rows(TensorDataset):
    """Gives a whole batch at once, which takes a tenth of the time."""

    def __getitems__(self, rows: list[int]) -> list[Tensor]:
        return list(self[rows])


def run(recipe: Recipe, encoder: str, seed: int) -> tuple[History, dict[str, float]]:
    """Fit with the callback. Returns its History, and the trained model's checks."""
    torch.manual_seed(seed)
    rows = torch.randperm(60_000)[: recipe.rows + 1024]
    images, labels = _digits()[0][rows], recipe.target(_digits()[1][rows])
    labels = labels.where(torch.rand(len(rows)) >= recipe.wrong, labels[torch.randperm(len(rows))])
    train, val = [images[1024:], labels[1024:]], [images[:1024], labels[:1024]]
    model = recipe.task(ENCODERS[encoder](), recipe)
    data = {"val": tuple(part[: recipe.val_rows] for part in val)}
    callback = InformationPlaneCallback(
        data={"train": tuple(train), **data} if isinstance(model, Classifier | Regressor) else data,
        num_samples=recipe.probe,
        labels=None if recipe.labelled else False,
    )
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    # Every run is five epochs of the Trainer, so that the default schedule measures about twelve times.
    sampler = RandomSampler(range(recipe.rows), num_samples=recipe.steps * BATCH_SIZE // 5)
    loader = partial(DataLoader, batch_size=BATCH_SIZE, collate_fn=list)
    with TemporaryDirectory() as folder:
        trainer = Trainer(accelerator="cpu", max_epochs=5, callbacks=[callback], default_root_dir=folder, **quiet)
        trainer.fit(model, loader(_Rows(*train), sampler=sampler), loader(_Rows(*val)))
    with torch.no_grad():
        return callback.history, model.eval().checks(train, val)

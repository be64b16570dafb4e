"""Search with a LightningModule and Lightning's Trainer, through an objective function. It downloads nothing."""

import lightning
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import lanista
from lanista.strategies import Halving

EPOCHS = 3
images, labels = map(torch.tensor, load_digits(return_X_y=True))
train, valid = (TensorDataset(images[rows].float() / 16, labels[rows]) for rows in (slice(1400), slice(1400, None)))


class Classifier(lightning.LightningModule):
    def __init__(self, width, rate):
        super().__init__()
        self.layers, self.rate = nn.Sequential(nn.Linear(64, width), nn.ReLU(), nn.Linear(width, 10)), rate

    def forward(self, images):
        return self.layers(images)

    def training_step(self, batch, index):
        return nn.functional.cross_entropy(self(batch[0]), batch[1])

    def validation_step(self, batch, index):
        self.log("accuracy", (self(batch[0]).argmax(1) == batch[1]).float().mean())

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=self.rate)


class Report(lightning.Callback):
    """Gives each epoch's score to the stopper, which may end the trial here."""

    def __init__(self, trial):
        self.trial = trial

    def on_validation_end(self, trainer, module):
        if not trainer.sanity_checking:
            self.trial.report(accuracy=trainer.callback_metrics["accuracy"])


def space(choose):
    return Classifier(choose("width", [32, 64, 128]), choose.float("rate", 1e-3, 3e-2, log=True))


def objective(model, trial):
    # Lanista keeps the weights and shows the progress.
    quiet = {
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    trainer = lightning.Trainer(max_epochs=EPOCHS, devices=1, callbacks=[Report(trial)], **quiet)
    trainer.fit(model, DataLoader(train, batch_size=100, shuffle=True), DataLoader(valid, batch_size=400))
    return trainer.callback_metrics["accuracy"]


if __name__ == "__main__":
    study = lanista.search(space, objective, maximize="accuracy", trials=8, stopper=Halving(), workers=1)
    model = study.best.model()  # a trained Classifier
    print(study.best.choices, study.best.metrics)

"""Search with the Trainer of Hugging Face's Transformers, through an objective function. It downloads nothing."""

import tempfile

import torch
from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainerCallback, TrainingArguments

import lanista
from lanista.strategies import Halving

EPOCHS = 3
# A stand-in for tokenised text: are most of the tokens from the upper half of the vocabulary?
tokens = torch.randint(1, 9, (500, 7), generator=torch.Generator().manual_seed(0))
examples = [{"input_ids": row, "labels": int((row > 4).sum() > 3)} for row in tokens]
train, valid = examples[:384], examples[384:]


class Report(TrainerCallback):
    """Gives each epoch's scores to the stopper, which may end the trial here."""

    def __init__(self, trial):
        self.trial, self.latest = trial, None

    def on_evaluate(self, args, state, control, metrics, **others):
        self.latest = {"accuracy": metrics["eval_accuracy"], "loss": metrics["eval_loss"]}
        self.trial.report(self.latest)


def space(choose):
    # Every choice is made here, also those that only the objective reads.
    choose.float("rate", 1e-3, 1e-2, log=True)
    width = choose("width", [16, 32])
    sizes = {"hidden_size": width, "intermediate_size": 2 * width, "num_hidden_layers": choose("depth", [1, 2])}
    return BertForSequenceClassification(BertConfig(vocab_size=9, num_attention_heads=2, **sizes))


def accuracy(evaluation):
    return {"accuracy": (evaluation.predictions.argmax(1) == evaluation.label_ids).mean()}


def objective(model, trial):
    report = Report(trial)
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder,
            learning_rate=trial.choices["rate"],
            num_train_epochs=EPOCHS,
            per_device_train_batch_size=32,
            per_device_eval_batch_size=128,
            eval_strategy="epoch",
            save_strategy="no",  # Lanista keeps the weights
            report_to="none",
            disable_tqdm=True,
            seed=trial.seed,
        )
        Trainer(
            model, arguments, train_dataset=train, eval_dataset=valid, compute_metrics=accuracy, callbacks=[report]
        ).train()
    return report.latest


if __name__ == "__main__":
    study = lanista.search(space, objective, maximize="accuracy", trials=6, stopper=Halving(), workers=1)
    model = study.best.model()  # a trained BertForSequenceClassification
    print(study.best.choices, study.best.metrics)

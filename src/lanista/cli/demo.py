"""The searches that `lanista demo` runs."""

from pathlib import Path

import torch
from torch import nn

from lanista import zoo
from lanista.cli.printing import listed, print_json
from lanista.cli.show import print_study, study_as_dict
from lanista.space.choose import Choose
from lanista.study.search import search
from lanista.study.single import evaluate
from lanista.training.task import Parameters, Task
from lanista.zoo.demos import DEMOS, datasets

EPOCHS = 30


def network(choose: Choose) -> nn.Module:
    layers: list[nn.Module] = []
    size = 64
    for index in range(choose("depth", [1, 2, 3])):
        width = choose(f"width{index}", [64, 128, 256])
        layers += [nn.Linear(size, width), choose.layer("activation", {"relu": nn.ReLU, "gelu": nn.GELU})]
        layers.append(nn.Dropout(choose("dropout", [0.0, 0.1, 0.3])))
        size = width
    return nn.Sequential(*layers, nn.Linear(size, 10))


def optimizer(parameters: Parameters, choose: Choose) -> torch.optim.Optimizer:
    return torch.optim.AdamW(parameters, lr=choose.float("lr", 1e-3, 3e-2, log=True))


def run_demo(path: Path | None, trials: int, as_json: bool) -> None:
    train, valid, test = datasets.digits()
    task = Task(
        train=train,
        valid=valid,
        loss=nn.CrossEntropyLoss(label_smoothing=0.1),
        optimizer=optimizer,
        scheduler=lambda optimizer, choose: torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, EPOCHS),
        scheduler_interval="epoch",
        metrics=["accuracy"],
        epochs=EPOCHS,
    )
    study = search(network, task, maximize="accuracy", trials=trials, path=path)
    held_out = evaluate(study.best.model(), task, test)
    if as_json:
        print_json(study_as_dict(study) | {"test": held_out})
        return
    print_study(study, top=5)
    print(f"Its accuracy on {len(test[1])} digits that the search never saw is {held_out['accuracy']:.1%}.")
    print("To use it:\n  import lanista\n  from lanista.cli.demo import network")
    print(f"  model = lanista.load({str(study.path)!r}, network).best.model()")


def list_recipes(as_json: bool) -> None:
    tasks = {name: demo.exercise.__doc__ for name, demo in DEMOS.items()}
    if as_json:
        print_json(tasks)
    else:
        print(*(f"{name:23}{task}" for name, task in tasks.items()), sep="\n")


def run_recipe(name: str, path: Path | None, trials: int | None, as_json: bool) -> None:
    recipe = zoo.get(name)
    study, held_out = DEMOS[name].run(recipe, path=path, **{"trials": trials} if trials else {})
    if as_json:
        print_json(study_as_dict(study) | {"test": held_out})
        return
    print(f"{name}: {DEMOS[name].exercise.__doc__}")
    print_study(study, top=3)
    print(f"On data that the search never saw, the final model has {listed(held_out)}.")

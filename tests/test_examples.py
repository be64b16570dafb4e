"""The examples run, stop trials early, and keep weights that give the reported score."""

import json
from pathlib import Path

import toys

SCRIPT = """
import json, os, runpy, sys, torch
os.environ["HF_HUB_OFFLINE"] = "1"
torch.set_num_threads(1)
found = {}
for name in ("lightning", "hugging_face"):
    scope = runpy.run_path(f"{sys.argv[1]}/with_{name}.py", run_name="__main__")
    study, model, valid = scope["study"], scope["model"], scope["valid"]
    inputs, labels = valid.tensors if name == "lightning" else torch.utils.data.default_collate(valid).values()
    outputs = model(inputs)
    accuracy = (getattr(outputs, "logits", outputs).argmax(1) == labels).float().mean().item()
    found[name] = [trial.state for trial in study.trials], len(study.best.history), study.best.metrics, accuracy
print(json.dumps(found))
"""


def test_lightning_and_hugging_face(python):
    output = toys.output_of(python(SCRIPT, Path(__file__).parent.parent / "examples"))
    for states, epochs, metrics, accuracy in json.loads(output.splitlines()[-1]).values():
        assert set(states) == {"complete", "stopped"} and epochs == 3
        assert abs(metrics["accuracy"] - accuracy) < 1e-6 and accuracy > 0.8

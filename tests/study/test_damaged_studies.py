"""Whatever has happened to a study's files, using it gives a result or one of Lanista's errors."""

import contextlib
import json
import shutil
import sqlite3
import warnings
from pathlib import Path

import damage
import pytest
import safetensors.torch
import toys
from hypothesis import strategies as st

import lanista
from lanista.cli.printing import print_json
from lanista.cli.show import print_study, study_as_dict
from lanista.strategies import Evolution, Halving
from lanista.study.trainee import Trainee
from lanista.training import tensor_files


def space(choose):
    choose("unused", [(1, 2), "b"]), choose.int("count", 1, 2), choose.float("share", 0, 1)
    return toys.network(choose)


def search(path, trials):
    task = toys.task(epochs=3, train=toys.blobs(16))
    return toys.search(space, task, strategy=Evolution(3), stopper=Halving(), trials=trials, path=path)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """With trials that are complete, stopped, duplicates, and one that is paused at a checkpoint."""

    def pause(self, real=Trainee.stays):
        if self._ticket.number < 7:
            return real(self)
        self._report(self._news("paused", self._checkpoint()))
        raise KeyboardInterrupt

    folder = tmp_path_factory.mktemp("original")
    search(folder, 1)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Trainee, "stays", pause)
        search(folder, 20)
    assert {trial.state for trial in lanista.load(folder).trials} == {"complete", "stopped", "paused"}
    return folder


def fresh_copy(original):
    shutil.rmtree("run", ignore_errors=True)
    return shutil.copytree(original, Path("run"))


def use_in_every_way(original):
    with warnings.catch_warnings(action="ignore"):
        with contextlib.suppress(lanista.LanistaError):
            study = lanista.load("run", space)
            print_study(study, 10)
            print_json(study_as_dict(study))
            for trial in study.ranked[:2]:
                trial.model()
        with contextlib.suppress(lanista.LanistaError):
            search("run", len(lanista.load(original).trials) + 1)


@damage.examples
def test_an_edited_row(original, data):
    with contextlib.closing(sqlite3.connect(fresh_copy(original) / "study.sqlite")) as database, database:
        table = data.draw(st.sampled_from(["trials", "trials", "facts", "decisions"]))
        row, text = data.draw(st.sampled_from(database.execute(f"SELECT rowid, json FROM {table}").fetchall()))
        text = json.dumps(damage.edited(data, json.loads(text)))
        database.execute(f"UPDATE {table} SET json = ? WHERE rowid = ?", (text, row))
    use_in_every_way(original)


@damage.examples
def test_corrupted_bytes(original, data):
    files = sorted(fresh_copy(original).glob("*.safetensors"))
    file = data.draw(st.just(Path("run/study.sqlite")) | st.sampled_from(files))
    file.write_bytes(damage.corrupted(data, file.read_bytes(), keeps_length=True))
    use_in_every_way(original)


@damage.examples
def test_an_edited_header_of_weights(original, data):
    best = lanista.load(original).best.number
    files = [*fresh_copy(original).glob("checkpoint-*"), Path(f"run/weights-{best}.safetensors")]
    file = data.draw(st.sampled_from(files))
    with file.open("rb") as opened:
        header = tensor_files._header(opened)
    header["tree"] = json.dumps(damage.edited(data, json.loads(header["tree"])))
    file.write_bytes(safetensors.torch.save(safetensors.torch.load(file.read_bytes()), header))
    use_in_every_way(original)


def test_a_view_that_never_ends_is_not_run(original):
    endless = "WITH RECURSIVE n(number) AS (SELECT 0 UNION ALL SELECT number FROM n) SELECT number, '' json FROM n"
    with contextlib.closing(sqlite3.connect(fresh_copy(original) / "study.sqlite")) as database:
        database.executescript(f"DROP TABLE trials; CREATE VIEW Trials AS {endless}")
    with pytest.raises(lanista.LanistaError, match="another program wrote it"):
        lanista.load("run")

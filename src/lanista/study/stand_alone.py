"""Training some candidates of a one-shot search alone: the best, to use, and a sample, to test the ranking."""

import math
import random
from collections.abc import Callable

from lanista.exploration.basic import Manual
from lanista.study.deadline import TIMED_OUT
from lanista.study.problem import Problem
from lanista.study.store import stand_alone_folder
from lanista.study.study import Study
from lanista.study.trial import Trial


def train_alone(study: Study, problem: Problem, search: Callable[..., Study], seconds: float) -> None:
    """`search` is the same search with fresh weights, but for its strategy, path and timeout."""
    assert problem.sharing is not None
    complete = [trial for trial in study.trials if trial.state == "complete"]
    # By a key for each trial, so that a longer search keeps most of its sample.
    complete.sort(key=lambda trial: random.Random(f"{study.seed} {trial.number}").random())
    sample = complete[: problem.sharing.trust]
    wanted = list(dict.fromkeys([*study.ranked[: problem.sharing.retrain], *sample]))
    if not wanted:
        return
    advice = f"Run the search again with trials={len(study.trials)} to finish it."
    if seconds <= 0:
        study.notes.append(f"The timeout left no time for retrain or trust. {advice}")
        return
    strategy, path = Manual([trial.choices for trial in wanted]), stand_alone_folder(study.path)
    try:
        alone = search(strategy=strategy, path=path, timeout=None if seconds == math.inf else seconds)
    except Exception as error:
        error.add_note(f"While training candidates alone. The supernet and its trials are saved in {study.path}.")
        raise
    ended = {repr(trial.choices): trial for trial in alone.trials if trial.has_ended}
    if alone.stop_reason == TIMED_OUT and any(repr(one.choices) not in ended for one in wanted):
        study.notes.append(f"The timeout cut retrain or trust short. {advice}")
    if failed := [trial for trial in ended.values() if trial.state == "failed"]:
        study.notes.append(f"Trained alone, {len(failed)} failed, such as {failed[0].choices}. See {path}.")
    # A size or a latency is the same whatever the weights.
    name = next((one for one in study.goal.names if one not in problem.criteria.measured), "loss")
    if sample:
        _report_trust(study, name, [(one, ended[repr(one.choices)]) for one in sample if repr(one.choices) in ended])
    if alone.ranked:
        study.notes.append(f"Trained alone, the best has {name} {alone.best.metrics[name]:.4g}. See {path}.")


def _report_trust(study: Study, name: str, pairs: list[tuple[Trial, Trial]]) -> None:
    scores = [(shared.metrics[name], alone.metrics[name]) for shared, alone in pairs if alone.state == "complete"]
    study.one_shot.pop("trust", None)
    if len(scores) < 3:
        study.notes.append(f"Trust is unknown: it needs 3 candidates with both scores, and there are {len(scores)}.")
    elif any(len(set(side)) == 1 for side in zip(*scores, strict=True)):
        study.notes.append(f"Trust is unknown: with shared weights or alone, all {len(scores)} had the same {name}.")
    else:
        from scipy.stats import kendalltau

        tau, chance = map(float, kendalltau(*zip(*scores, strict=True)))
        study.one_shot["trust"] = {"tau": tau, "p_value": chance, "candidates": len(scores)}
        study.notes.append(
            f"Trust: Kendall's tau between shared-weight and stand-alone {name} is {tau:.2f} on {len(scores)} "
            f"candidates (p = {chance:.2g}). At 1 they rank alike, and at 0 no better than chance."
        )

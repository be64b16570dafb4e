"""A callback that logs trials for TensorBoard."""

from pathlib import Path

from lanista.errors import from_extra, printable
from lanista.study.folder import PathLike, absolute
from lanista.study.study import Study
from lanista.study.trial import Trial

_OURS = ".lanista"


class TensorBoard:
    """Gives each trial a run as it ends, with its curves, and its choices and metrics as hyperparameters.

    The runs are in `folder`, under the study's name, or else in the study's own `tensorboard` folder.
    """

    def __init__(self, folder: PathLike | None = None) -> None:
        from_extra("tensorboard", "tensorboard", "Logging for TensorBoard")
        self._folder = None if folder is None else absolute(folder)
        self._study: Study | None = None

    def __call__(self, study: Study, trial: Trial) -> None:
        from torch.utils.tensorboard import SummaryWriter
        from torch.utils.tensorboard.summary import hparams

        home = self._folder / study.path.name if self._folder else study.path / "tensorboard"
        run = home / f"trial-{trial.number}"
        if study is not self._study:  # it may have overwritten a longer one
            self._study, ended = study, {f"trial-{one.number}" for one in study.trials if one.has_ended}
            for other in home.glob("trial-*"):
                if other.name not in ended:
                    _clear(other)
        _clear(run)  # a stopped trial may be trained to its end after all
        with SummaryWriter(str(run), filename_suffix=_OURS) as writer:
            choices = {
                printable(name): value if type(value) in (bool, int, float) else printable(str(value))
                for name, value in trial.choices.items()
            }
            final = {f"final/{printable(name)}": value for name, value in trial.metrics.items()}
            for step, epoch in enumerate(trial.history, 1):
                for name in epoch.keys() - {"epoch"}:
                    writer.add_scalar(printable(name), epoch[name], step)
            for name, value in final.items():
                writer.add_scalar(name, value, len(trial.history))
            # add_hparams would write a file that is not marked as ours. The first summary lists this trial's choices
            # as those of all trials; without it, TensorBoard gathers them from every run.
            for summary in hparams(choices, final)[1:]:
                writer.file_writer.add_summary(summary)


def _clear(run: Path) -> None:
    for file in run.glob(f"events.out.tfevents.*{_OURS}"):
        file.unlink()

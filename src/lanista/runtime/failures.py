"""An exception with its traceback, in a form that can cross between processes."""

import pickle
import traceback
from dataclasses import dataclass
from typing import Any

import torch

from lanista.errors import LanistaError, UsageError


@dataclass
class Failure:
    text: str
    error: BaseException

    @staticmethod
    def of(error: BaseException) -> "Failure":
        text = "".join(traceback.format_exception(error))
        traceback.clear_frames(error.__traceback__)  # they hold the model and its activations
        return Failure(text, error)

    @property
    def is_fatal(self) -> bool:
        return isinstance(self.error, UsageError)

    @property
    def is_lack_of_memory(self) -> bool:
        # PyTorch has a class for it only on GPUs.
        is_refusal = isinstance(self.error, RuntimeError) and "DefaultCPUAllocator" in str(self.error)
        return is_refusal or isinstance(self.error, MemoryError | torch.OutOfMemoryError)

    def __reduce__(self) -> tuple[Any, ...]:
        """From a worker, an error travels as itself only if its class is sure to exist on arrival."""
        portable = type(self.error).__module__.partition(".")[0] in ("builtins", "torch", "lanista")
        try:
            error = pickle.loads(pickle.dumps(self.error)) if portable else LanistaError(repr(self.error))
        except Exception:
            error = LanistaError(repr(self.error))
        error.add_note(f"In a worker process:\n{self.text}")
        return Failure, (self.text, error)

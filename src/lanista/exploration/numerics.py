"""NumPy for strategies, whose proposals must follow from the seed alone."""

import functools
import random
from typing import Any

import numpy as np
from threadpoolctl import ThreadpoolController


def generator_for(key: str) -> np.random.Generator:
    return np.random.default_rng(random.Random(key).getrandbits(64))


@functools.cache
def _blas() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


def one_thread() -> Any:
    """The matrices are small, the other cores are training, and sums must not depend on a count of threads."""
    return _blas().limit(limits=1)

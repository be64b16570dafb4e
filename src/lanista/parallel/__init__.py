"""Ways to train one model on several workers, for `lanista.train(model, task, parallel=...)`."""

from lanista.parallel.auto import Auto
from lanista.parallel.averaging.settings import ModelAveraging
from lanista.parallel.data_parallel import DataParallel
from lanista.parallel.kvstore import KVStore
from lanista.parallel.parameter_server import ParameterServer
from lanista.parallel.planned.modes import Pipeline
from lanista.runtime.engine import Engine

__all__ = ["Auto", "DataParallel", "Engine", "KVStore", "ModelAveraging", "ParameterServer", "Pipeline"]

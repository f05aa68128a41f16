"""Data-parallel training, with one process for each device: `mpiexec -n N python train.py`."""

from nnlayers.communicators.communicator import Communicator, world

# nnabla's names for it, one of them misspelt there.
MultiProcessCommunicator = MultiProcessDataParallelCommunicator = Communicator
MultiProcessDataParalellCommunicator = DataParallelCommunicator = Comm = Dist = Communicator

__all__ = [
    "Comm",
    "Communicator",
    "DataParallelCommunicator",
    "Dist",
    "MultiProcessCommunicator",
    "MultiProcessDataParalellCommunicator",
    "MultiProcessDataParallelCommunicator",
    "world",
]

"""One training loop for every model: devices, the compiled step, checkpoints and progress."""

from mmidax.engine.checkpoints import Checkpoints
from mmidax.engine.devices import Devices
from mmidax.engine.progress import Progress
from mmidax.engine.runtime import enable_compilation_cache, start_distributed
from mmidax.engine.step import LossFn, Source, Task, TrainState, init_state, make_step
from mmidax.engine.trainer import Trainer

__all__ = [
    "Checkpoints",
    "Devices",
    "LossFn",
    "Progress",
    "Source",
    "Task",
    "TrainState",
    "Trainer",
    "enable_compilation_cache",
    "init_state",
    "make_step",
    "start_distributed",
]

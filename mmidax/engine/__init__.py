"""One training loop for every model: devices, the compiled step, checkpoints and progress."""

from mmidax.engine.checkpoints import Checkpoints
from mmidax.engine.devices import Devices, enable_compilation_cache, start_distributed
from mmidax.engine.progress import Progress, timed, timing_stages
from mmidax.engine.step import LossFn, Run, Source, Task, init_state, make_step
from mmidax.engine.trainer import Trainer

__all__ = [
    "Checkpoints",
    "Devices",
    "LossFn",
    "Progress",
    "Run",
    "Source",
    "Task",
    "Trainer",
    "enable_compilation_cache",
    "init_state",
    "make_step",
    "start_distributed",
    "timed",
    "timing_stages",
]

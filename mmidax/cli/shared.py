"""What several commands do before and after their work."""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from mmidax.cli.flags import Fitting, Hardware, Reading
from mmidax.errors import InputError

Inputs = Annotated[list[Path], Parameter(name="INPUT")]
FITTING, READING, HARDWARE = Fitting(), Reading(), Hardware()


def start_jax(hardware: Hardware = HARDWARE) -> bool:
    """Prepare this process, and say whether it is the one that speaks."""
    place = hardware.coordinator, hardware.processes, hardware.process_index
    if not hardware.distributed and place != (None, None, None):
        raise InputError("--coordinator, --processes and --process-index need --distributed.")
    from mmidax.engine import Devices, enable_compilation_cache, start_distributed

    enable_compilation_cache()
    if hardware.distributed:
        start_distributed(*place)
    return Devices.use().is_leader


def new_h5ad(out: Path, overwrite: bool, inputs: list[Path]) -> Path:
    from mmidax.run.folder import refuse_to_replace

    out = out.expanduser()
    if out.is_dir() or out.suffix.lower() != ".h5ad":
        raise InputError(f"Give --out the name of a file that ends in .h5ad, not {out}.")
    refuse_to_replace([path.expanduser() for path in inputs], [out])
    if out.exists() and not overwrite:
        raise InputError(f"{out} exists. Use --overwrite to replace it, or another --out.")
    return out


def show_run(found: str, out: Path) -> None:
    from mmidax.run.folder import REPORT

    out = out.expanduser().resolve()
    print(f"{found}\nResults: {out}")
    if (out / REPORT).exists():
        print(f"Report:  {out / REPORT}")


def counted_types(n: int) -> str:
    return "1 type" if n == 1 else f"{n} types"

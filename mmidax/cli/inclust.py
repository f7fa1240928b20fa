"""The commands that only inClust has. Their docstrings are the help."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

import mmidax as mx
from mmidax.cli.flags import Fitting, Hardware, Information, Reading
from mmidax.cli.shared import (
    FITTING,
    HARDWARE,
    READING,
    Inputs,
    counted_types,
    new_h5ad,
    show_run,
    start_jax,
)
from mmidax.errors import InputError

_INFORMATION = Information()


def inclust(
    inputs: Inputs,
    /,
    *,
    out: Path,
    resume: bool = False,
    overwrite: bool = False,
    information: Information = _INFORMATION,
    fitting: Fitting = FITTING,
    reading: Reading = READING,
    hardware: Hardware = HARDWARE,
) -> None:
    """Transfer labels, find new types or spatial domains, or learn a condition's effect.

    Args:
        inputs: The cells, in any format that fit reads. Several files get the column "file".
        out: The run folder.
        resume: Go on with the run in the folder, if there is one.
        overwrite: Replace the run in the folder.
    """
    leads = start_jax(hardware)
    options = asdict(information) | asdict(fitting) | asdict(reading)
    summary = mx.inclust.fit(
        inputs, out=out, resume=resume, overwrite=overwrite, devices=hardware.devices, **options
    ).summary
    found = f"Gave {summary['n_cells']:,} cells {counted_types(summary['n_types'])}"
    if summary["mode"] == "guided":
        found += f", {summary['n_new_types']} of them new"
    if leads:
        show_run(f"{found}.", out)


def generate(
    run: Path,
    inputs: Inputs,
    /,
    *,
    out: Path,
    changes: Annotated[tuple[str, ...], Parameter(name="--set")],
    overwrite: bool = False,
    adapt: bool = False,
    reading: Reading = READING,
) -> None:
    """Predict how cells would look under other covariates, with a model from inclust.

    Args:
        run: A run folder or a saved model.
        inputs: The cells, in any format that fit reads.
        out: The h5ad file to write, of log-normalised values.
        changes: A covariate's new value, such as condition=stimulated. Repeat it for more.
        overwrite: Replace that file if it exists.
        adapt: First learn the batches that the model has not seen. The saved model is unchanged.
    """
    out = new_h5ad(out, overwrite, [*inputs, *filter(None, [reading.obs])])
    pairs = [change.partition("=") for change in changes]
    covariates = {key: value for key, equals, value in pairs if equals}
    if len(covariates) < len(changes):
        raise InputError("Give --set each covariate once, as in --set condition=stimulated.")
    from scipy import sparse

    from mmidax.data.write import write_h5ad
    from mmidax.saved import model_kind

    if model_kind(run) != "inclust":
        raise InputError(f"The model in {run} cannot generate. Fit one with mmidax inclust.")
    start_jax()
    model, options = mx.load(run), asdict(reading)
    if adapt:
        model = model.adapt(inputs, **options)
    frame, blocks = model.generate_in_blocks(inputs, covariates, **options)
    write_h5ad(frame, out, blocks=map(sparse.csr_array, blocks))
    print(f"Generated {frame.n_obs:,} cells and {frame.n_vars:,} features.\nResults: {out}")

"""The commands, each a thin layer over the Python interface. Their docstrings are the help."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

import mmidax as mx
from mmidax.cli import flags
from mmidax.errors import InputError, local_path

Paths = Annotated[list[Path], Parameter(name="INPUT")]
MovedPaths = Annotated[tuple[Path, ...], Parameter(name="--input")]
MODELLING, INFORMATION, FITTING = flags.Modelling(), flags.Information(), flags.Fitting()
READING, HARDWARE, PLANTING = flags.Reading(), flags.Hardware(), flags.Planting()
CONDITIONS, SECTIONS = flags.Conditions(), flags.Sections()
_NEED_EXPRESSION = "condition_key", "marker_lists", "root", "gene_sets", "gene", "reference_key"


def demo(*, out: Path = Path("mmidax-demo"), overwrite: bool = False) -> None:
    """Fit the 700 blood cells that come with scanpy, and write a report.

    Args:
        out: The folder for the results. By default, mmidax-demo.
        overwrite: Replace the run in the folder. Otherwise an earlier demo is only shown.
    """
    import scanpy

    start_jax()
    cells = scanpy.datasets.pbmc68k_reduced()
    model = mx.fit(cells, layer="raw", out=out, resume=not overwrite, overwrite=overwrite)
    show_run(_describe(model.summary), out)


def fit(
    inputs: Paths,
    /,
    *,
    out: Path,
    resume: bool = False,
    overwrite: bool = False,
    modelling: flags.Modelling = MODELLING,
    fitting: flags.Fitting = FITTING,
    reading: flags.Reading = READING,
    hardware: flags.Hardware = HARDWARE,
) -> None:
    """Find types and states, and write a model, tables and a report.

    Args:
        inputs: One or more files (h5ad, h5mu, zarr, loom, 10x h5, CSV, TSV) or pipeline folders.
        out: The folder for the results, which the other commands take as RUN.
        resume: Continue the run in that folder, if there is one.
        overwrite: Replace the run in the folder.
    """
    leads = start_jax(hardware)
    options = asdict(modelling) | asdict(fitting) | asdict(reading)
    model = mx.fit(
        inputs, out=out, resume=resume, overwrite=overwrite, devices=hardware.devices, **options
    )
    if leads:
        show_run(_describe(model.summary), out)


def inclust(
    inputs: Paths,
    /,
    *,
    out: Path,
    resume: bool = False,
    overwrite: bool = False,
    information: flags.Information = INFORMATION,
    fitting: flags.Fitting = FITTING,
    reading: flags.Reading = READING,
    hardware: flags.Hardware = HARDWARE,
) -> None:
    """Fit inClust, to transfer labels, find spatial domains or learn a condition's effect.

    Args:
        inputs: The cells, in any format that fit reads. Several files get the column "file".
        out: The folder for the results, which the other commands take as RUN.
        resume: Continue the run in that folder, if there is one.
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


def predict(
    run: Path,
    inputs: Paths,
    /,
    *,
    out: Path,
    overwrite: bool = False,
    n_types: int | None = None,
    modality: str | None = None,
    adapt: bool = False,
    batch_key: str | None = None,
    reading: flags.Reading = READING,
) -> None:
    """Give cells the types and states of a fitted model.

    Args:
        run: A run folder or a saved model.
        inputs: The cells, in any format that fit reads.
        out: The h5ad file to write. Or a folder, which also gets a report of the mapping.
        overwrite: Replace those files if they exist.
        n_types: Join or divide the model's types, along its tree, to give this many.
        modality: Use this modality alone, or say which one a single matrix is.
        adapt: First learn the effect of batches that are new. The saved model is unchanged.
        batch_key: The column of batches to adapt to, if it is not the one that the fit used.
    """
    out, read = local_path(out), [*inputs, reading.obs]
    if is_folder := out.is_dir() or not out.suffix:
        _claim_folder(out, overwrite, read)
    else:
        _claim_h5ad(out, overwrite, read, run)
    from mmidax.data.write import write_h5ad
    from mmidax.run.settings import without_none

    model = _load(run)
    of_mmidas = without_none(n_types=n_types, modality=modality, batch_key=batch_key)
    if model.KIND == "inclust" and of_mmidas:
        flag = next(iter(of_mmidas)).replace("_", "-")
        raise InputError(f"--{flag} is for a model from mmidax fit. Leave it out for inClust.")
    cells = model.read(inputs, **asdict(reading))
    if adapt or batch_key is not None:
        model = model.adapt(cells, **without_none(batch_key=batch_key, modality=modality))
    result = model.predict(cells, **without_none(n_types=n_types, modality=modality))
    if is_folder:
        from mmidax.report.mapping import write_mapping

        write_mapping(out, result, model.KEY)
    else:
        write_h5ad(result, out)
    types = result.obs[f"{model.KEY}_type"]
    show_run(f"Gave {types.count():,} cells {counted_types(types.nunique())}.", out)


def extend(
    run: Path,
    inputs: Paths,
    /,
    *,
    out: Path,
    overwrite: bool = False,
    batch_key: str | None = None,
    reading: flags.Reading = READING,
) -> None:
    """Find types in new cells that a model lacks, and add them to a copy of the model.

    Args:
        run: A run folder or a saved model, which stays as it is.
        inputs: The new cells, in any format that fit reads.
        out: A folder for the new model, the new cells' types and a report of them.
        overwrite: Replace those files if they exist.
        batch_key: The column of the new cells' batches, if it is not the one that the fit used.
    """
    from mmidax.report.mapping import write_mapping

    out = local_path(out)
    _claim_folder(out, overwrite, [*inputs, reading.obs])
    _claim([out], True, [run])
    _claim([out / "model"], overwrite, [run])
    if (model := _load(run)).KIND == "inclust":
        raise InputError(f"The model in {run} is inClust's. Only one from mmidax fit is extended.")
    cells = model.read(inputs, **asdict(reading))
    grown = model.extend(cells, batch_key=batch_key)
    grown.save(out / "model", overwrite=True)
    write_mapping(out, grown.with_batches_of(cells, batch_key)[0].predict(cells), grown.KEY)
    added = grown.types[~grown.types["type"].isin(model.type_names)]
    if len(added):
        print(added[["type", "n_cells", "nearest", "supported", "markers"]].to_string(index=False))
    show_run(f"Added {counted_types(len(added))} to the model's {len(model.types)}.", out)


def edit(
    run: Path,
    /,
    names: Path,
    *,
    out: Path,
    overwrite: bool = False,
    inputs: MovedPaths = (),
    reading: flags.Reading = READING,
) -> None:
    """Name, join or split a run's types, and write the result as a new run.

    Args:
        run: The folder that fit wrote, which stays as it is.
        names: A CSV table with the column type, and name or split or both. Two types with the
            same name are joined. Under split, give a number of parts. Empty fields change nothing.
        out: The new run folder.
        overwrite: Replace the run in that folder.
        inputs: The fitted cells' expression, if it is not in the files that the fit read. A split
            needs it. Repeat the flag for more files.
    """
    from mmidax.report.edited import edit_run

    if reading.obs is not None:
        raise InputError("An edit keeps the run's own metadata. Give --obs to mmidax report.")
    start_jax()
    options = {name: value for name, value in asdict(reading).items() if value}
    files = [path.expanduser() for path in inputs]
    model = edit_run(run.expanduser().resolve(), names.expanduser(), out, files, options, overwrite)
    shown = model.types.filter(["type", "n_cells", "supported"])
    show_run(f"{shown.to_string(index=False, max_rows=40)}\nNow {counted_types(len(shown))}.", out)


def report(
    run: Path,
    /,
    *,
    inputs: MovedPaths = (),
    conditions: flags.Conditions = CONDITIONS,
    sections: flags.Sections = SECTIONS,
    reading: flags.Reading = READING,
) -> None:
    """Write a run's report again, with further analyses.

    Args:
        run: The folder that fit, inclust or edit wrote.
        inputs: The fitted cells' expression, if it is not in the files that the fit read. Repeat
            the flag for more files.
    """
    from mmidax.report import write_report
    from mmidax.report.inputs import choose_input, open_input, with_metadata
    from mmidax.report.results import read_results
    from mmidax.run.folder import REPORT, refuse_to_replace
    from mmidax.run.tables import write_report_tables

    run, chosen = run.expanduser().resolve(), asdict(sections) | asdict(conditions)
    named = (*inputs, reading.obs, *chosen.values())
    given = [path.expanduser() for path in named if isinstance(path, Path)]
    refuse_to_replace(given, [run / REPORT])
    options = {name: value for name, value in asdict(reading).items() if value and name != "obs"}
    model, (cells, markers, key), source = _load(run), read_results(run), None
    if inputs or options or any(map(chosen.get, _NEED_EXPRESSION)) or "umap" not in cells.uns[key]:
        files, how = choose_input(run, inputs, options)
        if files:
            source = open_input(files, how, model, cells.obs, exact=not inputs and not options)
    if reading.obs is not None:
        cells.obs = with_metadata(cells.obs, reading.obs)
        source = source and replace(source, obs=cells.obs)
    chosen["metadata_keys"], chosen["genes"] = chosen.pop("metadata_key"), chosen.pop("gene")
    tables = write_report(
        run / REPORT, cells, markers, model=model, source=source, key=key, **chosen
    )
    print(f"Report: {run / REPORT}")
    for path in write_report_tables(run, tables, given):
        print(f"Table:  {path}")


def simulate(*, out: Path, overwrite: bool = False, planting: flags.Planting = PLANTING) -> None:
    """Write simulated counts, with known types and a gradient within them.

    Args:
        out: The h5ad file to write.
        overwrite: Replace the file if it exists.
    """
    from mmidax.data.simulate import write_simulation

    out, options = local_path(out), asdict(planting)
    _claim_h5ad(out, overwrite)
    write_simulation(out, *map(options.pop, ("cells", "genes", "types")), **options)
    size = f"{planting.cells:,} cells and {planting.genes + planting.background:,} genes"
    print(f"Wrote {size} to {out}. obs holds their true cell_type.")


def generate(
    run: Path,
    inputs: Paths,
    /,
    *,
    out: Path,
    changes: Annotated[tuple[str, ...], Parameter(name="--set")],
    overwrite: bool = False,
    adapt: bool = False,
    reading: flags.Reading = READING,
) -> None:
    """Predict how cells would look in another condition or batch, with a model from inclust.

    Args:
        run: A run folder or a saved model.
        inputs: The cells, in any format that fit reads.
        out: The h5ad file to write, of log-normalised values.
        changes: A covariate's new value, such as condition=stimulated. Repeat it for more.
        overwrite: Replace that file if it exists.
        adapt: First learn the effect of batches that are new. The saved model is unchanged.
    """
    from scipy import sparse

    from mmidax.data.write import write_h5ad

    _claim_h5ad(out := local_path(out), overwrite, [*inputs, reading.obs], run)
    pairs = [change.partition("=") for change in changes]
    covariates = {key: value for key, equals, value in pairs if equals}
    if len(covariates) < len(changes):
        raise InputError("Give --set each covariate once, as in --set condition=stimulated.")
    if (model := _load(run)).KIND != "inclust":
        raise InputError(f"The model in {run} cannot generate. Fit one with mmidax inclust.")
    cells = model.read(inputs, **asdict(reading))
    frame, blocks = (model.adapt(cells) if adapt else model).generate_in_blocks(cells, covariates)
    write_h5ad(frame, out, blocks=map(sparse.csr_array, blocks))
    show_run(f"Generated {frame.n_obs:,} cells and {frame.n_vars:,} features.", out)


def start_jax(hardware: flags.Hardware = HARDWARE) -> bool:
    """Prepare this process, and say whether it is the one that speaks."""
    place = hardware.coordinator, hardware.processes, hardware.process_index
    if not hardware.distributed and place != (None, None, None):
        raise InputError("--coordinator, --processes and --process-index need --distributed.")
    from mmidax.engine import Devices, enable_compilation_cache, start_distributed
    from mmidax.engine.allocator import reuse_freed_memory

    reuse_freed_memory()
    if hardware.distributed:
        start_distributed(*place)
    enable_compilation_cache()
    return Devices.use().is_leader


def _load(run: Path) -> Any:
    start_jax()
    return mx.load(run)


def _claim(outputs: list[Path], overwrite: bool, inputs: Sequence[Path | None]) -> None:
    """Refuse to replace an input, or anything else unasked."""
    from mmidax.run.folder import refuse_to_replace

    refuse_to_replace([path.expanduser() for path in inputs if path], outputs)
    if not overwrite and (taken := [path for path in outputs if path.exists()]):
        raise InputError(f"{taken[0]} exists. Use --overwrite to replace it, or another --out.")


def _claim_h5ad(
    out: Path, overwrite: bool, inputs: Sequence[Path | None] = (), run: Path | None = None
) -> None:
    from mmidax.run.folder import CELLS

    if out.is_dir() or out.suffix.lower() != ".h5ad":
        raise InputError(f"Give --out the name of a file that ends in .h5ad, not {out}.")
    _claim([out], overwrite, inputs)
    _claim([out], True, [run and run / CELLS])


def _claim_folder(out: Path, overwrite: bool, inputs: Sequence[Path | None]) -> None:
    from mmidax.run.folder import CELL_TABLE, CELLS, REPORT, SUMMARY

    if out.is_file():
        raise InputError(f"{out} is a file. Give --out a folder.")
    if (out / SUMMARY).exists() or (out / "checkpoints").exists():
        raise InputError(f"{out} holds a fit's run. Give --out another folder.")
    _claim([out / name for name in (CELLS, CELL_TABLE, REPORT)], overwrite, inputs)


def _describe(summary: dict[str, Any]) -> str:
    found = f"Found {counted_types(summary['n_types'])} in {summary['n_cells']:,} cells."
    if summary["n_types"] > 1:
        found += f" The evidence supports {summary['n_supported']} of them as discrete."
        if (agreed := summary["consensus"]) >= 0:  # NaN with nothing to compare.
            found += f"\nOverall agreement of the networks, on cells they never saw: {agreed:.0%}."
    return found


def show_run(found: str, out: Path) -> None:
    from mmidax.run.folder import REPORT

    out = out.expanduser().resolve()
    print(f"{found}\nResults: {out}")
    if (out / REPORT).exists():
        print(f"Report:  {out / REPORT}")


def counted_types(n: int) -> str:
    return "1 type" if n == 1 else f"{n} types"

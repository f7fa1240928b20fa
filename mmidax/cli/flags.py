"""Flags, in the groups that --help shows. Each is the keyword of the same name in Python."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from cyclopts import Group, Parameter

_MODEL = Group("Model", sort_key=1)


@Parameter(name="*", group=_MODEL)
@dataclass(frozen=True, kw_only=True)
class Fitting:
    """The flags that both methods take."""

    preset: str | None = None
    """A published recipe, such as paper-10x for fit or paper-inclust for inclust."""
    config: Path | None = None
    """A TOML file of settings. It overrides the preset, and flags override it."""
    seed: int | None = None
    """Fixes every random choice."""
    genes: str | None = None
    """The only genes to use: a text file, or names and patterns parted by commas."""
    exclude_genes: str | None = None
    """Genes to leave out, such as "MT-*,XIST"."""
    n_genes: int | None = None
    """The most genes that the model uses."""
    batch_size: int | None = None
    """Cells in a step, over all devices."""
    learning_rate: float | None = None
    """Adam's learning rate."""


@Parameter(name="*", group=_MODEL)
@dataclass(frozen=True, kw_only=True)
class Modelling:
    max_types: int | None = None
    """The most types to find."""
    n_types: int | None = None
    """Find exactly this many types, whatever the evidence."""
    label_key: str | None = None
    """A column of obs with the known types of some or all cells."""
    batch_key: str | None = None
    """A column of obs whose differences are taken out before types are found."""
    likelihood: Literal["auto", "gaussian", "nb", "zinb"] | None = None
    """By default, nb for counts and gaussian for anything else."""
    arms: int | None = None
    """The number of coupled autoencoders for each modality."""
    augmenter: Literal["neighbour", "gan", "none"] | None = None
    """How the arms' copies of a cell are made."""


@Parameter(name="*", group=Group("Information", sort_key=0))
@dataclass(frozen=True, kw_only=True)
class Information:
    covariates: Annotated[tuple[str, ...], Parameter(name=["--covariate", "--covariates"])] = ()
    """A column of obs, categorical or numeric, whose effect is removed. Repeat it for more."""
    label_key: str | None = None
    """A column of obs with the known types of some or all cells."""
    n_new: int | None = None
    """With labels, the most clusters for types that they lack. Without, how many to find."""
    spatial_key: str | None = None
    """An entry of obsm with coordinates. Adds the mean of each cell's neighbours."""
    section_key: str | None = None
    """A column of sections. Neighbours stay within one, and its effect is removed."""
    auxiliary_key: str | None = None
    """Any other matrix of obsm to add."""
    histology: bool = False
    """Add the colour of the Visium image around each spot."""


@Parameter(name="*", group=Group("Reading", sort_key=2))
@dataclass(frozen=True, kw_only=True)
class Reading:
    layer: str | None = None
    """The layer to read in place of X, or raw for .raw."""
    scale: Literal["counts", "log", "real", "units"] | None = None
    """What the values are, if that should not be judged from them."""
    obs: Path | None = None
    """A table of metadata to join by barcode."""
    orientation: Literal["cells-by-genes", "genes-by-cells"] | None = None
    """Which way round a table or an mtx file is, if its names do not show it."""
    genome: str | None = None
    """Which genome of a 10x file to read."""


@Parameter(name="*", group=Group("Devices", sort_key=3))
@dataclass(frozen=True, kw_only=True)
class Hardware:
    devices: int | None = None
    """How many devices to train on. By default, all."""
    distributed: bool = False
    """Be one of several processes that all run this command."""
    coordinator: str | None = None
    """HOST:PORT of process 0. Not needed on SLURM, Open MPI or a TPU pod."""
    processes: int | None = None
    """How many processes there are."""
    process_index: int | None = None
    """This process's number, from 0."""


@Parameter(name="*", group=Group("Conditions", sort_key=0))
@dataclass(frozen=True, kw_only=True)
class Conditions:
    condition_key: str | None = None
    """A column of conditions, to compare each type's genes, abundance and state between."""
    sample_key: str | None = None
    """The column of donors or animals, which are the replicates. --condition-key needs it."""
    reference: str | None = None
    """The condition to compare the others with. Needed unless one is named like control."""
    pair_key: str | None = None
    """A column that pairs samples across conditions, such as their donor."""
    covariates: Annotated[tuple[str, ...], Parameter(name=["--covariate", "--covariates"])] = ()
    """A column with one value a sample, to adjust for. Repeat the flag for more."""


@Parameter(name="*", group=Group("Sections", sort_key=1))
@dataclass(frozen=True, kw_only=True)
class Sections:
    marker_lists: Path | None = None
    """A GMT file or a table of marker genes, to suggest names for the types. None is applied."""
    root: str | None = None
    """A type or a cell, to order the cells from."""
    reference_key: str | None = None
    """A column of reference labels to compare the types with."""
    taxonomy: Path | None = None
    """A CSV tree of the reference labels, to merge them down to as many classes as types."""
    metadata_key: tuple[str, ...] = ()
    """A column to predict from the state. Repeat the flag for more."""
    donor_key: str | None = None
    """The column of donors, who are then held out whole."""
    progression_key: str | None = None
    """A column of stages or scores to test abundance against. Needs --donor-key."""
    gene_sets: Path | None = None
    """A GMT file of gene sets to follow along the state."""
    gene: tuple[str, ...] = ()
    """A gene to colour the map by, if the page lacks it. Repeat the flag for more."""


@Parameter(name="*", group=Group("Simulation", sort_key=0))
@dataclass(frozen=True, kw_only=True)
class Planting:
    cells: int = 5000
    """How many cells. By default, 5000."""
    genes: int = 2000
    """How many genes. By default, 2000."""
    types: int = 10
    """How many types. By default, 10."""
    seed: int = 0
    """Fixes every random choice."""
    depth: float | None = None
    """The median total count of a cell. By default, 3000, and 2000 in an atlas."""
    sort: bool = False
    """Order the cells by type."""
    atlas: bool = False
    """Nest the types 5 x 5 x 5 in classes, with a gradient for each 25 types."""
    background: int = 0
    """Add this many genes that are alike in all cells, and hold half the counts."""
    compress: bool = False
    """Store the counts under gzip, as most shared files do."""

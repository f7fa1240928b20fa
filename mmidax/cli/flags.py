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
    """Fixes every random choice. By default, 0."""
    genes: str | None = None
    """The only genes to use: a text file, or names and patterns separated by commas."""
    exclude_genes: str | None = None
    """Genes to leave out, such as "MT-*,XIST"."""
    n_genes: int | None = None
    """How many variable genes the model uses, at most. By default, 2000."""
    batch_size: int | None = None
    """The cells in one training step, over all devices. By default, 128."""
    learning_rate: float | None = None
    """The learning rate of the Adam optimiser."""


@Parameter(name="*", group=_MODEL)
@dataclass(frozen=True, kw_only=True)
class Modelling:
    max_types: int | None = None
    """Find at most this many types. By default, there is no limit."""
    n_types: int | None = None
    """Find exactly this many types, whatever the evidence."""
    label_key: str | None = None
    """A column of obs with the known types of some or all cells."""
    batch_key: str | None = None
    """A column of obs, such as the donor, whose differences should not make types."""
    likelihood: Literal["auto", "gaussian", "nb", "zinb"] | None = None
    """The noise model. By default, nb (negative binomial) for counts, and otherwise gaussian."""
    arms: int | None = None
    """How many networks must agree on each cell's type, for each modality. By default, 2."""
    augmenter: Literal["neighbour", "gan", "none"] | None = None
    """How the altered copies of cells for training are made. By default, neighbour."""


@Parameter(name="*", group=Group("What is known of the cells", sort_key=0))
@dataclass(frozen=True, kw_only=True)
class Information:
    covariates: Annotated[tuple[str, ...], Parameter(name=["--covariate", "--covariates"])] = ()
    """A column of obs, categorical or numeric, whose effect is removed. Repeat it for more."""
    label_key: str | None = None
    """A column of obs with the known types of some or all cells."""
    n_new: int | None = None
    """With labels, find at most this many new types. Without labels, find this many clusters."""
    spatial_key: str | None = None
    """An entry of obsm with coordinates, to cluster each cell along with its neighbours."""
    section_key: str | None = None
    """A column of tissue sections. Neighbours stay within one, and its effect is removed."""
    auxiliary_key: str | None = None
    """An entry of obsm with any other information that should shape the clusters."""
    histology: bool = False
    """Also use the colour of the Visium image around each spot."""


@Parameter(name="*", group=Group("Reading", sort_key=2))
@dataclass(frozen=True, kw_only=True)
class Reading:
    layer: str | None = None
    """The layer to read in place of X, or raw for .raw."""
    scale: Literal["counts", "log", "real", "units"] | None = None
    """What the values are, if the guess is wrong. real is scaled data, and units is mixed units."""
    obs: Path | None = None
    """A table of metadata to join by barcode."""
    orientation: Literal["cells-by-genes", "genes-by-cells"] | None = None
    """The rows and columns of a table or an mtx file, if its names do not show which is which."""
    genome: str | None = None
    """Which genome of a 10x file to read."""


@Parameter(name="*", group=Group("Devices", sort_key=3))
@dataclass(frozen=True, kw_only=True)
class Hardware:
    devices: int | None = None
    """How many GPUs or other devices to use. By default, all."""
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
    """A column of conditions. Each type's genes, abundance and state are compared between them."""
    sample_key: str | None = None
    """The column of donors or animals, which are the replicates. --condition-key needs it."""
    reference: str | None = None
    """The condition to compare the others with. Needed unless one is named like control."""
    pair_key: str | None = None
    """A column that pairs samples across conditions, such as their donor."""
    covariates: Annotated[tuple[str, ...], Parameter(name=["--covariate", "--covariates"])] = ()
    """A column to adjust for, with one value for each sample. Repeat the flag for more."""


@Parameter(name="*", group=Group("Other analyses", sort_key=1))
@dataclass(frozen=True, kw_only=True)
class Sections:
    marker_lists: Path | None = None
    """A GMT file or a table of marker genes, to suggest names for the types. Nothing is renamed."""
    root: str | None = None
    """The type or cell at which pseudotime starts."""
    reference_key: str | None = None
    """A column of known labels to compare the types with."""
    taxonomy: Path | None = None
    """A CSV tree of the known labels, to join them into as many groups as there are types."""
    metadata_key: tuple[str, ...] = ()
    """A column to predict from the state. Repeat the flag for more."""
    donor_key: str | None = None
    """The column of donors. Predictions of --metadata-key are then tested on unseen donors."""
    progression_key: str | None = None
    """A column of stages or scores to test abundance against. Needs --donor-key."""
    gene_sets: Path | None = None
    """A GMT file of gene sets, to see which of them change along each type's state."""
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
    """Fixes every random choice. By default, 0."""
    depth: float | None = None
    """The median total count of a cell. By default, 3000, and 2000 in an atlas."""
    sort: bool = False
    """Order the cells by type."""
    atlas: bool = False
    """Nest the types in groups of 5, 25 and 125, with a gradient for each group of 25."""
    background: int = 0
    """Add this many genes that are alike in all cells, and hold half the counts."""
    compress: bool = False
    """Store the counts under gzip, as most shared files do."""

"""Every constant that decides which cells form a type, each with its reason.

`distinctness` is the one that was fitted to labelled data; `benchmarks/constants.py` chooses it
leaving one set out at a time. The sizes of the graph are scanpy's.
"""

from dataclasses import dataclass

N_GENES = 2000
"""The highly variable genes of a group, from which its own components come."""
N_COMPONENTS = 40
N_NEIGHBOURS = 15
N_LINKS = 24
"""In Louvain's moves a node follows its strongest links. Nine cells in ten have no more."""
N_REDRAWS = 3
"""Rounds in which the communities of a group trade cells. More change little."""
SIGNIFICANT_GENE = 3.5
"""The standard errors by which a marker must differ. Chance gives about one gene in 2,000."""
N_MARKERS = 10
"""People name a type by a handful of genes, so only the best few count."""
N_RIVALS = 3
"""A group is compared with this many nearest ones. Further ones are told apart through those."""
SMALL_RIVAL = 0.25
"""A type is much the same with or without a rival of less than this share of its cells."""
STANDARD_ERRORS = 2.0
"""Taken off every difference, since the best of thousands of genes flatters a small group."""
CELLS_PER_SIDE = 800
"""Enough to measure a valley to a tenth of its depth."""
GENES_ON_LINE = 600
"""At most this many of the genes that differ most make the line between two groups."""
N_GRADIENTS = 3
"""The axes along which both groups vary most, which are shrunk before that line is drawn."""
DEEP_VALLEY = 0.3
"""A valley below this is trusted without those axes, which can dig a shallow one in a curve."""
FEW_STRAYS = 0.02
"""If more of a group lies across a deep valley, the line is drawn again with those cells moved."""
FEW_CELLS = 20
"""Fewer have no components of their own, and cannot show what a batch or a response does."""
PROGRAMME = 1.5
"""A difference is a state if known programmes mark it this much better than other genes do."""
FADED = 0.2
"""Damaged cells have lost more than this share of a type's genes, and of what sets it apart."""
BORDER = 0.3, 0.95
"""The quantiles of a group, towards its neighbour, between which alignment is measured. A curved
continuum turns away in the farthest cells, and the nearest may be doublets or strays."""
PARALLEL = 0.6
"""The least cosine between two differences for them to be the same response."""
N_LINEAGES = 3
"""A response shows in this many. Two is common among types, as in naive and memory T cells."""
RESPONSE_GENES = 0.05
"""A response lies in at most this share of genes. What is spread wider is kinship of types."""
SCARCE = 0.25
"""A group is absent from batches where its share of the cells is under this much of its usual."""
SHARED_BATCHES = 0.5
"""If their make-up by batch overlaps less, two groups must differ within one batch as well."""
COPY_LEANING = 0.25
"""Halfway between a batch's copy of a type, at 0, and a type of its own, at a half."""
STAGE = 2.0
"""The summed shares of their genes' variance that part two stages, about 3 standard deviations."""
CELLS_PER_LOOK = 2000
"""The fresh sample of a type in data too large for memory, in which a 1% part is plain to see."""
OUTLIER_SHARE = 0.2
"""The part of that sample that is chosen for fitting the type worst."""
CLASS_DISTANCE = 0.4
"""One minus the correlation within a class. It gives about the classes that four atlases name."""


@dataclass(frozen=True)
class Criterion:
    """What two neighbouring groups must show to be two types."""

    distinctness: float = 0.9
    """Their sharpness, over that of a typical pair in the data, weighed by their distance. Being
    relative, it means the same in shallow nuclei and in deep cells."""
    significance: float = 3.6
    """The standard errors of a valley, which allows for the hundreds of pairs that are tried."""
    valley: float = 0.8
    """With enough cells any ripple is significant, so the density must fall this low as well."""
    strong_markers: float = 0.25
    """With markers this good, a deep valley need not be significant. A rare type's seldom is."""
    separation: float = 10.0
    """Groups this many standard deviations apart, count noise aside, need not be distinct. The
    halves of an even gradient are 3.5 apart, and donors seldom twice that."""
    clean_valley: float = DEEP_VALLEY
    """The valley that must go with that separation, and that parts values other than counts."""
    alignment: float = 0.65
    """Groups that both already vary along their difference are stretches of one continuum, unless
    they have that separation. Stretches of the gut's villus reach 0.7, and blood's types 0.5."""
    fold: float = 2.0
    """Each of two types has genes that are this many times lower in the other, or more if they are
    aligned. A doublet has half of each cell's genes, and a cell that divides or responds turns
    genes on and keeps its own."""
    weak_markers: float = 0.03
    """Below this, no gene tells two types apart. Half of it will do for two stages of one."""
    decisive_fold: float = 8.0
    """Without a clean gap, a type is supported if it and each rival have genes this many times
    lower in the other. Weaker types come and go with the seed."""
    min_cells: int = 6

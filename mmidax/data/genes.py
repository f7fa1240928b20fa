"""Which features are genes, what they are called, and which of them a user wants."""

import fnmatch
import logging
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np
import pandas as pd

from mmidax.data.delimited import text_lines
from mmidax.data.names import (
    ASSEMBLY,
    are_ids,
    are_numbers,
    are_places,
    caseless,
    examples,
    match_genes,
)
from mmidax.errors import InputError

logger = logging.getLogger(__name__)

GeneList = Iterable[str] | str | Path
"""Names, or the path of a text file of names."""
KnownGenes = Mapping[str, str]
"""The names that a model has for its genes, each with the gene's id or else ""."""
Namings = list[pd.Index]
"""The names of the same genes in several ways, the best first."""

SYMBOL_HEADING = re.compile(
    r"_?index|var_names|names?|(\w+[._ ])?symbols?|external_gene_name"
    r"|(genes?|features?)([._ ]?(short_)?(names?|symbols?))?",
    re.IGNORECASE,
)
_EXPRESSION = ["geneexpression", "gex"]
_NOT_A_GENE = re.compile(
    # Control probes and unused codes of CosMx, MERSCOPE and Xenium.
    r"(Neg(Prb|Probe|ative)|SystemControl|FalseCode|Blank)[-_. ]?\d+|Intergenic[-_.]Region.+"
    r"|(NegControl(Probe|Codeword)|(Unassigned|Deprecated)Codeword|GenomicControl\w*)[-_.].+"
    # Antibodies and hashtags.
    r"|.+[-_.|](pAbO|ADT|HTO)|.*TotalSeq.*|(ADT|HTO|CITE)[-_.].+|Hashtag[-_. ]?\d+",
    re.IGNORECASE,
)
_SPIKE_IN = re.compile(
    r"(.*[-_.])?(ERCC[-_.]?\d{5}|SIRV\d+|(RNA[-_.])?spike[-_.]?(ins?)?[-_.]?\d+)([-_.: |].*)?",
    re.IGNORECASE,
)


def gene_columns(var: pd.DataFrame, genome: str | None) -> np.ndarray:
    """The features of no other type than gene expression, and of `genome` if they name theirs."""
    kept = np.ones(len(var), bool)
    for key in [key for key in ("feature_types", "feature_type") if key in var]:
        kinds = (
            var[key].astype("string").fillna("").str.lower().str.replace("[^a-z]", "", regex=True)
        )
        if kept.all() and kinds.isin(_EXPRESSION).any():
            kept = kinds.isin(["", *_EXPRESSION]).to_numpy(bool, copy=True)
            _log_left_out(var[key][~kept])
    genomes = [str(name) for name in var["genome"][kept].unique()] if "genome" in var else []
    if genome is not None and genomes:
        if genome not in genomes:
            raise InputError(f"There is no genome {genome!r}. Choose from {', '.join(genomes)}.")
        kept &= var["genome"].isin([genome]).to_numpy()
    elif len(genomes) > 1:
        logger.warning("Using all the genomes: %s. Choose one with --genome.", ", ".join(genomes))
    return np.flatnonzero(kept)


def without_controls(features: pd.Index, known: KnownGenes) -> np.ndarray:
    """The features that are not named as controls, blanks or antibodies beside the genes."""
    named = np.array([bool(_NOT_A_GENE.fullmatch(name)) and name not in known for name in features])
    if named.all():
        return np.arange(len(features))
    _log_left_out(features[named])
    return np.flatnonzero(~named)


def spike_ins(features: pd.Index, known: KnownGenes) -> np.ndarray:
    """[features] true for the RNA that was added to every cell, unless there is nothing else."""
    named = np.array([bool(_SPIKE_IN.fullmatch(name)) and name not in known for name in features])
    named &= not named.all()
    _log_left_out(features[named])
    return named


def _log_left_out(kinds: pd.Series | pd.Index) -> None:
    if len(kinds):
        names = examples(kinds.unique(), 12)
        logger.info("Leaving out %d features that are not genes: %s", len(kinds), names)


def namings(var: pd.DataFrame) -> Namings:
    """Every way in which a table names its genes, with symbols first if the index has only ids."""
    index = pd.Index(list(map(str, var.index)), dtype=object)
    columns = {
        str(key): pd.Index(np.where(column.isna() | column.eq(""), index, column.map(str)))
        for key, column in var.select_dtypes(["object", "category", "string"])
        .astype(object)
        .items()
    }
    found = [index, *(names for names in columns.values() if names.nunique() > len(var) / 2)]
    symbols = [names for key, names in columns.items() if SYMBOL_HEADING.fullmatch(key)]
    symbols.sort(key=are_ids)
    if symbols and are_numbers(index):
        found[0] = symbols[0]
    elif symbols and are_ids(index) and symbols[0].nunique() > len(var) / 2:
        found.insert(0, symbols[0])
    elif are_places(index):
        found.append(found.pop(0))
    bare, n_genomes = _without_genome(found[0], var)
    if n_genomes:  # Two genomes can have a name in common, so theirs stay to tell them apart.
        found.insert(n_genomes > 1, bare)
    return found + _parts(bare)


def _without_genome(names: pd.Index, var: pd.DataFrame) -> tuple[pd.Index, int]:
    """The names within `GRCh38_ACTB` or `ACTB_hg38`, and how many genomes most of them show."""
    own = var["genome"].dropna().unique() if "genome" in var else []
    genome = "|".join([*(re.escape(str(each)) for each in own if each), ASSEMBLY])
    affix = re.compile(rf"^({genome})[-_.]+|[-_.]+({genome})$")
    shown = [match[1] or match[2] for match in map(affix.search, names) if match]
    if len(shown) <= len(names) / 2:
        return names, 0
    return pd.Index([affix.sub("", name, count=1) for name in names]), len(set(shown))


def _parts(names: pd.Index) -> list[pd.Index]:
    """The names within `ENSG01_ACTB`, `ACTB|60` or `ACTB__chr7`."""
    boundary = re.compile(r"(?=[|_: ])(?:\||(?<=\d{5})[_: ]+|[_: ]+(?=ENS)|__(?=chr))")
    pieces = [boundary.split(name) for name in names]
    if sum(len(each) > 1 for each in pieces) <= len(names) / 2:
        return []
    return [pd.Index([each[min(i, len(each) - 1)] for each in pieces]) for i in (0, 1)]


def gene_names(options: Namings, known: KnownGenes) -> pd.Index:
    """The genes' names: by the naming that finds the most `known` genes, and spelt as those are."""
    by_id = {gene_id: name for name, gene_id in known.items() if gene_id}
    best, most = options[0], 0
    for wanted in ({name: name for name in known}, by_id):
        for names in options:
            if most < len(wanted) and len(found := match_genes(names, wanted)) > most:
                others = options[0] if wanted is by_id else names
                pairs = zip(names, others, strict=True)
                best = pd.Index([wanted[found[a]] if a in found else b for a, b in pairs])
                most = len(found)
    return best


def gene_ids(options: Namings, features: pd.Index) -> dict[str, str]:
    """The id of each of these features, or "" if the table gives none beside their names."""
    ids = next((each for each in options if are_ids(each) and not each.equals(features)), None)
    return dict.fromkeys(features, "") if ids is None else dict(zip(features, ids, strict=True))


def read_gene_list(genes: GeneList) -> list[str]:
    """The names in a list or file, one to a line or parted by commas, semicolons or tabs."""
    names = []
    for entry in [genes] if isinstance(genes, str | Path) else genes:
        if _is_path(entry):
            lines = text_lines(Path(entry).expanduser())
            names += _split("\n".join(line for line in lines if not line.lstrip().startswith("#")))
        else:
            names += _split(genes) if isinstance(genes, str) else [str(entry)]
    return list(dict.fromkeys(names))


def kept_genes(options: Namings, genes: GeneList | None, excluded: GeneList | None) -> np.ndarray:
    """[features] true for those in `genes`, if given, and not `excluded`, by any naming."""
    kept = np.ones(len(options[0]), bool) if genes is None else _listed(options, genes, "--genes")
    if excluded is not None:
        kept &= ~_listed(options, excluded, "--exclude-genes")
    if not kept.any():
        raise InputError(
            "No gene is left after --genes and --exclude-genes. Check that they use the data's "
            f"names, which look like {examples(options[0])}."
        )
    if not kept.all():
        logger.info("Keeping %s of %s genes.", f"{kept.sum():,}", f"{len(kept):,}")
    return kept


def _listed(options: Namings, genes: GeneList, flag: str) -> np.ndarray:
    """[features] true for those that an entry names as it is written, or else by `caseless`."""
    exact = {name for names in options for name in names}
    loose: dict[str, set[str]] = {}
    for name in exact:
        loose.setdefault(caseless(name), set()).add(name)
    # Spaces part names too, unless they belong to one.
    words = ([entry] if entry in exact else entry.split() for entry in read_gene_list(genes))
    listed, unknown = set(), []
    for word in (word.strip("\"'") for each in words for word in each):
        hits = {word} & exact
        if not hits and re.search(r"[*?\[]", word):
            pattern = re.sub(r"\[.*?\]|[-_]", lambda m: m[0] if m[0][1:] else ".", word.upper())
            hits = set(fnmatch.filter(exact, word))
            hits = hits or {name for key in fnmatch.filter(loose, pattern) for name in loose[key]}
        elif not hits:
            hits = loose.get(caseless(word), set())
        listed |= hits
        unknown += [] if hits else [word]
    if unknown:
        logger.warning(
            "%d name(s) in %s match no gene: %s", len(unknown), flag, examples(unknown, 10)
        )
    return np.any([names.isin(listed) for names in options], axis=0)


def _is_path(entry: object) -> bool:
    if not isinstance(entry, str):
        return isinstance(entry, Path)
    looks_like_file = entry.lower().endswith((".txt", ".csv", ".tsv", ".gz"))
    return looks_like_file or (len(entry) < 256 and Path(entry).is_file())


def _split(text: str) -> list[str]:
    fields = (field.strip().strip("\"'") for field in re.split(r"[,;\t\r\n]", text))
    return [field for field in fields if field]

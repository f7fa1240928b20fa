import numpy as np

from mmidax.preprocess.programmes import programme_genes


def test_programmes_are_told_from_genes_with_similar_names():
    members = {
        "cell_cycle": ["MKI67", "Top2a", "Hist1h4c"],
        "mitochondrial": ["MT-CO1", "mt-Nd1", "MT.ND4"],
        "ribosomal": ["RPL13A", "Rps4x", "RPLP0"],
        "stress": ["FOS", "Hspa1a"],
        "receptor": ["IGHV3-23", "IGKV1D-39", "IGLV2-14", "Ighv1-26", "TRBV20-1", "TRAV29/DV5"],
        "sex": ["Xist"],
    }
    others = [
        "IGHG1",
        "IGKC",
        "TRAC",
        "TRDV2",
        "TRAF1",
        "MT1A",
        "MTOR",
        "RPS6KA1",
        "FOSL2",
        "CD3E",
        "MCM3AP",
    ]
    names = np.array([*others, *(name for genes in members.values() for name in genes)])
    found = {key: list(names[genes]) for key, genes in programme_genes(names).items()}
    assert found == members

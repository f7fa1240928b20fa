"""Genes of the programmes that any type of cell can run, by their human or mouse symbols."""

import re
from collections.abc import Iterable

import numpy as np

_PATTERNS = {
    "cell_cycle": (
        # Replication, then mitosis, then the histones that are made for replication.
        r"MCM[2-7]|MCM10|PCNA|TYMS|FEN1|RRM[12]|UNG|GINS[1-4]|CDCA[2-8]|DTL|PRIM1|UHRF1|HELLS"
        r"|RFC[2-5]|RPA[23]|NASP|RAD51(AP1)?|GMNN|WDR76|SLBP|CCNE[12]|POLD3|MSH2|ATAD2|CDC(6|45)"
        r"|EXO1|TIPIN|DSCC1|BLM|CLSPN|POLA1|CHAF1[AB]|BRIP1|E2F[178]|CDT1|TK1|DHFR|DUT|LIG1|ZWINT"
        r"|PCLAF|KIAA0101|2810417H13RIK|ASF1B|ESCO2|FBXO5|MYBL2|ORC6|DNAJC9"
        r"|HMGB2|HMGN2|CDK1|NUSAP1|UBE2[CST]|BIRC5|TPX2|TOP2A|NDC80|CKS1B|CKS2|NUF2|MKI67|TMPO"
        r"|CENP[AEFHKMNUW]|TACC3|SMC[24]|CCNA2|CCNB[12]|CCNF|CKAP[25]|CKAP2L|AURK[AB]|BUB1B?|GTSE1"
        r"|KIF(11|14|15|18A|18B|20A|20B|22|23|2C|4A?|C1)|HJURP|CDC20|TTK|CDC25[BC]|NCAP(D2|G|G2|H)"
        r"|DLGAP5|ECT2|HMMR|PSRC1|ANLN|NEK2|G2E3|GAS2L3|PLK[14]|PRC1|PTTG1|ASPM|CDKN3|MAD2L1|PBK"
        r"|SPC2[45]|SGOL?[12]A?|RACGAP1|CEP55|TROAP|KNL1|CASC5|KNSTRN|INCENP|MELK|FOXM1|DEPDC1[AB]?"
        r"|KPNA2|ARL6IP1|STMN1|TUBA1B|TUBB4B|FAM64A|PIMREG|MIS18BP1|SPAG5|LMNB1"
        r"|HIST[1-4]H\w+|H1-[1-5]|H1F[1-5]|H2AF[XZV]|H2AX|H2AZ[12]|H(2A|2B|3|4)C\d+"
    ),
    "mitochondrial": r"MT[-._]\w+|MTRNR2L\d+",
    "ribosomal": r"RP[LS]\d+[ALXY]?\d?(P\d+|[-.]PS\d*)?|RPLP[0-2]|RPSA",
    "stress": (
        # Immediate early genes, heat shock and the unfolded protein response.
        r"FOSB?|JUN[BD]?|EGR1|ATF[34]|IER[235]|DUSP1|ZFP36|BTG2|NR4A1|SOCS3|PPP1R15A|GADD45[ABG]"
        r"|HSPA(1A|1B|5|6|8)|HSPB1|HSPH1|HSPE1|HSPD1|HSP90A[AB]1|DNAJ(A1|B1|B9)|BAG3|UB[BC]"
        r"|DDIT[34]|HERPUD1|TRIB3|SQSTM1"
    ),
    # Each clone of B or T cells has its own variable segments.
    "receptor": r"IG[HKL]V[\dIV][\w./-]*|IG[HKL]J\d+|TR[AB][VJ]\d[\w./-]*",
    "sex": r"XIST|TSIX|RPS4Y[12]|DDX3Y|EIF1AY|EIF2S3Y|KDM5D|UTY|USP9Y",
}
_RESPONSES = {
    "interferon": (
        r"ISG(15|20)|IFI(6|16|27|35|44L?|H1|T[1235]|TM[1-3])|IFI27L2[AB]?|MX[12]|OAS([1-3L]\w?)"
        r"|RSAD2|IRF7|STAT[12]|BST2|XAF1|LY6E|USP18|HERC5|EIF2AK2|CXCL1[01]|GBP[1-5]|SAMD9L?"
        r"|PLSCR1|TNFSF10|CMPK2|EPSTI1|DDX58|RIGI|RTP4|NT5C3A"
    )
}
"""These only give an axis of the state its name. Types may differ in them."""


def programme_genes(names: Iterable[str]) -> dict[str, np.ndarray]:
    """For each programme, [genes] true where a name belongs to it, in any letter case."""
    return _matches(_PATTERNS, names)


def state_genes(names: Iterable[str]) -> np.ndarray:
    """[genes] true for those of any such programme, which are to make no type."""
    return np.any([*programme_genes(names).values()], axis=0)


def named_programmes(names: Iterable[str]) -> dict[str, np.ndarray]:
    """`programme_genes` with the known responses, under the names that a reader sees."""
    found = _matches(_PATTERNS | _RESPONSES, names)
    return {programme.replace("_", " "): genes for programme, genes in found.items()}


def _matches(patterns: dict[str, str], names: Iterable[str]) -> dict[str, np.ndarray]:
    symbols = [str(name).upper() for name in names]
    return {
        programme: np.array([pattern.fullmatch(symbol) is not None for symbol in symbols], bool)
        for programme, pattern in zip(patterns, map(re.compile, patterns.values()), strict=True)
    }

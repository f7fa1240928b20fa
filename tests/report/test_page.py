import base64
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from anndata import AnnData, read_h5ad
from matplotlib import pyplot as plt

from mmidax import analysis
from mmidax.data.write import write_h5ad
from mmidax.errors import InputError
from mmidax.report import write_report

NAMES = ["<b>T & NK</b>", r"$\nope^{$", "_hidden", "树突 L2/3"]


class Page(HTMLParser):
    """The page's tags, its texts, and the texts of each picture by title."""

    def __init__(self, path):
        super().__init__()
        self.tags, self.texts, self.pictures = set(), [], {}
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        attributes = dict(attributes)
        assert attributes.get("href", "#").startswith("#")
        if "src" in attributes:
            svg = base64.b64decode(attributes["src"].removeprefix("data:image/svg+xml;base64,"))
            texts = ElementTree.fromstring(svg).iterfind(".//{*}text")
            self.pictures[attributes["alt"]] = {text.text for text in texts}

    def handle_data(self, data):
        self.texts.append(data)


def test_every_section_shows_names_as_they_are(fitted, tmp_path):
    cells, model = fitted(NAMES, gene_prefix="_$<i>$")
    leaves = list(cells.obs["cell_type"].cat.categories)
    write_report(
        tmp_path / "report.html",
        cells,
        analysis.markers(cells, cells.obs["mmidax_type"]),
        model=model,
        source=cells,
        reference_key="cell_type",
        taxonomy=pd.DataFrame(
            {"label": ["root", *leaves], "parent": [None] + ["root"] * 4, "height": [1, 0, 0, 0, 0]}
        ),
        metadata_keys=["gradient"],
        donor_key="donor",
        progression_key="stage",
        gene_sets={"_set $a$": cells.var_names[:9]},
    )
    page = Page(tmp_path / "report.html")
    assert not page.tags & {"b", "i", "script", "link"}
    assert {*NAMES, "93.7%", "PCA", "merged reference", "Abundance"} <= set(page.texts)
    with_types = [title for title, texts in page.pictures.items() if set(NAMES) <= texts]
    assert set(page.pictures) - set(with_types) == {
        "Gene sets that follow the state",
        "Group by group",
        "Pruning",
        "Training",
    }
    assert len(with_types) == 10
    assert "_set $a$" in page.pictures["Gene sets that follow the state"]
    assert not plt.get_fignums()


def test_a_saved_run_needs_no_expression(fitted, tmp_path):
    adata, _ = fitted(["1", "2", "3"], n_cells=60)
    adata.obs.loc["cell_0", "mmidax_type"] = np.nan
    adata.obsm["X_mmidax"][0] = adata.obsm["X_mmidax_state"][0] = np.nan
    markers = analysis.markers(adata, adata.obs["mmidax_type"])
    profiles = analysis.marker_profiles(adata, adata.obs["mmidax_type"], markers)
    adata.uns["mmidax"]["marker_profiles"] = profiles
    write_h5ad(AnnData(obs=adata.obs, obsm=dict(adata.obsm), uns=adata.uns), tmp_path / "c.h5ad")
    markers.to_csv(tmp_path / "markers.csv")
    cells, markers = read_h5ad(tmp_path / "c.h5ad"), pd.read_csv(tmp_path / "markers.csv")
    write_report(tmp_path / "report.html", cells, markers)
    page = Page(tmp_path / "report.html")
    assert "1 empty cell got no type." in page.texts
    assert "Consensus is under 80% for 1 type: 3." in page.texts
    assert ", ".join(markers["feature"][:5]) in page.texts
    assert markers["feature"][0] in page.pictures["The best markers of each type"]


def test_one_type(fitted, tmp_path):
    cells, model = fitted(["only"], n_cells=40)
    markers = analysis.markers(cells, cells.obs["mmidax_type"])
    options = {"model": model, "source": cells, "reference_key": "family"}
    write_report(tmp_path / "report.html", cells, markers, **options)
    page = Page(tmp_path / "report.html")
    assert any("form one type" in text for text in page.texts)
    assert "Genes that follow the state" in page.pictures
    assert not {"nan", "nan%"} & {word for text in page.texts for word in text.split()}


@pytest.mark.parametrize(
    ("options", "message"),
    [({"reference_key": "typo"}, "no column 'typo'"), ({"progression_key": "stage"}, "donors")],
)
def test_a_mistake_leaves_the_earlier_report(fitted, tmp_path, options, message):
    cells, _ = fitted(["a", "b"])
    (tmp_path / "report.html").write_text("earlier")
    with pytest.raises(InputError, match=message):
        write_report(tmp_path / "report.html", cells, pd.DataFrame(), **options)
    assert (tmp_path / "report.html").read_text() == "earlier"

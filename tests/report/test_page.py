import base64
import json
import re
import zlib
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from anndata import AnnData, read_h5ad

import mmidax as mx
from mmidax import analysis
from mmidax.data.cells import open_cells
from mmidax.data.write import write_h5ad
from mmidax.errors import InputError
from mmidax.report import genes as genes_module
from mmidax.report import page as page_module
from mmidax.report import write_report
from mmidax.report.mapping import write_mapping
from mmidax.report.summaries import summaries


class Page(HTMLParser):
    """The page's tags and texts, and the data that its scripts read."""

    def __init__(self, path):
        super().__init__()
        self.tags, self.texts, source = set(), [], path.read_text(encoding="utf-8")
        self.feed(source)
        data, genes = re.findall(r'<script id="\w+" type="[^"]+">(.*?)</script>', source)
        self.data = json.loads(zlib.decompress(base64.b64decode(data)))
        self.genes = json.loads(genes)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)

    def handle_data(self, data):
        if self.lasttag not in ("script", "style"):
            self.texts.append(data)

    def table(self, title):
        [table] = [each for each in self.data["tables"] if each["title"] == title]
        header = table["header"]
        return pd.DataFrame([row[: len(header)] for row in table["rows"]], columns=header)

    def expression(self, i):
        gene = self.genes["genes"][i]
        levels = np.frombuffer(zlib.decompress(base64.b64decode(gene["levels"])), np.uint8)
        return gene["name"], np.linspace(*gene["limits"], self.genes["nLevels"])[levels]


def test_every_section_shows_names_as_they_are(full_report):
    page = Page(full_report.path)
    assert not page.tags & {"b", "i", "u"}
    assert {*full_report.names, "93.7%", "PCA", "merged reference", "Abundance"} <= set(page.texts)
    assert {"_set $a$", "<u>first", "<u>case", "Volcano plots", "Axis"} <= set(page.texts)
    assert {"3 of 4", "Later column", "0.125", "doublets"} <= set(page.texts)
    assert "Support is lacking for 1 type: “__proto__”." in page.texts
    assert not re.search("<[biu]>", json.dumps(page.data["plots"]))


def test_the_genes_on_the_map_are_the_cells_own_values(full_report):
    page = Page(full_report.path)
    name, values = page.expression(0)
    counts = full_report.cells.to_df().loc[page.data["cells"]]
    expected = np.log1p(1e4 * counts[name] / counts.sum(axis=1))
    np.testing.assert_allclose(values, expected, atol=expected.max() / 60)


def test_what_the_page_names_or_is_asked_for_comes_first_on_the_map(fitted, tmp_path, monkeypatch):
    monkeypatch.setattr(genes_module, "N_GENES", (4, 4))
    cells, _ = fitted(["0", "1"])
    markers, path = analysis.markers(cells, cells.obs["mmidax_type"]), tmp_path / "report.html"
    asked, listed = cells.var_names.difference(markers["feature"])[:2]
    write_report(path, cells, markers, genes=[asked.upper()], marker_lists={"x": [listed]})
    best = list(markers.query("rank == 1")["feature"])
    assert [gene["name"] for gene in Page(path).genes["genes"]] == [asked, listed, *best]
    with pytest.raises(InputError, match="no gene 'CD4'"):
        write_report(path, cells, markers, genes=["CD4"])


def test_a_run_that_kept_its_genes_unpacked(fitted, tmp_path):
    adata, _ = fitted(["a", "b"], n_cells=32)
    markers = analysis.markers(adata, adata.obs["mmidax_type"])
    record = summaries(adata, markers, None, None, "mmidax")
    record["umap"] |= {
        "genes": ["g"],
        "limits": [[0, 31]],
        "levels": np.arange(32, dtype="u1")[None],
    }
    cells = AnnData(obs=adata.obs, obsm=dict(adata.obsm), uns={"mmidax": record})
    write_report(tmp_path / "report.html", cells, markers)
    assert list(Page(tmp_path / "report.html").expression(0)[1]) == list(range(32))


def test_the_page_has_none_of_the_methods_private_words(full_report):
    page = Page(full_report.path)
    text = " ".join(page.texts) + json.dumps([page.data["plots"], page.data["tables"]])
    assert not re.findall(r"(?i)\b(?:arms?|the start|coupl\w+|batch\w*|technical)\b", text)


def test_genes_give_way_to_the_limit_of_size(fitted, tmp_path, monkeypatch):
    cells, _ = fitted(["a", "b"])
    markers, path = analysis.markers(cells, cells.obs["mmidax_type"]), tmp_path / "report.html"
    write_report(path, cells, markers)
    size, n_genes = path.stat().st_size, len(Page(path).genes["genes"])
    monkeypatch.setattr(page_module, "MOST_BYTES", size - 3000)
    write_report(path, cells, markers)
    assert path.stat().st_size < size - 1500 and 0 < len(Page(path).genes["genes"]) < n_genes


def test_a_run_keeps_all_that_the_page_takes_from_the_expression(fitted, tmp_path):
    adata, model = fitted(["1", "2", "3"])
    markers = analysis.markers(adata, adata.obs["mmidax_type"])
    write_report(tmp_path / "direct.html", adata, markers, model=model)
    uns = {"mmidax": summaries(adata, markers, open_cells(adata), model, "mmidax")}
    write_h5ad(AnnData(obs=adata.obs, obsm=dict(adata.obsm), uns=uns), tmp_path / "c.h5ad")
    cells = read_h5ad(tmp_path / "c.h5ad")
    write_report(tmp_path / "saved.html", cells, markers)
    direct, saved = Page(tmp_path / "direct.html"), Page(tmp_path / "saved.html")
    assert (saved.texts, saved.data, saved.genes) == (direct.texts, direct.data, direct.genes)
    write_report(tmp_path / "some.html", cells[::-2].copy(), markers)
    assert Page(tmp_path / "some.html").data["cells"] == list(cells.obs_names[::-2])


def test_conditions_without_counts_say_that_genes_were_not_tested(fitted, tmp_path):
    adata, _ = fitted(["a", "b"], n_cells=400)
    markers = analysis.markers(adata, adata.obs["mmidax_type"])
    obs = adata.obs.assign(group=adata.obs["donor"] % 2)
    cells = AnnData(obs=obs, obsm=dict(adata.obsm), uns=adata.uns)
    path = tmp_path / "report.html"
    tables = write_report(path, cells, markers, condition_key="group", sample_key="donor")
    assert set(tables) == {"differential_abundance", "state_shift"}
    assert any("Genes were not tested" in text for text in Page(path).texts)


def test_conditions_without_replicates_are_marked_and_said_once(fitted, tmp_path, caplog):
    cells, _ = fitted(["a", "b"], n_cells=400)
    cells.obs["group"] = np.where(cells.obs["donor"] < 4, "control", "treated")
    markers, path = analysis.markers(cells, cells.obs["mmidax_type"]), tmp_path / "report.html"
    write_report(path, cells, markers, condition_key="group", sample_key="group")
    texts = Page(path).texts
    assert {"not tested: no replicates", "Largest changes, not tested"} <= set(texts)
    assert "Volcano plots" not in texts and caplog.text.count("has no replicates") == 1
    assert any("given without p-values" in text for text in texts)


def test_without_replicates_a_response_of_every_type_is_among_the_largest_changes(fitted, tmp_path):
    """In one type, thirty genes go from no count to a few, and so have larger folds than that."""
    cells, _ = fitted(["a", "b"], n_cells=400)
    cells.obs["mmidax_type"] = np.repeat(["a", "b"], 200)
    treated, counts, rng = np.arange(400) % 2 == 1, cells.X.toarray(), np.random.default_rng(0)
    counts[:, 0] = rng.poisson(np.where(treated, 40, 1))
    counts[:, 1:31] = rng.poisson(0.2, (400, 30))
    counts[:200:2, 1:31] = 0
    cells.X, cells.obs["group"] = counts, np.where(treated, "treated", "control")
    markers, path = analysis.markers(cells, cells.obs["mmidax_type"]), tmp_path / "report.html"
    write_report(path, cells, markers, condition_key="group", sample_key="group")
    shown = Page(path).table("Largest changes, not tested")
    assert set(shown["Type"][shown["Gene"] == cells.var_names[0]]) == {"a", "b"}
    assert "q" not in shown
    assert "yes" not in set(shown["Could be ambient"][shown["Gene"] == cells.var_names[0]])


def test_what_says_nothing_or_repeats_is_left_out(fitted, tmp_path):
    cells, _ = fitted(["a", "b"])
    record = cells.uns["mmidax"]
    record["summary"] |= {"mode": "unsupervised", "n_labelled": 0}
    record["types"] = record["types"].assign(new=True, n_labelled=0, flag="")
    cells.obs["rna:donor"], cells.obs["rna:stage"] = cells.obs["donor"], -cells.obs["stage"]
    write_report(tmp_path / "r.html", cells, analysis.markers(cells, cells.obs["mmidax_type"]))
    page = Page(tmp_path / "r.html")
    assert not {"New", "Labelled", "Flag"} & set(page.table("Evidence for each type"))
    assert not [text for text in page.texts if "A flag" in text]
    offered = {column["name"] for column in page.data["columns"]}
    assert {"donor", "rna:stage"} <= offered and "rna:donor" not in offered


def test_a_point_of_the_comparison_with_labels_says_which_cells_it_is(full_report):
    traces = [trace for plots in Page(full_report.path).data["plots"] for trace in plots[0]["data"]]
    counts = full_report.cells.obs.value_counts(["cell_type", "mmidax_type"])
    label = next(label for label, name in counts[counts > 0].index if name == "__proto__")
    [squares] = [trace["text"] for trace in traces if trace.get("type") == "heatmap"]
    assert f"{label} × __proto__: {counts[label, '__proto__']} cells" in np.ravel(squares)
    [dots] = [trace["text"] for trace in traces if trace.get("name") == "Accuracy"]
    assert {label, "__proto__"} <= {text.rpartition(": ")[0] for text in dots}


def test_a_mapping_in_which_most_cells_look_new_says_what_to_do(fitted, tmp_path):
    cells, _ = fitted(["a", "b"])
    for novelty in (0.1, 0.9):
        cells.obs["mmidax_novelty"], cells.obs["mmidax_confidence"] = novelty, 1 - novelty
        write_mapping(tmp_path, cells, "mmidax")
        assert ("--adapt" in (tmp_path / "report.html").read_text("utf-8")) == (novelty > 0.5)


def test_a_run_that_kept_only_its_markers_profiles(fitted, tmp_path):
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
    assert "Consensus is under 80% for 1 type: “3”." in page.texts
    assert ", ".join(markers["feature"][:5]) in page.texts
    name, values = page.expression(0)
    means = profiles[profiles["feature"] == name].set_index("type")["mean"]
    expected = means[cells.obs["mmidax_type"][page.data["cells"]]]
    np.testing.assert_allclose(values, expected, atol=0.2)
    assert "mean of the type" in page.genes["note"]


def test_cells_of_a_finer_level_are_not_shown_with_the_fits_own_types(fitted, tmp_path):
    cells, model = fitted(["a", "b"])
    cells.obs["mmidax_type"] = np.array(["a.0", "a.1", "b"])[np.arange(150) % 3]
    markers = analysis.markers(cells, cells.obs["mmidax_type"])
    write_report(tmp_path / "report.html", cells, markers, model=model)
    page = Page(tmp_path / "report.html")
    assert [row[:2] for row in page.data["tables"][0]["rows"]] == [
        [x, "50"] for x in ("a.0", "a.1", "b")
    ]
    assert page.data["tables"][0]["header"] == ["Type", "Cells", "Markers"]
    assert not page.data["tree"]


def test_other_cells_than_the_fits_are_shown_with_their_own_numbers(fitted, tmp_path):
    cells, model = fitted(["a", "b", "c"])
    markers = analysis.markers(cells, cells.obs["mmidax_type"])
    fresh = cells[:90].copy()
    cells.uns["mmidax"] = summaries(cells, markers, open_cells(cells), model, "mmidax")
    pages = []
    for some in (fresh, cells[:90].copy()):
        write_report(tmp_path / "report.html", some, markers, model=model)
        pages.append(Page(tmp_path / "report.html"))
    sizes = fresh.obs["mmidax_type"].value_counts(sort=False)
    assert list(pages[0].table("Evidence for each type")["Cells"]) == list(map(str, sizes))
    assert any(f"of {sizes.min()} to {sizes.max()} cells" in text for text in pages[0].texts)
    assert pages[1].data == pages[0].data


def test_one_type(fitted, tmp_path):
    cells, model = fitted(["only"], n_cells=40)
    markers = analysis.markers(cells, cells.obs["mmidax_type"])
    options = {"model": model, "source": cells, "reference_key": "family"}
    write_report(tmp_path / "report.html", cells, markers, **options)
    page = Page(tmp_path / "report.html")
    assert any("form one type" in text for text in page.texts)
    assert "Genes that follow the state" in page.texts
    assert not {"nan", "nan%"} & {word for text in page.texts for word in text.split()}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"reference_key": "typo"}, "no column 'typo'"),
        ({"progression_key": "stage"}, "donors"),
        ({"condition_key": "stage"}, "column of samples"),
        ({"condition_key": "stage", "sample_key": "gradient"}, "cannot be compared"),
    ],
)
def test_a_mistake_leaves_the_earlier_report(fitted, tmp_path, options, message):
    cells, _ = fitted(["a", "b"])
    (tmp_path / "report.html").write_text("earlier")
    with pytest.raises(InputError, match=message):
        write_report(tmp_path / "report.html", cells, pd.DataFrame(), **options)
    assert (tmp_path / "report.html").read_text() == "earlier"


def test_an_earlier_versions_model_shows_the_genes_along_its_axes(tmp_path):
    saved = Path(__file__).parents[1] / "mmidas" / "saved" / "format-2"
    model, cells = mx.load(saved), read_h5ad(saved / "expected.h5ad")
    model.annotate(cells)
    markers = analysis.markers(cells, cells)
    write_report(tmp_path / "report.html", cells, markers, model=model)
    text = " ".join(Page(tmp_path / "report.html").texts)
    assert "Genes that follow the state" in text and "varies reproducibly" not in text

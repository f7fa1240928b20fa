"""The page in a real browser, which must neither log an error nor ask for any other file."""

import re
import shutil
import time

import numpy as np
import pandas as pd
import pytest
from anndata import AnnData
from matplotlib import colors, image
from mudata import MuData
from scipy.cluster import hierarchy

from mmidax import analysis
from mmidax.report import genes as genes_module
from mmidax.report import write_report

playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect
expect.set_options(timeout=30_000)

BROWSER = next(
    filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None
)
OFFLINE = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
MAP = "document.getElementById('map')"
FRONT = f"{MAP}.data.at(-1)"
WIDTH = f"(([a, b]) => b - a)({MAP}._fullLayout.xaxis.range)"
MIDDLE = "e => (b => [b.x + b.width / 2, b.y + b.height / 2])(e.getBoundingClientRect())"
TOUCH_SCREENS = [
    {"viewport": {"width": width, "height": height}, "has_touch": True, "is_mobile": True}
    for width, height in [(820, 1180), (390, 844)]
]

pytestmark = pytest.mark.skipif(BROWSER is None, reason="no Chromium on PATH")


@pytest.fixture(scope="module")
def browser():
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=BROWSER, args=[*OFFLINE, "--disable-quic"])


def is_own(request):
    """A blob is a picture that the page itself has drawn."""
    return request.is_navigation_request() or request.url.startswith("blob:")


@pytest.fixture
def device():
    return {"viewport": {"width": 1400, "height": 1000}}


@pytest.fixture
def visit(browser, device):
    page, faults = browser.new_page(**device, offline=True), []
    page.set_default_timeout(60_000)
    page.on("console", lambda message: message.type == "error" and faults.append(message.text))
    page.on("pageerror", lambda error: faults.append(error.stack))
    page.on("request", lambda sent: is_own(sent) or faults.append(sent.url))

    def open_page(path):
        page.goto(path.as_uri())
        page.wait_for_selector("body[data-ready]")
        return page

    yield open_page
    markup = page.locator("main :is(b, i, u, script)").count()
    page.close()
    assert (faults, markup) == ([], 0)


def pixel_of(page, index):
    """Where the map draws one of its points."""
    page.locator("#map").scroll_into_view_if_needed()
    script = f"""() => {{
        const map = document.getElementById('map'), box = map.getBoundingClientRect();
        const {{ xaxis: x, yaxis: y }} = map._fullLayout, trace = {FRONT};
        return [box.x + x._offset + x.l2p(trace.x[{index}]),
                box.y + y._offset + y.l2p(trace.y[{index}]), trace.customdata[{index}]];
    }}"""
    return page.evaluate(script)


def zoom_in(page):
    """Into a corner. Returns the width of the whole map."""
    whole, area = page.evaluate(WIDTH), page.locator("#map .nsewdrag")
    corners = {"source_position": {"x": 20, "y": 40}, "target_position": {"x": 90, "y": 110}}
    area.drag_to(area, **corners, force=True)
    page.wait_for_function(f"{WIDTH} < {whole / 2}")
    return whole


def finger(page):
    """Makes strokes through points. The browser goes by their stamps, however late they come."""
    session, clock = page.context.new_cdp_session(page), [time.time()]

    def touch(*strokes):
        clock[0] += 2
        for stroke in strokes:
            kinds = ["touchStart", *["touchMove"] * (len(stroke) - 1), "touchEnd"]
            for kind, places in zip(kinds, [*([point] for point in stroke), []], strict=True):
                # A stroke rests before it ends, or the page would glide on.
                clock[0] += 0.3 if len(stroke) > 1 and not places else 0.05
                points = [{"x": x, "y": y} for x, y in places]
                event = {"type": kind, "touchPoints": points, "timestamp": clock[0]}
                session.send("Input.dispatchTouchEvent", event)

    return touch


def figure(page, title):
    return page.locator(f"h3:text-is('{title}') + figure")


def rows_of(page, title):
    """A table as it is shown."""
    read = "rows => rows.map(row => [...row.cells].map(cell => cell.textContent))"
    header, *rows = figure(page, title).locator("tr").evaluate_all(read)
    return pd.DataFrame(rows, columns=header)


def drawn(page, title):
    """A plot's element, once it is drawn."""
    figure(page, title).scroll_into_view_if_needed()
    expect(figure(page, title).locator(".trace").first).to_be_attached()
    return figure(page, title).locator(".drawing")


def write(folder, cells, source=None, **options):
    markers = analysis.markers(cells if source is None else source, cells.obs["mmidax_type"])
    tables = write_report(folder / "report.html", cells, markers, source=source, **options)
    return folder / "report.html", tables


@pytest.fixture(scope="module")
def study(fitted, programmes, tmp_path_factory):
    """Three donors under three conditions, which the fit took out. Type 2 is mostly one donor's."""
    cells, _ = fitted(["0", "1", "2"], n_cells=900)
    types, rng = cells.obs["mmidax_type"], np.random.default_rng(0)
    counts = cells.X.toarray()
    cells.obs["treatment"] = np.array(["control", "low", "high"])[np.arange(900) % 3]
    cells.obs["donor"] = np.where(types == "2", "A", rng.choice(list("ABC"), 900))
    counts[:, 0] = rng.poisson(np.where(types == "1", 20, 0))
    counts[:, 1] = rng.poisson(np.where(types == "0", 20, 0))
    for gene, fold in [(2, 3), (3, 10)]:
        counts[:, gene] = rng.poisson(np.where(cells.obs["treatment"] == "high", 5 * fold, 5))
    cells.X, cells.var_names = counts, ["CD79A", "CD7", "MX1", "ISG15", *cells.var_names[4:]]
    cells.uns["mmidax"]["batch_key"] = "treatment"
    cells.uns["mmidax"]["programmes"] = programmes(
        ("0", 1, "interferon", ["ISG15", "MX1"]), ("1", 2, "interferon", ["MX1", "ISG15"])
    )
    options = {"condition_key": "treatment", "sample_key": "donor"}
    folder = tmp_path_factory.mktemp("study")
    return cells, *write(folder, cells, marker_lists={"B cell": ["CD79A"]}, **options)


def test_the_map_takes_every_colour(visit, full_report):
    page, cells = visit(full_report.path), full_report.cells
    offered = page.locator("#colour option").all_text_contents()
    assert {"Type", "Class", "Pseudotime", "State: main axis", "<u>group"} <= set(offered)
    values = {
        "State: axis 2": cells.obsm["X_mmidax_state"][:, 1],
        "gradient": cells.obs["gradient"],
    }
    values |= {"Confidence": cells.obs["mmidax_confidence"], "Novelty": cells.obs["mmidax_novelty"]}
    values["Doublet score"] = cells.obs["mmidax_doublet"]
    for name in offered:
        page.select_option("#colour", label=name)
        if name in values:
            rows, colours = page.evaluate(f"[{FRONT}.customdata, {FRONT}.marker.color]")
            np.testing.assert_allclose(colours, np.asarray(values.pop(name))[rows], rtol=1e-3)
    assert not values
    page.select_option("#colour", label="<u>group")
    expect(page.locator("#legend")).to_contain_text("<u>case")
    gene = full_report.best.iloc[0]
    page.fill("#gene", gene)
    expect(page.locator("#map .cbtitle")).to_have_text(gene)
    rows, colours = page.evaluate(f"[{FRONT}.customdata, {FRONT}.marker.color]")
    assert np.array_equal(np.array(colours) > 0, cells.to_df()[gene].iloc[rows] > 0)


def test_hover_click_and_zoom(visit, full_report):
    page, types = visit(full_report.path), full_report.cells.obs["mmidax_type"]
    x, y, _ = pixel_of(page, 0)
    page.mouse.move(x, y)
    expect(page.locator("#tooltip")).to_be_visible()
    cell, line = page.locator("#tooltip").text_content().split("\n")
    assert line == f"Type: {types[cell]}"
    page.mouse.click(x, y)
    expect(page.locator("#highlight")).to_be_checked()
    assert page.input_value("#type") == types[cell]
    assert page.evaluate(f"{FRONT}.x.length") == (types == types[cell]).sum()
    whole = zoom_in(page)
    page.select_option("#colour", label="Class")
    assert page.evaluate(WIDTH) < whole / 2


def test_choosing_a_type_fills_the_panel(visit, full_report):
    page = visit(full_report.path)
    for name in full_report.names:
        page.select_option("#type", label=name)
        expect(page.locator("#panel tbody td").first).to_have_text(full_report.best[name])
    for text in ("Supported", "doublets", "What differs", "Make-up", "<u>case", "Also follows"):
        expect(page.locator("#panel")).to_contain_text(text)
    page.locator("#panel").get_by_role("button", name="main", exact=True).click()
    assert page.input_value("#colour") == "State: main axis"
    page.select_option("#view", label="State of the type")
    own = full_report.cells.obs["mmidax_type"] == full_report.names[-1]
    drawn = page.evaluate(f"{FRONT}.x")
    expected = full_report.cells.obsm["X_mmidax_state"][own, 0]
    np.testing.assert_allclose(np.sort(drawn), np.sort(expected), rtol=1e-3)


def test_tables_sort_and_search_and_the_tree_folds(visit, full_report):
    page, names = visit(full_report.path), full_report.names
    table = page.locator("figure.table").first
    shown = table.locator("tbody tr:visible td:first-child")
    by_size = list(full_report.cells.obs["mmidax_type"].value_counts().index)
    for expected in (by_size[::-1], by_size):
        table.get_by_text("Cells", exact=True).click()
        expect(shown).to_have_text(expected)
    table.locator("input").fill("DOUBLETS")
    expect(shown).to_have_text([names[3]])
    leaves = page.locator("#tree .leaf")
    expect(leaves).to_have_count(4)
    page.locator("#tree circle").first.click()
    expect(leaves).to_have_count(2)
    page.click("#fold")
    expect(leaves).to_have_count(0)
    shown.click()
    expect(page.locator("#tree .chosen")).to_contain_text(names[3])
    page.click("#unfold")
    leaves.filter(has_text=names[0]).click()
    assert page.input_value("#type") == names[0]


def test_every_plot_is_drawn_with_names_as_they_are(visit, full_report):
    page, n_with_names = visit(full_report.path), 0
    for figure in page.locator("figure.plot").all():
        figure.scroll_into_view_if_needed()
        expect(figure.locator(".trace, .hm").first).to_be_attached()
        n_with_names += set(full_report.names) <= set(figure.locator("text").all_text_contents())
        if figure.locator("option").count() > 1:
            before = figure.locator(".drawing").inner_html()
            figure.locator("select").select_option(index=1)
            assert figure.locator(".drawing").inner_html() != before
    assert n_with_names >= 7


@pytest.mark.parametrize("has_webgl", [True, False])
def test_many_cells_in_space_are_drawn_with_or_without_webgl(
    visit, browser, fitted, tmp_path, has_webgl
):
    few, _ = fitted(["a", "b"])
    markers, rng = analysis.markers(few, few.obs["mmidax_type"]), np.random.default_rng(0)
    obsm = {"X_mmidax": rng.normal(size=(7000, 2)), "spatial": rng.random((7000, 2))}
    cells = AnnData(obs={"mmidax_type": ["a"] * 6995 + ["b"] * 5}, obsm=obsm, uns=few.uns)
    write_report(tmp_path / "report.html", cells, markers)
    if not has_webgl:
        script = """const own = HTMLCanvasElement.prototype.getContext;
            HTMLCanvasElement.prototype.getContext = function (kind, ...others) {
                return kind === "2d" ? own.call(this, kind, ...others) : null;
            };"""
        browser.contexts[-1].add_init_script(script)
    page = visit(tmp_path / "report.html")
    page.select_option("#view", label="Space")
    kind, rows = page.evaluate(f"[{FRONT}.type, {FRONT}.customdata]")
    assert has_webgl or kind == "scatter"
    assert len(rows) == 7000 if kind == "scattergl" else len(rows) <= 6000
    assert set(range(6995, 7000)) <= set(rows)
    x, y, _ = pixel_of(page, 0)
    page.mouse.move(x, y)
    expect(page.locator("#tooltip")).to_contain_text("Type: ")
    assert len(rows) == 7000 or f"{len(rows):,} of 7,000 cells" in page.inner_text("#map-note")


def test_the_map_shows_the_gene_in_the_box_or_says_why_not(visit, study):
    cells, path, _ = study
    page, title = visit(path), "#map .cbtitle"
    page.locator("#gene").press_sequentially("CD79A")
    expect(page.locator(title)).to_have_text("CD79A")
    assert page.input_value("#gene") == "CD79A"
    rows, colours = page.evaluate(f"[{FRONT}.customdata, {FRONT}.marker.color]")
    assert np.array_equal(np.array(colours) > 0, cells.obs["mmidax_type"].iloc[rows] == "1")
    page.mouse.move(*pixel_of(page, 899)[:2])
    expect(page.locator("#tooltip")).to_contain_text(re.compile(r"CD79A: \d\.?\d{0,2}$"))
    page.fill("#gene", "cd7")
    expect(page.locator(title)).to_have_text("CD7")
    page.locator("#gene").press_sequentially("0")
    expect(page.locator("#gene-note")).to_contain_text("--gene cd70")
    expect(page.locator("#gene-note")).to_be_in_viewport()
    expect(page.locator(title)).to_have_count(0)
    markers = analysis.markers(cells, cells.obs["mmidax_type"])
    page.fill("#gene", no_marker := cells.var_names[4:].difference(markers["feature"])[0])
    expect(page.locator(title)).to_have_text(no_marker)


def test_a_search_finds_every_marker_and_finding_and_rows_take_the_keyboard(visit, study):
    cells, path, tables = study
    page, markers = visit(path), analysis.markers(cells, cells.obs["mmidax_type"])
    gene = markers.query("type == '2' and rank == 9")["feature"].item()
    figure(page, "Evidence for each type").locator("input").fill(gene)
    assert "2" in set(rows_of(page, "Evidence for each type")["Type"])
    findings = figure(page, "Genes that differ")
    findings.locator("select").select_option("0")
    expected = tables["differential_expression"].query("type == '0' and q_value < 0.05")
    shown = rows_of(page, "Genes that differ")["Gene"]
    assert list(shown[:2]) == ["ISG15", "MX1"] and sorted(shown) == sorted(expected["feature"])
    findings.locator("tbody tr").first.press("Enter")
    expect(page.locator("#map .cbtitle")).to_have_text("ISG15")
    findings.locator("input").fill("isg15")
    assert set(rows_of(page, "Genes that differ")["Gene"]) == {"ISG15"}
    findings.locator("input").fill("ACTB")
    expect(findings.locator("output")).to_contain_text(re.compile("ACTB.*expression.csv"))
    page.locator("#tree .leaf", has_text="B cell").press("Enter")
    assert page.input_value("#type") == "1: B cell (suggested)"
    page.locator("#tree circle").last.press(" ")
    expect(page.locator("#tree .leaf")).to_have_count(0)
    page.keyboard.press("Enter")
    expect(page.locator("#tree .leaf")).to_have_count(3)


def test_the_map_follows_double_clicks_the_wheel_and_back(visit, study):
    page = visit(study[1])
    whole = zoom_in(page)
    page.select_option("#type", "2")
    page.wait_for_function(f"{WIDTH} > {0.9 * whole}")
    page.uncheck("#highlight")
    x, y, _ = pixel_of(page, 0)
    page.mouse.move(x, y)
    expect(page.locator("#tooltip")).to_be_visible()
    page.mouse.dblclick(x, y)
    page.wait_for_timeout(700)
    assert not page.is_checked("#highlight")
    zoom_in(page)
    page.locator("#map .nsewdrag").dblclick(force=True, delay=20)
    page.wait_for_function(f"{WIDTH} > {0.9 * whole}")
    top, width = page.evaluate(f"[scrollY, {WIDTH}]")
    page.mouse.wheel(0, 150)
    page.wait_for_function(f"scrollY > {top}")
    assert page.evaluate(WIDTH) == width
    page.fill("#gene", "CD7")
    expect(page.locator("#map .cbtitle")).to_have_text("CD7")
    zoom_in(page)
    width = page.evaluate(WIDTH)
    page.goto("about:blank")
    page.go_back()
    expect(page.locator("#map .cbtitle")).to_have_text("CD7")
    assert [page.input_value(name) for name in ("#gene", "#type")] == ["CD7", "2"]
    assert page.evaluate(WIDTH) == pytest.approx(width, rel=0.05)


def test_a_slow_double_click_shows_the_whole_map_and_chooses_nothing(visit, study):
    page = visit(study[1])
    x, y, _ = pixel_of(page, 0)
    page.mouse.move(x, y)
    expect(page.locator("#tooltip")).to_be_visible()
    page.mouse.click(x, y)
    expect(page.locator("#highlight")).to_be_checked()
    whole = page.evaluate(WIDTH)
    page.evaluate(f"Plotly.relayout({MAP}, {{'xaxis.range': [0, 0.1], 'yaxis.range': [0, 0.1]}})")
    page.mouse.down(click_count=2)
    page.mouse.up(click_count=2)
    page.wait_for_function(f"{WIDTH} > {0.9 * whole}")
    expect(page.locator("#highlight")).not_to_be_checked()


@pytest.mark.parametrize("device", TOUCH_SCREENS, ids=["tablet", "phone"])
def test_a_finger_chooses_zooms_goes_back_and_scrolls(visit, study):
    cells, path, _ = study
    page = visit(path)
    touch, whole = finger(page), page.evaluate(WIDTH)
    page.locator("#map").evaluate("map => map.scrollIntoView({block: 'center'})")
    touch([pixel_of(page, 0)[:2]])
    expect(page.locator("#highlight")).to_be_checked()
    cell = page.locator("#tooltip").text_content().split("\n")[0]
    assert page.input_value("#type")[0] == cells.obs["mmidax_type"][cell]
    assert page.evaluate("document.documentElement.scrollWidth") == page.viewport_size["width"]
    x, y = page.locator("#map").evaluate(MIDDLE)
    swipe = [(x - 10 * i, y - 10 * i) for i in range(6)]
    touch([page.locator("#map [data-val=zoom]").evaluate(MIDDLE)], swipe)
    page.wait_for_function(f"{WIDTH} < {whole / 2}")
    touch([(x, y)], [(x, y)])
    page.wait_for_function(f"{WIDTH} > {0.8 * whole}")
    for plot in (page.locator("#map"), drawn(page, "Volcano plots")):
        plot.evaluate("plot => plot.scrollIntoView({block: 'center'})")
        (x, y), top = plot.evaluate(MIDDLE), page.evaluate("scrollY")
        touch([(x, y - 20 * i) for i in range(6)])
        page.wait_for_function(f"scrollY > {top}")
        assert plot.evaluate("plot => plot._fullLayout.xaxis.autorange")


@pytest.mark.parametrize("device", TOUCH_SCREENS[1:], ids=["phone"])
def test_on_a_phone_long_labels_neither_overlap_nor_shrink_the_map(visit, fitted, tmp_path):
    names = [f"{i}: FCGR3A monocyte (suggested)" for i in range(9)]
    page = visit(write(tmp_path, fitted(names, n_cells=450)[0])[0])
    edges = (
        "all => all.map(e => (b => [b.left, b.top, b.right, b.bottom])(e.getBoundingClientRect()))"
    )
    [frame], labels, dots = (
        np.array(page.locator(f"#map {kind}").evaluate_all(edges))
        for kind in (".plot-container", ".annotation .bg", ".point")
    )
    overlaps = (labels[:, None, :2] < labels[:, 2:]).all(axis=2)
    assert len(labels) > 2 and (overlaps & overlaps.T).sum() == len(labels)
    assert frame[0] <= labels[:, 0].min() and labels[:, 2].max() <= frame[2]
    assert np.ptp(dots[:, :2], axis=0).max() > 0.55 * (frame[2] - frame[0])


def test_an_axis_colours_only_the_type_that_it_belongs_to(visit, study):
    cells, path, _ = study
    page = visit(path)
    page.select_option("#colour", "State: axis 1")
    for code, title in enumerate(["0 (interferon)", "1: B cell (suggested) (may be noise)"]):
        page.select_option("#type", index=code)
        page.uncheck("#highlight")
        expect(page.locator("#map .cbtitle")).to_have_text(f"axis 1 of type {title}")
        offered = page.locator("#colour option:checked").text_content()
        assert offered == f"State: axis 1 {title[title.rindex('(') :]}"
        own = np.flatnonzero(cells.obs["mmidax_type"] == str(code))
        assert sorted(page.evaluate(f"{FRONT}.customdata")) == list(own)
    shared = rows_of(page, "Programmes that several types share")
    assert shared.to_numpy().tolist() == [["interferon", "0, 1: B cell (suggested)"]]


def test_three_paired_conditions_that_the_fit_took_out(visit, study):
    cells, path, tables = study
    page, named = visit(path), {"0", "1: B cell (suggested)", "2"}
    text = page.inner_text("main")
    assert "in pairs" in text and "therefore hide what all types share of it" in text
    assert not re.search("batch|technical|each side needs", text, re.IGNORECASE)
    assert "9 samples: 3 in “control”, 3 in “high”, 3 in “low”" in text
    assert set(rows_of(page, "What differs")["Type"]) == named
    assert set(rows_of(page, "Evidence for each type")["Nearest"]) == named
    assert all(set(table["type"]) <= {"0", "1", "2"} for table in tables.values())
    why = rows_of(page, "Why some types were not tested").query("Type == '2'")
    why = why.set_index("Condition").loc["low"]
    assert list(why[:2]) == ["2", "1 of 3 in control, 1 of 3 in low"]
    assert set(why.iloc[2].split(", ")) == {
        f"{x} ({y}): 0" for x in "BC" for y in ("control", "low")
    }
    plot = drawn(page, "The share of each type")
    figure(page, "The share of each type").locator("select").select_option("low")
    low = cells.obs.query("treatment == 'low'")
    expected = pd.crosstab(low["mmidax_type"], low["donor"], normalize="columns").to_numpy()
    dots = np.reshape(plot.evaluate("plot => plot.data[2].y"), (3, 3))
    np.testing.assert_allclose(np.sort(dots), np.sort(expected), atol=1e-3)
    assert named <= set(plot.locator("text").all_text_contents())


def test_a_names_evidence_is_on_the_map_though_it_is_no_marker(
    visit, fitted, tmp_path, monkeypatch
):
    monkeypatch.setattr(genes_module, "N_GENES", (4, 4))
    cells, _ = fitted(["0", "1"])
    markers = analysis.markers(cells, cells.obs["mmidax_type"])
    gene = cells.var_names.difference(markers["feature"])[0]
    page = visit(write(tmp_path, cells, marker_lists={"x": [gene]})[0])
    page.locator("#panel").get_by_role("button", name=gene, exact=True).click()
    expect(page.locator("#map .cbtitle")).to_have_text(gene)


def test_each_figure_has_one_value_and_the_cells_that_it_rests_on(visit, fitted, tmp_path):
    cells, _ = fitted(["a", "b", "c"], n_cells=1500)
    record = cells.uns["mmidax"]
    record["types"] = record["types"].assign(supported=False, failed="valley")
    record["pruning"] = record["pruning"][-1:]
    links = {"type": "a", "other": ["b", "c"], "n_links": [40, 2], "shared": 0.2}
    record["connectivity"] = pd.DataFrame(links)
    cells.obs["mmidax_class_confidence"] = np.linspace(0, 1, 1500)
    cells.obs["mmidax_n_genes"] = cells.X.getnnz(axis=1)
    page = visit(write(tmp_path, cells)[0])
    types = rows_of(page, "Evidence for each type")
    assert list(types)[:6] == [
        "Type",
        "Cells",
        "Supported",
        "Fails on",
        "Consensus",
        "Cells checked",
    ]
    page.select_option("#type", "c")
    checked = f"Consensus75%Cells checked{record['types']['n_held_out'][2]}"
    expect(page.locator("#panel dl").first).to_contain_text(checked)
    assert types["Consensus"][2] == "75%" and not figure(page, "Types during training").count()
    page.select_option("#type", "a")
    dots = drawn(page, "The best markers of each type").evaluate("plot => plot.data[0].text")
    for row in page.locator("#panel table").first.locator("tbody tr").all()[:4]:
        gene, _, share, _ = row.locator("td").all_inner_texts()
        assert any(x.startswith(f"{gene.strip()} in a:") and x.endswith(share) for x in dots)
    paths = rows_of(page, "Types that run into each other")
    assert paths.iloc[:, :3].to_numpy().tolist() == [["a", "b", "40"], ["b", "a", "40"]]
    offered = page.locator("#colour option").all_text_contents()
    assert "Genes detected" in offered and not [name for name in offered if "mmidax" in name]


@pytest.mark.parametrize(("genes", "follows"), [("", False), ("Mki67 Top2a Cdk1", True)])
def test_two_general_genes_make_no_cell_cycle(visit, fitted, tmp_path, genes, follows):
    cells, _ = fitted(["a", "b"], n_cells=400)
    genes, counts = ["Stmn1", "Tuba1b", *genes.split()], cells.X.toarray()
    state = cells.obsm["X_mmidax_state"][:, :1]
    rates = 10 * np.exp(state / state.std())
    counts[:, : len(genes)] = np.random.default_rng(0).poisson(rates, (400, len(genes)))
    cells.X, cells.var_names = counts, [*genes, *cells.var_names[len(genes) :]]
    shown = rows_of(visit(write(tmp_path, cells)[0]), "Genes that follow the state")
    assert ("cell cycle" in shown.filter(["Also follows"]).to_csv()) == follows


def test_the_labels_of_small_types_in_a_row_lie_on_none_of_them(visit, fitted, tmp_path):
    """Three touch, one above another. The fourth is far off, and makes them small on the map."""
    few, _ = fitted(list("abcd"))
    centres = np.repeat([[0, 0], [0, 1], [0, 2], [9, 20]], 100, axis=0)
    places = centres + np.random.default_rng(0).uniform(-0.4, 0.4, centres.shape)
    obs = {"mmidax_type": np.repeat(list("abcd"), 100)}
    cells = AnnData(obs=obs, obsm={"X_mmidax": places}, uns=few.uns)
    write_report(tmp_path / "r.html", cells, analysis.markers(few, few.obs["mmidax_type"]))
    page = visit(tmp_path / "r.html")
    labels, dots = (
        np.array(page.locator(f"#map {kind}").evaluate_all(f"all => all.map({MIDDLE})"))
        for kind in (".annotation .bg", ".point")
    )
    assert len(labels) == 4 and np.linalg.norm(labels[:, None] - dots, axis=2).min() > 8


def test_no_type_can_be_tested(visit, fitted, tmp_path):
    cells, _ = fitted(list("abcde"), n_cells=60)
    cells.obs["donor"] = np.arange(60) % 4
    cells.obs["group"] = np.where(cells.obs["donor"] < 2, "control", "ill")
    page = visit(write(tmp_path, cells, condition_key="group", sample_key="donor")[0])
    assert rows_of(page, "What differs")["Finding"].str.contains("cells not tested").all()
    assert list(rows_of(page, "Why some types were not tested")["Type"]) == list("abcde")


def test_two_modalities_with_long_names_and_cells_that_lack_one(visit, fitted, tmp_path):
    long = [f"{'Layer 5 intratelencephalic neuron, ' * 3}{i}" for i in range(6)]
    cells, _ = fitted(long, n_cells=240)
    codes, rng = cells.obs["mmidax_type"].array.codes, np.random.default_rng(0)
    values = rng.normal(size=(240, 7)) + 4 * np.eye(7)[codes] - 4 * np.eye(7)[codes + 1]
    names = [f"Upstroke-to-downstroke ratio, spike {i}" for i in range(6)]
    ephys = AnnData(values * 10.0 ** np.arange(7), obs=cells.obs[[]])[20:].copy()
    ephys.var_names = [*names, cells.var_names[0]]
    state = cells.obsm["X_mmidax_state"]
    cells.obsm["X_mmidax_state_rna"] = state
    cells.obsm["X_mmidax_state_ephys"] = np.where(np.arange(240)[:, None] < 20, np.nan, state)
    rna = AnnData(cells.X, obs=cells.obs[[]], var=cells.var[[]])
    with pytest.warns():
        source = MuData({"rna": rna, "ephys": ephys})
    page = visit(write(tmp_path, cells, source)[0])
    text = page.inner_text("main")
    assert "from RNA and from electrophysiology. They agree 93.7%" in text
    assert "no electrophysiology for 20 cells" in text
    types = rows_of(page, "Evidence for each type")
    assert types["High in electrophysiology"][0].startswith(names[0])
    assert types["Low in electrophysiology"][0].startswith(names[1])
    page.locator("#panel table").nth(1).get_by_role("button", name=names[0]).click()
    expect(page.locator("#map .cbtitle")).to_have_text(names[0])
    page.select_option("#type", index=5)
    page.locator("#panel table").nth(1).get_by_role("button", name=ephys.var_names[6]).click()
    expect(page.locator("#map .cbtitle")).to_have_text(f"{ephys.var_names[6]} (electrophysiology)")
    assert sorted(page.evaluate(f"{MAP}.data[0].customdata")) == list(range(20))
    plot = drawn(page, "The best markers of each type")
    figure(page, "The best markers of each type").locator("select").select_option(index=1)
    assert plot.evaluate("plot => plot._fullLayout.yaxis._length") / 6 > 16
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def test_sections_open_on_the_tissue_with_each_label_on_its_domain(visit, fitted, tmp_path):
    """The domains are rings, so the middle of each lies in the innermost."""
    few, _ = fitted(["a", "b", "c"])
    places = np.random.default_rng(0).uniform(-1, 1, (3000, 2))
    rings = np.array(list("abc"))[np.digitize(np.hypot(*places.T), [0.4, 0.8])]
    obs = pd.DataFrame({"mmidax_type": rings, "slide": ["s1", "s2"] * 1500}).rename(str)
    uns = {"mmidax": few.uns["mmidax"] | {"keys": '{"section_key": "slide"}'}}
    cells = AnnData(obs=obs, obsm={"X_mmidax": places, "spatial": places}, uns=uns)
    write_report(tmp_path / "r.html", cells, analysis.markers(few, few.obs["mmidax_type"]))
    page = visit(tmp_path / "r.html")
    for section in ("s1", "s2"):
        assert page.input_value("#view") == f"Section {section}"
        front, labels = page.evaluate(f"[{FRONT}, {MAP}.layout.annotations]")
        assert set(obs["slide"].iloc[front["customdata"]]) == {section} and len(labels) == 3
        for label in labels:
            distances = np.hypot(
                np.array(front["x"]) - label["x"], np.array(front["y"]) - label["y"]
            )
            assert set(rings[front["customdata"]][distances.argsort()[:5]]) == {label["text"]}
        page.select_option("#view", "Section s2")


def test_a_thousand_types(visit, fitted, tmp_path):
    few, _ = fitted(["t0", "t1"])
    names, rng = [f"t{i}" for i in range(1200)], np.random.default_rng(0)
    centres = rng.normal(size=(1200, 2))
    record = {
        "types": pd.DataFrame({"type": names, "n_cells": 3}),
        "tree": hierarchy.linkage(centres),
    }
    cells = AnnData(
        obs={"mmidax_type": pd.Categorical(np.repeat(names, 3), names)},
        obsm={"X_mmidax": centres.repeat(3, axis=0) + rng.normal(0, 0.02, (3600, 2))},
        uns={"mmidax": few.uns["mmidax"] | record},
    )
    write_report(tmp_path / "r.html", cells, analysis.markers(few, few.obs["mmidax_type"]))
    page = visit(tmp_path / "r.html")
    assert page.locator("#legend button").all_text_contents() == names
    with page.expect_download() as download:
        page.locator("#map .modebar-btn").first.dispatch_event("click")
    picture = image.imread(download.value.path(), "png")[::4, 2000::4, :3]
    shades, sizes = np.unique(picture.reshape(-1, 3) @ [1, 1e3, 1e6], return_counts=True)
    assert (sizes >= 25).sum() > 1000 and np.isclose(
        shades, np.dot(colors.to_rgb("#1f77b4"), [1, 1e3, 1e6])
    ).any()
    types = figure(page, "Evidence for each type")
    expect(types.locator("output")).to_contain_text("1,000 of 1,200 rows")
    types.locator("input").fill("t1199")
    types.locator("tbody tr").click()
    expect(page.locator("#map .annotation")).to_have_text(["t1199"])
    expect(page.locator("#tree .chosen")).to_contain_text("t1199")
    label = page.locator("#map .annotation .bg").bounding_box()
    assert all(pixel_of(page, i)[1] > label["y"] + label["height"] for i in range(3))
    assert page.evaluate(f"{FRONT}.marker.size > 2 * {MAP}.data[1].marker.size")

"""The page in a real browser, which must neither log an error nor ask for any other file."""

import shutil

import numpy as np
import pytest
from anndata import AnnData

from mmidax import analysis
from mmidax.report import write_report

playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect
expect.set_options(timeout=30_000)

BROWSER = next(
    filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None
)
OFFLINE = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
FRONT = "document.getElementById('map').data.at(-1)"

pytestmark = pytest.mark.skipif(BROWSER is None, reason="no Chromium on PATH")


@pytest.fixture(scope="module")
def browser():
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=BROWSER, args=[*OFFLINE, "--disable-quic"])


@pytest.fixture
def visit(browser):
    page, faults = browser.new_page(viewport={"width": 1400, "height": 1000}, offline=True), []
    page.set_default_timeout(60_000)
    page.on("console", lambda message: message.type == "error" and faults.append(message.text))
    page.on("pageerror", lambda error: faults.append(error.stack))
    page.on("request", lambda sent: sent.is_navigation_request() or faults.append(sent.url))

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
    width = "(([a, b]) => b - a)(document.getElementById('map')._fullLayout.xaxis.range)"
    whole = page.evaluate(width)
    page.locator("#map .nsewdrag").drag_to(
        page.locator("#map .nsewdrag"),
        source_position={"x": 200, "y": 150},
        target_position={"x": 350, "y": 300},
        force=True,
    )
    page.wait_for_function(f"{width} < {whole / 2}")
    page.select_option("#colour", label="Class")
    assert page.evaluate(width) < whole / 2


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
        table.locator("th", has_text="Cells").click()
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

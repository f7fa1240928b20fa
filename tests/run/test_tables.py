"""What a new report does with the tables of an earlier one."""

import pandas as pd
import pytest

from mmidax.run.tables import discard_report_tables, write_report_tables

GENES, SHARES, NAMES = "differential_expression", "differential_abundance", "suggested_names"


@pytest.fixture
def report(tmp_path):
    """Writes tables that hold `text`, and gives the last line of each table in the run."""

    def write(text, *names, inputs=()):
        write_report_tables(tmp_path, dict.fromkeys(names, pd.DataFrame({"x": [text]})), inputs)
        return {
            str(path.relative_to(tmp_path)).removeprefix("report_tables/")[:-4]: lines[-1]
            for path in tmp_path.rglob("*.csv")
            if (lines := path.read_text().splitlines())
        }

    return write


def test_no_table_of_an_earlier_design_stays(report, tmp_path):
    report("first", GENES, SHARES, NAMES)
    (tmp_path / "report_tables/notes.csv").write_text("mine")
    assert report("second", SHARES) == {SHARES: "second", NAMES: "first", "notes": "mine"}
    assert report("third", NAMES) == {NAMES: "third", "notes": "mine"}


def test_typed_names_stay_until_the_types_change(report, tmp_path):
    report("first", NAMES)
    (tmp_path / f"report_tables/{NAMES}.csv").write_text("mine")
    for text in ("second", "third"):
        assert report(text, NAMES) == {NAMES: "mine", f"{NAMES}_2": text}
    discard_report_tables(tmp_path)
    assert report("") == {f"edited_tables/{NAMES}": "mine"}


def test_other_tables_that_were_typed_into_are_moved(report, tmp_path):
    for text in ("one", "two"):
        report("first", GENES)
        (tmp_path / f"report_tables/{GENES}.csv").write_text(text)
    kept = {f"edited_tables/{GENES}": "one", f"edited_tables/{GENES}_2": "two"}
    assert report("second", GENES) == {GENES: "second", **kept}


def test_a_report_keeps_its_own_input(report, tmp_path):
    report("first", "pseudotime")
    found = report("second", "pseudotime", inputs=[tmp_path / "report_tables/pseudotime.csv"])
    assert found == {"pseudotime": "first", "pseudotime_2": "second"}

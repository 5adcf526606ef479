"""Tables as they come: missing cells, categories, dates, workbooks, real targets and groups."""

import datetime
import gzip

import numpy as np
import openpyxl
import pandas as pd
import pytest
from sklearn import datasets
from sklearn.metrics import r2_score

from spikerig import InputError
from spikerig.features import EchoStateClassifier, EchoStateReservoir
from spikerig.host.data.table_columns import read_columns
from spikerig.host.data.tables import read_table
from spikerig.host.features import extraction, report, scoring

MIXED = """\
size,ok,seen,site,kind
1.5,yes,2024-01-31,north,a
,No,1970-01-03,south,b
-3,YES,,North,a
4,,2024-02-01,,b
5,no,2000-01-01,south,a
"""
MIXED_VALUES = [
    [1.5, 1, 19753, 0],
    [np.nan, 0, 2, 1],
    [-3, 1, np.nan, 0],
    [4, np.nan, 19754, np.nan],
    [5, 0, 10957, 1],
]
QUICK = ("--method", "esn", "--set", "neurons=20")


@pytest.fixture
def read(tmp_path):
    def read_text(text, *args, **options):
        (tmp_path / "t.csv").write_bytes(text.encode() if isinstance(text, str) else text)
        return read_table(tmp_path / "t.csv", *args, **options)

    return read_text


@pytest.mark.parametrize(
    ("content", "options", "remark"),
    [
        (MIXED, {}, None),
        (gzip.compress(MIXED.encode(), mtime=0), {}, None),
        (MIXED.encode("utf-16"), {"encoding": "utf-16"}, None),
        (MIXED.partition("\n")[2], {}, "Row 1 was read as data"),
        ("A title\n" + MIXED.partition("\n")[2], {}, "starts in row 2"),
        (MIXED.replace("kind\n", "kind\nmm,,date,,\n"), {}, "Row 2 was passed over, as the columns' units"),
        (MIXED.replace("kind\n", "kind\n-,,,,\n"), {}, "Row 2 was passed over, as the columns' units"),
        (MIXED.replace("4,,", "size,ok,seen,site,kind\n4,,"), {}, "Row 5 was passed over, as a repeat"),
        (MIXED + "Total,,,,\n", {}, "Row 7 was passed over"),
        (MIXED + "Source: ours\n", {}, "Row 7 was passed over, as notes"),
    ],
)
def test_one_table_in_many_forms(read, content, options, remark):
    table = read(content, "last", **options)
    np.testing.assert_array_equal(table.values, MIXED_VALUES)
    assert table.labels.tolist() == list("ababa")
    assert [each.holds for each in table.treatments] == ["numbers", "booleans", "dates", "categories", "classes"]
    assert [each.missing for each in table.treatments] == [1, 1, 1, 1, 0]
    assert remark is None or remark in table.remarks[0]


def test_a_workbook(tmp_path):
    workbook = openpyxl.Workbook()
    workbook.active.append(["only a note"])
    sheet = workbook.create_sheet("Data")
    sheet.append(["size", "ok", "seen", "site", "kind"])
    sheet.append([1.5, True, datetime.date(2024, 1, 31), "north", 1])
    sheet.append(["#N/A", False, datetime.datetime(1970, 1, 3), "south", 2])
    sheet.append([-3, True, None, "North", 1])
    sheet.append([4, None, datetime.date(2024, 2, 1), None, 2])
    sheet.append(["5", False, datetime.date(2000, 1, 1), "south", 1])
    workbook.save(tmp_path / "t.xlsx")
    table = read_table(tmp_path / "t.xlsx", "kind", sheet="data")
    np.testing.assert_array_equal(table.values, MIXED_VALUES)
    assert table.labels.tolist() == list("12121")
    with pytest.raises(InputError, match=r"no sheet called 'x'\. It has: Sheet, Data"):
        read_table(tmp_path / "t.xlsx", sheet="x")


@pytest.mark.parametrize(
    ("cells", "options", "values"),
    [
        (["13/01/1970", "02/01/1970"], {}, [12, 1]),
        (["1/13/1970", "2/1/1970"], {}, [12, 31]),
        (["03/01/1970", "02/01/1970"], {"dates": "mdy"}, [59, 31]),
        (["03.01.1970", "02.01.1970"], {}, [2, 1]),
        (["3 Jan 1970", "February 1, 1970"], {}, [2, 31]),
        (["1970-01-02T12:00:00Z", "1970-01-02 18:00+06:00"], {}, [1.5, 1.5]),
        (["06:30", "1:15 PM"], {}, [6.5, 13.25]),
        (["12 %", "-0.5%"], {}, [12, -0.5]),
        (["$1,200.50", "-$3"], {}, [1200.5, -3]),
        (["(5)", "7-"], {}, [-5, -7]),
        (["None", "2"], {}, [np.nan, 2]),
        (["3_1", "4_2"], {}, [0, 1]),
        (["30", "4"], {"categories": ["x"]}, [0, 1]),
    ],
)
def test_a_columns_values(read, cells, options, values):
    table = read(f"x;y\n{cells[0]};1\n{cells[1]};2\n", **options)
    np.testing.assert_array_equal(table.values[:, 0], values)


@pytest.mark.parametrize(
    ("text", "options", "n_rows"),
    [
        ("1,,a\n2,3,b\n4,5,a\n6,7,b\n", {}, 4),
        ("p,x\ne,y\np,y\ne,x\np,x\ne,y\n", {}, 6),
        ("kind,400,410\na,1,2\na,3,4\nb,5,6\nb,7,8\n", {}, 4),
        ("400,410\n1,2\n3,5\n", {"header": True}, 2),
        ("5,1,a\n2,3,b\n4,7,a\n", {"label": "3"}, 3),
    ],
)
def test_no_row_of_data_is_taken_for_a_header_or_the_reverse(read, text, options, n_rows):
    assert len(read(text, **options).values) == n_rows


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("code", [f"S{i:03}" for i in range(30)]),
        ("patient_id", np.arange(30) // 3),
        ("PatientID", [f"p{i // 3}" for i in range(30)]),
        ("Id", [*range(29), None]),
        ("when", pd.date_range("2024-01-01", periods=30)),
    ],
)
def test_an_identifier_is_a_feature_only_if_asked_for(read, name, values):
    text = pd.DataFrame({"x": np.linspace(0, 1, 30), name: values}).to_csv(index=False)
    table = read(text)
    assert (table.columns, table.treatments[1].role, list(table.text)) == (["x"], "left out", [name])
    assert read(text, use=[name]).columns == ["x", name]


@pytest.mark.parametrize(
    ("labels", "task", "is_regression"),
    [
        (np.arange(40) / 8, None, True),
        (np.arange(40) ** 2, None, True),
        (np.arange(40) // 2, None, False),
        (np.arange(40) % 3 / 2, None, False),
        (np.arange(40) % 3, "regress", True),
    ],
)
def test_many_different_numbers_are_real_targets(read, labels, task, is_regression):
    table = read(pd.DataFrame({"x": np.linspace(0, 1, 40), "y": labels}).to_csv(index=False), "y", task=task)
    assert table.is_regression == is_regression
    assert np.array_equal(table.labels.astype(float), labels)


def test_each_fold_fills_and_encodes_from_its_own_rows(read):
    class Spy(EchoStateReservoir):
        def fit(self, X, y=None):  # noqa: N803
            fitted_on.append(X)
            return super().fit(X)

    fitted_on = []
    sizes = [*(np.arange(18) ** 2 + 0.5), None, None]
    frame = pd.DataFrame({"x": sizes, "site": ["rare", *["u", "v", "v"] * 6, "u"], "y": ["a", "b"] * 10})
    extraction.extract(read(frame.to_csv(index=False), "y"), Spy(neurons=5))
    for rows, (train, _) in zip(fitted_on[1:], scoring.folds(frame["y"].to_numpy(str), seed=0), strict=True):
        own = frame.iloc[train]
        assert rows[:, 0].tolist() == own["x"].fillna(own["x"].median()).tolist()
        assert rows.shape[1] == 1 + own["site"].nunique()


def test_groups_stop_a_patient_from_giving_the_label_away(cli, tmp_path):
    rng = np.random.default_rng(0)
    patients = np.arange(200) // 10
    frame = pd.DataFrame(rng.normal(size=(20, 30))[patients] + rng.normal(0, 0.01, (200, 30))).add_prefix("x")
    frame.assign(who=[f"p{i}" for i in patients], ill=patients % 4 == 0).to_csv(tmp_path / "t.csv", index=False)
    command = ("features", tmp_path / "t.csv", "--label", "ill", *QUICK)
    leaking = cli(*command).data
    assert leaking["accuracy_raw"] == 1
    assert "'who' has only one label" in leaking["notices"][0]
    grouped = cli(*command, "--group", "who").data
    assert max(grouped["accuracy"], grouped["accuracy_raw"]) < 0.85
    assert grouped["commonest_class_share"] == 0.75


def test_real_targets_among_users_text(cli, tmp_path):
    x = np.random.default_rng(0).uniform(-2, 2, 80)
    frame = pd.DataFrame({"x": x, "<i>site</i>": ["=u", "é"] * 40, "=name": [f"=<b>{i}" for i in range(80)]})
    frame.assign(y=np.r_[np.nan, x[1:] ** 2]).to_csv(tmp_path / "t.csv", index=False, encoding="cp1252")
    outputs = ("--out", tmp_path / "f.csv", "--report", tmp_path / "r.html")
    data = cli("features", tmp_path / "t.csv", "--label", "y", "--encoding", "cp1252", *QUICK, *outputs).data
    assert (data["r2"] > 0.95, data["r2_raw"] < 0.1, data["accuracy"]) == (True, True, None)
    assert [column["role"] for column in data["columns"]] == ["feature", "feature", "left out", "label"]
    assert pd.read_csv(tmp_path / "f.csv")["'=name"].tolist() == [f"'=<b>{i}" for i in range(80)]
    html = (tmp_path / "r.html").read_text(encoding="utf-8")
    assert ("&lt;i&gt;site" in html, "<i>site" in html, "<b>" in html) == (True, False, False)


def test_the_mean_credit_of_real_targets_is_r_squared():
    truth, answers = np.random.default_rng(0).normal(size=(2, 50, 3)) * [1, 10, 100]
    assert scoring.credits(answers, truth, is_regression=True).mean() == pytest.approx(r2_score(truth, answers))


def test_probabilities_are_calibrated():
    x, labels = datasets.make_moons(2300, noise=0.35, random_state=0)
    model = EchoStateClassifier().fit(x[:300], labels[:300])
    confidence = model.predict_proba(x[300:]).max(axis=1)
    assert confidence.mean() == pytest.approx(model.score(x[300:], labels[300:]), abs=0.04)


def test_a_boolean_that_gives_the_label_away_is_pointed_out(read):
    rows = "".join(f"{i * 0.7},{('no', 'yes')[i % 2]},{i % 2}\n" for i in range(8))
    assert "'alive' has only one label" in read("x,alive,kind\n" + rows, label="kind").remarks[0]


@pytest.mark.parametrize(("n_right", "is_doubted"), [(55, True), (70, False)])
def test_beating_the_raw_columns_is_not_taken_for_beating_chance(n_right, is_doubted):
    truth = np.arange(100) % 2
    answers = np.where(np.arange(100) < n_right, truth, 1 - truth)
    found = scoring.compare(answers, 1 - truth, truth, is_regression=False, units=None)
    assert ("not shown to beat" in report.scores(found, "esn", "").text) == is_doubted


def test_a_full_stop_after_a_class_does_not_make_another_class(read):
    table = read("x,outcome\n1.5,well.\n2.5,worse\n0.5,well\n", "outcome")
    assert table.labels.tolist() == ["well", "worse", "well"]


def test_one_stray_spelling_changes_neither_the_name_of_a_category_nor_its_code(tmp_path):
    cells = pd.DataFrame({"site": ["SOUTH", "north", "south", "north", "south", "south"]})
    column = read_columns(tmp_path, cells, decimal=None, dates=None)["site"]
    assert column.names == ["north", "south"]
    assert column.values.tolist() == [1, 0, 1, 0, 1, 1]

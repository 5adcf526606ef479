"""Pools and reservoirs as feature extractors, the tables that they read, and the `features` command."""

import csv

import numpy as np
import pandas as pd
import pytest
from sklearn import datasets
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

from spikerig import InputError
from spikerig.features import EchoStateClassifier, EchoStateRegressor, EchoStateReservoir, SpikingPool
from spikerig.host.data.tables import read_table, write_table
from spikerig.host.features import extraction, measures, scoring
from spikerig.host.learning.statistics import paired_difference
from spikerig.sim.backend import find_backend

IRIS = datasets.load_iris(return_X_y=True)
CIRCLES = datasets.make_circles(300, noise=0.1, factor=0.5, random_state=0)
SMALL = EchoStateReservoir(neurons=20)
CLEAN = "width,height,kind\n1.5,2000.25,é\n-3,0.125,猫\n"


def save(path, rows, labels=None, **more):
    frame = pd.DataFrame(rows).add_prefix("x").assign(**more)
    if labels is not None:
        frame = frame.assign(Kind=labels)
    frame.to_csv(path, index=False)
    return path


@pytest.mark.parametrize(
    "estimator",
    [
        SpikingPool(False, neurons=12, steps=40),
        SpikingPool(neurons=12, steps=40),
        SMALL,
        EchoStateReservoir(True, neurons=10, epochs=1),
        EchoStateClassifier(SMALL),
        EchoStateRegressor(SMALL, readout="rls"),
    ],
    ids=repr,
)
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
def test_scikit_learns_checks(estimator):
    check_estimator(estimator)


@pytest.mark.parametrize(("method", "chip"), [*((method, None) for method in extraction.METHODS), ("stdp", "loihi2")])
def test_a_rows_features_do_not_depend_on_the_other_rows(method, chip):
    rows = IRIS[0]
    order = np.random.default_rng(0).permutation(150)
    extractor = extraction.transformer(method, chip=chip).fit(rows)
    features = extractor.transform(rows)
    assert len(np.unique(features, axis=0)) > 100
    assert np.allclose(extractor.transform(rows[order]), features[order], rtol=0, atol=1e-12)
    assert np.allclose(extractor.transform(rows[140:141]), features[140], rtol=0, atol=1e-12)


@pytest.mark.parametrize(
    ("data", "least"),
    [
        (CIRCLES, 0.9),
        (datasets.make_moons(300, noise=0.2, random_state=0), 0.9),
        (IRIS, 0),
        (datasets.load_wine(return_X_y=True), 0),
    ],
)
def test_the_default_pool_is_worth_using(data, least):
    scores = scoring.cross_validate(SpikingPool(), *data, seed=0)
    assert scores.value >= max(least, scores.raw - 0.03)


def test_nothing_leaks_between_folds():
    noise = np.random.default_rng(0).normal(size=(300, 4))
    assert scoring.cross_validate(SpikingPool(), noise, np.repeat([0, 1], 150), seed=0).value < 0.6


def test_a_grid_search_with_named_features():
    rows, labels = pd.DataFrame(CIRCLES[0], columns=["a", "b"]), CIRCLES[1]
    pipeline = make_pipeline(SpikingPool(steps=60), StandardScaler(), LogisticRegression()).set_output(
        transform="pandas"
    )
    search = GridSearchCV(pipeline, {"spikingpool__neurons": [2, 40]}, cv=3).fit(rows, labels)
    pool = search.best_estimator_[0]
    assert (pool.neurons, list(pool.feature_names_in_)) == (40, ["a", "b"])
    assert list(pool.transform(rows).columns) == list(pool.get_feature_names_out())


def test_features_are_the_state_at_which_reservoirpy_settles():
    extractor = EchoStateReservoir(True, neurons=15).fit(IRIS[0])
    assert np.abs(extractor.reservoir_.a - 1).max() > 0.05
    held = np.repeat(extractor.scaler_.transform(IRIS[0][:1]), 1000, axis=0)
    assert np.allclose(extractor.reservoir_.run(held)[-1], extractor.transform(IRIS[0][:1])[0], atol=1e-6)


def test_both_readouts_find_the_same_weights():
    batch, online = (EchoStateClassifier(SMALL, readout=kind).fit(*CIRCLES) for kind in ("least-squares", "rls"))
    assert np.allclose(batch.readout_.Wout, online.readout_.Wout, atol=1e-6)
    assert batch.score(*CIRCLES) > 0.9


@pytest.mark.parametrize(
    ("estimator", "message"),
    [
        (SpikingPool(gain=0.01, bias=-1000), "silent.*raise"),
        (SpikingPool(False, weight=8), "saturates.*lower"),
        (EchoStateReservoir(spectral_radius=5), "does not settle"),
        (EchoStateReservoir(target="lava"), "no spikes"),
        (EchoStateReservoir(target=find_backend("reference")), "cannot run on reference"),
    ],
)
def test_a_useless_extractor_says_what_to_change(estimator, message):
    with pytest.raises(InputError, match=message):
        estimator.fit_transform(IRIS[0][::30])


def test_the_best_pair_is_the_one_that_only_works_together():
    groups = np.repeat([0, 1], 100)
    x = np.random.default_rng(0).normal(size=(200, 5))
    x[:, 0] += groups  # the best on its own
    x[:, 3] = x[:, 1] + 0.2 * groups + 0.02 * x[:, 3]
    assert measures.best_pair(x, groups) == (1, 3)


def test_the_paired_interval_covers_the_truth():
    draws = np.random.default_rng(0).random((2000, 150))
    found = [paired_difference(x < 0.8, (x > 0.05) & (x < 0.9)) for x in draws]
    assert 0.93 < np.mean([d.low <= 0.05 <= d.high for d in found]) < 0.98


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n\r\n"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", ";").replace(".", ","),
        "Cats, by size\n\n" + CLEAN,
        "Cats;;\n;;\nwidth;height;KIND;\n1,5;2.000,25;é;\n;;;\n\u22123;0,125;猫;\n",
        'width, height, kind\n1.5, "2,000.25", e\u0301\n-3, 0.125, 猫 ',
        'width,height,kind\n"1,5","2000,25",é\n-3,"0,125",猫\n',
        ",width,height,kind\n0,1.5,2000.25,é\n1,-3,0.125,猫\n",
    ],
)
def test_tables_as_people_save_them(tmp_path, text):
    (path := tmp_path / "t.csv").write_bytes(text.encode())
    table = read_table(path, "Kind")
    assert (table.columns, table.values.tolist()) == (["width", "height"], [[1.5, 2000.25], [-3, 0.125]])
    assert table.labels.tolist() == ["é", "猫"]


@pytest.mark.parametrize(
    ("data", "label", "message"),
    [
        (b"a,b\n1,2\n\n3,4\n5,6\n7,8\n9,<2\n", None, "row 7, column 'b': '<2' is not.*--category or --keep"),
        (b"a,b\n1,01/02/2024\n3,03/02/2024\n", None, "column 'b', row 2: in 01/02/2024.*--dates"),
        (b"a,b\n1,13/02/2024\n3,02/14/2024\n", None, "row 3, column 'b': '02/14/2024' is not a date"),
        (b"a,b\n1,2024-02-01\n3,2024-02-30\n", None, "row 3, column 'b': '2024-02-30' is not a date"),
        (b"a,b\n1,2\n3,inf\n", None, "row 3, column 'b': 'inf' is not"),
        (b"a,b\nu,x\nv,y\nw,x\n", "b", "no feature. 'a'.*seldom recur"),
        (b"a,b\n1,NA\n3,\n", "b", "column 'b': every label is missing"),
        (b"a,b\n1,2\n3,4,5\n6,7\n", None, "row 3, column 3"),
        (b"a;b\n1,234;2\n", None, "--decimal"),
        (b"a;b\n1,5;2,5\n1.5;2\n", None, "row 3, column 'a'"),
        (b"a,,c\n1,2,3\n4,5,6\n", None, "row 2, column 2: the header has no name"),
        (b"PK\x03\x04", None, "not a readable .xlsx"),
        (b"\xd0\xcf\x11\xe0", None, "old .xls"),
        (b"\x1f\x8b\x08\x00", None, "damaged or cut short"),
        (b"a,a\n3,4\n", None, "two columns"),
        (b"a,b\n3,4\n", "c", "no columns called 'c'"),
        (b"a,b\n3,\xe9\n", "b", "not UTF-8 text.*--encoding"),
        (b"", None, "header"),
    ],
)
def test_a_bad_table_gets_its_row_and_column(tmp_path, data, label, message):
    (path := tmp_path / "t.csv").write_bytes(data)
    with pytest.raises(InputError, match=message):
        read_table(path, label)


def test_case_sets_only_short_labels_apart(tmp_path):
    (tmp_path / "t.csv").write_text("a,b\n1,Setosa\n2,setosa\n3,Aa\n4,AA\n")
    assert read_table(tmp_path / "t.csv", "b").labels.tolist() == ["Setosa", "Setosa", "Aa", "AA"]


def test_text_is_never_written_as_a_formula(tmp_path):
    write_table(tmp_path / "t.csv", {"=a": np.array(["=1+1", "-1", "@x", "-1+A1"])})
    assert (tmp_path / "t.csv").read_text().split() == ["'=a", "'=1+1", "-1", "'@x", "'-1+A1"]


def test_text_stays_text_wherever_a_spreadsheet_splits_the_row(tmp_path):
    cells = ["a;=1+1", "b\t@x", "c\n-1+A1", 'd;"+A1', "e, -1;-2.5", "f-g"]
    write_table(tmp_path / "t.csv", {"x": np.arange(6), "note": np.array(cells)})
    written = pd.read_csv(tmp_path / "t.csv")["note"].tolist()
    assert written == ["a;'=1+1", "b\t'@x", "c\n'-1+A1", "d;'\"+A1", "e, -1;-2.5", "f-g"]


@pytest.mark.parametrize("missing", ["NA", "N/A", "#N/A", "#REF!", "<NA>", "NaN", "nan", "NULL", "\\N", "?", ".", "-"])
def test_a_missing_label_is_no_class(tmp_path, missing):
    labels = IRIS[1].astype(str).astype(object)
    labels[[2, 60, 110]] = missing
    table = read_table(save(tmp_path / "t.csv", IRIS[0], labels), "Kind")
    assert np.setdiff1d(np.arange(150), table.labelled_rows).tolist() == [2, 60, 110]
    assert set(table.labels[table.labelled_rows]) == {"0", "1", "2"}
    assert "missing in 3 rows, first in row 4" in table.remarks[0]


@pytest.mark.parametrize("classes", [["None", "Mild"], ["Na", "K"], ["-", "+"]])
def test_classes_that_only_look_missing_are_kept(tmp_path, classes):
    assert read_table(save(tmp_path / "t.csv", IRIS[0][:2], classes), "Kind").labels.tolist() == classes


def test_noise_beside_row_numbers_scores_as_noise(cli, tmp_path):
    noise = np.random.default_rng(0).normal(size=(150, 3))
    table = save(tmp_path / "t.csv", noise, IRIS[1], Id=np.arange(1, 151))
    command = ("features", table, "--label", "Kind", "--method", "esn", "--set", "neurons=20")
    data = cli(*command, "--out", tmp_path / "f.csv").data
    assert max(data["accuracy"], data["accuracy_raw"]) < 0.5
    assert data["row_numbers"] == ["Id"]
    assert pd.read_csv(tmp_path / "f.csv")["Id"].tolist() == list(range(1, 151))
    assert cli(*command, "--use", "id").data["accuracy_raw"] > 0.9


@pytest.mark.parametrize(
    ("name", "values", "is_feature"),
    [
        ("X", np.arange(30), False),
        ("case", 1030.0 - np.arange(30), False),
        ("shuffled", np.random.default_rng(0).permutation(30) + 1, False),
        ("filtered", np.flatnonzero(np.arange(45) % 3), False),
        ("PassengerId", np.arange(30) ** 3, False),
        ("sample_id", np.arange(30) * 77 % 1000, False),
        ("rank", np.random.default_rng(0).permutation(30) + 1, True),
        ("lipid", np.arange(30) ** 2, True),
        ("age", np.arange(30) // 2, True),
        ("body mass index", np.arange(30) + 0.5, True),
    ],
)
def test_only_a_column_that_numbers_the_rows_is_left_out(tmp_path, name, values, is_feature):
    table = read_table(save(tmp_path / "t.csv", IRIS[0][:30], **{name: values}))
    assert (name in table.columns) == is_feature
    assert (name in table.text) != is_feature
    assert table.values.shape == (30, len(table.columns))


def test_features_of_a_labelled_table(cli, tmp_path):
    labels = np.array(["<b>猫</b>", "=1+1", "$x$"])[IRIS[1]]
    table = save(tmp_path / "t.csv", IRIS[0], labels, constant=7, id=[f"n{i}" for i in range(150)])
    out, page = tmp_path / "f.csv", tmp_path / "r.html"
    answer = cli("features", table, "--label", "kind", "--keep", "ID", "--out", out, "--report", page)
    assert answer.code == 0, answer.stderr
    assert min(answer.data["accuracy"], answer.data["accuracy_raw"]) > 0.92
    header, *rows = csv.reader(out.read_text(encoding="utf-8").splitlines())
    assert (header[-2:], [row[-2] for row in rows], rows[50][-1]) == (
        ["id", "Kind"],
        [f"n{i}" for i in range(150)],
        "'=1+1",
    )
    assert np.array_equal(np.array(rows)[:, :-2].astype(float), SpikingPool().fit_transform(np.c_[IRIS[0], [7] * 150]))
    html = page.read_text(encoding="utf-8")
    assert (html.count("<img"), "&lt;b&gt;猫" in html, "<b>" in html) == (4, True, False)


def test_a_table_without_labels_is_clustered(cli, tmp_path):
    rows, truth = datasets.make_blobs(90, centers=[(0, 0), (0, 9), (9, 0)], random_state=0)
    options = [
        "--method",
        "esn-ip",
        "--set",
        "neurons=30",
        "--out",
        tmp_path / "f.tsv",
        "--report",
        tmp_path / "r.html",
    ]
    assert cli("features", save(tmp_path / "t.csv", rows), *options).data["clusters"] == 3
    assert len(set(zip(pd.read_csv(tmp_path / "f.tsv", sep="\t")["cluster"], truth, strict=True))) == 3


@pytest.mark.parametrize("setting", ["gain=2x3", "gain=high", "gain"])
def test_a_setting_is_one_number(cli, tmp_path, setting):
    answer = cli("features", save(tmp_path / "t.csv", IRIS[0]), "--set", setting)
    assert (answer.code, "takes one number" in answer.stderr) == (2, True)


def test_features_on_lava_say_what_was_rounded(cli, tmp_path):
    table = save(tmp_path / "t.csv", IRIS[0][::25], IRIS[1][::25])
    answer = cli("features", table, "--label", "Kind", "--target", "lava", "--set", "steps=60", "--set", "neurons=20")
    assert (answer.code, answer.data["differing_rows"]) == (0, [])
    rounded = {name: after for name, _, after in answer.data["rounding"]["settings"]}
    assert 0 < abs(rounded["rate"] - 0.05) < 0.001
    assert answer.data["rounding"]["correlation"] > 0.95


def test_reproduce_plasticity(cli, tmp_path):
    data = cli("reproduce", "plasticity", "--seeds", 2, "--out", tmp_path).data
    assert data["means"]["stdp"]["synchrony"] > data["means"]["static"]["synchrony"]
    assert data["claims"][0]["holds"]
    assert (tmp_path / "report.html").read_text(encoding="utf-8").count("<img") == 5

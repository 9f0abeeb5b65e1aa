import io
import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy.stats import binomtest
from synthetic_results import make_result, network, write_runs

from hatchrun.report import display, formats, setups, tables
from hatchrun.utils.errors import HatchrunError


@pytest.fixture
def tabulate(tmp_path):
    """The tables of some results, as a reader of the CSV files finds them."""

    def tabulate(*results):
        write_runs(tmp_path, *results)
        frames = tables.tabulate(setups.load(tmp_path, None)[0])
        return {name: pd.read_csv(io.StringIO(tables.to_csv(f))) for name, f in frames.items()}

    return tabulate


def test_the_columns_of_the_interface(tabulate):
    found = tabulate(make_result(extras=True))
    scores = "ensemble_size seeds acc nll brier ece acc_std nll_std brier_std ece_std"
    for name, columns in {
        "table1": scores,
        "table2": "ensemble_size epochs relative_cost seconds",
        "table3": "ensemble_size mean_jsd max_jsd",
        "table4": scores,
        "frontier": "recipe budget relative_cost extra_cost acc nll deep_ensemble_equivalent",
        "shift": "corruption severity source acc nll brier ece",
        "ood": "score auroc aupr fpr95",
    }.items():
        assert {"task", "method", "shortened", *columns.split()} <= set(found[name]), name
    assert (len(found["shift"]), len(found["ood"])) == (15, 3)


def test_rows_average_over_seeds_only(tabulate):
    seeds = [make_result("mc_dropout", 2, seed, {"method.dropout": 0.1}) for seed in range(3)]
    other = make_result("mc_dropout", 2, 0, {"method.dropout": 0.5})
    table = tabulate(*seeds, other, make_result(settings={"method.noise": 1}))["table1"]
    nlls = [-r.test.pooled[np.arange(200), r.labels].mean() for r in seeds]
    assert table["seeds"].tolist() == [3, 1, 1]
    assert table["method.dropout"].tolist()[:2] == [0.1, 0.5]
    assert table["nll"][0] == pytest.approx(np.mean(nlls))
    assert table["nll_std"][0] == pytest.approx(np.std(nlls, ddof=1), rel=1e-4)
    assert table["nll_std"][1:].isna().all()
    assert "method.noise" not in table


@pytest.mark.parametrize(
    ("change", "column"),
    [
        ({"recipe": "fast"}, "recipe"),
        ({"shortened": True}, "shortened"),
        ({"ece_bins": 10}, "report.ece_bins"),
        ({"settings": {"data": "other"}}, "data"),
        ({"settings": {"widths": {"conv1": [7, 8]}}}, "widths"),
    ],
)
def test_any_other_difference_keeps_runs_apart_and_shows(tabulate, change, column):
    for name, table in tabulate(make_result(size=1), make_result(size=1, seed=1, **change)).items():
        assert name in ("differences", "shift", "ood") or table[column].nunique(dropna=False) == 2


def test_a_run_found_twice_is_one_seed_and_keeps_its_extra_results(tabulate):
    found = tabulate(make_result(extras=True), make_result())
    assert found["table1"]["seeds"].tolist() == [1]
    assert (len(found["shift"]), len(found["ood"])) == (15, 3)


def test_drafts_are_ignored_and_damaged_runs_named(tmp_path):
    with pytest.raises(HatchrunError, match="No finished run"):
        setups.load(tmp_path / "absent", None)
    good, bad, draft = write_runs(tmp_path / "sweep", *(make_result(seed=s) for s in range(3)))
    (bad / "run.json").write_text("{")
    shutil.move(draft, tmp_path / ".run.1234.draft")
    (setup,), (skipped,) = setups.load(tmp_path, None)
    assert [run.folder for run in setup.runs] == [good]
    assert str(bad) in skipped
    with pytest.raises(HatchrunError, match="damaged"):
        setups.load(tmp_path, [bad])


def test_what_cannot_be_measured_is_empty(tabulate):
    found = tabulate(make_result("vanilla", 1, tuning=None, conformal=None))
    row = found["table1"].iloc[0]
    assert row[["calibrated_nll", "calibrated_ece", "val_nll", "conformal_coverage"]].isna().all()
    assert "at least 9" in row["conformal_note"]
    assert found["table3"][["mean_jsd", "max_jsd"]].isna().all(axis=None)
    assert found["frontier"]["deep_ensemble_equivalent"].isna().all()


@pytest.mark.parametrize(("epochs", "is_unknown"), [(10, False), (0, True)])
def test_costs_with_an_existing_seednet(tabulate, epochs, is_unknown):
    seednet = network("SeedNet", epochs, is_member=False, existed=True, multiply_adds=1000)
    networks = [seednet, network("member 1", 2), network("member 2", 2)]
    row = tabulate(make_result(size=2, networks=networks))["table2"].iloc[0]
    assert row["relative_cost"] == pytest.approx(epochs / 10 + 0.4)
    assert row["extra_cost"] == pytest.approx(0.4)
    assert row["relative_multiply_adds"] == pytest.approx(epochs / 10 + 0.8)
    assert row["train_multiply_adds"] == 3 * 900 * (epochs * 1000 + 4 * 2000)
    assert (row["prediction_parameters"], row["prediction_multiply_adds"]) == (2000, 4000)
    assert ("unknown" in str(row["cost_note"])) == is_unknown


def test_a_trunk_is_paid_for_once_and_is_no_checkpoint(tabulate, tmp_path):
    once = {"epochs": 0, "is_member": False, "multiply_adds": 9000}
    probe, trunk = (replace(network(name, **once), epochs=1 / 3) for name in ("SeedNet", "trunk"))
    networks = [
        replace(probe, multiply_adds=3),
        network("member 1", 2),
        replace(trunk, is_trunk=True),
    ]
    row = tabulate(make_result(size=1, networks=networks))["table2"].iloc[0]
    assert row["train_multiply_adds"] == pytest.approx(900 * (3 + 3 * 2 * 2000 + 9000))
    assert row["prediction_parameters"] == 2000 and pd.isna(row["cost_note"])
    assert setups.load(tmp_path, None)[0][0].single_cost == pytest.approx(
        row["relative_multiply_adds"] * 9003 / 21003
    )


def test_table1_has_the_interval_of_the_accuracy(tabulate):
    row = tabulate(make_result(skill=2))["table1"].iloc[0]
    expected = binomtest(round(200 * row["acc"]), 200).proportion_ci(method="wilson")
    assert (row["acc_low"], row["acc_high"]) == pytest.approx(tuple(expected))
    assert row["calibrated_nll_low"] < row["calibrated_nll"] < row["calibrated_nll_high"]


def test_table4_lists_shared_members_once(tabulate):
    nested = [make_result("deep_ens", size) for size in (1, 2, 3)]
    unrelated = [make_result("snapshot", 2, skill=2), make_result("snapshot", 3)]
    found = tabulate(*nested, *unrelated)
    table1, table4 = (found[name].set_index("method") for name in ("table1", "table4"))
    assert table4.loc["deep_ens", "ensemble_size"].tolist() == [1, 2, 3]
    expected = table1.loc["deep_ens", "nll"].tolist()
    assert table4.loc["deep_ens", "nll"].tolist() == pytest.approx(expected)
    assert table4.loc["snapshot", "full_size"].tolist() == [2, 2, 3, 3, 3]


@pytest.mark.parametrize(
    ("method", "size", "changed", "fields", "expected"),
    [
        ("vanilla", 1, {}, {}, (0.1885, 1, None, None)),
        ("hatch_b", 5, {"method.stop": "match"}, {}, (0.1506, 4.05, 0.0188, None)),
        ("hatch_b", 5, {"widening": "ladder"}, {}, (0.1465, None, None, 0.1465)),
        ("hatch_b", 10, {"widening": "ladder"}, {}, (0.146, 6.97, None, 0.146)),
        ("hatch_a", 5, {"validation": 0}, {}, (0.1613, 4.17, 0.01859, 0.1613)),
        ("deep_ens", 3, {}, {}, (0.1511, None, None, 0.1511)),
        ("mc_dropout", 5, {"method.dropout": 0.2}, {}, (0.1906, None, 0.00121, None)),
        ("mc_dropout", 2, {"method.dropout": 0.2}, {}, (0.1906, None, None, None)),
        ("deep_ens", 5, {}, {"task": "mnist_lenet"}, (0.0158, None, None, None)),
        ("mc_dropout", 5, {"method.dropout": 0.3}, {}, (None,) * 4),
        ("hatch_b", 3, {}, {}, (None,) * 4),
        ("hatch_a", 5, {"widening": "aligned"}, {}, (None,) * 4),
        ("deep_ens", 5, {"train.lr": 0.3}, {}, (None,) * 4),
        ("deep_ens", 5, {}, {"recipe": "fast"}, (None,) * 4),
        ("deep_ens", 5, {}, {"shortened": True}, (None,) * 4),
        ("deep_ens", 5, {"validation": 80}, {"train_images": 100}, (None,) * 4),
    ],
)
def test_the_paper_is_quoted_only_for_its_own_settings(
    tabulate, method, size, changed, fields, expected
):
    result = make_result(method, size, 0, changed, task="cifar_resnet", changed=list(changed))
    found = tabulate(replace(result, **fields))
    columns = ["paper_nll", "paper_relative_cost", "paper_mean_jsd", "paper_nll"]
    values = [found[f"table{i}"][column].iloc[-1] for i, column in enumerate(columns, 1)]
    assert tuple(None if np.isnan(value) else value for value in values) == expected


def test_deep_ensemble_equivalent(tmp_path):
    write_runs(tmp_path, make_result("deep_ens", 4), make_result("deep_ens", 1), make_result())
    small, reference, ours = setups.load(tmp_path, None)[0]
    for row, nll in zip(reference.run.by_size, [0.8, 0.4, 0.5, 0.3], strict=True):
        row["nll"] = nll

    def equivalent(nll, **changes):
        runs = [replace(ours.run, scores=ours.run.scores | {"nll": nll}, **changes)]
        row = tables.tabulate([small, reference, replace(ours, runs=runs)])["frontier"].iloc[-1]
        return row["deep_ensemble_equivalent"], row["equivalent_bound"]

    assert equivalent(0.5) == (pytest.approx(1.75), "")
    assert equivalent(0.35) == (pytest.approx(3.75), "")
    assert equivalent(0.3) == (4, "")
    assert equivalent(0.9) == (1, "at most")
    assert equivalent(0.2) == (4, "at least")
    assert np.isnan(equivalent(0.5, unit_epochs=20)[0])
    assert np.isnan(equivalent(0.5, settings={"data": "other"})[0])


@pytest.mark.parametrize(
    ("value", "start"),
    [
        ("/home/ann/my photos/cats", "cats #"),
        ("/home/ann/cats/", "cats/ #"),
        ("~/nets/model.py:build", "model.py:build #"),
        (r"C:\Users\ann\best.pt", "best.pt #"),
        ("../clients/acme/scans", "scans #"),
        ("timm/resnet18.a1_in1k", "timm/resnet18.a1_in1k"),
    ],
)
def test_paths_lose_their_folders(value, start):
    assert setups.shown(value).startswith(start)


def test_a_setting_that_one_method_changes_gets_a_column(tabulate):
    changed = make_result("deep_ens", settings={"train.lr": 0.1}, changed=["train.lr"])
    assert tabulate(changed, make_result())["table1"]["train.lr"].fillna(0).tolist() == [0.1, 0]


def test_names_stay_text():
    names = ["=1+1", "<b>&_%", "é, à", "$x$"]
    csv = tables.to_csv(pd.DataFrame({"task": names, "value": -1}))
    assert pd.read_csv(io.StringIO(csv)).to_dict("list") == {
        "task": ["'=1+1", *names[1:]],
        "value": [-1] * 4,
    }
    table = display.Table("Table", ["NLL"], {"[a]<b>&_%": [display.Row("$x$\\", ["1±2"])]})
    expected = r"{[}a{]}\textless{}b\textgreater{}\&\_\% & \$x\$\textbackslash{} & 1$\pm$2 \\"
    assert expected in formats.to_latex(table).splitlines()


@pytest.mark.usefixtures("no_figures")
def test_a_swept_settings_default_is_in_its_column_and_label(cli):
    said = cli("-m", "train.mixup=0,0.2", "method=vanilla", "train.epochs=1", "output_dir=out").out
    assert "vanilla (train.mixup=0.0," in said
    assert sorted(pd.read_csv("out/table1.csv")["train.mixup"]) == [0, 0.2]


def test_the_single_networks_cost_includes_what_it_came_from(tmp_path):
    result = make_result()
    seednet, first, *others = result.networks
    write_runs(
        tmp_path, replace(result, networks=[seednet, replace(first, is_single=True), *others])
    )
    ((setup,), _), work = (
        setups.load(tmp_path, None),
        [x.epochs * x.multiply_adds for x in result.networks],
    )
    assert setup.single_cost == pytest.approx(
        setup.mean("relative_multiply_adds") * sum(work[:2]) / sum(work)
    )

import json
import time
from pathlib import Path
from typing import ClassVar

import numpy as np
import pytest
import torch
import yaml
from scipy.spatial.distance import jensenshannon
from sklearn.metrics import accuracy_score, log_loss, roc_auc_score
from support import Guarded, image_folder, manifest, predictions, stored, table

import hatchrun
from hatchrun.data import load_dataset
from hatchrun.targets import Classes

QUICK = ("train.epochs=3", "ensemble_size=2")


def test_the_default_command_leaves_everything_promised(cli):
    printed = cli().out
    (out,) = [path for path in Path("outputs").iterdir() if path.name != "store"]
    assert printed.index("member 5   to train") < printed.index("Device") < printed.index("Table 1")
    tables = [f"table{n}.{kind}" for n in range(1, 5) for kind in ("csv", "tex")]
    assert all((out / name).stat().st_size for name in [*tables, "report.html"])
    (folder,) = [file.parent for file in out.glob("*/run.json")]
    assert yaml.safe_load((folder / "config.yaml").read_text())["method"]["name"] == "hatch_b"
    assert json.loads((folder / "environment.json").read_text())["torch"] == torch.__version__
    assert "member 5 trained" in (folder / "run.log").read_text()
    assert len(table(folder, "history")) == 30 + 5 * 18

    found, row = predictions(out), table(out).iloc[0]
    labels, probs, members = found["labels"], found["probs"], found["member_probs"]
    np.testing.assert_allclose(probs, members.mean(0), atol=1e-6)
    assert row.acc == pytest.approx(accuracy_score(labels, probs.argmax(1)))
    assert row.nll == pytest.approx(log_loss(labels, probs))
    assert row.acc > 0.96
    assert row.nll < row.single_nll
    assert table(out, "table2").relative_cost.item() == pytest.approx(4)
    members = members.astype(float)  # scipy underflows on float32
    pairs = [(members[i], members[j]) for i in range(5) for j in range(i)]
    expected = np.mean([np.nan_to_num(jensenshannon(p, q, axis=1) ** 2) for p, q in pairs])
    assert table(out, "table3").mean_jsd.item() == pytest.approx(expected, rel=1e-3)
    assert list(table(out, "table4").ensemble_size) == [1, 2, 3, 4, 5]


@pytest.fixture
def batch_sizes():
    """Of the batches that any model's `Linear` layers get in this process."""
    sizes = []

    def record(module, inputs):
        if isinstance(module, torch.nn.Linear) and torch.is_tensor(inputs[0]):
            sizes.append(len(inputs[0]))

    with torch.nn.modules.module.register_module_forward_pre_hook(record):
        yield sizes


@pytest.mark.usefixtures("no_figures")
class TestRuns:
    @pytest.mark.parametrize("recipe", ["paper", "fast"])
    def test_every_method_is_saved_as_it_was_scored(self, cli, recipe):
        methods = "method=vanilla,mc_dropout,deep_ens,hatch_a,hatch_b,snapshot"
        cli("-m", methods, f"recipe={recipe}", "train.epochs=10", "ensemble_size=2", "output_dir=o")
        assert len(table("o")) == 6
        assert table("o").acc.min() > 0.85
        pixels = load_dataset("digits", Path()).test[:]
        for folder in Path("o").glob("*/ensemble"):
            scored, ensemble = predictions("o", folder.parent.name), hatchrun.load(folder)
            raw = ensemble.predict(pixels, calibrated=False).probs
            np.testing.assert_allclose(raw, scored["probs"], atol=1e-5)
            row = table("o").set_index("method").loc[manifest(folder)["method"]]
            nll = hatchrun.metrics.nll(ensemble.predict(pixels).probs, scored["labels"])
            assert nll == pytest.approx(row.calibrated_nll, abs=1e-4)

    def test_a_sweep_over_sizes_trains_each_member_once_and_a_repeat_nothing(
        self, cli, batch_sizes
    ):
        sweep = ("-m", "train.epochs=2", "ensemble_size=1,2,3")
        cli(*sweep, "output_dir=a")
        before = stored()
        assert len(before) == 4
        assert np.isnan(table("a", "table3").mean_jsd[0])

        assert max(batch_sizes) > 100
        batch_sizes.clear()
        assert "0 to train, 4 stored" in cli(*sweep, "output_dir=b").out
        assert max(batch_sizes) <= 3  # models are traced on up to three inputs
        assert stored() == before
        assert table("a").equals(table("b"))
        assert table("a", "table2").equals(table("b", "table2"))  # the cost counts in full

    def test_rows_average_over_seeds_and_nothing_else(self, cli):
        sweep = ("method=vanilla,mc_dropout", "method.dropout=0.1,0.5", "seed=0,1")
        cli("-m", *sweep, *QUICK, "output_dir=o")
        rows = table("o")
        assert list(rows["method.dropout"].fillna(0)) == [0, 0.1, 0.5]
        assert list(rows.seeds) == [2, 2, 2]
        assert rows.shortened.all()
        runs = [predictions("o", f"*vanilla*seed{seed}*") for seed in (0, 1)]
        nlls = [log_loss(run["labels"], run["probs"]) for run in runs]
        assert (rows.nll[0], rows.nll_std[0]) == pytest.approx(
            (np.mean(nlls), np.std(nlls, ddof=1))
        )

    def test_a_failed_job_leaves_the_others_and_is_never_stored(self, cli):
        err = cli("-m", "train.lr=0.05,1e20,1e25", *QUICK, "output_dir=o", status=1).err
        assert err.count("NaN") == err.count("train.lr") == 2
        assert len(table("o")) == 1
        assert len(stored()) == 3
        assert sum("NaN" in log.read_text() for log in Path("o").glob("*/run.log")) == 2

    def test_a_job_without_its_data_leaves_the_others(self, cli):
        err = cli("-m", "task=digits,folder", *QUICK, "output_dir=o", status=1).err
        assert "task.path" in err
        assert list(table("o").task) == ["digits"]

    def test_two_runs_in_one_second_get_their_own_folders(self, cli, monkeypatch):
        monkeypatch.setattr(time, "strftime", lambda *_: "now")
        cli(*QUICK)
        cli(*QUICK)
        assert len(list(Path("outputs").glob("now*/table1.csv"))) == 2

    def test_other_results_are_never_overwritten(self, cli):
        cli(*QUICK, "output_dir=o")
        before = Path("o/table1.csv").read_bytes()
        assert "other results" in cli(*QUICK, "seed=1", "output_dir=o", status=1).err
        assert Path("o/table1.csv").read_bytes() == before
        cli("-m", *QUICK, "seed=0,1", "output_dir=o")  # a sweep that holds the earlier run may
        assert table("o").seeds.item() == 2

        Path("mine").mkdir()
        Path("mine/report.html").write_text("my own")
        assert "report.html" in cli(*QUICK, "output_dir=mine", status=1).err

    def test_without_held_out_images_nothing_is_calibrated(self, cli):
        assert "1,438 training, 0 held-out" in cli(*QUICK, "validation=0", "output_dir=o").out
        assert np.isnan(table("o").calibrated_nll.item())

    def test_mc_dropout_samples_differ_repeat_and_leave_batchnorm_alone(self, cli):
        typed = ("method=mc_dropout", "task.model=convnet", "train.epochs=1")
        for name in "ab":
            cli(*typed, f"output_dir={name}", f"store_dir=store-{name}")
        first, second = predictions("a"), predictions("b")
        np.testing.assert_array_equal(first["member_probs"], second["member_probs"])
        assert len(first["member_probs"]) == 5
        assert not np.allclose(first["member_probs"][0], first["member_probs"][1])
        assert not np.allclose(first["probs"], first["member_probs"].mean(0))
        ensemble = hatchrun.load(next(Path("a").glob("*/ensemble"))).train()
        one = ensemble.predict(load_dataset("digits", Path()).test[:1], calibrated=False)
        np.testing.assert_allclose(one.probs, first["probs"][:1], atol=1e-5)

    def test_shift_and_foreign_images_need_no_retraining(self, cli, tmp_path):
        sweep = ("-m", "method=mc_dropout,hatch_b", *QUICK, "method.samples=8")
        cli(*sweep, "output_dir=plain")
        before, foreign = stored(), image_folder(tmp_path / "foreign")
        cli(*sweep, "shift=true", f"ood={foreign}", "output_dir=o")
        assert stored() == before
        shift = table("o", "shift")
        assert len(shift) == 2 * 9 * 5
        assert set(shift.source) == {"generated"}
        contrast = shift.query("corruption == 'contrast' and method == 'hatch_b'").nll
        assert contrast.iloc[-1] > contrast.iloc[0]

        ensemble = hatchrun.load(next(Path("o").glob("*hatch_b*/ensemble")))
        both = (load_dataset("digits", Path()).test[:], foreign)
        entropies = [ensemble.predict(x, calibrated=False).entropy for x in both]
        is_foreign = np.repeat([0, 1], [len(each) for each in entropies])
        row = table("o", "ood").query("method == 'hatch_b' and score == 'entropy'")
        assert row.auroc.item() == pytest.approx(roc_auc_score(is_foreign, torch.cat(entropies)))

    def test_the_frontier_measures_against_the_papers_deep_ensemble(self, cli):
        cli(
            "-m", "experiment=frontier", "task=digits", "train.epochs=3", "budget=1", "output_dir=o"
        )
        rows = table("o", "frontier")
        assert len(rows) == 7
        assert rows.deep_ensemble_equivalent.notna().all()
        fast = rows.query("recipe == 'fast'")
        assert list(fast.extra_cost) == pytest.approx([1] * 6)
        assert sorted(fast.relative_cost) == pytest.approx([1, 1, 1, 1, 1, 2])

    def test_the_report_is_rebuilt_from_run_folders_alone(self, cli):
        for seed in (0, 1):
            cli(*QUICK, f"seed={seed}", f"output_dir=all/{seed}", "store_dir=store")
        cli("store", "remove", "--all", "--store-dir", "store")
        assert "Table 1" in cli("report", "all").out
        assert table("all").seeds.item() == 2


def test_tsne_is_drawn_on_request(cli):
    cli(*QUICK, "task.subset=100", "report.tsne=true", "output_dir=o")
    assert Path("o/figures/digits-tsne.pdf").read_bytes().startswith(b"%PDF")


def test_pooling_averages_probabilities_in_log_space():
    logits = torch.tensor([[[200.0, 0.0]], [[0.0, -400.0]], [[0.0, 0.0]]], dtype=torch.float64)
    pooled, information = Classes().pool(logits)
    assert pooled.exp()[0].tolist() == pytest.approx([5 / 6, 1 / 6])
    entropy = -(5 / 6 * np.log(5 / 6) + 1 / 6 * np.log(1 / 6))
    assert information.item() == pytest.approx(entropy - np.log(2) / 3)
    assert Classes().pool(logits[:2])[0][0, 1].item() == pytest.approx(-200 - np.log(2))


def test_hydras_own_output_folders_are_refused(cli):
    assert "output_dir" in cli("hydra.run.dir=here", status=1).err


class Brittle(Guarded):
    settings: ClassVar = {"levels": 17}  # of grey, as in the digits. More make its outputs NaN.

    def guard(self, x):
        is_corrupted = len(x) > 3 and len(x.unique()) > self.options["levels"]
        return x * torch.nan if is_corrupted else x


def test_a_run_that_fails_on_shifted_images_leaves_the_others(cli, no_figures):
    typed = "-m", f"method.name={__name__}:Brittle", "method.levels=17,256", "train.epochs=1"
    cli(*typed, "output_dir=clean")
    assert cli(*typed, "shift=true", "output_dir=o", status=1).err.count("NaN") == 1
    assert table("o", "shift").seeds.tolist() == [1] * 45

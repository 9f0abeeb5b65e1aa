"""An ONNX file is written only once it agrees with its ensemble, in float and in 8 bits."""

import copy
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from library_support import blobs, fit
from sklearn.datasets import load_diabetes, load_wine
from support import image_folder, needs_onnx, onnx_session
from torch import nn

import hatchrun
from hatchrun.calibration.rule import DECISIONS
from hatchrun.inference import inputs
from hatchrun.inference.onnx import real_inputs, stand_ins
from hatchrun.inference.onnx.export import export
from hatchrun.models.reinit import seeded

pytestmark = needs_onnx
WINE, KIND = load_wine(return_X_y=True, as_frame=True)  # its columns run from 0.1 to 1,680
ROWS = torch.tensor(WINE.to_numpy()).float()


def deep(inputs, outputs):
    with seeded(0):
        hidden = nn.Linear(inputs, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU()
        return nn.Sequential(*hidden, nn.Linear(32, outputs))


def run(file, x):
    session = onnx_session(file)
    found = session.run(None, {"input": x.contiguous().numpy()})
    return {output.name: each for output, each in zip(session.get_outputs(), found, strict=True)}


def same_decisions(found, expected):
    return (np.array(DECISIONS)[found["decision"]] == expected.decision).mean()


def integer_weights(file):
    import onnx

    arrays = map(onnx.numpy_helper.to_array, onnx.load(file).graph.initializer)
    return [x.astype(int) for x in arrays if x.dtype == np.int8 and x.ndim > 1]


@pytest.fixture(scope="module")
def wines():
    return fit(deep(13, 3), (WINE, KIND), size=2, epochs=20, validation=60)


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    """A convolutional ensemble, and a folder of new images."""
    home = tmp_path_factory.mktemp("photos")
    ensemble = fit("convnet", image_folder(home / "old", (60,) * 3), epochs=3, validation=90)
    return ensemble, image_folder(home / "new", (40,) * 3, seed=1)


def test_int8_of_a_table_agrees_and_no_row_depends_on_its_batch(cli, wines):
    wines.save("saved")
    printed = cli("export", "saved", "m.onnx", "--int8", "--max-error=0.2").out
    assert "made-up inputs" in printed
    assert b"MatMulInteger" in Path("m.onnx").read_bytes()
    assert [x.shape for x in integer_weights("m.onnx")] == [(32, 32)] * 2
    found, expected = run("m.onnx", ROWS), wines.predict(ROWS, max_error=0.2)
    assert list(found) == ["probs", "entropy", "mutual_information", "decision"]
    assert (found["probs"].argmax(1) == expected.label.numpy()).mean() > 0.98
    assert same_decisions(found, expected) > 0.97
    beside_outliers = run("m.onnx", torch.cat([ROWS, 1e4 * ROWS, -ROWS]))["probs"][: len(ROWS)]
    np.testing.assert_allclose(beside_outliers, found["probs"], atol=1e-6)


def test_int8_of_a_regression_is_checked_on_a_table(tmp_path):
    table, progress = load_diabetes(return_X_y=True, as_frame=True, scaled=False)
    ensemble = fit(deep(10, 1), (table, progress + 0.5), size=2, epochs=5)
    table.assign(progress=progress).to_csv(tmp_path / "rows.csv")
    printed = export(ensemble, tmp_path / "m.onnx", int8=True, check=[tmp_path / "rows.csv"])
    assert "On 442 inputs, `mean` differs" in printed
    found = run(tmp_path / "m.onnx", torch.tensor(table.to_numpy()).float())
    expected = ensemble.predict(table)
    np.testing.assert_allclose(found["mean"], expected.mean, atol=0.05 * progress.std())
    np.testing.assert_allclose(found["variance"], expected.variance, rtol=0.05)


class Averaged(nn.Module):
    def forward(self, x):
        return x.unflatten(1, (2, -1)).mean(1)


def test_an_operation_may_have_the_name_of_an_output(tmp_path):
    table, progress = load_diabetes(return_X_y=True, as_frame=True)
    model = nn.Sequential(Averaged(), *deep(5, 1))
    ensemble = fit(model, (table, progress + 0.5), size=2, epochs=1)
    export(ensemble, tmp_path / "m.onnx")
    found = run(tmp_path / "m.onnx", torch.tensor(table.to_numpy()).float())
    np.testing.assert_allclose(found["mean"], ensemble.predict(table).mean, rtol=1e-4)


def test_int8_convolutions_decide_alike_and_cannot_overflow(photos, tmp_path):
    ensemble, new = photos
    export(ensemble, file := tmp_path / "m.onnx", 0.2, int8=True)
    x = torch.cat(list(inputs.batches(new, 64, ensemble.manifest.geometry)))
    assert same_decisions(run(file, x), ensemble.predict(x, max_error=0.2)) > 0.94
    # Without VNNI, two products with inputs of up to 255 are added in 16 bits.
    assert len(weights := integer_weights(file)) == 4
    assert all(2 * 255 * np.abs(each).max() < 2**15 for each in weights)


def test_check_leaves_out_the_images_that_set_the_scales(photos, tmp_path):
    ensemble, new = photos
    printed = export(ensemble, tmp_path / "m.onnx", 0.2, int8=True, check=[new])
    assert "Of 90 images (30 others set the scales)" in printed
    assert "became accept" in printed
    assert "made-up" not in printed


def test_stand_ins_are_familiar_and_of_every_class_unlike_random_inputs(photos, wines):
    for ensemble in (photos[0], wines):
        assert ensemble.predict(stand_ins.patterns(ensemble, 20)).unfamiliar.float().mean() > 0.9
        found = ensemble.predict(stand_ins.familiar(ensemble, 12))
        assert found.unfamiliar.float().mean() < 0.2
        assert set(found.label.tolist()) == {0, 1, 2}


def with_a_large_unit(ensemble, weight):
    """A copy with a hidden unit that adds nothing: 1,000 times a `weight` of 0, or else 0."""
    ensemble = copy.deepcopy(ensemble)
    with torch.no_grad():
        for first, _, second, *_ in ensemble.members:
            first.weight[0], first.bias[0], second.weight[:, 0] = 0, 1000 * (not weight), weight
    return ensemble


@pytest.fixture(scope="module")
def blob_ensemble():
    return fit(deep(4, 3), blobs(300), epochs=10)


def test_int8_computes_in_float_if_integers_are_too_coarse(blob_ensemble, tmp_path):
    ensemble, x = with_a_large_unit(blob_ensemble, 0), blobs(seed=1)[0]
    np.save(tmp_path / "x.npy", x)
    printed = export(ensemble, file := tmp_path / "m.onnx", int8=True, check=[tmp_path / "x.npy"])
    assert "computes in float" in printed
    assert integer_weights(file)
    np.testing.assert_allclose(run(file, x)["probs"], ensemble.predict(x).probs, atol=0.02)


def test_int8_that_disagrees_is_refused_and_the_old_file_stays(blob_ensemble, tmp_path):
    ensemble = with_a_large_unit(blob_ensemble, 1000)
    np.save(tmp_path / "x.npy", blobs(seed=1)[0])
    (file := tmp_path / "m.onnx").write_text("the old file")
    with pytest.raises(hatchrun.HatchrunError, match=r"200 inputs.*Export without --int8\.$"):
        export(ensemble, file, int8=True, check=[tmp_path / "x.npy"])
    assert file.read_text() == "the old file"


def test_int8_asks_for_real_inputs_if_none_can_be_made_up(cli):
    old = Path(__file__).parents[1] / "fixtures/format-1/run/ensemble"  # it has no features
    assert "Add --check" in cli("export", old, "m.onnx", "--int8", status=1).err
    assert "random images" in cli("export", old, "m.onnx").out


@pytest.mark.parametrize("output", ["entropy", "decision"])
def test_a_fault_in_any_output_is_refused(wines, tmp_path, output):
    class Faulty(hatchrun.Ensemble):
        """Its exported graph is wrong only on familiar inputs, so random ones would pass."""

        def outputs(self, *arguments, **options):
            found = super().outputs(*arguments, **options)
            if torch.compiler.is_exporting():
                found[output] = torch.where(found["unfamiliar"], found[output], 1 - found[output])
            return found

    with pytest.raises(hatchrun.HatchrunError, match=f"not written.*{output}"):
        export(Faulty.of(wines), tmp_path / "m.onnx", 0.2)
    assert not list(tmp_path.iterdir())


def test_check_reads_a_table_however_it_was_written(wines, tmp_path):
    labelled = WINE.assign(kind="red").iloc[:, ::-1]
    labelled.to_csv(tmp_path / "named.csv", sep=";", encoding="utf-8-sig")
    labelled.to_excel(tmp_path / "named.xlsx")
    WINE.to_csv(tmp_path / "bare.csv", header=False, index=False)
    pd.DataFrame(WINE.to_numpy()).to_csv(tmp_path / "numbered.tsv", sep="\t")
    np.save(tmp_path / "array.npy", WINE.to_numpy())
    for file in tmp_path.iterdir():
        assert torch.equal(real_inputs.read([file], wines.manifest).float(), ROWS), file


@pytest.mark.parametrize(
    ("name", "text", "said"),
    [
        ("a.csv", WINE.drop(columns="ash").to_csv(), "lacks columns.*ash"),
        ("a.csv", WINE.assign(kind=1).to_csv(header=False, index=False), "without any labels"),
        ("a.csv", WINE.assign(ash=None).to_csv(), "NaN"),
        ("a.csv", WINE[:0].to_csv(), "no rows"),
        ("a.csv", "", "cannot read"),
        ("a.npy", "text", "cannot read"),
        ("a.png", "", "takes a table"),
    ],
    ids=range(7),
)
def test_a_table_that_does_not_fit_is_explained(wines, tmp_path, name, text, said):
    (tmp_path / name).write_text(text)
    with pytest.raises(hatchrun.HatchrunError, match=said):
        export(wines, tmp_path / "m.onnx", check=[tmp_path / name])

"""Calibration as a user meets it: rare classes, class weights, ties and tiny folders."""

import numpy as np
import pytest
import torch
from library_support import fit, mlp
from support import image_folder, table

import hatchrun


def rare(count, fraction, shift, seed):
    generator = torch.Generator().manual_seed(seed)
    y = (torch.rand(count, generator=generator) < fraction).long()
    return torch.randn(count, 4, generator=generator) + shift * y[:, None], y


def test_a_rare_fault_is_not_accepted_as_sound():
    x, y = rare(20_000, 0.03, 0.9, seed=1)
    found = fit(mlp(2), rare(4000, 0.03, 0.9, seed=0), validation=1500).predict(x, max_error=0.05)
    accepted = torch.tensor(found.decision == "accept")
    assert (accepted & (found.label == 0))[y == 1].float().mean() < 0.3 < accepted.float().mean()


def test_class_weights_do_not_distort_the_probabilities(tmp_path):
    loss = torch.nn.CrossEntropyLoss(weight=torch.tensor([1.0, 9.0]))
    fit(mlp(2), rare(3000, 0.1, 0.6, seed=0), loss=loss, validation=600).save(tmp_path / "saved")
    ensemble, (x, _) = hatchrun.load(tmp_path / "saved"), rare(5000, 0.1, 0.6, seed=1)
    assert ensemble.predict(x, calibrated=False).probs[:, 1].mean() > 0.25
    assert ensemble.predict(x).probs[:, 1].mean() == pytest.approx(0.1, abs=0.03)


def test_equal_rows_get_one_answer_in_any_batch():
    generator = torch.Generator().manual_seed(0)
    x = torch.randint(2, (2000, 4), generator=generator).float()
    y = torch.rand(2000, generator=generator) < (x @ torch.tensor([5, 4, -2, 1.0]) - 4).sigmoid()
    ensemble, rows = fit(mlp(2), (x, y.long()), size=2, validation=800), x.unique(dim=0)
    together, alone = (
        ensemble.predict(rows, coverage=0.9, max_error=0.1, batch_size=size) for size in (None, 1)
    )
    assert np.array_equal(together.decision, alone.decision) and "accept" in alone.decision
    assert torch.equal(together.sets, alone.sets)
    assert (alone.confidence - ensemble.check(None, 0.1)).abs().min() > 1e-5


@pytest.mark.parametrize("counts", [(10, 10, 0), (5, 5, 0), (12, 3, 2)])
def test_a_tiny_folder_is_scored(cli, no_figures, tmp_path, counts):
    image_folder(tmp_path / "few", counts)
    if not counts[2]:
        (tmp_path / "few/red").rmdir()
    cli(
        "task=folder",
        "task.path=few",
        "task.model=convnet",
        "ensemble_size=2",
        "budget=0.1",
        "output_dir=out",
    )
    scores = table(tmp_path / "out")
    assert (scores.acc_low <= scores.acc).all() and np.isfinite(scores.calibrated_nll).all()


def test_sets_cover_a_class_that_is_too_rare_for_a_threshold():
    x, y = rare(4000, 0.03, 0.9, seed=1)
    ensemble = fit(mlp(2), rare(1000, 0.03, 0.9, seed=0), validation=100)
    assert ensemble.predict(x[y == 1], coverage=0.9).sets[:, 1].float().mean() >= 0.9


def test_augmented_samples_are_not_calibrated_on_unless_asked(caplog):
    x, y = rare(200, 0.5, 2, seed=0)

    class Noisy(torch.utils.data.Dataset):
        def __len__(self):
            return len(x)

        def __getitem__(self, row):
            return x[row] + torch.randn(4), y[row]

    assert not fit(mlp(2), Noisy(), epochs=1).calibration.scores
    assert "uncalibrated" in caplog.text
    assert len(fit(mlp(2), Noisy(), epochs=1, validation=40).calibration.scores) == 20

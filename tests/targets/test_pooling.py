"""Each kind of target pools its members as NumPy and SciPy do."""

import numpy as np
import pytest
import torch
from library_support import blobs, fit, mlp
from scipy.special import expit, softmax
from scipy.stats import entropy

from hatchrun.calibration.classes import Calibration
from hatchrun.calibration.values import RegressionCalibration
from hatchrun.targets import Classes, Regression

OUTPUTS = 3 * np.random.default_rng(0).normal(size=(5, 40, 3))  # members, samples, outputs


@pytest.mark.parametrize("calibrated", [False, True])
def test_classes_average_probabilities_and_then_take_the_temperature(calibrated):
    members = softmax(OUTPUTS, axis=2)
    mean = members.mean(0)
    information = entropy(members, mean[None], axis=2).mean(0)  # the mean KL divergence
    target = Classes(Calibration(temperature=0.5))
    np.testing.assert_allclose(target.pool(torch.tensor(OUTPUTS))[0], np.log(mean))
    np.testing.assert_allclose(target.pool(torch.tensor(OUTPUTS))[1], information)

    probs = mean**2 / (mean**2).sum(1, keepdims=True) if calibrated else mean
    total = entropy(probs, axis=1)
    found = target.summarise(torch.tensor(OUTPUTS), calibrated)
    np.testing.assert_allclose(found["probs"], probs)
    np.testing.assert_allclose(found["entropy"], total)
    np.testing.assert_allclose(found["mutual_information"], np.minimum(information, total))


@pytest.mark.parametrize("calibrated", [False, True])
def test_values_are_averaged_and_the_noise_adds_to_their_variance(calibrated):
    noise, members = np.array([0.1, 0.2, 0.3]), 7 + 2 * OUTPUTS
    target = Regression(RegressionCalibration(noise=noise, scores=[], shift=7, scale=2))
    found = target.summarise(torch.tensor(OUTPUTS), calibrated)
    np.testing.assert_allclose(found["mean"], members.mean(0))
    np.testing.assert_allclose(found["disagreement"], members.var(0))
    np.testing.assert_allclose(found["variance"], members.var(0) + (noise if calibrated else 0))


def test_several_labels_average_probabilities_not_logits():
    x, y = blobs()
    ensemble = fit(mlp(2), (x, (x[:, :2] > 2.5) | (y == 2)[:, None]), size=3, epochs=1)
    plain = mlp(2)
    members = []
    for member in ensemble.members:
        plain.load_state_dict(member.state_dict())
        members.append(expit(plain(x).detach().numpy()))
    found = ensemble.predict(x, calibrated=False)
    np.testing.assert_allclose(found.mean, np.mean(members, axis=0), atol=1e-5)
    np.testing.assert_allclose(found.disagreement, np.var(members, axis=0), atol=1e-5)

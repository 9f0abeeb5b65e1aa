import numpy as np
import torch

from hatchrun.targets import Classes, Estimate, Labels, MultiLabel, Prediction, Regression

PROBS, FLAGS = torch.tensor([[1.0, 0.0], [0.25, 0.75]]), torch.tensor([False, True])
DECISIONS, SIZES = np.array(["accept", "unfamiliar"]), torch.tensor([-0.0, 0.5])


def test_classes():
    sets = torch.tensor([[True, False], [True, True]])
    found = Prediction(PROBS, SIZES, SIZES / 2, sets, SIZES + 1, FLAGS, DECISIONS)
    assert list(Classes().columns(found, ["x", "é"], with_probs=True).items()) == [
        ("label", ["x", "é"]),
        ("confidence", ["1", "0.75"]),
        ("entropy", ["0", "0.5"]),
        ("mutual_information", ["0", "0.25"]),
        ("unfamiliar", ["False", "True"]),
        ("decision", ["accept", "unfamiliar"]),
        ("set", ['["x"]', '["é", "x"]']),
        ("p_x", ["1", "0.25"]),
        ("p_é", ["0", "0.75"]),
        ("distance", ["1", "1.5"]),
    ]


def test_only_what_is_given_has_a_column():
    columns = Classes().columns(Prediction(PROBS, SIZES, SIZES), ["x", "y"])
    assert " ".join(columns) == "label confidence entropy mutual_information"
    labels = Labels(torch.tensor([[0.9, 0.6], [0.1, 0.4]]), PROBS, SIZES)
    assert MultiLabel().columns(labels, ["x", "é"]) == {"labels": ['["x", "é"]', "[]"]}
    values = Estimate(torch.tensor([[1234567.0], [-0.5]]), torch.tensor([[4.0], [0.25]]), SIZES)
    assert Regression().columns(values, []) == {"value": ["1234567", "-0.5"], "std": ["2", "0.5"]}

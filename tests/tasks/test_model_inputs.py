"""Tuples, dicts, collators and loaders mean what they mean to PyTorch, in predict as in fit."""

from collections import UserDict

import pytest
import torch
from library_support import accuracy, blobs, fit, mlp
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils import data as D

import hatchrun
from hatchrun import HatchrunError
from hatchrun.models.reinit import seeded

X, Y = blobs()
with seeded(0):
    LABELS, LENGTHS = torch.arange(200) % 2, torch.randint(2, 20, (200,))
    MASK = (torch.arange(19) < LENGTHS[:, None]).long()
    IDS = (1 + torch.randint(10, (200, 19)) + 200 * LABELS[:, None]) * MASK
ROWS = [
    {"idx": i, "label": int(LABELS[i]), "input_ids": IDS[i, : LENGTHS[i]], "text": "a sentence"}
    for i in range(200)
]


class Encoder(nn.Module):
    """It has a Hugging Face model's signature and outputs, and skips a full mask as those do."""

    def __init__(self):
        super().__init__()
        with seeded(0):
            self.words, self.hidden = nn.Embedding(220, 8), nn.Linear(8, 16)
            self.head = nn.Linear(16, 2)

    def forward(
        self, input_ids=None, attention_mask=None, token_type_ids=None, labels=None, **kwargs
    ):
        x = self.hidden(self.words(input_ids)).relu()
        if attention_mask is None or attention_mask.all():
            return {"logits": self.head(x.mean(1))}
        weights = attention_mask / attention_mask.sum(1, keepdim=True).clamp(min=1)
        return {"logits": self.head((x * weights[..., None]).sum(1))}


class Decoder(Encoder):
    def forward(self, input_ids=None, cache=None, attention_mask=None):
        if cache is not None:
            cache.get_length()
        return super().forward(input_ids, attention_mask)


def padded(rows):
    ids = pad_sequence([row["input_ids"] for row in rows], batch_first=True)
    labels, idx = (torch.tensor([row[key] for row in rows]) for key in ("label", "idx"))
    return UserDict(labels=labels, idx=idx, attention_mask=(ids > 0).long(), input_ids=ids)


NAMED = {"attention_mask": MASK, "input_ids": IDS}
LOADER = D.DataLoader(ROWS, 8, shuffle=True, collate_fn=padded)
FORMS = {
    "tuple": (Encoder, (IDS, MASK, LABELS)),
    "nested tuple": (Encoder, ((IDS, MASK), LABELS)),
    "dict and targets": (Decoder, (UserDict(NAMED), LABELS)),
    "dict": (Encoder, NAMED | {"labels": LABELS}),
    "dicts": (Decoder, [x | {k: NAMED[k][i].tolist() for k in NAMED} for i, x in enumerate(ROWS)]),
    "collator": (Encoder, LOADER),
}


@pytest.mark.parametrize("name", FORMS)
def test_a_hugging_face_model_trains_and_padding_changes_nothing(name, tmp_path):
    kind, data = FORMS[name]
    fit(kind(), data, "hatch_b", 2, 6).save(tmp_path)
    ensemble = hatchrun.load(tmp_path, kind())
    expected = ensemble.predict(NAMED)
    assert (expected.label == LABELS).float().mean() > 0.9
    for found in ensemble.predict((IDS, MASK)), ensemble.predict(LOADER, batch_size=3):
        torch.testing.assert_close(found.probs, expected.probs)
        torch.testing.assert_close(found.distance, expected.distance, atol=0.02, rtol=0.02)
    assert (ensemble.members[0](**NAMED).argmax(1) == LABELS).float().mean() > 0.9
    with pytest.raises(HatchrunError, match="attention_mask"):
        ensemble.predict({"input_ids": IDS})
    with pytest.raises(HatchrunError, match=r"shapes \[\[19\], \[17\]\], not \[L\] and \[L\]"):
        ensemble.predict((IDS, MASK[:, :17]))


@pytest.mark.parametrize(
    ("model", "data", "expected"),
    [
        (Decoder(), (IDS, MASK, LABELS), "input_ids, cache: .*name them in a dict"),
        (
            Encoder(),
            (IDS, MASK, torch.arange(200), LABELS),
            "token_type_ids, which it does not read",
        ),
        (
            Decoder(),
            ({"ids": IDS, "mask": MASK}, LABELS),
            "ids, mask, but the model takes input_ids",
        ),
    ],
)
def test_inputs_that_are_out_of_place_are_refused(model, data, expected):
    with pytest.raises(HatchrunError, match=expected):
        fit(model, data)


def test_both_sides_of_a_test_on_a_mask_decide_what_can_be_widened():
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b = nn.Linear(4, 8), nn.Linear(8, 2)

        def forward(self, x, mask):
            return self.b(self.a(x) if mask.all() else self.a(x).softmax(1))

    with pytest.raises(HatchrunError, match="softmax"):
        hatchrun.widen(Net(), {"a": 9}, (X[:2], torch.ones(2, dtype=torch.long)))


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        with seeded(0):
            self.words, self.head = nn.Embedding(220, 8), nn.Linear(8, 2)
            self.attention = nn.MultiheadAttention(8, 1, batch_first=True)

    def forward(self, ids, padding):
        x = self.words(ids)
        return self.head(self.attention(x[:, :1], x, x, key_padding_mask=padding)[0][:, 0])


def test_a_mask_of_flags_reaches_the_model_as_flags():
    ensemble = fit(Attending(), (IDS, MASK == 0, LABELS))
    found, expected = (ensemble.predict((x, MASK == 0)).probs for x in (IDS + 5 * (1 - MASK), IDS))
    torch.testing.assert_close(found, expected)


class Pooling(nn.Module):
    def __init__(self):
        super().__init__()
        self.steps, self.head = mlp(512, nn.ReLU(), nn.Linear(512, 256), nn.ReLU()), mlp(inputs=256)

    def forward(self, x):
        return self.head(self.steps(x).amax(1))


def test_sequences_of_values_may_have_another_length_in_each_batch():
    def collate(rows):
        return X[rows, None].repeat(1, 2 + rows[0] % 3, 1), Y[rows]

    loader = D.DataLoader(range(200), 8, collate_fn=collate)
    ensemble = fit(Pooling(), loader)
    assert accuracy(ensemble, loader, Y) > 0.9
    assert accuracy(hatchrun.hatch(ensemble.members[0], loader, 1, 1), loader, Y) > 0.9


@pytest.fixture(scope="module")
def ensemble():
    return fit(mlp(), (X, Y))


class Buckets(D.Sampler):
    def __iter__(self):
        return iter(torch.randperm(200).view(-1, 10).tolist())


class Stream(D.IterableDataset):
    def __iter__(self):
        return iter(X)


DATASET, SOME = D.TensorDataset(X, Y), [150, 3, 77, 20]


@pytest.mark.parametrize(
    ("x", "rows"),
    [
        (D.DataLoader(DATASET, 64, shuffle=True), slice(None)),
        (D.DataLoader(DATASET, 64, drop_last=True), slice(None)),
        (D.DataLoader(DATASET, sampler=D.WeightedRandomSampler(Y + 1, 50)), slice(None)),
        (D.DataLoader(DATASET, batch_sampler=Buckets()), slice(None)),
        (D.DataLoader(DATASET, 3, sampler=D.SubsetRandomSampler(SOME)), SOME),
        (D.DataLoader(DATASET, sampler=D.DistributedSampler(DATASET, 1, 0)), slice(None)),
        (D.DataLoader(X.split(50), None, shuffle=True), slice(None)),
        (D.DataLoader(Stream(), 64, drop_last=True), slice(None)),
        (list(zip(X, Y.tolist(), strict=True)), slice(None)),
        ([{"id": i, "row": row} for i, row in enumerate(X)], slice(None)),
        ([*map(tuple, X.tolist())], slice(None)),
    ],
)
def test_predict_gives_a_row_for_each_sample_in_the_datasets_order(ensemble, x, rows):
    state = torch.get_rng_state()
    torch.testing.assert_close(ensemble.predict(x).probs, ensemble.predict(X[rows]).probs)
    assert torch.equal(state, torch.get_rng_state())


def test_a_sampler_that_draws_other_samples_each_time_is_refused(ensemble):
    class Some(D.Sampler):
        def __iter__(self):
            return iter(torch.randperm(200)[:50].tolist())

    with pytest.raises(HatchrunError, match="sampler of x reads other samples"):
        ensemble.predict(D.DataLoader(DATASET, sampler=Some()))

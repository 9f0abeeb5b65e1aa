"""A user's folder, model and checkpoint, through to predictions and ONNX."""

import contextlib
import io
import json
import os
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import safetensors.torch
import timm
import torch
from PIL import Image
from support import image_folder, needs_onnx, onnx_session, planned, predictions, table
from torchvision.models import GoogLeNet_Weights
from torchvision.transforms.functional import normalize

import hatchrun
from hatchrun.cli import run
from hatchrun.data import Geometry
from hatchrun.data.images.decode import read_image
from hatchrun.models.checkpoint import load_checkpoint
from hatchrun.models.zoo import catalog
from hatchrun.models.zoo.builtin import convnet
from hatchrun.utils.errors import HatchrunError

NAMES = ("<b>&_%", "=1+1", "é, ü")
QUICK = ("task=folder", "train.epochs=20", "ensemble_size=2")
NET = """
from torch import nn
def build(num_classes):
    return nn.Sequential(
        nn.Conv2d(3, 6, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1),
        nn.Flatten(), nn.Linear(6, num_classes),
    )
"""


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    root = tmp_path_factory.mktemp("own")
    image_folder(root / "photos", (70, 40, 30), NAMES)
    with contextlib.chdir(root):
        assert run([*QUICK, "task.path=photos", "output_dir=o"]) == 0
    return root


@pytest.fixture
def saved(home):
    return next(home.glob("o/*/ensemble"))


def rows(printed):
    return pd.read_csv(io.StringIO(printed.out), keep_default_na=False)


def test_the_report_has_the_single_network_and_none_of_the_users_images(home):
    row = table(home / "o").iloc[0]
    assert row.acc > 0.9
    assert row.single_acc > 0.8
    assert row.single_nll != row.nll
    assert not list(home.glob("o/**/*uncertain*")) + list(home.glob("o/*/pictures.npz"))
    assert str(home) not in (home / "o/report.html").read_text(encoding="utf-8")


def test_a_messy_folder_scores_exactly_as_its_clean_twin(cli, home, no_figures):
    messy = shutil.copytree(home / "photos", Path("mes photos (1)"))
    for index, file in enumerate(sorted(messy.glob("*/*.png"))):
        with Image.open(file) as image:
            picture = image.convert("RGBA" if index % 2 else "RGB")
        file.unlink()
        picture.save(file.with_suffix([".PNG", ".tif", ".webp"][index % 3]), lossless=True)
    for junk in ("__MACOSX/x/._a.jpg", ".DS_Store", f"{NAMES[0]}/Thumbs.db", "notes.txt"):
        (messy / junk).parent.mkdir(parents=True, exist_ok=True)
        (messy / junk).write_text("junk")
    cli(*QUICK, f"task.path={messy}", "output_dir=o")
    np.testing.assert_array_equal(predictions("o")["probs"], predictions(home / "o")["probs"])


def test_predict_writes_a_row_for_each_image(cli, home, saved):
    found = rows(cli("predict", saved, home / "photos", "--probs", "--coverage", "0.8"))
    assert list(found)[:5] == ["path", "label", "confidence", "entropy", "mutual_information"]
    truth = [Path(path).parent.name for path in found.path]
    assert len(truth) == 140
    assert set(found.label) == {"<b>&_%", "'=1+1", "é, ü"}
    assert np.mean(found.label.str.lstrip("'") == truth) > 0.9
    assert np.mean([name in json.loads(s) for name, s in zip(truth, found.set, strict=True)]) > 0.6
    expected = hatchrun.load(saved).predict(home / "photos").probs
    np.testing.assert_allclose(found[[f"p_{name}" for name in NAMES]], expected, atol=1e-5)


def test_predict_scores_class_folders_by_name(cli, home, saved):
    shutil.copytree(home / "photos" / NAMES[2], Path("some", NAMES[2]))
    printed = cli("predict", saved, "some", "--score")
    found = rows(printed)
    tested = pd.read_csv(saved.with_name("split.csv")).query("split == 'test'").file
    new = found[found.path.isin("some/" + tested)]
    assert f"{len(new)} images: acc {np.mean(new.label == new.true_label):.4f}" in printed.err
    assert np.mean(found.label == NAMES[2]) > 0.9


def test_an_unreadable_image_is_reported_and_the_rest_are_scored(cli, home, saved):
    good = home / "photos" / NAMES[0] / "000.png"
    Path("cut.png").write_bytes(good.read_bytes()[:100])
    printed = cli("predict", saved, "cut.png", good, "absent.jpg", status=1)
    assert list(rows(printed).path) == [str(good)]
    assert all(word in printed.err for word in ("cut.png", "absent.jpg", "2 of 3"))


def test_an_unreadable_folder_is_reported_and_the_rest_are_scored(cli, home, saved, monkeypatch):
    def scandir(path, real=os.scandir):  # root reads any folder, whatever its mode
        if str(path).endswith(NAMES[0]):
            raise PermissionError(13, "Permission denied")
        return real(path)

    monkeypatch.setattr(os, "scandir", scandir)
    printed = cli("predict", saved, home / "photos", status=1)
    assert (len(rows(printed)), "Permission denied" in printed.err) == (70, True)


@pytest.mark.parametrize("shape", [(16, 16, 3), (40, 27, 3), (9, 30, 4), (20, 20, 1)])
def test_an_array_is_preprocessed_as_its_file_is(saved, tmp_path, shape):
    pixels = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)
    Image.fromarray(pixels.squeeze()).save(tmp_path / "a.png")
    ensemble = hatchrun.load(saved)
    expected = ensemble.predict(tmp_path / "a.png").probs
    for x in pixels[None], torch.from_numpy(pixels).permute(2, 0, 1)[None]:
        torch.testing.assert_close(ensemble.predict(x).probs, expected)


@pytest.mark.parametrize("x", [torch.rand(1, 3, 32, 32), 255 * torch.ones(1, 3, 16, 16)])
def test_floats_of_another_size_or_scale_are_refused(saved, x):
    with pytest.raises(HatchrunError, match=r"16, 16|between 0 and 1"):
        hatchrun.load(saved).predict(x)


def test_a_report_keeps_the_users_own_csv_files(cli, home, no_figures):
    shutil.copytree(home / "o", "o")
    for name in ("ood", "table3"):
        Path(f"o/{name}.csv").write_text("path,label")
    assert "table3.csv is not hatchrun's" in cli("report", "o").out
    assert Path("o/ood.csv").read_text() == Path("o/table3.csv").read_text() == "path,label"


def test_googlenet_gets_the_inputs_that_its_weights_expect():
    model, steps = catalog.build("googlenet", 3, 3, 0), catalog.preprocessing("googlenet")
    assert model.train()(torch.rand(2, 3, 32, 32)).shape == (2, 3)
    x, published = torch.rand(1, 3, 4, 4), GoogLeNet_Weights.DEFAULT.transforms()
    model.transform_input = True  # as torchvision sets it for these weights
    expected = model._transform_input(normalize(x, published.mean, published.std))
    torch.testing.assert_close(normalize(x, steps.mean, steps.std), expected)


def test_timms_squashed_crop_is_timms(tmp_path):
    name = "convnext_base.fb_in22k_ft_in1k_384"
    steps = catalog.preprocessing(f"timm/{name}")
    picture = Image.radial_gradient("L").resize((700, 400)).convert("RGB")
    picture.save(tmp_path / "a.png")
    geometry = Geometry(steps.size, 3, steps.crop, steps.interpolation, steps.squash)
    config = timm.data.resolve_data_config(pretrained_cfg=vars(timm.get_pretrained_cfg(name)))
    expected = timm.data.create_transform(**config, normalize=False)(picture).permute(1, 2, 0)
    assert steps.squash
    np.testing.assert_allclose(read_image(tmp_path / "a.png", geometry), expected, atol=1)
    assert catalog.preprocessing("timm/volo_d5_448").crop == 1


def test_a_float_image_on_another_scale_is_not_read_as_white(tmp_path):
    Image.fromarray(np.full((4, 4), 80, np.float32)).save(tmp_path / "a.tif")
    with pytest.raises(HatchrunError, match="not between 0 and 1"):
        read_image(tmp_path / "a.tif", Geometry(4))


def test_predict_explains_what_it_cannot_do(cli, home, saved):
    printed = cli("predict", saved, home / "photos", "--coverage", "0.999", status=1)
    assert (printed.out, "Too few held-out" in printed.err) == ("", True)
    assert "no images" in cli("predict", saved, ".", status=1).err
    assert f"Did you mean {saved}" in cli("predict", home / "o", ".", status=1).err


def assert_onnx_agrees(ensemble, file):
    session = onnx_session(file)
    _, *shape = session.get_inputs()[0].shape
    for count in (1, 7):
        x = torch.rand(count, *shape)
        expected = ensemble.predict(x)
        outputs = session.run(None, {"input": x.numpy()})
        for output, value in zip(session.get_outputs(), outputs, strict=True):
            np.testing.assert_allclose(value, getattr(expected, output.name), atol=1e-4)


@needs_onnx
def test_export_writes_one_file_with_a_free_batch_size(cli, saved):
    cli("export", saved, "model.onnx")
    assert list(Path().iterdir()) == [Path("model.onnx")]
    assert_onnx_agrees(hatchrun.load(saved), "model.onnx")
    assert b"site-packages" not in Path("model.onnx").read_bytes()


@pytest.mark.parametrize(("method", "labels"), [("mc_dropout", True), ("hatch_b", False)])
@needs_onnx
def test_export_of_samples_and_of_a_regression(cli, method, labels):
    x = torch.randn(60, 2)
    model = torch.nn.Sequential(torch.nn.Linear(2, 8), torch.nn.ReLU(), torch.nn.Linear(8, 2))
    ensemble = hatchrun.fit(model, (x, x.argmax(1) if labels else x), method, 2, epochs=2)
    ensemble.save("saved")
    cli("export", "saved", "model.onnx")
    assert_onnx_agrees(ensemble, "model.onnx")


@pytest.mark.parametrize(("version", "said"), [((3, 14), "pip install"), ((3, 15), "no build")])
def test_export_says_why_onnx_is_missing(cli, saved, monkeypatch, version, said):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    monkeypatch.setattr("hatchrun.inference.onnx.export.sys", SimpleNamespace(version_info=version))
    assert said in cli("export", saved, "model.onnx", status=1).err


def test_a_checkpoint_of_a_custom_class_becomes_the_seednet(cli, no_figures):
    Path("my_net.py").write_text(NET)
    for seed, part in enumerate(("train", "val", "test")):
        image_folder(Path("photos", part), seed=seed)
    typed = (*QUICK, "task.model=my_net:build", "task.mean=[0.5]", "task.std=[0.25]")
    cli(*typed, "task.path=photos", "method=vanilla", "recipe=paper", "output_dir=first")
    shutil.copy(next(Path("first").glob("*/ensemble/member-1.safetensors")), "best.safetensors")

    typed += ("task.checkpoint=best.safetensors",)
    err = cli(*typed, "task.path=photos/train", status=1).err
    assert "val/" in err
    assert "test/" in err
    assert "as given" in cli(*typed, "task.path=photos", "output_dir=o").out
    assert table("o").single_nll.item() == pytest.approx(table("first").nll.item())
    assert "checkpoint" in table("o", "table2").cost_note.item()

    saved = next(Path("o").glob("*/ensemble"))
    assert "--model" in cli("predict", saved, "photos/test", status=1).err
    assert len(rows(cli("predict", saved, "photos/test", "--model", "my_net:build"))) == 44


def test_two_model_files_of_one_name_are_two_models(cli, home):
    for folder, width in (("a", "6"), ("b", "9")):
        Path(folder).mkdir()
        Path(folder, "random.py").write_text(NET.replace("6", width))
    typed = ("-m", *QUICK, f"task.path={home / 'photos'}", "--plan")
    assert "6 to train" in cli(*typed, "task.model=a/random.py:build,b/random.py:build").out
    assert "does not exist" in cli(*typed, "task.model=c/random.py:build", status=1).err


def prefixed(prefix):
    return lambda weights: {prefix + key: value for key, value in weights.items()}


@pytest.mark.parametrize(
    "wrap",
    [
        dict,
        lambda weights: {"state_dict": weights, "epoch": 3},
        lambda weights: {"model": weights, "optimizer": {"state": {}}},
        lambda weights: {"state_dict": prefixed("model.")(weights)},
        *map(prefixed, ["module.", "_orig_mod.", "module._orig_mod.", "_orig_mod.module."]),
        None,
    ],
)
def test_checkpoints_as_people_save_them(tmp_path, wrap):
    weights, model = convnet(3, 3, 16).state_dict(), convnet(3, 3, 16)
    file = tmp_path / ("best.pt" if wrap else "best.safetensors")
    torch.save(wrap(weights), file) if wrap else safetensors.torch.save_file(weights, file)
    load_checkpoint(model, file)
    torch.testing.assert_close(model.state_dict(), weights)


class Payload:
    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lambda w: {k: v for k, v in w.items() if k != "head.bias"}, "lacks head.bias"),
        (lambda w: w | {"more": torch.ones(1)}, "extra more"),
        (lambda w: w | {"head.bias": torch.ones(9)}, r"head.bias \(\[9\], not \[3\]\)"),
        (lambda w: {"hook": Payload()}, "no state dict"),
        (lambda w: [1, 2], "no state dict"),
    ],
)
def test_a_checkpoint_that_does_not_fit_or_holds_code(tmp_path, monkeypatch, change, expected):
    monkeypatch.chdir(tmp_path)
    torch.save(change(convnet(3, 3, 16).state_dict()), "best.pt")
    with pytest.raises(HatchrunError, match=expected):
        load_checkpoint(convnet(3, 3, 16), Path("best.pt"))
    assert not Path("ran").exists()


def test_a_torchvision_name(cli, home, no_figures):
    typed = ("task.model=squeezenet1_1", "train.epochs=1", "ensemble_size=1", "output_dir=o")
    assert "3×32×32" in cli("task=folder", f"task.path={home / 'photos'}", *typed).out
    saved = next(Path("o").glob("*/ensemble"))
    assert len(rows(cli("predict", saved, home / "photos" / NAMES[2]))) == 30


def test_torchvisions_weights_bring_their_preprocessing_and_lose_their_head(cli, home, monkeypatch):
    from torchvision.models import ResNet18_Weights, resnet18

    published = resnet18().state_dict()
    monkeypatch.setattr(ResNet18_Weights, "get_state_dict", lambda *_, **__: published)
    typed = ("task=folder", f"task.path={home / 'photos'}", "task.model=resnet18.DEFAULT")
    assert "3×224×224, mean 0.485 0.456 0.406" in cli(*typed, "method=vanilla", "--plan").out
    model = hatchrun.models.zoo.catalog.pretrained("resnet18.DEFAULT", 3)
    assert torch.equal(model.conv1.weight, published["conv1.weight"])
    assert model.fc.out_features == 3


def test_what_a_builder_reads_from_elsewhere_is_in_the_key(tmp_path, monkeypatch):
    (tmp_path / "net.py").write_text("""
import os, torch
class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        kind, function, scale, frozen = os.environ["NET"].split()
        self.layer, self.last = getattr(torch.nn, kind)(), torch.nn.Linear(64, 10)
        self.function, self.scale = getattr(torch, function), float(scale)
        self.last.bias.requires_grad_(frozen == "no")
    def forward(self, x):
        return self.last(self.function(self.layer(x.flatten(1)))) * self.scale
""")
    keys = []
    for choice in [
        "ReLU sin 1 no",
        "Tanh sin 1 no",
        "ReLU cos 1 no",
        "ReLU sin 2 no",
        "ReLU sin 1 yes",
    ] * 2:
        monkeypatch.setenv("NET", choice)
        typed = "method=vanilla", f"task.model={tmp_path}/net.py:Net"
        keys.append(planned(*typed).plan.members[0].key)
    assert keys[:5] == keys[5:]
    assert len(set(keys)) == 5


@pytest.mark.parametrize("channels", [1, 3])
def test_a_model_that_flattens_with_view(cli, home, no_figures, channels):
    Path("net.py").write_text(f"""
import torch
class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.last = torch.nn.Conv2d({channels}, 4, 4, 4), torch.nn.Linear(64, 3)
    def forward(self, x):
        return self.last(self.conv(x).relu().view(x.size(0), -1))
""")
    cli(*QUICK, f"task.path={home / 'photos'}", "task.model=./net.py:Net", "output_dir=o")
    found = cli("predict", *Path("o").glob("*/ensemble"), home / "photos", "--model=./net.py:Net")
    assert table("o").acc[0] > 0.7
    assert len(rows(found)) == 140

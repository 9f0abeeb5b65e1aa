"""First use of a published set, from a server on this machine."""

import gzip
import hashlib
import io
import pickle
import shutil
import struct
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from hatchrun.data import load_dataset, shifted
from hatchrun.data.benchmarks import download, shift
from hatchrun.data.benchmarks.download import Archive, fetch
from hatchrun.data.benchmarks.published import SOURCES, TinyImageNet
from hatchrun.utils.errors import HatchrunError

CONTENT = bytes(range(256)) * 100


def md5(content):
    return hashlib.md5(content).hexdigest()


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    state = SimpleNamespace(files={}, requests=[], fault=None)
    finished = threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            state.requests.append(self.path[1:])
            if state.fault == "missing":
                self.send_error(404)
                return
            content = state.files[self.path[1:]]
            self.send_response(200)
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            broken = {"cut": content[:99], "stalled": content[:99], "changed": content[::-1]}
            self.wfile.write(broken.get(state.fault, content))
            if state.fault == "stalled":
                finished.wait(5)

    def publish(name, content):
        state.files[name] = content
        return Archive(state.url + name, md5(content))

    def stop():
        finished.set()
        httpd.shutdown()
        httpd.server_close()

    httpd = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=httpd.serve_forever, args=(0.01,)).start()
    state.url = f"http://127.0.0.1:{httpd.server_port}/"
    state.publish, state.stop = publish, stop
    yield state
    stop()


def packed(tmp_path, kind, files):
    source = tmp_path / "source"
    for name, content in files.items():
        (source / name).parent.mkdir(parents=True, exist_ok=True)
        (source / name).write_bytes(content)
    archive = tmp_path / shutil.make_archive(str(source), kind, source)
    shutil.rmtree(source)
    return archive.read_bytes()


def grey_jpeg(shade):
    file = io.BytesIO()
    Image.new("L", (64, 64), shade).save(file, "JPEG")
    return file.getvalue()


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("cut", "closed after 99 of 25,600 bytes"),
        ("stalled", "timed out"),
        ("changed", "damaged"),
        ("missing", "404"),
        ("offline", "refused"),
    ],
)
def test_a_failed_download_leaves_nothing_and_says_what_to_do(
    tmp_path, server, monkeypatch, fault, cause
):
    archive, server.fault = server.publish("set.tar", CONTENT), fault
    if fault == "stalled":
        monkeypatch.setattr(download, "TIMEOUT", 0.1)
    if fault == "offline":
        server.stop()
    with pytest.raises(HatchrunError) as error:
        fetch(archive, tmp_path)
    for fact in cause, archive.url, archive.md5, str(tmp_path / "set.tar"):
        assert fact in str(error.value)
    assert all(path.suffix == ".lock" for path in tmp_path.iterdir())


def test_progress_goes_to_standard_error(tmp_path, server, capsys):
    assert fetch(server.publish("set.tar", CONTENT), tmp_path).read_bytes() == CONTENT
    output = capsys.readouterr()
    assert "set.tar: 100%" in output.err and not output.out


def test_an_archive_put_there_by_hand_is_checked_and_used(tmp_path, server):
    archive = server.publish("set.tar", CONTENT)
    (tmp_path / "set.tar").write_bytes(CONTENT[:-1])
    with pytest.raises(HatchrunError, match=f"set.tar is damaged.*{archive.md5}"):
        fetch(archive, tmp_path)
    (tmp_path / "set.tar").write_bytes(CONTENT)
    assert fetch(archive, tmp_path) == tmp_path / "set.tar"
    assert not server.requests


def test_mnist(tmp_path, server, monkeypatch):
    pixels = np.random.default_rng(0).integers(0, 256, (20, 28, 28, 1), np.uint8)
    labels = np.arange(20, dtype=np.uint8) % 10
    md5s = {}
    for split in "train", "t10k":
        for name, content in {
            f"{split}-images-idx3-ubyte": struct.pack(">4i", 2051, 20, 28, 28) + pixels.tobytes(),
            f"{split}-labels-idx1-ubyte": struct.pack(">2i", 2049, 20) + labels.tobytes(),
        }.items():
            md5s[name] = server.publish(f"{name}.gz", gzip.compress(content)).md5, md5(content)
    monkeypatch.setitem(SOURCES, "mnist", replace(SOURCES["mnist"], url=server.url, md5s=md5s))

    for _ in range(2):
        test = load_dataset("mnist", tmp_path, None, None, 0).test
        assert (test[:] == pixels).all() and (test.labels == labels).all()
    assert len(server.requests) == 4
    (tmp_path / "MNIST/raw/t10k-labels-idx1-ubyte").write_bytes(b"")
    with pytest.raises(HatchrunError, match="t10k-labels-idx1-ubyte is damaged"):
        load_dataset("mnist", tmp_path, None, None, 0)


def test_cifar(tmp_path, server, monkeypatch):
    planes = np.random.default_rng(0).integers(0, 256, (10, 3, 32, 32), np.uint8)
    batch = pickle.dumps({"data": planes.reshape(10, -1), "labels": list(range(10))})
    files = {f"cifar-10-batches-py/{name}": batch for name in ("one", "two", "test")}
    files["cifar-10-batches-py/meta"] = meta = pickle.dumps({"label_names": list("abcdefghij")})
    source = replace(
        SOURCES["cifar10"],
        archive=server.publish("cifar.tar.gz", packed(tmp_path, "gztar", files)),
        files={"train": {"one": md5(batch), "two": md5(batch)}, "test": {"test": md5(batch)}},
        sizes={"train": 20, "test": 10},
        meta=("meta", md5(meta)),
    )
    monkeypatch.setitem(SOURCES, "cifar10", source)
    splits = load_dataset("cifar10", tmp_path, 0, None, 0)
    assert splits.train.labels.tolist() == [*range(10)] * 2
    assert (splits.test[:].transpose(0, 3, 1, 2) == planes).all()

    server.fault = "missing"
    monkeypatch.setattr(shift, "CIFAR_C", server.publish("CIFAR-10-C.tar", CONTENT))
    with pytest.raises(HatchrunError, match=r"CIFAR-10-C.tar.*shift_source=generated"):
        shifted("cifar10", splits, tmp_path, "auto")

    (tmp_path / "cifar-10-batches-py/two").write_bytes(pickle.dumps("something else"))
    with pytest.raises(HatchrunError, match="two is damaged"):
        load_dataset("cifar10", tmp_path, 0, None, 0)


def test_tiny_imagenet_and_its_corruptions(tmp_path, server, monkeypatch):
    wnids = ["n2", "n1"] * 6
    files = {
        "wnids.txt": b"n2\nn1\n",
        "train/n1/images/n1_0.JPEG": grey_jpeg(1),
        "train/n1/n1_boxes.txt": b"n1_0.JPEG\t0\t0\t9\t9",
        "train/n2/images/n2_0.JPEG": grey_jpeg(2),
        "val/val_annotations.txt": "".join(
            f"val_{i}.JPEG\t{wnid}\t0\t0\t9\t9\n" for i, wnid in enumerate(wnids)
        ).encode(),
    } | {f"val/images/val_{i}.JPEG": grey_jpeg(10 * i) for i in range(12)}
    zipped = packed(tmp_path, "zip", {f"tiny-imagenet-200/{k}": v for k, v in files.items()})
    monkeypatch.setitem(SOURCES, "tiny_imagenet", TinyImageNet(server.publish("t.zip", zipped)))
    splits = load_dataset("tiny_imagenet", tmp_path, 0, None, 0)
    assert splits.classes == ["n1", "n2"]
    assert splits.test.labels.tolist() == [1, 0] * 6
    assert splits.test[:][:, 0, 0].tolist() == [[10 * i] * 3 for i in range(12)]

    val = tmp_path / "tiny-imagenet-200/val"
    for i, wnid in enumerate(wnids):
        (val / wnid).mkdir(exist_ok=True)
        (val / f"images/val_{i}.JPEG").rename(val / wnid / f"val_{i}.JPEG")
    (val / "val_annotations.txt").unlink()
    assert load_dataset("tiny_imagenet", tmp_path, 0, None, 0).test.digest == splits.test.digest

    for constant, name, corruption in ("TINY_C", "C", "fog"), ("TINY_C_EXTRA", "X", "spatter"):
        tar = packed(tmp_path, "tar", {f"Tiny-ImageNet-C/{corruption}/1/n2/a.JPEG": grey_jpeg(5)})
        monkeypatch.setattr(shift, constant, server.publish(f"{name}.tar", tar))
    shifts = shifted("tiny_imagenet", splits, tmp_path, "auto")
    assert [s.corruption for s in shifts] == ["fog", "spatter"]

"""The decoded arrays under data_dir."""

import os
import pickle
import shutil
import signal
import subprocess
import sys
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from pictures import digests, scene, write
from pictures import load as load_folder

from hatchrun.data.images import cache, decode
from hatchrun.utils.errors import HatchrunError

PIXELS = np.random.default_rng(0).integers(0, 256, (40, 32, 32, 3), np.uint8)


def load(data_dir, source="a", examples=None):
    examples = zip(PIXELS, range(40), strict=True) if examples is None else examples
    return cache.cached(data_dir, "set", source, PIXELS.shape, examples)


def state(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*")}


def test_a_second_load_reads_no_source_and_writes_nothing(tmp_path):
    first = load(tmp_path).images()
    before = state(tmp_path)
    second = load(tmp_path, examples=[]).images()
    assert isinstance(second.pixels, np.memmap)
    assert (second[:] == PIXELS).all()
    assert second.digest == first.digest
    assert state(tmp_path) == before


def test_a_changed_source_replaces_the_entry_and_the_digest_follows_contents(tmp_path):
    first = load(tmp_path).images()
    assert load(tmp_path, "b").images().digest == first.digest
    changed = load(tmp_path, "c", zip(255 - PIXELS, range(40), strict=True)).images()
    assert changed.digest != first.digest
    assert len(list(tmp_path.rglob("pixels-*"))) == 1


def test_a_worker_is_sent_the_path_and_not_the_pixels(tmp_path):
    images = load(tmp_path).take(slice(3, 20)).images()
    message = pickle.dumps(images)
    assert len(message) < 2000
    received = pickle.loads(message)
    assert isinstance(received.pixels, np.memmap)
    assert (received[:] == PIXELS[3:20]).all()
    view = replace(images, pixels=images.pixels[10:])
    assert (pickle.loads(pickle.dumps(view))[:] == PIXELS[13:30]).all()


@pytest.mark.parametrize("name", ["pixels", "summaries"])
@pytest.mark.parametrize("size", [0, 50, 500])
def test_a_truncated_entry_is_made_again(tmp_path, name, size):
    digest = load(tmp_path).images().digest
    os.truncate(next(tmp_path.rglob(f"{name}-*")), size)
    images = load(tmp_path).images()
    assert images.digest == digest
    assert (images[:] == PIXELS).all()


@pytest.mark.parametrize("name", ["pixels", "summaries", "checksum"])
@pytest.mark.parametrize("where", [0, 0.5, 0.999])
def test_one_changed_bit_is_noticed_even_with_the_same_modification_time(tmp_path, name, where):
    digest = load(tmp_path).images().digest
    file = next(tmp_path.rglob(f"{name}*"))
    status, contents = file.stat(), bytearray(file.read_bytes())
    intact = bytes(contents)
    contents[int(where * len(contents))] ^= 1
    file.write_bytes(contents)
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert load(tmp_path).images().digest == digest
    assert file.read_bytes() == intact


def test_a_remembered_value_is_computed_once_and_again_if_damaged(tmp_path):
    assert cache.remembered(tmp_path, "kind", "key", lambda: [1, 2]) == [1, 2]
    assert cache.remembered(tmp_path, "kind", "key", pytest.fail) == [1, 2]
    file = next(tmp_path.rglob("key.json"))
    file.write_text(file.read_text().replace("[1, 2]", "[1, 3]"))
    assert cache.remembered(tmp_path, "kind", "key", lambda: [1, 2]) == [1, 2]


def test_a_killed_process_leaves_nothing_in_the_way(tmp_path):
    script = """
import os, pathlib, signal, sys
from hatchrun.data.images.cache import cached
die = (os.kill(os.getpid(), signal.SIGKILL) for _ in "1")
cached(pathlib.Path(sys.argv[1]), "set", "a", (40, 32, 32, 3), die)
"""
    assert subprocess.run([sys.executable, "-c", script, tmp_path]).returncode == -signal.SIGKILL
    assert list(tmp_path.rglob("*.draft"))
    assert (load(tmp_path).pixels == PIXELS).all()
    assert not list(tmp_path.rglob("*.draft"))


def test_two_loads_at_once_decode_once(tmp_path):
    decodings = []

    def slow():
        decodings.append(1)
        time.sleep(0.1)
        yield from zip(PIXELS, range(40), strict=True)

    with ThreadPoolExecutor(2) as threads:
        pools = list(threads.map(lambda _: load(tmp_path, examples=slow()), range(2)))
    assert len(decodings) == 1
    assert all((pool.pixels == PIXELS).all() for pool in pools)


def test_a_data_dir_that_cannot_be_written_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(HatchrunError, match=r"Cannot write .* Set data_dir"):
        load(tmp_path / "file")


def test_a_full_disk_is_found_before_decoding(tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    with pytest.raises(HatchrunError, match=r"Decoding 40 images needs .* data_dir"):
        load(tmp_path, examples=[])


def test_memory_stays_flat_while_writing(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "MOST_IN_MEMORY", 1000)
    shape = (200, 128, 128, 3)  # 10 MB
    tracemalloc.start()
    examples = ((np.full(shape[1:], i, np.uint8), 0) for i in range(200))
    kept = cache.cached(tmp_path, "large", "a", shape, examples).pixels
    gathered = cache.gather(tmp_path, shape, iter(kept))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 3e6
    assert gathered[:, -1, -1, -1].tolist() == list(range(200))


@pytest.fixture
def archive(tmp_path, monkeypatch):
    """Files with one size and one modification time, and the same names in each class."""
    monkeypatch.setattr(cache, "CLOCK_TICK", 0)  # as if they had been written a while ago
    images = {f"{'ab'[n % 2]}/{n // 2}.bmp": scene(n) for n in range(20)}
    root = write(tmp_path / "archive", images)
    for file in root.glob("*/*"):
        os.utime(file, (1e9, 1e9))
    return root


def swap_folders(root):
    for old, new in ("ac", "ba", "cb"):
        (root / old).rename(root / new)


def edit_in_place(root):
    scene(99).save(root / "a/0.bmp")
    os.utime(root / "a/0.bmp", (1e9, 1e9))


@pytest.mark.parametrize("change", [swap_folders, edit_in_place])
@pytest.mark.parametrize("just_written", [False, True])
def test_a_change_that_keeps_sizes_and_times_is_noticed(archive, monkeypatch, change, just_written):
    monkeypatch.setattr(cache, "CLOCK_TICK", 10**12 * just_written)
    before = digests(load_folder(archive))
    change(archive)
    uncached = shutil.copytree(archive, archive.parent / "elsewhere/archive")
    assert digests(load_folder(archive)) == digests(load_folder(uncached)) != before


def test_unchanged_files_are_not_read_again(archive, monkeypatch):
    before = digests(load_folder(archive))
    monkeypatch.setattr(cache, "file_digest", pytest.fail)
    monkeypatch.setattr(decode, "opened", pytest.fail)
    assert digests(load_folder(archive)) == before


@pytest.mark.parametrize("can_link", [True, False])
def test_a_copy_of_a_folder_is_not_decoded_again(archive, monkeypatch, can_link):
    def refuse(*_):
        raise PermissionError

    before = digests(load_folder(archive))
    copy = shutil.copytree(archive, archive.with_name("copy"), copy_function=shutil.copy)
    with monkeypatch.context() as patch:
        patch.setattr(decode, "opened", pytest.fail)
        patch.setattr(os, "link", os.link if can_link else refuse)
        assert digests(load_folder(copy)) == before
    swap_folders(archive)
    assert digests(load_folder(archive)) != digests(load_folder(copy)) == before


def test_pixels_are_not_cached_under_the_key_of_other_bytes(archive, monkeypatch):
    def read_after_an_edit(path, geometry, read=decode.read_with_original):
        if path.match("a/0.bmp"):
            edit_in_place(archive)
        return read(path, geometry)

    with monkeypatch.context() as patch:
        patch.setattr(decode, "read_with_original", read_after_an_edit)
        with pytest.raises(HatchrunError, match="changed while"):
            load_folder(archive)
    assert not list(archive.parent.rglob("pixels-*"))

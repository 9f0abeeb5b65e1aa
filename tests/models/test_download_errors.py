"""Pretrained weights that cannot be had. A server on this machine stands in for the hub."""

import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import pytest
import safetensors.torch
import timm
from huggingface_hub import constants

from hatchrun import HatchrunError
from hatchrun.models.zoo import catalog, dinov2


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """It answers every request with `hub.status`. The cache starts empty."""
    state = SimpleNamespace(status=403, asked=[], cache=tmp_path / "hub")

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            state.asked.append(self.path)
            self.send_response(state.status)
            self.send_header("Content-Length", "0")
            self.end_headers()

        do_GET = do_HEAD

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        endpoint = f"http://127.0.0.1:{server.server_port}"
        template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(state.cache))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        thread = threading.Thread(target=server.serve_forever, args=[0.01])
        thread.start()
        yield state
        server.shutdown()
        thread.join()


def cached_file(hub):
    folder = hub.cache / f"models--timm--{dinov2.WEIGHTS}" / "snapshots" / dinov2.REVISION
    folder.mkdir(parents=True)
    return folder / "model.safetensors"


@pytest.mark.parametrize(
    ("status", "cause"), [(401, "refused access"), (403, "refused access"), (404, "does not have")]
)
def test_the_servers_answer_is_the_cause(hub, status, cause):
    hub.status = status
    with pytest.raises(HatchrunError, match=f"{cause}.*HTTP {status}") as caught:
        catalog.pretrained("dinov2", 2)
    assert "network" not in str(caught.value)
    assert f"/resolve/{dinov2.REVISION}/" in hub.asked[0]


def test_offline_mode_is_named(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(HatchrunError, match="HF_HUB_OFFLINE"):
        catalog.pretrained("dinov2", 2)


def test_the_pinned_backbone_comes_from_the_cache_without_a_request(hub):
    weights = timm.create_model(dinov2.WEIGHTS).state_dict()
    safetensors.torch.save_file(weights, cached_file(hub))
    assert catalog.pretrained("dinov2", 2).embed.cls_token.equal(weights["cls_token"])
    assert not hub.asked


def test_a_damaged_file_in_the_cache_is_named(hub):
    cached_file(hub).write_bytes(b"half a file")
    with pytest.raises(HatchrunError, match="cached file is damaged"):
        catalog.pretrained("dinov2", 2)


def test_a_model_without_weights_is_not_blamed_on_the_network(hub):
    name = next(x for x in timm.list_models("resnet*") if not timm.is_model_pretrained(x))
    with pytest.raises(HatchrunError, match=f"no pretrained weights for {name}"):
        catalog.pretrained(f"timm/{name}", 2)
    assert not hub.asked

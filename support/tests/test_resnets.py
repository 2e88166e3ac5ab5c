"""Fetching and running a ResNet."""

import http.server
import threading
from pathlib import Path

import numpy as np
import pytest
import torch

import data
from support.base.messages import UserError
from support.base.resnets import fetch_resnet
from support.reading.photos import open_image
from support.tests.helpers import (
    demo_corpus,
    in_scratch_folder,  # noqa: F401
)


@pytest.mark.slow
def test_half_a_download_is_never_kept(monkeypatch):
    whole = fetch_resnet("resnet18").read_bytes()

    class Server(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.send_header("Content-Length", str(len(whole)))
            self.end_headers()
            self.wfile.write(whole if self.path == "/whole" else whole[: len(whole) // 2])

    monkeypatch.setenv("NEWS_CAPTIONING_MODELS", "models")
    monkeypatch.setenv("TORCH_HOME", "torch")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.HTTPServer(("127.0.0.1", 0), Server) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        paths = {"download.pytorch.org": "half", "huggingface.co": "half"}
        download = torch.hub.download_url_to_file

        def from_our_server(address, *rest, **options):
            path = paths[address.split("/")[2]]
            download(f"http://127.0.0.1:{server.server_port}/{path}", *rest, **options)

        monkeypatch.setattr(torch.hub, "download_url_to_file", from_our_server)
        try:
            with pytest.raises(UserError, match="damaged.*curl"):
                fetch_resnet("resnet34")
            assert not list(Path("models").glob("resnet34*"))
            paths["huggingface.co"] = "whole"
            assert fetch_resnet("resnet34").read_bytes() == whole
        finally:
            server.shutdown()


def test_the_resnet_is_not_moved_again_for_each_batch(monkeypatch):
    pixels = torch.zeros(1, 32, 32, 3, dtype=torch.uint8)
    data.image_features(pixels, "resnet18")
    monkeypatch.setattr(torch.nn.Module, "to", lambda *_, **__: pytest.fail("it was moved"))
    data.image_features(pixels, "resnet18")


def test_the_resnet_gives_nearly_the_same_features_in_float16(monkeypatch):
    corpus = demo_corpus()
    pixels = data.crop(open_image(corpus.photo(0)), 64)[None]
    half = lambda _, frozen=False: torch.autocast("cpu", torch.float16, enabled=frozen)  # noqa: E731
    monkeypatch.setattr(data, "autocast", half)
    error = data.image_features(pixels, "resnet18").numpy() - corpus.features[:1]
    assert 0 < np.linalg.norm(error.astype(float)) < 0.01 * np.linalg.norm(corpus.features[0] * 1.0)

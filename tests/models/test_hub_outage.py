"""The Hub's real client, against a Hub on loopback that answers 503 for a while."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from support import greedy, reference_greedy, start, tokens_of

from tokenmill import ConfigError
from tokenmill.core import hubs
from tokenmill.core.config import ModelSource
from tokenmill.core.model_files import fetch

NAME = "someone/tiny"
COMMIT = "a" * 40


@pytest.fixture
def hub(tiny, monkeypatch):
    import huggingface_hub

    files = {file.name: file.read_bytes() for file in tiny.folder.iterdir()}
    digests = {name: hashlib.sha1(data).hexdigest() for name, data in files.items()}

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, body = self.answer(self.path.partition("?")[0])
            self.send_response(status)
            self.send_header("Content-Length", len(body))
            self.send_header("X-Repo-Commit", COMMIT)
            self.send_header("ETag", hashlib.sha1(body).hexdigest())
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

        do_HEAD = do_GET

        def answer(self, path):
            if server.num_failures and path.startswith("/api/"):
                server.num_failures -= 1
                return 503, b"{}"
            if "/resolve/" in path:
                return 200, files[path.rpartition("/")[2]]
            if "/tree/" in path:
                tree = [{"type": "file", "path": n, "size": len(files[n]), "oid": digests[n]} for n in files]
                return 200, json.dumps(tree).encode()
            return 200, json.dumps({"id": NAME, "sha": COMMIT, "siblings": [{"rfilename": n} for n in files]}).encode()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.num_failures = 0
        threading.Thread(target=server.serve_forever, daemon=True).start()
        api = huggingface_hub.HfApi(endpoint=f"http://127.0.0.1:{server.server_port}")
        download = huggingface_hub.snapshot_download
        monkeypatch.setattr(
            huggingface_hub, "snapshot_download", lambda *args, **more: download(*args, endpoint=api.endpoint, **more)
        )
        monkeypatch.setattr(huggingface_hub, "model_info", api.model_info)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(hubs, "_RETRY_PAUSES_S", (0,) * 4)
        yield server
        server.shutdown()


@pytest.mark.parametrize("has_config", [False, True])
def test_an_outage_is_named_and_a_short_one_is_outlasted(hub, tiny, tmp_path, has_config):
    if has_config:
        fetch(ModelSource(NAME, download_dir=str(tmp_path)))
    hub.num_failures = 1000
    with pytest.raises(ConfigError, match="keeps answering with status 503"):
        start(NAME, download_dir=tmp_path)
    expected = [reference_greedy(tiny.model, [5], 3)]
    for num_failures in (4, 1000):  # by the second start, all is cached
        hub.num_failures = num_failures
        assert tokens_of(start(NAME, download_dir=tmp_path).generate([5], greedy(3))) == expected

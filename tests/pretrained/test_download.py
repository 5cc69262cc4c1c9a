"""The hub, played by a server on this machine."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

COMMIT = "c0ffee" + "0" * 34
SHARD = "model.safetensors-00001-of-00001.safetensors"
ADAPTER = "adapter_config.json", "adapter_model.safetensors"
PROGRAM = """
import sys
from harken import HarkenError
from harken.pretrained.source import Pretrained
for name in sys.argv[1:]:
    try:
        source = Pretrained(source=name).pinned()
        print(source.revision, *sorted(path.name for path in source.folder.iterdir()))
    except HarkenError as error:
        print(str(error).replace("\\n", " "))
"""


@pytest.fixture
def endpoint(hub):
    files = {path.name: path.read_bytes() for path in Path(hub("hubert")).iterdir()}
    files[SHARD] = files.pop("model.safetensors")
    files["model.safetensors.index.json"] = json.dumps({"weight_map": {"a": SHARD, "b": SHARD}}).encode()
    files |= {"pytorch_model.bin": b"the same weights again", "modeling.py": b"print('code')"}
    files |= dict.fromkeys(ADAPTER, b"{}")

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            path = self.path.partition("?")[0]
            body = files.get(path.rpartition("/")[2])
            if "/tree/" in path:
                listing = [
                    {"type": "file", "path": k, "size": len(v), "oid": "0" * 40} for k, v in files.items()
                ]
                body = json.dumps(listing).encode()
            elif path.startswith("/api/"):
                # A mirror may know of a newer commit than the one whose files it has.
                siblings = [{"rfilename": name} for name in files]
                body = json.dumps({"id": "some/model", "sha": "1" * 40, "siblings": siblings}).encode()
            found = body is not None and "some/model" in path
            body = body if found else b""
            self.send_response(200 if found else 404)
            self.send_header(
                "X-Repo-Commit" if found else "X-Error-Code", COMMIT if found else "RepoNotFound"
            )
            self.send_header("ETag", hashlib.sha1(body).hexdigest())
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

        do_HEAD = do_GET

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_a_name_is_pinned_with_the_shards_of_its_index_and_an_unknown_one_is_explained(endpoint, tmp_path):
    inherited = {k: v for k, v in os.environ.items() if not k.startswith("HF_") and "proxy" not in k.lower()}
    process = subprocess.run(
        [sys.executable, "-c", PROGRAM, "some/model", "no/such"],
        env=inherited | {"HF_ENDPOINT": endpoint, "HF_HOME": str(tmp_path), "HF_HUB_DISABLE_TELEMETRY": "1"},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert process.returncode == 0, process.stderr
    found, missing = process.stdout.splitlines()
    files = *ADAPTER, "config.json", SHARD, "model.safetensors.index.json", "preprocessor_config.json"
    assert found.split() == [COMMIT, *files]
    assert "'no/such' is not a folder, and cannot be downloaded" in missing

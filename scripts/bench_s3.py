"""Train two ranks from tar shards on a real S3 server on this machine, with a cache a fifth of their size.

    python scripts/bench_s3.py DATA FOLDER [--weed weed] [--epochs 3]

DATA's audio files are packed into 20 shards for SeaweedFS, whose program is `weed`. One run is unbroken, and
a relay counts what it fetches. During another the server is killed and started again, and later the run is
killed and resumed. The two must end with the same weights. Everything listens on 127.0.0.1 alone.
"""

import argparse
import io
import json
import os
import re
import signal
import socket
import socketserver
import subprocess
import sys
import tarfile
import threading
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import s3fs
import torch

from harken.data import discovery
from harken.data.utterance import Utterance

HOST, KEY, SECRET, NUM_SHARDS = "127.0.0.1", "dummy", "dummy-secret", 20
PORTS = {"master": 19533, "volume": 19534, "filer": 19535, "s3": 19536}
RUN = (
    *("recipe=ctc_conformer", "encoder.num_layers=1", "encoder.dim=16", "encoder.subsampling.channels=4"),
    *("batch.seconds=30", "trainer.accelerator=cpu", "trainer.devices=2", "checkpoint.every_steps=20"),
    *("data.train=s3://speech/train", "data.dev=s3://speech/dev.tar", "validation.every_steps=1000"),
    "data.cache_mb=0",  # Or the decoded clips would be kept, and the second epoch would fetch nothing.
)


class Relay(socketserver.BaseRequestHandler):
    """Passes a connection on to the server, and counts the requests for shards."""

    requests: Counter[str] = Counter()  # noqa: RUF012

    def handle(self) -> None:
        with suppress(OSError), socket.create_connection((HOST, PORTS["s3"])) as server:
            threading.Thread(target=self._answer, args=[server], daemon=True).start()
            while data := self.request.recv(2**16):
                if re.match(rb"GET /speech/train/\d+\.tar", data):
                    self.requests["range" if b"\nrange:" in data.lower() else "whole"] += 1
                server.sendall(data)

    def _answer(self, server: socket.socket) -> None:
        with suppress(OSError):
            while data := server.recv(2**20):
                self.request.sendall(data)
        with suppress(OSError):
            self.request.shutdown(socket.SHUT_RDWR)


def start_server(weed: str, folder: Path) -> subprocess.Popen[bytes]:
    (folder / "store").mkdir(parents=True, exist_ok=True)
    user = {"name": "user", "credentials": [{"accessKey": KEY, "secretKey": SECRET}], "actions": ["Admin"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [user]}))
    options = [f"-ip={HOST}", f"-ip.bind={HOST}", "-master.telemetry=false", "-master.volumeSizeLimitMB=256"]
    options += ["-dir=store", "-s3", "-s3.config=s3.json", "-s3.port.iceberg=0"]
    options += [f"-{part}.port={port}" for part, port in PORTS.items()]
    with (folder / "server.log").open("ab") as log:
        return subprocess.Popen([weed, "server", *options], cwd=folder, stdout=log, stderr=log)


def pack(rows: list[Utterance]) -> bytes:
    with tarfile.open(fileobj=(content := io.BytesIO()), mode="w") as archive:
        for row in rows:
            audio, name = Path(row.source.path), row.id.replace("/", "_")
            for suffix, data in ((audio.suffix, audio.read_bytes()), (".txt", row.text.encode())):
                member = tarfile.TarInfo(name + suffix)
                member.size = len(data)
                archive.addfile(member, io.BytesIO(data))
    return content.getvalue()


def wait_until(condition: Callable[[], object], process: subprocess.Popen[bytes]) -> None:
    while not condition():
        if process.poll() is not None:
            sys.exit(f"{process.args!r} ended early. See the logs.")
        time.sleep(0.05)


def is_listening() -> bool:
    with socket.socket() as probe:
        return not probe.connect_ex((HOST, PORTS["s3"]))


def last_checkpoint(run: Path) -> Path:
    return max((run / "checkpoints").glob("step-*.ckpt"), default=Path("step-0"))


def step_of(run: Path) -> int:
    return int(last_checkpoint(run).stem[5:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("folder", type=Path, help="a new folder, for the store, the runs and their logs")
    parser.add_argument("--weed", default="weed")
    parser.add_argument("--epochs", type=int, default=3)
    arguments = parser.parse_args()
    folder, processes = arguments.folder.absolute(), []
    relay = socketserver.ThreadingTCPServer((HOST, 0), Relay)
    relay.daemon_threads = True
    threading.Thread(target=relay.serve_forever, daemon=True).start()
    endpoint = f"http://{HOST}:{relay.server_address[1]}"
    for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
        del os.environ[name]
    os.environ.update(AWS_ACCESS_KEY_ID=KEY, AWS_SECRET_ACCESS_KEY=SECRET, AWS_DEFAULT_REGION="us-east-1")
    os.environ.update(AWS_ENDPOINT_URL=endpoint, FSSPEC_S3_ENDPOINT_URL=endpoint, no_proxy="*")
    os.environ.update(AWS_CONFIG_FILE=os.devnull, AWS_SHARED_CREDENTIALS_FILE=os.devnull)
    os.environ.update(AWS_EC2_METADATA_DISABLED="true", HARKEN_CACHE=str(folder / "cache"))

    rows = [row for row in discovery.read(arguments.data).rows if isinstance(row, Utterance)]
    size = (len(rows) - 10) // NUM_SHARDS
    shards = {f"speech/train/{at:02}.tar": pack(rows[size * at :][:size]) for at in range(NUM_SHARDS)}
    megabytes = sum(map(len, shards.values())) / 2**20

    def train(name: str) -> subprocess.Popen[bytes]:
        settings = [*RUN, f"run_dir={folder / name}", f"data.remote_cache_mb={megabytes / 5}"]
        command = [
            sys.executable,
            "-m",
            "harken",
            "train",
            *settings,
            f"trainer.max_epochs={arguments.epochs}",
        ]
        with (folder / f"{name}.log").open("ab") as log:
            processes.append(subprocess.Popen(command, stdout=log, stderr=log, start_new_session=True))
        return processes[-1]

    server = start_server(arguments.weed, folder)
    try:
        wait_until(is_listening, server)
        store = s3fs.S3FileSystem(endpoint_url=endpoint, key=KEY, secret=SECRET)
        store.mkdir("speech")
        store.pipe(shards | {"speech/dev.tar": pack(rows[-10:])})

        run, peak = train("unbroken"), 0
        wait_until((folder / "unbroken/config.yaml").exists, run)
        before = Relay.requests.copy()
        while run.poll() is None:
            with suppress(FileNotFoundError):
                peak = max(peak, sum(it.stat().st_size for it in (folder / "cache/remote/copies").iterdir()))
            time.sleep(0.2)
        during, steps = Relay.requests - before, step_of(folder / "unbroken")

        run = train("broken")
        wait_until(lambda: step_of(folder / "broken") > steps / 4, run)
        server.kill()
        server.wait()
        time.sleep(30)
        server = start_server(arguments.weed, folder)
        wait_until(lambda: step_of(folder / "broken") > steps / 2, run)
        os.killpg(run.pid, signal.SIGKILL)
        run.wait()
        killed_at, status = step_of(folder / "broken"), train("broken").wait()
    finally:
        server.kill()
        for process in (process for process in processes if process.poll() is None):
            os.killpg(process.pid, signal.SIGKILL)

    a, b = (torch.load(last_checkpoint(folder / name))["state_dict"] for name in ("unbroken", "broken"))
    written = [
        path for path in folder.glob("*broken*") for path in (path, *path.rglob("*")) if path.is_file()
    ]
    result = {
        "shards_mb": round(megabytes, 1),
        "largest_cache_mb": round(peak / 2**20, 1),
        "requests_before_training": before,
        "requests_in_training": during,
        "fetches_of_a_shard_an_epoch": round(during["whole"] / NUM_SHARDS / arguments.epochs, 2),
        "steps": [steps, step_of(folder / "broken")],
        "killed_after_step": killed_at,
        "status": status,
        "same_weights": a.keys() == b.keys() and all(torch.equal(a[key], b[key]) for key in a),
        "files_with_the_secret": sum(SECRET.encode() in path.read_bytes() for path in written),
    }
    print(json.dumps(result, indent=2))


if __name__ == "__main__":
    main()

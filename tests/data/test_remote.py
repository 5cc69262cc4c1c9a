"""Corpora at URLs: in fsspec's memory, and on a server on this machine that also plays the hub."""

import hashlib
import io
import json
import os
import re
import socket
import tarfile
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import soundfile
import torch
from clips import noise, write_manifest
from hypothesis import given
from hypothesis import strategies as st
from small import SMALL_RUN, babble

import harken
from harken.audio import remote, remote_cache
from harken.audio.reading import read_clip
from harken.data import discovery
from harken.data.audit import audit
from harken.data.loading.augmentation import AugmentSpec
from harken.data.loading.clips import Clips, InputFormat
from harken.data.loading.plan import Plan
from harken.data.loading.shards import Shards
from harken.data.loading.steps import StepLoader
from harken.data.loading.workers import start_workers
from harken.data.reading import ReadOptions
from harken.data.spec import DataSpec
from harken.errors import HarkenError, StoreError
from harken.inference.transcribing import cut, expand


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server, path = self.server, unquote(self.path.partition("?")[0])
        name = re.sub(r"^/(datasets/org/speech/resolve/main/)?", "", path)
        body = self.hub_api(path) if path.startswith("/api/datasets/org/speech") else server.files.get(name)
        fault = server.faults.pop() if server.faults and self.command == "GET" else None
        status = fault if isinstance(fault, int) else 404 if body is None else 200
        body, tag = (body, hashlib.sha1(body).hexdigest()) if status == 200 else (b"", "")
        if status == 200 and (span := self.headers.get("Range")) and server.has_ranges:
            start, end = map(int, span[6:].split("-"))
            status, body = 206, body[start : end + 1]
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", tag)
        self.end_headers()
        if self.command == "GET":
            server.sent[name] += len(body)
            self.wfile.write(body[: len(body) // 2] if fault == "cut" else body)

    do_HEAD = do_GET

    def hub_api(self, path):
        if "/tree/main" not in path:
            return json.dumps({"id": "org/speech", "sha": "1" * 40}).encode()
        top, entries = path.partition("/tree/main")[2].strip("/"), {}
        for name, content in self.server.files.items():
            for each in (name, *map(str, Path(name).parents[:-1])):
                parent = each.rpartition("/")[0]
                if parent == top or ("recursive=true" in self.path.lower() and each.startswith(top)):
                    kind = "file" if each == name else "directory"
                    entries[each] = {"type": kind, "path": each, "size": len(content), "oid": "0" * 40}
        return json.dumps(list(entries.values())).encode()

    def log_message(self, *arguments):
        pass


@pytest.fixture(autouse=True)
def local_only(monkeypatch, tmp_path):
    def look_up(host, *arguments, plain=socket.getaddrinfo, **options):
        if host != "127.0.0.1":
            pytest.fail(f"{host} is not this machine")
        return plain(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", look_up)
    monkeypatch.setenv("HARKEN_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setenv("NETRC", os.devnull)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setattr(remote, "DOUBT_SECONDS", 0.1)
    monkeypatch.setattr(remote, "PATIENCE_SECONDS", 20)
    monkeypatch.setattr(remote_cache, "_chosen_mb", None)
    yield
    remote.forget()


@pytest.fixture
def web(monkeypatch):
    monkeypatch.setattr(ThreadingHTTPServer, "request_queue_size", 64)  # Requests come 16 at a time.
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.files, server.faults, server.sent, server.has_ranges = {}, [], Counter(), True
    server.url = f"http://127.0.0.1:{server.server_port}"
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


@pytest.fixture
def bucket():
    store = fsspec.filesystem("memory")
    yield lambda files: store.pipe({f"/bucket/{name}": content for name, content in files.items()})
    store.rm("/bucket", recursive=True)


def wav(seed):
    soundfile.write(content := io.BytesIO(), noise(0.2 + seed % 7 / 50, seed), 16000, format="WAV")
    return content.getvalue()


def tar(seeds):
    with tarfile.open(fileobj=(content := io.BytesIO()), mode="w") as archive:
        for seed in seeds:
            for name, data in {f"{seed}.wav": wav(seed), f"{seed}.txt": b"%d" % seed}.items():
                member = tarfile.TarInfo(name)
                member.size = len(data)
                archive.addfile(member, io.BytesIO(data))
    return content.getvalue()


def table(seeds):
    return pa.Table.from_pylist([{"id": str(s), "audio": {"bytes": wav(s)}, "text": str(s)} for s in seeds])


def parquet(seeds):
    pq.write_table(table(seeds), content := io.BytesIO(), row_group_size=12)
    return content.getvalue()


def arrow(seeds):
    with pa.ipc.new_stream(content := io.BytesIO(), table(seeds).schema) as writer:
        writer.write_table(table(seeds))
    return content.getvalue()


def lines(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def assert_holds(location, seeds, **options):
    found = audit(Path(location), ReadOptions(**options))
    assert found.problems == []
    assert [row.text for row in found.corpus] == list(map(str, seeds))
    for row in found.corpus:
        np.testing.assert_array_equal(
            read_clip(row.source)[0], soundfile.read(io.BytesIO(wav(int(row.text))))[0]
        )
        assert "listings" not in row.file + row.source.path + " ".join(found.warnings)
    return found.corpus


CLIPS = {"clips/1.wav": wav(1), "clips/2.wav": wav(2)}
LAYOUTS = {
    "m.jsonl": CLIPS | {"m.jsonl": lines(*({"audio": f"clips/{n}.wav", "text": str(n)} for n in (1, 2)))},
    "m.tsv": CLIPS | {"m.tsv": b"path\tsentence\n1.wav\t1\n2.wav\t2\n"},
    "clips": CLIPS | {"clips/1.txt": b"1", "clips/2.txt": b"2"},
    "kaldi": CLIPS | {"kaldi/wav.scp": b"a clips/1.wav\nb clips/2.wav\n", "kaldi/text": b"a 1\nb 2\n"},
    "a-*.tar": {"a-0.tar": tar([1]), "a-1.tar": tar([2]), "b-0.tar": tar([3])},
    "shards.list": {
        "shards.list": b"s/0.tar\nmemory://bucket/s/1.tar\n",
        "s/0.tar": tar([1]),
        "s/1.tar": tar([2]),
    },
    "p": {"p/part-0.parquet": parquet([1]), "p/part-1.parquet": parquet([2])},
    "d.arrow": {"d.arrow": arrow([1, 2])},
    "tarred_audio_manifest.json": {
        "audio_0.tar": tar([1, 2]),
        "tarred_audio_manifest.json": lines(
            *({"audio": f"{n}.wav", "text": str(n), "shard_id": 0} for n in (1, 2))
        ),
    },
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_layout_is_read_where_it_lives(bucket, name):
    bucket(LAYOUTS[name])
    assert assert_holds(f"memory://bucket/{name}", [1, 2])[0].source.path.startswith("memory://bucket/")


def test_a_local_manifest_may_name_urls_or_be_remapped_to_them(bucket, tmp_path):
    bucket(CLIPS)
    rows = [{"audio": "memory://bucket/clips/1.wav", "text": "1"}, {"audio": "/old/2.wav", "text": "2"}]
    assert_holds(write_manifest(tmp_path / "m.jsonl", rows), [1, 2], remap="/old=memory://bucket/clips")


def test_a_remote_folder_has_splits_and_messages_give_urls(bucket):
    bucket({"train/0.tar": tar([1]), "test/0.tar": tar([2])})
    spec = DataSpec(train="memory://bucket")
    assert spec.model_dump(mode="json")["train"] == {"bucket": "memory://bucket"}
    assert_holds(spec.locate()["test"]["bucket"], [2])
    with pytest.raises(HarkenError, match=r"several splits(?s:.*)  memory://bucket/train"):
        discovery.read(Path("memory://bucket"))
    with pytest.raises(HarkenError, match=r"memory://bucket/no\.jsonl does not exist"):
        discovery.read(Path("memory://bucket/no.jsonl"))


def test_a_change_in_the_store_is_seen(bucket):
    bucket({"s/0.tar": tar([1]), "s/1.tar": tar([2])})
    assert_holds("memory://bucket/s", [1, 2])
    fsspec.filesystem("memory").rm("/bucket/s/0.tar")
    bucket({"s/1.tar": tar([3]), "s/2.tar": tar([4])})
    assert_holds("memory://bucket/s", [3, 4])


@pytest.mark.parametrize("has_ranges", [True, False])
def test_a_web_server_needs_no_ranges_and_a_missing_clip_is_one_problem(web, has_ranges):
    web.has_ranges, web.files = has_ranges, LAYOUTS["m.jsonl"] | {"a.parquet": parquet([1, 2])}
    assert_holds(f"{web.url}/a.parquet", [1, 2])
    del web.files["clips/2.wav"]
    (problem,) = audit(Path(f"{web.url}/m.jsonl")).problems
    assert (problem.file, problem.line, problem.reason) == (f"{web.url}/m.jsonl", 2, "missing_audio")


def test_what_is_transient_is_tried_again_and_an_outage_spoils_no_row(web, monkeypatch):
    web.files, web.faults = {"a.tar": tar([1, 2]), "b.tar": tar([3])}, ["cut", None, 503]
    assert_holds(f"{web.url}/a.tar", [1, 2])
    monkeypatch.setattr(remote, "PATIENCE_SECONDS", 0.1)
    web.faults = [500] * 100
    with pytest.raises(HarkenError, match=r"b\.tar cannot be fetched \(500"):
        audit(Path(f"{web.url}/b.tar"))


def test_an_outage_is_not_the_fault_of_a_recording(bucket, monkeypatch):
    def fail(*arguments):
        raise ConnectionError("no route")

    bucket({"talks/a.wav": wav(1), "talks/a.srt": b"1\n00:00:00,000 --> 00:00:00,200\nwell\n"})
    store, get_file = type(fsspec.filesystem("memory")), fsspec.filesystem("memory").get_file
    monkeypatch.setattr(remote, "PATIENCE_SECONDS", 0)
    with monkeypatch.context() as patch:
        patch.setattr(store, "get_file", lambda _, url, to: (fail if ".wav" in url else get_file)(url, to))
        with pytest.raises(StoreError, match=r"a\.wav cannot be fetched \(no route\)"):
            harken.check("memory://bucket/talks")
        with pytest.raises(StoreError):
            list(cut(expand(["memory://bucket/talks"], ReadOptions())[0]))
    (row,) = audit(Path("memory://bucket/talks")).corpus
    assert (row.text, row.source.path) == ("well", "memory://bucket/talks/a.wav")


def test_s3_takes_its_endpoint_and_credentials_from_the_environment(web, monkeypatch):
    for name in [name for name in os.environ if name.startswith("AWS_") and "METADATA" not in name]:
        monkeypatch.delenv(name)
    settings = {"ENDPOINT_URL": web.url, "ACCESS_KEY_ID": "dummy", "SECRET_ACCESS_KEY": "dummy"}
    for name, value in (
        settings | dict.fromkeys(["CONFIG_FILE", "SHARED_CREDENTIALS_FILE"], os.devnull)
    ).items():
        monkeypatch.setenv(f"AWS_{name}", value)
    monkeypatch.setattr(fsspec.config, "conf", {})
    web.files = {f"speech/{name}": content for name, content in LAYOUTS["m.jsonl"].items()}
    assert assert_holds("s3://speech/m.jsonl", [1, 2])[0].source.path == "s3://speech/clips/1.wav"


def test_a_port_before_an_at_sign_is_no_password(web):
    web.files = {"ann@home.tar": tar([1])}
    assert_holds(f"{web.url}/ann@home.tar", [1])


def test_shuffled_segments_of_long_recordings_cost_the_audit_one_fetch_each(web, tmp_path, monkeypatch):
    monkeypatch.setattr("harken.data.audit.measuring._MAX_THREADS", 1)
    web.files = {f"{at}.wav": wav(at) for at in range(5)}
    places = [(f"{web.url}/{name}", start / 20) for start in range(3) for name in web.files]
    rows = [{"audio": url, "offset": start, "duration": 0.05, "text": "a"} for url, start in places]
    remote_cache.set_limit(2 * len(wav(4)) / 2**20)
    corpus = audit(write_manifest(tmp_path / "m.jsonl", rows)).corpus
    assert [(row.source.path, row.source.offset) for row in corpus] == places
    assert web.sent == {name: len(content) for name, content in web.files.items()}


def test_labelled_and_unlabelled_audio_share_the_cache(bucket):
    bucket({f"train/{at}.tar": tar(range(4 * at, 4 * at + 4)) for at in range(6)})
    for at in range(4):
        soundfile.write(content := io.BytesIO(), babble(14 + at), 16000, format="WAV")
        bucket({f"raw/{at}.wav": content.getvalue()})
    settings = [*SMALL_RUN[1:6], "data.unlabelled=memory://bucket/raw", "data.remote_cache_mb=1"]
    _, data = harken.build("ctc_conformer", train="memory://bucket/train", overrides=settings)
    (stream,) = data.prepared.streams
    assert data.prepared.loader.plan.shards.share == 0.5
    assert stream.loader.plan.shards.num_windows == 4
    assert stream.loader[0].unreadable == []


@pytest.mark.parametrize("num_workers", [0, 1])
def test_lapsed_credentials_stop_the_steps_with_a_plain_message(web, num_workers):
    web.files = LAYOUTS["m.jsonl"]
    corpus = audit(Path(f"{web.url}/m.jsonl")).corpus
    remote.forget()
    web.RequestHandlerClass = type("Refusing", (Handler,), {"do_HEAD": refuse, "do_GET": refuse})
    clips, augmenter = Clips(corpus, InputFormat(16000)), AugmentSpec().build(16000)
    loader = StepLoader(Plan([corpus.seconds], 1.0, seed=0), clips, list_of_one, augmenter, 9)
    with pytest.raises(StoreError, match=r"^http.*is forbidden"):
        next(start_workers(loader, 0, num_workers, pin=False))


def refuse(handler):
    handler.send_error(403)


def test_a_pattern_that_matches_no_recording_is_an_error(bucket):
    bucket(CLIPS)
    with pytest.raises(HarkenError, match=r"\*\.flac"):
        expand(["memory://bucket/clips/*.flac"], ReadOptions())


@pytest.mark.parametrize(
    "form",
    [
        "http://me:hush@{}/a.wav",
        "smb://me:p@hush@{}/a.wav",
        "http://{}/a.wav?x=1&X-Amz-Signature=hush",
        "http://{}/a.wav?jwt=hush",
    ],
)
def test_credentials_in_a_url_are_refused_and_never_shown(web, harken_cli, tmp_path, form):
    url = form.format(web.url[7:])
    manifest = write_manifest(tmp_path / "m.jsonl", [{"audio": url, "text": "a"}, {"audio": url, "text": 1}])
    for data in (url, manifest):
        outcome = harken_cli("check", data, "--json")
        assert "holds a credential" in outcome.out + outcome.err
        assert "hush" not in outcome.out + outcome.err
    with pytest.raises(HarkenError, match=r"^(?!.*hush).*holds a credential"):
        DataSpec.parse({"train": url})
    assert not web.sent


def test_a_hub_name_gives_its_splits(web, monkeypatch, tmp_path):
    from huggingface_hub import constants

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_TOKEN", "dummy")
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, web.url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "ENDPOINT", web.url)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    web.files = {f"data/train-0000{n}-of-00002.parquet": parquet([n]) for n in (0, 1)}
    web.files |= {"data/test-00000-of-00001.parquet": parquet([5]), "README.md": b"# Speech"}
    paths = DataSpec(train="org/speech").locate()
    assert assert_holds(paths["train"]["speech"], [0, 1])[0].file.startswith("hf://datasets/org/speech/data/")
    assert_holds(paths["test"]["speech"], [5])
    with pytest.raises(HarkenError, match=r"hf://datasets/org/other does not exist"):
        discovery.read(Path("org/other"))


def test_a_folder_that_datasets_saved_is_read_in_place(tmp_path):
    datasets = pytest.importorskip("datasets")
    features = {"audio": datasets.Audio(decode=False), "text": datasets.Value("string")}
    features = datasets.Features(features | {"mood": datasets.ClassLabel(names=["low", "high"])})

    def split(seeds):
        rows = [{"audio": {"bytes": wav(s), "path": None}, "text": str(s), "mood": s % 2} for s in seeds]
        return datasets.Dataset(pa.Table.from_pylist(rows).cast(features.arrow_schema))

    both = datasets.DatasetDict({"train": split([1, 2, 3]), "test": split([4])})
    both.save_to_disk(tmp_path / "saved", num_shards={"train": 2, "test": 1})
    parts = discovery.splits(tmp_path / "saved")
    assert [row.fields for row in assert_holds(parts["train"], [1, 2, 3])][:2] == [
        {"mood": "high"},
        {"mood": "low"},
    ]
    assert_holds(parts["test"], [4])


@pytest.mark.parametrize(("pack", "num_workers"), [(tar, 0), (parquet, 2)])
def test_with_a_fifth_in_the_cache_each_shard_is_fetched_about_once_an_epoch(
    web, tmp_path, pack, num_workers
):
    names = [f"{number}.{pack.__name__}" for number in range(20)]
    web.files = {name: pack(range(12 * at, 12 * at + 12)) for at, name in enumerate(names)}
    total = sum(map(len, web.files.values()))
    remote_cache.set_limit(megabytes := total / 5 / 2**20)
    corpora = [audit(Path(f"{web.url}/{name}")).corpus for name in names]
    corpus = corpora[0].concat(corpora)
    plan = Plan([corpus.seconds], 1.0, seed=0, shards=Shards.of(corpus, megabytes))
    loader = StepLoader(plan, Clips(corpus, InputFormat(16000)), list_of_one, AugmentSpec().build(16000), 9)
    web.sent.clear()
    steps, ids = start_workers(loader, 0, num_workers, pin=False), []
    for _, step in zip(range(2 * plan.steps_per_epoch), steps, strict=False):
        ids += step.ids
        for batch in step.batches:
            assert torch.equal(
                batch.inputs.rows()[0],
                torch.from_numpy(noise(0.2 + int(batch.ids[0]) % 7 / 50, int(batch.ids[0]))),
            )
    assert Counter(ids) == dict.fromkeys(map(str, range(240)), 2)
    assert web.sent.total() < (2.4 if pack is tar else 4.5) * total
    del steps
    for thread in threading.enumerate():
        if thread.name == "fetch":
            thread.join()
    assert sum(path.stat().st_size for path in (tmp_path / "cache/remote/copies").iterdir()) <= total / 5


def list_of_one(text):
    return [1]


def test_the_audit_fetches_each_archive_once_and_a_relaunch_none(web, tmp_path):
    web.files = {f"{at}.tar": tar(range(4 * at, 4 * at + 4)) for at in range(10)}
    (shards := tmp_path / "shards.list").write_text("\n".join(f"{web.url}/{name}" for name in web.files))
    remote_cache.set_limit(3 * len(web.files["0.tar"]) / 2**20)
    for _ in range(2):
        assert len(audit(shards).corpus) == 40
        assert web.sent == {name: len(content) for name, content in web.files.items()}


@given(st.integers(2, 30), st.integers(0, 40), st.floats(0.05, 1.5), st.integers(0, 9))
def test_an_epoch_holds_each_row_once_and_passes_through_the_windows_in_turn(count, loose, share, seed):
    random = np.random.default_rng(seed)
    codes = np.r_[np.repeat(np.arange(count), 10), np.full(loose, -1)]
    seconds, shards = random.uniform(1, 9, len(codes)), Shards(codes, np.full(count, 2.0**20), share * count)
    plan, again = (Plan([seconds], 12, seed, shards=shards) for _ in range(2))
    steps = [plan.step(plan.steps_per_epoch + step).rows for step in range(plan.steps_per_epoch)]
    assert sorted(np.concatenate(steps)) == list(range(len(codes)))
    assert again.step(2 * plan.steps_per_epoch - 1).rows.tolist() == steps[-1].tolist()
    if share >= 1:
        assert Plan([seconds], 12, seed).step(plan.steps_per_epoch).rows.tolist() == steps[0].tolist()
    uses = np.array([np.isin(np.arange(count), codes[rows]) for rows in steps])
    are_open = np.maximum.accumulate(uses) & np.maximum.accumulate(uses[::-1])[::-1]
    assert are_open.sum(1).max() <= 2 * np.ceil(count / shards.num_windows)

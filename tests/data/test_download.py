"""Downloads, against a server on the loopback interface."""

import hashlib
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, HTTPServer

import pooch.core
import pytest
from support.datafiles import arrays_in, assert_same, idx_files, pictures, read, write_files

from trainmark.data.builtin import BUILTINS, Builtin, Download
from trainmark.data.datasets import describe, prepare
from trainmark.spec.errors import UserError

FILES = idx_files(pictures())
FIRST = next(iter(FILES))


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        fault = self.server.faults.pop(0) if self.server.faults else None
        _, mirror, name = self.path.split("/")
        if fault == "missing" or mirror == "gone":
            self.send_error(404)
        elif fault != "silent":
            content = FILES[name]
            self.send_response(200)
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write({"cut": content[:9], "wrong": content[::-1]}.get(fault, content))

    def log_message(self, *_):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Serves the built-in dataset `served`, meeting each of `faults` in turn."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(pooch.core.time, "sleep", lambda _: None)
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.faults = [], []
        server.address = f"http://127.0.0.1:{server.server_port}"
        downloads = tuple(
            Download(name, hashlib.sha256(content).hexdigest(), (f"{server.address}/files/",))
            for name, content in FILES.items()
        )
        spec, _ = read(write_files(tmp_path / "origin" / "files", FILES), "served")
        monkeypatch.setitem(BUILTINS, "served", Builtin(spec, downloads=downloads))
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def test_files_are_downloaded_once_with_progress_and_never_to_describe(server, tmp_path, capsys):
    describe("served", None, tmp_path)
    assert server.requests == []
    folder = prepare("served", None, tmp_path)
    assert "100%" in capsys.readouterr().err
    (folder / "x_test.npy").unlink()
    assert_same(arrays_in(prepare("served", None, tmp_path)), pictures())
    assert len(server.requests) == len(FILES)


def test_a_passing_fault_is_retried(server, tmp_path):
    server.faults = ["cut", "wrong"]
    assert_same(arrays_in(prepare("served", None, tmp_path)), pictures())


def test_the_next_mirror_is_tried(server, tmp_path):
    served = BUILTINS["served"]
    mirrors = (f"{server.address}/gone/", f"{server.address}/files/")
    downloads = tuple(replace(wanted, mirrors=mirrors) for wanted in served.downloads)
    BUILTINS["served"] = replace(served, downloads=downloads)
    assert_same(arrays_in(prepare("served", None, tmp_path)), pictures())


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("cut", "the transfer was cut off"),
        ("wrong", "wrong SHA-256"),
        ("missing", "404 Not Found"),
        ("silent", "cannot be reached"),
    ],
)
def test_a_lasting_fault_names_the_file_its_address_and_the_key(server, tmp_path, fault, cause):
    server.faults = [fault] * 3
    with pytest.raises(UserError, match=cause) as caught:
        prepare("served", None, tmp_path / "cache")
    assert f"{server.address}/files/{FIRST}" in str(caught.value)
    assert "datasets: {served: {path:" in str(caught.value)
    assert not list((tmp_path / "cache").glob("d*/*/*"))

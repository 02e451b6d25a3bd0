"""Downloads, from a server that each test starts on this machine."""

import hashlib
import http.server
import os
import threading

import pytest

from lapgan_fast import cache, files
from lapgan_fast.data import downloads

CONTENT = bytes(range(256)) * 3000  # several blocks
MD5 = hashlib.md5(CONTENT).hexdigest()


class Handler(http.server.BaseHTTPRequestHandler):
    """The first part of the path says how the server behaves."""

    def do_GET(self):
        behaviour = self.path.split("/")[1]
        if behaviour == "missing":
            self.send_error(404)
            return
        if behaviour == "hangs-up":
            return
        self.send_response(302 if behaviour == "moved" else 200)
        if behaviour == "moved":
            self.send_header("Location", "/whole/set.tar.gz")
        elif behaviour not in ("no-length", "cut-with-no-length"):
            self.send_header("Content-Length", len(CONTENT))
        self.end_headers()
        if behaviour != "moved":
            self.wfile.write(CONTENT[: len(CONTENT) // 2] if behaviour.startswith("cut") else CONTENT)

    def log_message(self, *_):
        pass


@pytest.fixture
def url(tmp_path, monkeypatch):
    """Gives the address of the file for a behaviour of the server."""
    monkeypatch.setenv("LAPGAN_CACHE", str(tmp_path))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()
        yield lambda behaviour: f"http://127.0.0.1:{server.server_port}/{behaviour}/set.tar.gz"
        server.shutdown()


def downloaded():
    return list(cache.folder("downloads").iterdir())


@pytest.mark.parametrize("behaviour", ["whole", "no-length", "moved"])
def test_a_file_is_downloaded_once(url, behaviour):
    path = downloads.fetch(url(behaviour), MD5)
    assert path.read_bytes() == CONTENT and downloaded() == [path]
    assert downloads.fetch(url("missing"), MD5) == path


@pytest.mark.parametrize(
    ("behaviour", "md5", "cause"),
    [
        ("whole", "0" * 32, "its checksum is wrong"),
        ("cut", MD5, "it was cut short"),
        ("cut-with-no-length", MD5, "its checksum is wrong"),
        ("missing", MD5, "Not Found"),
        ("hangs-up", MD5, "closed connection"),
    ],
)
def test_a_failed_download_leaves_nothing(url, behaviour, md5, cause):
    with pytest.raises(OSError, match=rf"^cannot download .*{cause}.*save it as .*set\.tar\.gz$"):
        downloads.fetch(url(behaviour), md5)
    assert not downloaded()


def test_a_damaged_file_is_replaced_only_by_a_good_one(url):
    path = cache.folder("downloads") / "set.tar.gz"
    path.write_bytes(b"saved by hand")
    with pytest.raises(OSError, match="in place of the file there"):
        downloads.fetch(url("cut"), MD5)
    assert downloaded() == [path] and path.read_bytes() == b"saved by hand"
    assert downloads.fetch(url("whole"), MD5).read_bytes() == CONTENT


def test_trimming_removes_only_the_download_of_a_killed_process(url, monkeypatch):
    whole = downloads.fetch(url("whole"), MD5)
    abandoned, in_progress = files.partial_path(whole), files.partial_path(whole)
    for path in (abandoned, in_progress):
        path.write_bytes(CONTENT[:10])
    for path in (whole, abandoned):
        os.utime(path, (0, 0))
    monkeypatch.setenv("LAPGAN_CACHE_GB", "0")
    cache.trim(keep=cache.folder("images") / "other")
    assert set(downloaded()) == {whole, in_progress}

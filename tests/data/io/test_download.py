"""Downloads and archives, against loopback servers."""

import gzip
import hashlib
import random
import subprocess
import sys
import tarfile
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from datafiles import image_files, serve, tar_bytes, write_cifar, write_files, write_idx, zip_bytes

from xlatrain.data.io import archives, download
from xlatrain.data.sources.load import load_data
from xlatrain.errors import InputError
from xlatrain.recipe.schema import Data

CIFAR = "cifar-10-python.tar.gz"


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr(download, "PAUSES_BEFORE_RETRIES", (0, 0, 0))


def load(tmp_path, name, url, progress=print):
    return load_data(Data(name=name, root=str(tmp_path / "root"), url=url), 0, progress)


def load_archive(tmp_path, contents):
    with serve(write_files(tmp_path / "site", {"pets": contents})) as server:
        return load(tmp_path, "image_folder", f"{server.url}/pets")


def leftovers(tmp_path):
    return [path for path in (tmp_path / "root").rglob("*") if path.suffix != ".lock"]


def test_each_file_is_downloaded_once_by_runs_that_start_together(tmp_path):
    write_idx(tmp_path / "site")
    with serve(tmp_path / "site", seconds=0.1) as server, ThreadPoolExecutor() as threads:
        runs = list(threads.map(lambda _: load(tmp_path, "mnist", server.url), range(3)))
        runs.append(load(tmp_path, "mnist", server.url))
    assert [len(splits.train) for splits in runs] == [64] * 4
    assert list(server.requests.values()) == [1] * 4


def test_passing_faults_are_retried(tmp_path, monkeypatch):
    monkeypatch.setattr(download, "SILENCE_SECONDS", 2)
    write_cifar(tmp_path / "site")
    with serve(tmp_path / "site", faults=[503, "cut", "silent"]) as server:
        assert len(load(tmp_path, "cifar10", server.url + "/").train) == 50
    assert server.requests == {CIFAR: 4}


@pytest.mark.parametrize(
    ("faults", "message"),
    [
        ([404], "answered 404"),
        ([500] * 4, "answered 500"),
        (["cut"] * 4, "cut off"),
        (["cut unannounced"], "did not give a whole"),
    ],
)
def test_a_failed_download_leaves_nothing_and_can_be_run_again(tmp_path, faults, message):
    write_cifar(tmp_path / "site")
    with serve(tmp_path / "site", faults) as server:
        with pytest.raises(InputError, match=message):
            load(tmp_path, "cifar10", server.url)
        assert server.requests[CIFAR] == len(faults)
        assert not leftovers(tmp_path)
        assert len(load(tmp_path, "cifar10", server.url).val) == 10


def test_a_download_goes_on_from_where_it_was_cut_however_often(tmp_path):
    contents, target = random.Random(0).randbytes(2**22), tmp_path / "file"
    site = write_files(tmp_path / "site", {"file": contents})
    with serve(site, ["cut"] * 3 + [503] + ["cut"] * 3, ranges="honest") as server:
        download.download(f"{server.url}/file", target, len, hashlib.md5(contents).hexdigest())
    assert target.read_bytes() == contents
    assert server.requests == {"file": 8}
    assert server.sent < 1.05 * len(contents)


def test_a_redirected_gzip_file_is_resumed_and_stays_packed(tmp_path):
    contents, target = gzip.compress(random.Random(0).randbytes(2**20)), tmp_path / "file"
    site = write_files(tmp_path / "site", {"file.gz": contents})
    with serve(site, ["redirect", "cut", "redirect"], ranges="honest") as server:
        download.download(f"{server.url}/file.gz", target, len)
    assert target.read_bytes() == contents
    assert server.sent < 1.05 * len(contents)


@pytest.mark.parametrize("ranges", ["honest", "careless", None])
def test_two_versions_of_a_file_are_never_joined(tmp_path, ranges):
    site, target = write_files(tmp_path / "site", {"file": b"a" * 2**16}), tmp_path / "file"

    def replace_it_after_the_cut(report):
        if "again" in report:
            (site / "file").write_bytes(b"b" * 2**16)

    with serve(site, ["cut"], ranges=ranges) as server:
        download.download(f"{server.url}/file", target, replace_it_after_the_cut)
    assert target.read_bytes() == b"b" * 2**16


def test_a_slow_download_keeps_reporting(tmp_path):
    write_cifar(tmp_path / "site")
    reports = []
    with serve(tmp_path / "site", seconds=1.5) as server:
        load(tmp_path, "cifar10", server.url, reports.append)
    assert any(report.endswith("MB") for report in reports)


def test_a_killed_download_is_not_mistaken_for_a_whole_one(tmp_path):
    write_cifar(tmp_path / "site")
    script = """
import sys, pathlib
from xlatrain.data.io import download
from xlatrain.data.io import files
target = pathlib.Path(sys.argv[2])
files.ensure(target, lambda partial: download.download(sys.argv[1], partial, len), len)
"""
    with serve(tmp_path / "site", seconds=60) as server:
        arguments = [f"{server.url}/{CIFAR}", tmp_path / "root" / CIFAR]
        with subprocess.Popen([sys.executable, "-c", script, *arguments]) as process:
            while not leftovers(tmp_path) and process.poll() is None:
                time.sleep(0.02)
            process.kill()
    assert [path.suffix for path in leftovers(tmp_path)] == [".partial"]
    with serve(tmp_path / "site") as server:
        assert len(load(tmp_path, "cifar10", server.url).train) == 50
    assert [path.name for path in leftovers(tmp_path)] == [CIFAR]


def test_checksums(tmp_path):
    with serve(write_files(tmp_path / "site", {"file": b"abc"})) as server:
        url, target = f"{server.url}/file", tmp_path / "file"
        download.download(url, target, print, hashlib.md5(b"abc").hexdigest())
        assert target.read_bytes() == b"abc"
        with pytest.raises(InputError, match="checksum"):
            download.download(url, target, print, "0" * 32)


def test_secrets_in_a_url_are_not_shown(tmp_path):
    with serve(tmp_path) as server, pytest.raises(InputError, match="404") as raised:
        url = server.url.replace("//", "//me:secret@") + "/pets.zip?token=secret"
        load(tmp_path, "image_folder", url)
    assert "secret" not in str(raised.value)


@pytest.mark.parametrize("pack", [tar_bytes, zip_bytes])
@pytest.mark.parametrize("wrapper", ["", "./", "pets/"])
def test_an_image_archive_is_unpacked_once(tmp_path, pack, wrapper):
    files = {wrapper + name: data for name, data in image_files().items()}
    site = write_files(tmp_path / "site", {"pets": pack(files | {"__MACOSX/._pets": b"x"})})
    with serve(site) as server:
        for _ in range(2):
            splits = load(tmp_path, "image_folder", f"{server.url}/pets")
            assert (len(splits.train), len(splits.val)) == (12, 6)
    assert server.requests == {"pets": 1}


@pytest.mark.parametrize("files", [image_files(), {"pets.zip": zip_bytes(image_files())}])
def test_images_or_their_archive_in_root_need_no_download(tmp_path, files):
    write_files(tmp_path / "root", files)
    with serve(tmp_path / "site") as server:
        assert len(load(tmp_path, "image_folder", f"{server.url}/pets.zip").train) == 12
    assert not server.requests


def test_windows_separators_in_a_zip(tmp_path):
    files = {name.replace("/", "\\"): data for name, data in image_files().items()}
    assert load_archive(tmp_path, zip_bytes(files)).classes == ["cat", "dog", "fox"]


@pytest.mark.parametrize("pack", [tar_bytes, zip_bytes])
@pytest.mark.parametrize("name", ["../../escaped", "a\\..\\..\\..\\escaped", "{tmp}/escaped"])
def test_an_archive_cannot_leave_its_folder(tmp_path, pack, name):
    with pytest.raises(InputError, match="outside its folder"):
        load_archive(tmp_path, pack(image_files() | {name.format(tmp=tmp_path): b"x"}))
    assert not leftovers(tmp_path)
    assert not (tmp_path / "escaped").exists()


def test_links_in_an_archive_are_refused(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path)
    with tarfile.open(tmp_path / "links.tar", "w") as tar:
        tar.add(tmp_path / "link", "train")
    with pytest.raises(InputError, match="link"):
        load_archive(tmp_path, (tmp_path / "links.tar").read_bytes())


@pytest.mark.parametrize("pack", [tar_bytes, zip_bytes])
def test_a_bomb_is_refused(tmp_path, monkeypatch, pack):
    monkeypatch.setattr(archives, "ALLOWANCE_BYTES", 2**20)
    with pytest.raises(InputError, match="200 times its size"):
        load_archive(tmp_path, pack({"zeros": bytes(2**23)}))
    assert not leftovers(tmp_path)


@pytest.mark.parametrize(
    "contents",
    [
        b"<html>Sign in</html>",
        zip_bytes(image_files())[:-200],
        tar_bytes(image_files())[:-4],
        tar_bytes(image_files(), compression="")[: 1536 * 14],
    ],
    ids=["page", "zip", "gzip trailer", "tar between files"],
)
def test_a_damaged_archive_is_never_half_used(tmp_path, contents):
    with pytest.raises(InputError, match="not a whole zip or tar"):
        load_archive(tmp_path, contents)
    assert not leftovers(tmp_path)

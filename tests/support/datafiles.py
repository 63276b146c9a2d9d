"""Writes small data sets in their real file formats, and serves files on loopback.

The images are learnable: each class has a pattern of its own, under noise.
"""

import gzip
import io
import pickle
import struct
import tarfile
import threading
import time
import zipfile
import zlib
from collections import Counter
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
from PIL import Image


def examples(count, shape, classes=10, seed=0):
    """uint8 images of `shape` (channels, height, width), and their labels."""
    coarse = np.random.default_rng(1234).integers(30, 226, (classes, shape[0], 4, 4))
    rows, columns = (np.arange(side) * 4 // side for side in shape[1:])
    patterns = coarse[:, :, rows][:, :, :, columns]
    generator = np.random.default_rng(seed)
    labels = generator.permutation(count) % classes
    noise = generator.integers(-30, 30, (count, *shape))
    return (patterns[labels] + noise).astype(np.uint8), labels


def idx_bytes(array):
    header = struct.pack(f">3sB{array.ndim}I", b"\0\0\x08", array.ndim, *array.shape)
    return header + array.astype(np.uint8).tobytes()


def write_idx(folder, train=64, val=16, gz=True):
    """MNIST's four files. Returns ((images, labels), (images, labels)) as NCHW arrays."""
    splits = examples(train, (1, 28, 28)), examples(val, (1, 28, 28), seed=1)
    files = {}
    for prefix, (images, labels) in zip(("train", "t10k"), splits, strict=True):
        files[f"{prefix}-images-idx3-ubyte"] = idx_bytes(images[:, 0])
        files[f"{prefix}-labels-idx1-ubyte"] = idx_bytes(labels)
    if gz:
        files = {f"{name}.gz": gzip.compress(data) for name, data in files.items()}
    write_files(folder, files)
    return splits


def write_cifar(folder, classes=10, train=50, val=10, binary=False, packed=True):
    """CIFAR-10 or -100 as its archive, or unpacked. Returns the splits, as `write_idx` does."""
    splits = examples(train, (3, 32, 32), classes), examples(val, (3, 32, 32), classes, seed=1)
    names = [f"class{label}" for label in range(classes)]
    if classes == 10:
        inner = "cifar-10-batches-bin" if binary else "cifar-10-batches-py"
        parts = zip(*(np.array_split(column, 5) for column in splits[0]), strict=True)
        batches = {f"data_batch_{n}": part for n, part in enumerate(parts, start=1)}
        batches["test_batch"] = splits[1]
        fine, meta, text = "", "batches.meta", "batches.meta.txt"
    else:
        inner = "cifar-100-binary" if binary else "cifar-100-python"
        batches = {"train": splits[0], "test": splits[1]}
        fine, meta, text = "fine_", "meta", "fine_label_names.txt"
    files = {}
    for name, (images, labels) in batches.items():
        rows = images.reshape(len(images), -1)
        if binary:
            columns = [labels // 5, labels, rows] if fine else [labels, rows]
            files[f"{name}.bin"] = np.column_stack(columns).astype(np.uint8).tobytes()
        else:
            files[name] = pickle.dumps({"data": rows, f"{fine}labels": labels.tolist()}, 2)
    if binary:
        files[text] = "\n".join([*names, ""]).encode()
    else:
        files[meta] = pickle.dumps({f"{fine}label_names": names}, 2)
    files = {f"{inner}/{name}": data for name, data in files.items()}
    if packed:
        files = {f"cifar-{classes}-{'binary' if binary else 'python'}.tar.gz": tar_bytes(files)}
    write_files(folder, files)
    return splits


def image_files(train=12, val=6, classes=("cat", "dog", "fox"), size=(16, 16), suffix=".png"):
    """An image folder as {path: bytes}. `size` is (height, width)."""
    files = {}
    for seed, (split, count) in enumerate((("train", train), ("val", val))):
        images, labels = examples(count, (3, *size), len(classes), seed)
        for number, (image, label) in enumerate(zip(images, labels, strict=True)):
            encoded = io.BytesIO()
            kind = Image.registered_extensions()[suffix.lower()]
            Image.fromarray(image.transpose(1, 2, 0)).save(encoded, kind)
            files[f"{split}/{classes[label]}/{number:04}{suffix}"] = encoded.getvalue()
    return files


def write_image_folder(folder, **options):
    return write_files(folder, image_files(**options))


def write_competition(folder, train=12, test=5, **options):
    """train/ID.png, test/ID.png and train.csv. Gives the true label of each id in both."""
    files, labels = {}, {}
    for name, content in image_files(train, test, **options).items():
        split, label, file = name.split("/")
        file = file if split == "train" else f"t{file}"
        files[f"{split.replace('val', 'test')}/{file}"] = content
        labels[Path(file).stem] = label
    rows = "".join(f"{name},{label}\n" for name, label in labels.items() if name[0] != "t")
    write_files(folder, files | {"train.csv": f"image,animal\n{rows}".encode()})
    return labels


def write_files(folder, files):
    for name, data in files.items():
        path = Path(folder, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)
    return Path(folder)


def tar_bytes(files, compression="gz"):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode=f"w:{compression}") as tar:
        for name, data in files.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(data)
            tar.addfile(entry, io.BytesIO(data))
    return buffer.getvalue()


def zip_bytes(files):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return buffer.getvalue()


@contextmanager
def serve(folder, faults=(), seconds=0.0, ranges=None):
    """Serve `folder`. The server has `url`, and `requests`, a Counter of file names.

    The first requests meet `faults` in turn: an HTTP status, "cut", "cut unannounced" (with no
    Content-Length), "redirect" or "silent". Each body takes `seconds` to send.

    With `ranges="honest"` it sends ETags and answers Range requests. A "careless" one ignores
    If-Range. `sent` counts the bodies' bytes.
    """
    faults, closing = list(faults), threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            name = self.path.partition("?")[0].lstrip("/")
            server.requests[name] += 1
            fault = faults.pop(0) if faults else None
            if fault == "silent":
                closing.wait()
            elif fault == "redirect":
                self.send_response(302)
                self.send_header("Location", self.path)
                self.end_headers()
            elif isinstance(fault, int) or not Path(folder, name).is_file():
                self.send_error(fault if isinstance(fault, int) else 404)
            else:
                with suppress(ConnectionError):
                    self.send_body(Path(folder, name).read_bytes(), fault)

        def send_body(self, body, fault):
            tag = f'"{zlib.crc32(body)}"'
            start = int(self.headers.get("Range", "bytes=0-")[6:-1])
            is_part = start and (ranges == "careless" or self.headers["If-Range"] == tag)
            self.send_response(206 if is_part else 200)
            if self.path.endswith(".gz"):  # As Apache may label it.
                self.send_header("Content-Encoding", "gzip")
            if ranges:
                self.send_header("ETag", tag)
            if is_part:
                self.send_header("Content-Range", f"bytes {start}-{len(body) - 1}/{len(body)}")
                body = body[start:]
            if fault != "cut unannounced":
                self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            for piece in np.array_split(np.frombuffer(body, np.uint8), 20)[: 10 if fault else 20]:
                time.sleep(seconds / 20)
                server.sent += len(piece)
                self.wfile.write(piece.tobytes())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.requests, server.sent = Counter(), 0
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            closing.set()
            server.shutdown()

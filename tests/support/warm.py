"""Starts Python processes without importing torch again, by forking a server that has it loaded.

After `install()`, whatever `subprocess` would start as `sys.executable ...` is such a fork: the
launcher, commands, scripts. It is the caller's true child, with the descriptors, folder,
environment and command line that were asked for, and it has opened no device. A test that must
see real imports is marked `cold`.
"""

import atexit
import ctypes
import fcntl
import gc
import importlib
import importlib.util
import io
import os
import pickle
import runpy
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
import types
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

# A process with this in its environment, and all that it starts, is started for real.
COLD = "TEST_COLD_STARTS"

# Tiny programs take far longer to compile than to run. These halve that, and change only how XLA
# makes the CPU's machine code. `make test-all` and cold tests go without them.
_HAS_TORCH_XLA = importlib.util.find_spec("torch_xla") is not None
_QUICK_COMPILING = os.getenv(
    "TEST_XLA_FLAGS",
    "--xla_backend_optimization_level=0 --xla_cpu_parallel_codegen_split_count=1"
    + " --xla_cpu_use_fusion_emitters=false" * _HAS_TORCH_XLA,
)
# The compiler spends a fifth of its time in malloc. A long run's memory grows without end under
# these settings, so the slow suite, which sets its own flags, does without them.
_MALLOC = "glibc.malloc.tcache_count=20000:glibc.malloc.mxfast=0" * (
    "TEST_XLA_FLAGS" not in os.environ
)
_SUPPORT = Path(__file__).parent
# TorchTPU itself cannot be forked, but most of its start goes on these.
_FOR_TORCH_TPU = ["torch._inductor.fx_passes.post_grad", "torch.distributed.tensor"]
_PRELOADED = ["torch_xla"] if _HAS_TORCH_XLA else _FOR_TORCH_TPU.copy()
_PRELOADED += ["torchvision", "sklearn.datasets", "pytest"]
# Slow to import, so they are loaded only if the collected tests use them.
_IF_USED = {
    "transformers": [
        "transformers.models.auto.modeling_auto",
        "transformers.models.auto.tokenization_auto",
        "transformers.modeling_utils",
        "transformers.generation",
    ],
    "transformers.trainer": ["transformers.trainer"],
    "trl": ["trl.trainer.sft_trainer", "trl.trainer.dpo_trainer"],
    "peft": ["peft"],
    "s3fs": ["s3fs"],
}
# A fork cannot take these on, as Python or a library has already read them.
_READ_AT_START = (
    *("PYTHONHOME", "PYTHONIOENCODING", "PYTHONUTF8", "PYTHONWARNINGS", "LANG", "LC_ALL"),
    *("LD_LIBRARY_PATH", "LD_PRELOAD", "OMP_NUM_THREADS", "HF_HOME", "HF_HUB_OFFLINE"),
)
# The server's own command line and environment leave this much room for those of its forks.
_ROOM = " " * 100_000
# Line 1 of "<string>" is left to the command, as that frame ends a dump of its stack.
_SERVER = """import sys; sys.path[:0] = sys.argv[1:3]; import warm
with warm.serve() as run: exec(*run)"""
_PR_SET_CHILD_SUBREAPER = 36

_real_fork_exec = subprocess._fork_exec
_at_start = {}
_starting = threading.Lock()
_server = None


@dataclass
class _Request:
    words: list[str]
    environment: dict[str, str]
    folder: str
    # The number that each descriptor which is sent along must get.
    descriptors: list[int]
    # None for a session of its own.
    group: int | None


def install():
    _at_start.update(os.environ)
    subprocess._fork_exec = _fork_exec
    subprocess._USE_POSIX_SPAWN = False


def _fork_exec(*arguments):
    """Takes what `_posixsubprocess.fork_exec` takes, and returns the new process's id."""
    words, _, _, kept, folder, pairs, stdin, _, _, stdout, _, stderr = arguments[:12]
    error_pipe, _, new_session, group, *_, umask, before_exec = arguments[13:22]
    words = list(map(os.fsdecode, words))
    environment = dict(os.environ)
    if pairs is not None:
        environment = dict(os.fsdecode(pair).split("=", 1) for pair in pairs)
    if before_exec or umask >= 0 or not _can_fork(words, environment):
        return _real_fork_exec(*arguments)
    sources = {n: n if given < 0 else given for n, given in enumerate((stdin, stdout, stderr))}
    sources |= {number: number for number in kept if number != error_pipe}
    group = None if new_session else os.getpgrp() if group < 0 else group
    folder = str(Path(os.fsdecode(folder or ".")).absolute())
    request = _Request(words, environment, folder, list(sources), group)
    global _server
    with _starting:
        _server = _server or _Server.start()
        return _server.fork(request, list(sources.values()))


def _can_fork(words, environment):
    flags, command = _split(words)
    # JAX brings an XLA of its own, which cannot share a process with torch_xla's.
    uses_jax = "JAX_PLATFORMS" in environment and "CPU_NUM_DEVICES" not in environment
    return (
        words[0] == sys.executable
        and bool(command)
        and set(flags) <= {"-u", "-P", "-B"}
        and not (COLD in environment or COLD in os.environ or uses_jax)
        and environment.get("PYTHONHASHSEED", "0") == "0"
        and all(environment.get(name) == _at_start.get(name) for name in _READ_AT_START)
        and (_server is None or _server.owner == os.getpid())
    )


def _split(words):
    """Python's flags, and what follows them."""
    flags = []
    for word in words[1:]:
        if not word.startswith("-") or word in ("-c", "-m"):
            break
        flags.append(word)
    return flags, words[1 + len(flags) :]


class _Server:
    """The line to a fork server, which is a child of the only process that may use it."""

    def __init__(self, line):
        self._line, self.owner = line, os.getpid()

    @classmethod
    def start(cls):
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        used = [name for key, names in _IF_USED.items() if key in sys.modules for name in names]
        paths = [str(_SUPPORT), str(_SUPPORT.parents[1])]
        settings = {"PYTHONHASHSEED": "0", "PYTHONPATH": "", "PJRT_DEVICE": "CPU", "ROOM": _ROOM}
        os.posix_spawn(
            sys.executable,
            [sys.executable, "-P", "-c", _SERVER, *paths, _ROOM, *_PRELOADED, *used],
            _at_start | settings | {"GLIBC_TUNABLES": _MALLOC},
            file_actions=[(os.POSIX_SPAWN_DUP2, theirs.fileno(), 0)],
            setpgroup=0,
        )
        theirs.close()
        ours.recv(1)
        return cls(ours)

    def fork(self, request, descriptors):
        # The server forks twice, and the orphan goes to its nearest ancestor that asks for it.
        prctl = ctypes.CDLL(None).prctl
        prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        try:
            socket.send_fds(self._line, [pickle.dumps(request)], descriptors)
            return int(self._line.recv(32))
        finally:
            prctl(_PR_SET_CHILD_SUBREAPER, 0, 0, 0, 0)


@contextmanager
def serve():
    """The server's whole life. Only its forks get past `with`, each with its code to run."""
    line = socket.socket(fileno=_out_of_the_way(os.dup(0)))
    set_by_imports = _preload(sys.argv[4:])
    del sys.path[:2]
    line.send(b".")
    request = _wait_to_be_forked(line)
    status = 0
    try:
        yield _prepare_python(request, set_by_imports)
    except SystemExit as end:
        status = end.code or 0
        if not isinstance(status, int):
            print(status, file=sys.stderr)
            status = 1
    except BaseException as error:
        sys.excepthook(type(error), error, error.__traceback__)
        status = -signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1
    _exit(status)


def _preload(names):
    """Gives the environment variables that the imports have set."""
    gc.disable()
    before = dict(os.environ)
    for name in names:
        importlib.import_module(name)
    package = importlib.import_module("xlatrain")
    for file in sorted(Path(package.__file__).parent.rglob("[!_]*.py")):
        parts = file.relative_to(package.__path__[0]).with_suffix("").parts
        if parts != ("backends", "torch_tpu", "compiler"):  # It loads TorchTPU, which cannot fork.
            with suppress(ImportError):  # The process that needs it will say so.
                importlib.import_module(".".join(("xlatrain", *parts)))
    gc.freeze()  # Or each collection in a fork would copy every page.
    gc.enable()
    return dict(os.environ.items() - before.items())


def _wait_to_be_forked(line):
    global _server
    while True:
        _detach()
        request, received, ready = _answer_requests(line)
        if request.group is None:
            os.setsid()
        else:
            os.setpgid(0, request.group)
        # Only a descendant's forks can be adopted, so a process needs a server of its own.
        ours, line = socket.socketpair(type=socket.SOCK_SEQPACKET)
        if "xlatrain.launcher" in " ".join(request.words):  # It starts no Python by this way.
            ours.close()
            break
        if os.fork():
            _server = _Server(socket.socket(fileno=_out_of_the_way(ours.detach())))
            install()
            break
        ours.close()
        for descriptor in (*received, ready):
            os.close(descriptor)
        os.setpgid(0, 0)
    line.close()
    received, ready = list(map(_out_of_the_way, received)), _out_of_the_way(ready)
    for descriptor, number in zip(received, request.descriptors, strict=True):
        os.dup2(descriptor, number)
        os.close(descriptor)
    os.chdir(request.folder)
    _show_in_proc(request)
    os.close(ready)
    return request


def _detach():
    with Path(os.devnull).open("r+") as nothing:
        for number in range(3):
            os.dup2(nothing.fileno(), number)


def _answer_requests(line):
    """Returns in each fork: its request, its descriptors, and one to close when it is ready."""
    while True:
        message, received, _, _ = socket.recv_fds(line, 1 << 20, 200)
        if not message:
            os._exit(0)
        answer, ready = os.pipe()
        if not (parent := os.fork()):
            parent = os.getpid()
            if child := os.fork():
                os.write(ready, b"%d" % child)
                os._exit(0)
            os.close(answer)
            line.close()
            while os.getppid() == parent:
                time.sleep(0.001)
            return pickle.loads(message), received, ready
        for descriptor in (*received, ready):
            os.close(descriptor)
        with os.fdopen(answer, "rb") as pipe:
            child = pipe.read()
        os.waitpid(parent, 0)
        line.send(child)


def _out_of_the_way(descriptor):
    moved = fcntl.fcntl(descriptor, fcntl.F_DUPFD_CLOEXEC, 700)
    os.close(descriptor)
    return moved


def _show_in_proc(request):
    """Take the request's environment, and have /proc show it and the command line."""
    os.environ.clear()
    os.environ.update(request.environment)
    limits = map(int, Path("/proc/self/stat").read_text().rpartition(")")[2].split()[45:49])
    for words in request.words, map("=".join, request.environment.items()):
        start, end = next(limits), next(limits)
        text = b"\0".join(map(os.fsencode, words))[: end - start - 1]
        ctypes.memmove(start, text.ljust(end - start, b"\0"), end - start)


def _prepare_python(request, set_by_imports):
    """Do what Python does as it starts. Gives the code to run, and its globals."""
    flags, (first, *rest) = _split(request.words)
    for name, value in (set_by_imports | {"PJRT_DEVICE": "CPU"}).items():
        os.environ.setdefault(name, value)
    if "torch_xla" in sys.modules:
        sys.modules["torch_xla"]._setup_xla_flags()
    os.putenv("XLA_FLAGS", f"{_QUICK_COMPILING} {os.getenv('XLA_FLAGS', '')}".strip())
    sys.modules["numpy"].random.seed()
    sys.modules["torch"].default_generator.seed()
    tempfile.tempdir = None
    _open_standard_streams("-u" in flags or bool(os.getenv("PYTHONUNBUFFERED")))
    sys.dont_write_bytecode |= "-B" in flags
    sys.orig_argv = request.words
    paths = [str(Path(p).absolute()) for p in os.getenv("PYTHONPATH", "").split(os.pathsep) if p]
    sys.path[:0] = paths
    if any(Path(path, "sitecustomize.py").exists() for path in paths):
        sys.modules.pop("sitecustomize", None)
        importlib.import_module("sitecustomize")

    main = sys.modules["__main__"] = types.ModuleType("__main__")
    if first == "-c":
        here, sys.argv = "", [first, *rest[1:]]
        code = compile(rest[0], "<string>", "exec"), vars(main)
    elif first == "-m":
        here, sys.argv = request.folder, [first, *rest[1:]]
        if not hasattr(sys.modules.get(rest[0]), "__path__"):
            sys.modules.pop(rest[0], None)
        code = "run(name)", {"run": runpy._run_module_as_main, "name": rest[0]}
    else:
        script = Path(first).absolute()
        here, sys.argv, main.__file__ = str(script.parent), [first, *rest], str(script)
        code = compile(script.read_bytes(), str(script), "exec"), vars(main)
    if "-P" not in flags:
        sys.path.insert(0, here)
    return code


def _open_standard_streams(is_unbuffered):
    for number, name in enumerate(("stdin", "stdout", "stderr")):
        mode, buffering = ("wb", 0 if is_unbuffered else -1) if number else ("rb", -1)
        old = getattr(sys, name)
        stream = io.TextIOWrapper(
            os.fdopen(number, mode, buffering, closefd=False),
            old.encoding,
            old.errors,
            line_buffering=name == "stderr" or os.isatty(number),
            write_through=is_unbuffered,
        )
        setattr(sys, name, stream)
        setattr(sys, f"__{name}__", stream)


def _exit(status):
    """As Python ends, but for taking torch apart, which is slow."""
    threading._shutdown()
    atexit._run_exitfuncs()
    vars(sys.modules["__main__"]).clear()
    for stream in sys.stdout, sys.stderr:
        with suppress(OSError, ValueError):
            stream.flush()
    if status < 0:
        signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
    os._exit(status)

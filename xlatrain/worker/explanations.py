"""What to tell a user when a run fails."""

import re
import signal
import traceback

from xlatrain.errors import InputError, RunError
from xlatrain.origins import is_users
from xlatrain.worker.events import Failed

CALLER_DIED = (
    "\nxlatrain: the process that started this run was killed, so its cores have been stopped. "
    "Run it again with the same output_dir to resume from the last checkpoint.\n"
)
_WATCHING = re.compile(r"/xlatrain/(compiled|backends/fx)/")
# torch_xla passes on what the compiler says without its status.
_DOES_NOT_FIT = re.compile(
    r"(RESOURCE_EXHAUSTED|Ran out of memory in memory space hbm"
    r"|Allocation \(size=\d+\) would exceed memory.*space=hbm).*"
)
_IN_KERNEL = re.compile("Mosaic|tpu_custom_call")
_WITHOUT_KERNEL = "\nIf this is about an attention kernel, `attention: lean` trains without it."
_LESS_MEMORY = "Lower batch_size, num_workers or steps_per_execution."
LOADER_DIED = (
    "A data loader process was killed or crashed, most often because the host ran out of memory. "
    f"{_LESS_MEMORY}"
)


def describe_exception(error: BaseException, before_any_core: bool = False) -> Failed:
    """The event that reports `error`. Only an exception in users' code keeps its traceback."""
    text = str(error)
    if isinstance(error, InputError | RunError):
        return Failed(text, is_input=isinstance(error, InputError))
    if finding := _DOES_NOT_FIT.search(text):
        return Failed(
            "The step does not fit in the device's memory. Lower batch_size and raise accumulate, "
            f"or set precision: bf16, remat or parallel: fsdp. XLA says: {finding[0][:400]}"
        )
    if before_any_core:
        return Failed(describe_failed_start(f"{type(error).__name__}: {text}"), is_input=True)
    return Failed(_traceback(error) + (_WITHOUT_KERNEL if _IN_KERNEL.search(text) else ""))


def _traceback(error: BaseException) -> str:
    """From the user's first frame, if there is one, and without those that watch a trace."""
    report = traceback.TracebackException.from_exception(error)
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    if (first := next((i for i, f in enumerate(frames) if is_users(f)), None)) is not None:
        report.stack[:] = [f for f in report.stack[first:] if not _WATCHING.search(f.filename)]
    return "".join(report.format()).rstrip()


def describe_failed_start(cause: str) -> str:
    return (
        f"The XLA runtime did not start: {cause}\nOn a TPU, the usual cause is another process "
        "that holds the chips, such as a notebook that has used them. `xlatrain doctor` names it."
    )


def describe_death(code: int, last_output: str) -> str:
    """`code` is a process's exit code: negative for a signal."""
    if code == -signal.SIGKILL:
        return (
            "A process of the run was killed (SIGKILL). Unless someone sent that signal, the "
            f"host ran out of memory: `dmesg` will tell. {_LESS_MEMORY}"
        )
    if code >= 0:
        return f"A process of the run exited with status {code} before its work was done."
    name = next((known.name for known in signal.Signals if known == -code), f"signal {-code}")
    if "rendezvous" in last_output.lower() and "timeout" in last_output.lower():
        return (
            f"XLA aborted the run ({name}): on the CPU device it gives up when a core is late for "
            "an all-reduce. Use fewer cores, a smaller batch_size or a less busy machine."
        )
    return f"XLA or another native library aborted the run ({name}). Its last output is above."


def describe_stall(seconds: float, phase: str, stacks: str) -> str:
    return (
        f"{stacks}\nNo core has made progress for {seconds:.0f} s while {phase}, so the run was "
        "stopped. The stacks are above: cores in `all_gather.py` were waiting for the others. "
        "If the run was only slow, raise `timeout`."
    )

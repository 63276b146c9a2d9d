"""Which cores a run gets, and the environment in which they start. Nothing here starts XLA."""

from pathlib import Path

import pytest
from datafiles import write_files

from xlatrain.errors import InputError
from xlatrain.launching.hardware import batch_size_per_core, choose_hardware
from xlatrain.recipe.loading import make_recipe
from xlatrain.tpu.chips import find_chips
from xlatrain.tpu.environment import AUTOLOAD, worker_environment
from xlatrain.worker.explanations import describe_death, describe_exception
from xlatrain.worker.job import Hardware

GOOGLE, INTEL = "0x1ae0", "0x8086"
V3, V4, V5P, V5E, V6E, NETWORK_CARD = "0x0027", "0x005e", "0x0062", "0x0063", "0x006f", "0x0042"


def host(*chip_ids):
    """The chips found among a virtual machine's other PCI devices."""
    devices = [(GOOGLE, NETWORK_CARD), (INTEL, V5E), *((GOOGLE, chip) for chip in chip_ids)]
    for slot, (vendor, device) in enumerate(devices):
        files = {"vendor": f"{vendor}\n".encode(), "device": f"{device}\n".encode()}
        write_files(f"pci/0000:00:{slot:02x}.0", files)
    Path("pci/0000:00:ff.0").mkdir()  # One that is being unplugged.
    return find_chips(Path("pci"))


def recipe(**keys):
    return make_recipe(model="mlp", data="digits", **keys)


@pytest.mark.parametrize(
    ("chips", "keys", "expected"),
    [
        ([], {}, Hardware("cpu", 1)),
        ([], {"cores": 8}, Hardware("cpu", 8)),
        ([V3] * 4, {}, Hardware("tpu", 8)),
        ([V3] * 4, {"cores": 1}, Hardware("tpu", 1, one_of_many=True)),
        ([V4] * 4, {}, Hardware("tpu", 4)),
        ([V5P] * 4, {"cores": 4}, Hardware("tpu", 4)),
        ([V5E] * 8, {"device": "tpu"}, Hardware("tpu", 8)),
        ([V5E] * 8, {"device": "cpu", "cores": 2}, Hardware("cpu", 2)),
        ([V6E], {}, Hardware("tpu", 1, one_of_many=True)),
    ],
)
def test_hardware_follows_from_the_pci_tree(chips, keys, expected, monkeypatch):
    monkeypatch.setenv("TPU_LIBRARY_PATH", "libtpu.so")  # It need not be installed: none is loaded.
    assert choose_hardware(recipe(**keys), host(*chips)) == expected


@pytest.mark.parametrize(
    ("chips", "keys", "message"),
    [
        ([], {"device": "tpu"}, "this machine has no TPU"),
        ([V5E], {"cores": 8}, r"cores is 8, .* its cores \(1\)"),
        ([V5E] * 8, {"cores": 4}, r"cores is 4, .* its cores \(8\)"),
    ],
)
def test_cores_that_are_not_there_are_refused(chips, keys, message):
    with pytest.raises(InputError, match=message):
        choose_hardware(recipe(**keys), host(*chips))


def test_a_machine_without_pci_has_no_chips():
    assert find_chips(Path("missing")) == []


def test_the_global_batch_is_shared_out_or_refused():
    assert batch_size_per_core(recipe(global_batch_size=96, accumulate=3), cores=8) == 4
    with pytest.raises(InputError, match="such as 96"):
        batch_size_per_core(recipe(global_batch_size=102, accumulate=3), cores=8)


def test_kaggles_presets_for_one_process_are_dropped():
    topology = {"TPU_ACCELERATOR_TYPE": "v5litepod-8", "TPU_CHIPS_PER_HOST_BOUNDS": "2,4,1"}
    presets = {"TPU_PROCESS_ADDRESSES": "local", "CLOUD_TPU_TASK_ID": "0", "PJRT_DEVICE": "CPU"}
    expected = topology | {"PJRT_DEVICE": "TPU", "TPU_WORKER_ID": "0", "PYTHONHASHSEED": "0"}
    assert worker_environment("tpu", 8, topology | presets) == expected | {AUTOLOAD: "0"}
    assert worker_environment("tpu", 8, presets | {"TPU_WORKER_ID": "3"})["TPU_WORKER_ID"] == "3"


def test_spmd_adds_its_compiler_flag_to_the_users_own():
    own = {"LIBTPU_INIT_ARGS": "--mine=1"}
    flags = worker_environment("tpu", 8, own, over_mesh=True)["LIBTPU_INIT_ARGS"]
    assert flags == "--mine=1 --xla_tpu_spmd_rng_bit_generator_unsafe=true"
    assert worker_environment("tpu", 8, own)["LIBTPU_INIT_ARGS"] == "--mine=1"


def test_settings_left_by_earlier_use_of_xla_do_not_reach_the_cores():
    left = {"XLA_USE_SPMD": "1", "PJRT_LOCAL_PROCESS_RANK": "2", "CPU_NUM_DEVICES": "4"}
    environment = worker_environment("cpu", 8, left | {"PJRT_DEVICE": "TPU"})
    assert int(environment.pop("XLA_THREAD_POOL_SIZE")) >= 8
    assert environment.pop(AUTOLOAD) == "0"
    assert "--xla_cpu_enable_fast_min_max=false" in environment.pop("XLA_FLAGS").split()
    assert environment == {"PJRT_DEVICE": "CPU", "CPU_NUM_DEVICES": "8", "PYTHONHASHSEED": "0"}


def test_running_out_of_device_memory_quotes_the_line_that_says_so():
    error = RuntimeError("Error in a call:\nRESOURCE_EXHAUSTED: Used 20G of 16G hbm.\n1. Size: 4G")
    assert describe_exception(error).text.endswith("RESOURCE_EXHAUSTED: Used 20G of 16G hbm.")


@pytest.mark.parametrize(
    "finding",
    [
        "Ran out of memory in memory space hbm. Used 16.50G of 15.75G hbm.",
        "Allocation (size=34359738368) would exceed memory (size=17179869184) :: [space=hbm]",
    ],
)
def test_so_does_the_compilers_refusal_which_has_no_status(finding):
    text = describe_exception(ValueError(f"{finding}\n\nMany pages follow.")).text
    assert text.startswith("The step does not fit") and text.endswith(finding)


def test_a_kernel_refused_inside_the_step_names_the_way_around():
    assert "attention: lean" in describe_exception(ValueError("Mosaic failed to compile")).text
    assert "attention" not in describe_exception(ValueError("bad shape")).text


def test_a_signal_without_a_name_is_still_reported():
    assert "(signal 40)" in describe_death(-40, "")

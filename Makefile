PYTHON ?= python3
VENV ?= .venv
CONSTRAINTS ?= constraints.txt
# The version of everything that is installed. `make lock` writes it.
LOCK ?= locks/dev.txt
EXTRAS ?= dev
BIN := $(VENV)/bin
# Without bytecode, every import of torch_xla takes over 15 s.
UV := $(BIN)/uv pip install --quiet --python $(BIN)/python --compile-bytecode \
	-c $(CONSTRAINTS) -c $(LOCK) --build-constraints $(LOCK)
# Names libtpu where the package index does not serve it. Off a TPU, only `xlatrain plan` loads it.
LEFT_OUT := $(VENV)/left-out.txt
INSTALL := $(UV) --excludes $(LEFT_OUT)

# What another Python or torch_xla is most likely to break.
CORE_TESTS := \
	"tests/training/step/test_training.py::test_every_optimizer_and_schedule_matches_plain_pytorch[torch_xla-adamw, cosine]" \
	"tests/training/step/test_training.py::test_one_core_matches_plain_pytorch_too[sgd, one cycle]" \
	tests/training/step/test_training.py::test_each_core_and_step_draws_its_own_random_numbers \
	tests/training/step/test_training.py::test_common_layers_closures_and_hooks_are_replayed_as_pytorch_runs_them \
	tests/training/step/test_steps_per_execution.py \
	tests/compiled/capture/test_unsafe_steps.py \
	"tests/sharding/test_modes.py::test_each_mode_matches_plain_pytorch_and_holds_its_share[fsdp]" \
	tests/training/checkpoint/test_resuming.py::test_resuming_mid_epoch_is_bit_identical_and_skips_what_was_read \
	tests/training/checkpoint/test_resuming.py::test_a_stored_run_of_format_1_resumes \
	tests/launching/test_signals.py::test_ctrl_c_saves_and_the_printed_command_resumes_until_sigterm \
	tests/commands/test_shipped_recipes.py::test_the_demo_learns_digits_on_8_cores \
	tests/recipe \
	tests/commands/test_command_line.py

# Those that take the `backend` fixture, which there gives TorchTPU and PyTorch's own.
COLAB_TESTS := \
	tests/backends \
	tests/compiled/live \
	tests/compiled/capture/test_unsafe_steps.py \
	tests/compiled/transforms/test_chunked_loss.py \
	$(addprefix tests/compiled/ops/test_,sweep.py asserts.py) \
	tests/training/step \
	tests/training/padding/test_runs.py \
	tests/training/test_gpu_code.py \
	tests/training/grpo \
	tests/generation \
	tests/bridge \
	$(addprefix tests/training/evaluation/test_,evaluation.py whole_set_metrics.py) \
	tests/training/checkpoint/test_resuming.py \
	tests/training/verify \
	tests/optim/test_averaging.py \
	$(addprefix tests/sharding/test_,modes.py gathering.py partitioning.py) \
	tests/launching/test_process_groups.py \
	$(addprefix tests/hf/test_,training.py chat_training.py lora.py wrappers.py architectures.py) \
	$(addprefix tests/hf/test_,answers.py prompts.py quantized.py recomputing.py trl_logs.py) \
	tests/planning/test_without_libtpu.py
# Slow, but what a Colab user runs first.
COLAB_FIRST_RUNS := tests/doctor/test_full.py tests/guides/test_notebooks.py

.PHONY: setup lock demo lint test test-all test-core test-colab test-colab-all test-kaggle
.PHONY: bench bench-quick bench-chip bench-colab

setup: $(VENV)/.ready

$(VENV)/.ready: pyproject.toml setup.py $(CONSTRAINTS) $(LOCK)
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet "$$(grep ^uv== locks/dev.txt)"
	: > $(LEFT_OUT)
	$(UV) libtpu || { echo libtpu > $(LEFT_OUT); \
		echo "WARNING: no libtpu, so the tests that compile for a TPU will be SKIPPED."; }
ifdef LIKE_HOST
# What the host has comes first. Installing xlatrain then fails if it would move any of that.
	$(INSTALL) -r $(CONSTRAINTS)
endif
	$(INSTALL) -e ".[$(EXTRAS)]"
	touch $@

# Pins what is new in pyproject.toml. `make lock UPGRADE=--upgrade` moves the other pins too.
COMPILE := $(BIN)/uv pip compile --quiet --universal --no-header --no-annotate $(UPGRADE) \
	--no-emit-package libtpu --excludes $(LEFT_OUT) pyproject.toml
lock:
	$(COMPILE) --python-version 3.11 -c constraints.txt --extra dev --extra bench -o locks/dev.txt
	$(COMPILE) --python-version 3.13 constraints-colab.txt --extra hf --extra test \
		--extra torch-tpu-cpu -o locks/colab.txt
	$(COMPILE) --python-version 3.12 constraints-kaggle.txt --extra hf --extra test \
		-o locks/kaggle.txt

demo: setup
	$(BIN)/python -m xlatrain recipes/digits.yaml cores=8

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

test: lint
	$(BIN)/pytest -n 2 --dist loadgroup

test-all: lint
	TEST_XLA_FLAGS= $(BIN)/pytest -n 2 --dist loadgroup -m ""

test-core: setup
	$(BIN)/pytest $(CORE_TESTS)

# pyenv's python3.13 runs only when PYENV_VERSION selects it. Other Pythons ignore the variable.
ON_COLAB := PYENV_VERSION=3.13 $(MAKE) PYTHON=python3.13 VENV=.venv-colab LIKE_HOST=1 \
	CONSTRAINTS=constraints-colab.txt LOCK=locks/colab.txt EXTRAS=hf,test,torch-tpu-cpu
ON_KAGGLE := PYENV_VERSION=3.12 $(MAKE) PYTHON=python3.12 VENV=.venv-kaggle LIKE_HOST=1 \
	CONSTRAINTS=constraints-kaggle.txt LOCK=locks/kaggle.txt EXTRAS=hf,test
COLAB_PYTEST := .venv-colab/bin/pytest -n 2 --dist loadgroup

test-colab:
	$(ON_COLAB) setup
	$(COLAB_PYTEST) -m "on_each_backend and not slow" $(COLAB_TESTS)
	$(COLAB_PYTEST) -m on_each_backend $(COLAB_FIRST_RUNS)

test-colab-all:
	$(ON_COLAB) setup
	$(COLAB_PYTEST) -m on_each_backend $(COLAB_TESTS) $(COLAB_FIRST_RUNS)

test-kaggle:
	$(ON_KAGGLE) test-core
	.venv-kaggle/bin/pytest -m slow tests/guides/test_notebooks.py -k chat

bench: setup
	$(INSTALL) -e ".[bench]"
	$(BIN)/python -m benchmarks

bench-quick: setup
	$(INSTALL) -e ".[bench]"
	$(BIN)/python -m benchmarks --repeats 3 llama llama-counts start

bench-chip: setup
	$(BIN)/python -m benchmarks.chip

bench-colab:
	$(ON_COLAB) setup
	.venv-colab/bin/python -m benchmarks

"""Answering a batch of prompts with two programs, whose inputs include the weights.

    prompts --lay_out--> Reading --first program--> Memory --+
                         Plan -------------------------------+--second program--> tokens

The first runs the model over the prompts and fills the cache. The second is `loop.decode`, to
which that cache is donated. The host launches each once, however many tokens there are.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Protocol

from xlatrain.backends.protocols import Backend, Graph, Program
from xlatrain.compiled.asserts import Asserts, raise_if_failed
from xlatrain.compiled.capture.checks import Unsafe, capture
from xlatrain.compiled.capture.python_state import PythonState
from xlatrain.compiled.state import NamedState, TrainState
from xlatrain.compiled.transforms.attention.choosing import Attention
from xlatrain.compiled.transforms.placement import Placement
from xlatrain.errors import InputError, first_line
from xlatrain.generation import loop, passes, trial
from xlatrain.generation.batches import Plan, Prompts, Reading, lay_out, pad_prompts
from xlatrain.generation.models import check_model, is_tested, refusal
from xlatrain.generation.passes import Memory, Source
from xlatrain.generation.settings import Settings
from xlatrain.seeding import GENERATORS, keeping_generators
from xlatrain.trees import Tree, map_tensors, signature_of


class Layout(Protocol):
    """How a model's tensors lie in device buffers. The trainer's is its `Packing`."""

    placement: Placement

    def unpack(self, state: Any) -> NamedState:
        """In a trace: the tensors by name."""

    def separate(self, state: Any) -> NamedState:
        """The tensors by name, each in a buffer of its own."""


@dataclass(frozen=True)
class TracedModel:
    """A meta model, and what it takes to trace it."""

    # A transformers model, or a `PeftModel`.
    module: Any
    backend: Backend
    # (state, rows) -> a context in which `module` holds the state, in `eval()`, without gradients
    # and inside `step_context`. It yields the step's device-side asserts.
    holding: Callable[[NamedState, int], AbstractContextManager[Asserts]]
    python_state: PythonState
    attention: Attention
    packing: Layout
    compiling: Callable[[], AbstractContextManager[Any]] = nullcontext
    # An all-gather among the cores that decode together.
    in_lockstep: Callable[[str | None], list[str | None]] = lambda value: [value]


class Answer(NamedTuple):
    """A row's new tokens. If it `has_ended`, the last of them is an end token."""

    tokens: list[int]
    has_ended: bool


class Decoder:
    """Decodes with one model on one core, and keeps a program for each shape that it meets.

    Cores may decode different batches. Those that gather their weights must do so together, and
    with one shape. Under SPMD, each host must give the whole batch, and gets every answer.
    """

    def __init__(self, model: TracedModel) -> None:
        check_model(model.module)
        self._model, self._backend = model, model.backend
        self._placement = model.packing.placement
        self._programs: dict[Hashable, Program] = {}
        self._steps: dict[Hashable, Graph] = {}
        self._tried_lengths: set[int] = set()

    def __call__(
        self,
        state: Any,
        prompts: Sequence[Any] | Prompts,
        settings: Settings,
        seeds: Sequence[int],
        rows: int | None = None,
        width: int | None = None,
    ) -> list[Answer]:
        """Give `num_return_sequences` answers for each prompt. `state` is only read.

        A prompt is a list of ids, or Whisper's features, and has one of `seeds`. The batch is
        padded to `rows` prompts and to at least `width` tokens, to keep its shapes the same.
        """
        module, backend = self._model.module, self._backend
        with self._failing_together():
            padded = prompts if isinstance(prompts, Prompts) else pad_prompts(module, prompts)
            count = len(padded.values)
            rows = rows or count
            if len(seeds) != count or count > rows:
                raise ValueError(f"There are {count} prompts, {len(seeds)} seeds and {rows} rows.")
            reading, plan = lay_out(module, padded, settings, seeds, rows, width or 0)
        length, first_new = plan.text.tokens.shape[1], int(plan.first_new)
        if not is_tested(module) and length not in self._tried_lengths:
            self._build(partial(self._try, state, length, reading.source))
            self._tried_lengths.add(length)

        reading, plan = backend.upload((reading, plan))
        sizes = length, settings.num_return_sequences
        compile_read = partial(self._compile_read, state, reading, *sizes)
        read = self._program((signature_of(reading), sizes), compile_read)
        memory, asserts = read(state, reading)
        compile_loop = partial(self._compile_loop, state, memory, plan)
        decode = self._program(signature_of((plan, memory.encoded)), compile_loop)
        _, decoded = decode(memory.cache, state, memory._replace(cache=None), plan)
        asserts, decoded = backend.download((asserts, decoded))
        with self._failing_together():
            raise_if_failed(asserts)
            return _answers(decoded, first_new, settings)[: count * settings.num_return_sequences]

    @contextmanager
    def _failing_together(self) -> Iterator[None]:
        """Raise on all cores if one does. Its caller may go on, while the others wait for it."""
        try:
            yield
        except Exception as error:
            self._model.in_lockstep(str(error) or type(error).__name__)
            raise
        if fault := next(filter(None, self._model.in_lockstep(None)), None):
            raise InputError(fault)

    def _program(self, key: Hashable, build: Callable[[], Program]) -> Program:
        if key not in self._programs:
            self._programs[key] = self._build(build)
        return self._programs[key]

    def _build(self, build: Callable[[], Any]) -> Any:
        with self._model.compiling():
            return self._model.attention.or_without_kernels(build, self._steps.clear)

    def _compile_read(self, state: Any, reading: Reading, length: int, copies: int) -> Program:
        function = partial(passes.read, length=length, copies=copies)
        graph = self._capture(function, state, len(reading.text.tokens), *reading)

        def read(state: Any, reading: Reading) -> tuple[Memory, Asserts]:
            named, seed = self._model.packing.unpack(state), reading.text.tokens[0, 0]
            # It was uploaded whole, and the compiler would otherwise expect it in shards.
            reading = self._placement.pin_whole(reading)
            memory, asserts = graph(named, *self._pin_rows(reading), seed=seed)
            return self._pin_rows(memory), self._placement.pin_whole(asserts)

        return self._backend.compile(read, state, reading)

    def _compile_loop(self, state: Any, memory: Memory, plan: Plan) -> Program:
        # Settings change the loop, but not the model's pass inside it.
        if (key := signature_of((plan.text, memory.encoded))) not in self._steps:
            rows, text = len(plan.text.tokens), plan.text
            self._steps[key] = self._capture(passes.step, state, rows, text, plan.start, memory)
        step = self._steps[key]

        def decode(cache: Tree, state: Any, memory: Memory, plan: Plan) -> tuple[Tree, Tree]:
            named, memory = self._model.packing.unpack(state), memory._replace(cache=cache)
            plan = self._placement.pin_whole(plan)
            cache, decoded = loop.decode(self._backend, step, named, memory, plan, self._pin_rows)
            # The cache is a result only because a donated buffer must become one.
            return cache, self._placement.pin_whole(decoded)

        given = memory.cache, state, memory._replace(cache=None), plan
        return self._backend.compile(decode, *given, donate=True)

    def _try(self, state: Any, length: int, source: Source | None) -> None:
        backend, module = self._backend, self._model.module
        cases = backend.upload([*trial.cases(module, length, source)])
        try:
            graph = self._capture(trial.both_logits, state, trial.ROWS, *cases[0])
        except InputError:
            raise
        except Exception as error:
            reason = f"a cache of fixed size raises {type(error).__name__} ({first_line(error)})"
            raise refusal(module, reason) from error

        def both_logits(state: Any, case: Tree) -> Tree:
            named, case = self._model.packing.unpack(state), self._placement.pin_whole(case)
            logits, _ = graph(named, *case, seed=case[1])
            return self._placement.pin_whole(logits)

        program = backend.compile(both_logits, state, cases[0])
        for case in cases:
            ours, theirs = backend.download(program(state, case))
            if not trial.agree(ours, theirs, multiplies_in_bf16=backend.place().device == "tpu"):
                raise refusal(module, "in a trial, a cache of fixed size changed its logits")

    def _capture(
        self, function: Callable[..., Tree], state: Any, rows: int, *arguments: Tree
    ) -> Graph:
        """Trace (state, *arguments) -> (`function` of the model and the arguments, asserts)."""
        model, backend = self._model, self._backend

        def holding_state(named: NamedState, *arguments: Tree) -> tuple[Tree, Asserts]:
            named = TrainState(*map(self._placement.stacks.unstack, named))
            with model.holding(named, rows) as asserts:
                result = function(model.module, *arguments)
            return result, dict(asserts)

        examples = model.packing.separate(state), *arguments
        with self._failing_together():
            with backend.tracing_alone(), GENERATORS, keeping_generators():
                seed, reaches = backend.get_seed(), model.python_state
                verdict = capture(backend, holding_state, examples, reaches, is_alone=False)
                backend.set_seed(seed)
            if isinstance(verdict, Unsafe):
                where = f", at {verdict.line}" if verdict.line else ""
                raise refusal(model.module, verdict.cause + where)
            return verdict

    def _pin_rows(self, tree: Tree) -> Tree:
        """Under a mesh, keep each tensor split by rows, so that no core holds the whole cache."""
        placement, sharding = self._placement, self._backend.sharding
        if (mesh := placement.mesh) is None:
            return tree
        return map_tensors(
            lambda t: sharding.pin(t, mesh, placement.batch_spec(t, 0, len(t))), tree
        )


def _answers(decoded: loop.Decoded, first_new: int, settings: Settings) -> list[Answer]:
    raise_if_failed(decoded.asserts)
    if decoded.is_invalid:
        raise InputError(
            "No token can be sampled: the model's logits are NaN or infinite, or the settings "
            "forbid every token."
        )
    rows = zip(decoded.tokens[:, first_new:].tolist(), decoded.counts[:, 0].tolist(), strict=True)
    return [
        Answer(new[:count], count > 0 and new[count - 1] in settings.ends) for new, count in rows
    ]

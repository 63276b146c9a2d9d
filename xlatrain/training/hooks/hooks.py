"""What happens between executions: evaluating, saving, logging, profiling and stopping."""

import math
import pickle
import tempfile
import threading
import time
from contextlib import ExitStack
from enum import Enum, auto
from pathlib import Path
from types import TracebackType
from typing import Self

import numpy as np

from xlatrain.compiled.state import PackedState
from xlatrain.reporting.wording import describe_answers
from xlatrain.runs.folder import PROFILE, VAL_OUTPUTS
from xlatrain.training.evaluation.answers import Answerer
from xlatrain.training.evaluation.passes import Stopped
from xlatrain.training.hooks.history import Diverged, UnreadResult
from xlatrain.training.progress import RESTART
from xlatrain.training.run import Run
from xlatrain.training.step.programs import Execution
from xlatrain.training.step.train_step import StepResult
from xlatrain.worker.events import Answered, Evaluated, Record


class Request(Enum):
    """What one core may ask of all, having seen something that the others have not."""

    STOP = auto()
    FINISH = auto()
    SAVE = auto()


class Hook:
    """Every core calls each method at the same step, so any of them may use the exchange."""

    def __init__(self, run: Run) -> None:
        self.run = run

    def most_steps(self) -> float:
        """How many steps the next execution may run before this hook needs its turn."""
        return math.inf

    def requests(self) -> set[Request]:
        return set()

    def grant(self, requests: set[Request]) -> None:
        """Act on what any core has asked for."""

    def after_execution(self, execution: Execution) -> None:
        """Note an execution, before any hook does what is due."""

    def do_what_is_due(self) -> None:
        """Called after each execution and each grant, and when a run resumes."""

    def finish(self) -> None:
        """Called at the end of a run that was not interrupted."""

    def _until(self, every: int | None) -> float:
        return every - self.run.position.step % every if every else math.inf


class Stopping(Hook):
    """Ends the run at `max_steps`, on a signal, or when a callback asks."""

    def most_steps(self) -> float:
        return self._until(self.run.recipe.max_steps)

    def requests(self) -> set[Request]:
        wishes = {Request.STOP: self.run.worker.tick(), Request.FINISH: self.run.log.told_to_stop}
        return {request for request, is_wished in wishes.items() if is_wished}

    def grant(self, requests: set[Request]) -> None:
        if Request.STOP in requests:
            raise Stopped
        if Request.FINISH in requests:
            self.run.was_told_to_finish = True
            self.run.worker.print(f"A callback stopped the run at step {self.run.position.step}.")


class Profiling(Hook):
    """Has the master record a few warm executions, of every core in its process."""

    _WARM_AFTER, _EXECUTIONS = 2, 3

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._seen, self._is_done = 0, False
        self._scratch: tempfile.TemporaryDirectory[str] | None = None

    def after_execution(self, execution: Execution) -> None:
        self._seen += 1
        if self.run.worker.is_master and self._seen == self._WARM_AFTER:
            self._scratch = tempfile.TemporaryDirectory()
            self.run.worker.backend.start_profile(self._scratch.name)
        elif self._seen == self._WARM_AFTER + self._EXECUTIONS:
            self.finish()

    def finish(self) -> None:
        if self._is_done:
            return
        worker, self._is_done = self.run.worker, True
        if worker.is_master:
            self._write()
        with worker.waiting_for_hosts():
            worker.all_gather(None)

    def _write(self) -> None:
        worker, folder = self.run.worker, self.run.job.folder
        if self._scratch is None or folder is None:
            worker.notice("The run was too short to profile: it never got warm.")
            return
        with worker.long_phase("profiling"), self._scratch as scratch:
            worker.backend.wait()
            worker.backend.stop_profile()
            folder.put(Path(scratch), PROFILE)
        worker.print(f"Wrote a profile to {folder.locate(PROFILE)}; open it in XProf.")


class Evaluating(Hook):
    """Validates at `eval.every_steps` or after each epoch, and always at the end."""

    def most_steps(self) -> float:
        return self._until(self.run.recipe.eval.every_steps)

    def after_execution(self, execution: Execution) -> None:
        self.run.evaluated, self.run.is_best = None, False

    def do_what_is_due(self) -> None:
        run, at = self.run, self.run.position
        is_due = run.is_validated and run.run_schedule.evaluation_is_due(at)
        if not (is_due or run.is_finished) or at.evaluated_step == at.step:
            return
        run.log.flush(hold_last=True)
        with run.worker.clock.during("evaluating"):
            run.evaluated = run.evaluator.model(run.state, at.step, final=run.is_finished)
            metrics = run.evaluator.score(run.evaluated, at.step)
        at.evaluated_step = at.step
        record = run.history.close_record(at.epoch) | metrics
        if run.job.lends_model:
            record |= self._ask_callbacks(run.evaluated, record)
        metric = run.recipe.eval.metric
        if metric in metrics and not run.validation_decides:
            run.require_validation()
        elif metrics or (run.job.lends_model and (run.needs_score or metric in record)):
            run.is_best, run.score = run.run_schedule.judge(at, record), record[metric]
        run.log.write([record], ends_evaluation=True)

    def _ask_callbacks(self, model: PackedState, record: Record) -> dict[str, float]:
        """Lend the master's caller the weights. Gives every core the metrics that come back."""
        worker, metrics = self.run.worker, {}
        with worker.long_phase("callbacks"):
            weights = self.run.checkpoints.whole_state_dict(model, record["step"])
            if weights is not None:
                copies = {name: tensor.clone() for name, tensor in weights.items()}  # No views.
                metrics = worker.link.ask(Evaluated(record, pickle.dumps(copies)))
            return worker.all_gather(metrics)[0]


class Answering(Hook):
    """Shows the answers to `eval.prompts` after each evaluation, and keeps the first and latest."""

    _LATEST_KEPT = 2

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._answer, self._answered_step = Answerer(run.setup), -1

    def do_what_is_due(self) -> None:
        run, step = self.run, self.run.position.step
        if run.evaluated is None or self._answered_step == step:
            return
        self._answered_step = step
        if not (answers := self._answer(run.evaluated)):
            return
        prompts = [each["prompt"] for each in answers]
        earlier = [  # A resumed run may have other prompts.
            old
            for old in run.evaluator.details.get("answers", [])
            if [each["prompt"] for each in old["answers"]] == prompts
        ]
        first, *rest = [*earlier, {"step": step, "answers": answers}]
        rounds = [first, *rest[-self._LATEST_KEPT :]]
        run.evaluator.details = run.evaluator.details | {"answers": rounds}
        run.worker.tell(Answered(rounds))
        run.worker.print(describe_answers(step, answers))


class FollowingPlateaus(Hook):
    """Gives a plateau schedule each score: again, when a run resumes, the earlier ones."""

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        for step, score in run.position.scores:
            if step == RESTART:
                for plateau in run.step.update.plateaus:
                    plateau.forget_scores()
            else:
                self._follow(step, math.nan if score is None else score)

    def do_what_is_due(self) -> None:
        run, step = self.run, self.run.position.step
        if (score := run.score) is None:
            return
        run.score = None
        run.position.scores.append((step, score if math.isfinite(score) else None))
        if self._follow(step, score if math.isfinite(score) else math.nan):
            run.step.reschedule()
            run.worker.print(f"{run.recipe.eval.metric} has stalled, so the learning rate drops.")

    def _follow(self, step: int, score: float) -> bool:
        drops = [plateau.follow(step, score) for plateau in self.run.step.update.plateaus]
        return any(drops)


class KeepingOutputs(Hook):
    """Writes the validation outputs of each best evaluation, or of the last if none is best."""

    def do_what_is_due(self) -> None:
        if self.run.is_best:
            self._write()

    def finish(self) -> None:
        if self.run.position.best_step is None:
            self._write()

    def _write(self) -> None:
        run = self.run
        assert run.job.folder is not None
        with run.worker.long_phase("saving"):
            if outputs := run.evaluator.outputs:
                with run.job.folder.writing(VAL_OUTPUTS) as draft, draft.open("wb") as file:
                    np.savez(file, step=run.position.step, **outputs)
            run.worker.all_gather(None)


class Saving(Hook):
    """Writes checkpoints by steps, by minutes and for the best score, and the final model."""

    # With `every_steps: auto`, a save comes at a multiple of so many steps. But the run first
    # trains for so many seconds, and for so many times as long as the last save held it up.
    _AUTO_STEPS, _AUTO_SECONDS, _AUTO_RATIO = 500, 30, 20

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._section = run.recipe.checkpoint
        every = self._section.every_steps
        self._is_auto, self._steps = every == "auto", self._AUTO_STEPS if every == "auto" else every
        self._saved_step, self._saved_at, self._pause = run.position.step, time.monotonic(), 0.0

    def most_steps(self) -> float:
        return self._until(self._steps)

    def requests(self) -> set[Request]:
        run, minutes = self.run, self._section.every_minutes
        is_writing, seconds = run.checkpoints.is_writing(), time.monotonic() - self._saved_at
        is_due = minutes is not None and seconds > 60 * minutes
        if self._is_auto and self._is_at_a_multiple() and run.worker.is_master and not is_writing:
            is_due |= seconds > max(self._AUTO_SECONDS, self._AUTO_RATIO * self._pause)
        return {Request.SAVE} if is_due and run.position.step > self._saved_step else set()

    def grant(self, requests: set[Request]) -> None:
        if requests == {Request.SAVE}:
            self.save()

    def do_what_is_due(self) -> None:
        run = self.run
        is_best, run.is_best = run.is_best and run.recipe.checkpoint.best, False
        if is_best or (self._is_at_a_multiple() and not self._is_auto):
            self.save(is_best)

    def finish(self) -> None:
        run, step = self.run, self.run.position.step
        self.save()
        model = run.evaluated or run.evaluator.model(run.state, step, final=True)
        run.checkpoints.save_model(model, step)
        run.checkpoints.wait()

    def save(self, best: bool = False) -> None:
        run = self.run
        run.log.flush()
        began = time.monotonic()
        run.checkpoints.save(run.state, run.position, run.history, run.evaluated, best)
        self._saved_step, self._saved_at = run.position.step, time.monotonic()
        self._pause = self._saved_at - began

    def _is_at_a_multiple(self) -> bool:
        return self._steps is not None and self.run.position.step % self._steps == 0


class Logging(Hook):
    """Reads the steps' results from the device, as late as it can, and writes their records."""

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._began = run.position.step, run.worker.clock.training_seconds()

    def most_steps(self) -> float:
        run, (step, seconds) = self.run, self._began
        spent = run.worker.clock.training_seconds() - seconds
        paced = run.setup.executions.most_steps(run.history.steps_read - step, spent)
        return min(paced, self._until(run.recipe.log_every if run.job.has_callbacks else None))

    def after_execution(self, execution: Execution) -> None:
        self.run.log.gauges.count(execution, self.run.step)

    def do_what_is_due(self) -> None:
        run = self.run
        if not run.history.has_unread:
            return
        if run.job.has_callbacks and run.position.step % run.recipe.log_every == 0:
            run.log.flush()
        elif run.setup.executions.follows_clock or run.history.is_due():
            run.log.flush(leave_running=True)


class Hooks:
    """A run's hooks, in order. As a context, it ends the run in whichever way the loop ends."""

    def __init__(self, run: Run) -> None:
        self._run, self._saving = run, Saving(run)
        self._hooks = [
            Stopping(run),
            *([Profiling(run)] if run.recipe.profile else []),
            Evaluating(run),
            *([Answering(run)] if run.recipe.eval.prompts else []),
            *([FollowingPlateaus(run)] if run.step.update.plateaus else []),
            *([KeepingOutputs(run)] if run.recipe.eval.keep_outputs else []),
            self._saving,
            Logging(run),
        ]
        self._training = ExitStack()

    def __enter__(self) -> Self:
        self._training.enter_context(self._run.worker.clock.during("host"))
        return self

    def resume(self) -> None:
        """Do what the earlier process may have left due, such as an evaluation."""
        run = self._run
        if run.position.step:
            self._do_what_is_due()
            if run.is_finished:
                run.worker.print(run.run_schedule.describe_end(run.position))

    def most_steps(self) -> float:
        return min(hook.most_steps() for hook in self._hooks)

    def requests(self) -> set[Request]:
        return {request for hook in self._hooks for request in hook.requests()}

    def grant(self, requests: set[Request]) -> None:
        for hook in self._hooks:
            hook.grant(requests)
        self._do_what_is_due()

    def after(self, execution: Execution, result: StepResult) -> None:
        at = self._run.position
        at.advance(len(execution.rows), execution.ends_epoch)
        rows = execution.rows if execution.fused else None
        self._run.history.add(UnreadResult(at.step, at.epoch, rows, result))
        for hook in self._hooks:
            hook.after_execution(execution)
        self._do_what_is_due()

    def __exit__(
        self, kind: type | None, error: BaseException | None, _: TracebackType | None
    ) -> bool:
        self._training.close()
        run = self._run
        if error is None:
            for hook in self._hooks:
                hook.finish()
        elif isinstance(error, Stopped):
            run.status = "interrupted"
            self._saving.save()
            run.checkpoints.wait()
        elif isinstance(error, Diverged):
            if not run.worker.leads_host:
                threading.Event().wait()  # One core reports it, once the last good save is whole.
            run.checkpoints.wait()
        return isinstance(error, Stopped)

    def _do_what_is_due(self) -> None:
        for hook in self._hooks:
            hook.do_what_is_due()

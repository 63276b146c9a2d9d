"""Validation under GRPO: the rewards of completions of the held-out prompts."""

from xlatrain.compiled.state import PackedState
from xlatrain.data.loading.sampling import evaluation_indices
from xlatrain.seeding import Purpose, derive
from xlatrain.training.build import Inputs
from xlatrain.training.evaluation.evaluator import Validation, Validator
from xlatrain.training.grpo.sampler import Sampler
from xlatrain.training.objectives.metrics import means
from xlatrain.training.step.compiler import StepCompiler
from xlatrain.training.step.forward import Forward
from xlatrain.worker.identity import Worker
from xlatrain.worker.job import Job


class RewardEvaluator(Validator):
    """Samples as training does. Each prompt keeps its seed, so only the weights move the score.

    Training's `sampler` is used if its groups have the right size, as that compiles nothing more.
    """

    def __init__(
        self,
        worker: Worker,
        job: Job,
        inputs: Inputs,
        forward: Forward,
        compiler: StepCompiler,
        sampler: Sampler | None = None,
    ) -> None:
        recipe, section, data = job.recipe, job.recipe.grpo, inputs.data
        assert section
        self._recipe, self._prompts = recipe, data.val
        size = section.num_generations_eval or section.num_generations
        if sampler is None or sampler.group_size != size:
            sampler = Sampler(worker, job, data, forward, compiler, size)
        self._sampler = sampler

    @property
    def has_data(self) -> bool:
        return self._prompts is not None

    def try_out(self, model: PackedState) -> None:
        """Nothing needs trying, as the first step samples and scores in the same way."""

    def validate(self, model: PackedState, step: int) -> Validation:
        if self._prompts is None:
            return Validation()
        recipe, count = self._recipe, len(self._prompts)  # type: ignore[arg-type]
        chosen = evaluation_indices(count, recipe.eval.max_examples, 0, 1, count)[0].tolist()
        seeds = [derive(recipe.seed, Purpose.EVALUATION, index) for index in chosen]
        examples = [self._prompts[index] for index in chosen]
        groups = self._sampler(model, examples, seeds, step)
        return Validation(means([groups.sums], "val_") | {"val_examples": len(chosen)})

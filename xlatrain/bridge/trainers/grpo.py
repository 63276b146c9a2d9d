"""TRL's `GRPOTrainer`. It scores and logs in the script, while the cores sample and train.

The loss is that of the `grpo` recipe key, on rows of the same layout.
"""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar

import torch

from xlatrain.bridge.arguments import TRAINING_ARGUMENTS, Fields, Rule, honoured, refused
from xlatrain.bridge.attributes import replaced
from xlatrain.bridge.seeds import script_seed
from xlatrain.bridge.trainers.base import Inputs, Prediction, Support, overrides
from xlatrain.data.loading.batches import groups
from xlatrain.data.loading.buckets import row_width
from xlatrain.errors import InputError
from xlatrain.generation.batches import pad_prompts
from xlatrain.generation.models import check_model, most_positions
from xlatrain.generation.settings import Settings, read_settings
from xlatrain.hf.policy import LOSS_TYPES, PolicyLoss, lay_out, likelihood, token_weights
from xlatrain.seeding import Purpose, derive
from xlatrain.trees import Named
from xlatrain.worker.requests import Collated, Generate, Predict

if TYPE_CHECKING:
    from xlatrain.bridge.evaluation import Predictor
    from xlatrain.bridge.session import Session

_OWN_METHODS = (
    *("compute_loss", "_compute_loss", "prediction_step", "_prepare_inputs", "_generate"),
    *("_generate_single_turn", "_get_per_token_logps_and_entropies"),
)
_NOT_IN_THE_LOSS = (
    *("delta", "importance_sampling_level", "top_entropy_quantile", "entropy_coef"),
    *("use_adaptive_entropy", "off_policy_mask_threshold", "use_bias_correction_kl"),
    *("sync_ref_model", "router_aux_loss_coef", "cast_lm_head_to_fp32"),
)
_LOGGED = {"kl": "kl", "clip_ratio": "clip_ratio/region_mean"}
_LEAST_PROMPT_WIDTH = 32


class GRPO(Support):
    bookkeeping = ("_metrics", "_logs", "reward_funcs", "reward_weights", "_step")
    fields: ClassVar[Fields] = {
        **TRAINING_ARGUMENTS,
        **honoured("""
            model_init_kwargs trust_remote_code disable_dropout shuffle_dataset pad_to_multiple_of
            num_generations num_generations_eval max_completion_length generation_batch_size
            steps_per_generation temperature top_p top_k min_p repetition_penalty generation_kwargs
            chat_template_kwargs cache_implementation beta num_iterations epsilon epsilon_high
            reward_weights multi_objective_aggregation scale_rewards mask_truncated_completions
            log_completions log_multimodal num_completions_to_print log_unique_prompts
            log_completions_hub_repo
        """),
        # These act only with vLLM, DeepSpeed, or an argument that is refused below.
        **honoured("""
            vllm_importance_sampling_correction vllm_importance_sampling_mode
            vllm_importance_sampling_clip_max vllm_importance_sampling_clip_min
            vllm_importance_sampling_cap ds3_gather_for_generation max_tool_calling_iterations
            ref_model_mixup_alpha ref_model_sync_steps sapo_temperature_neg sapo_temperature_pos
            vespo_k_pos vespo_lambda_pos vespo_k_neg vespo_lambda_neg entropy_coef_min
            entropy_coef_max entropy_coef_delta entropy_target
        """),
        **dict.fromkeys(_NOT_IN_THE_LOSS, Rule("The cores' loss lacks it.", lambda _: False)),
        **refused(
            """
            use_vllm use_transformers_continuous_batching
            vllm_mode vllm_model_impl vllm_enable_sleep_mode vllm_structured_outputs_regex
            vllm_server_base_url vllm_server_host vllm_server_port vllm_server_timeout
            vllm_group_port vllm_gpu_memory_utilization vllm_max_model_length
            vllm_tensor_parallel_size use_transformers_paged transformers_continuous_batching_config
            """,
            "The cores sample. Remove it.",
        ),
        **refused("neftune_noise_alpha", "The cores sample without that noise. Remove it."),
        "loss_type": Rule(f"Choose one of {', '.join(LOSS_TYPES)}.", LOSS_TYPES.__contains__),
    }

    def faults(self, trainer: Any, for_training: bool) -> list[str]:
        faults = super().faults(trainer, for_training)
        faults += [
            f"It has its own {name}, but the cores sample, and compute GRPO's loss, themselves."
            for name in _OWN_METHODS
            if name not in vars(trainer) and overrides(trainer, name)
        ]
        if trainer.tools or trainer.rollout_func or trainer.environment_factories:
            faults.append("The cores sample one turn. Remove tools, environments and rollout_func.")
        if trainer._is_vlm:
            faults.append("The cores sample from text alone. Give a tokenizer as processing_class.")
        try:
            _settings(trainer, trainer.num_generations)
        except InputError as error:
            faults.append(str(error))
        return faults

    @contextmanager
    def installed(self, session: "Session") -> Iterator[None]:
        if session.hardware.has_mesh:
            raise InputError("To shard a model under GRPO, use xlatrain.Trainer with `grpo`.")
        trainer, rollouts = session.trainer, _Rollouts(session)
        methods = {
            "get_train_dataloader": partial(rollouts.loader, trainer.get_train_dataloader),
            "_prepare_inputs": rollouts,
        }
        session.hidden |= methods.keys()
        with replaced(trainer, **methods):
            yield

    def predict(self, predictor: "Predictor", batches: list[Any]) -> list[Prediction]:
        rows = [row for batch in batches for row in batch]
        rollouts: _Rollouts = predictor.session.trainer._prepare_inputs
        loss = rollouts.evaluate(rows, predictor.seed(predictor.batches_done))
        return [(loss, None, None)] * len(batches)

    def compute_loss(self, trainer: Any, model: Any, inputs: Inputs, items: Any) -> Any:
        found = _loss_of(trainer)(model, dict(inputs))
        trainer.log({theirs: found[ours] for ours, theirs in _LOGGED.items() if ours in found})
        return found["loss"] / trainer.current_gradient_accumulation_steps

    def prediction_step(
        self, trainer: Any, model: Any, inputs: Inputs, is_loss_only: bool, ignored: Any
    ) -> Prediction:
        """The labels' log-probabilities, under the model or under its reference."""
        from trl.trainer.grpo_trainer import use_adapter

        ((whose, text),) = inputs.items()
        adapter: Any = nullcontext()
        if whose == "reference" and trainer.ref_model is not None:
            model = trainer.ref_model
        elif whose == "reference":
            adapter = use_adapter(model, "ref" if "ref" in model.peft_config else None)
        with adapter:
            return None, likelihood(model, text, trainer.temperature).log_probs, None


@dataclass(frozen=True)
class _Prompts:
    """A generation batch's rows, hidden from what would take them for a step's tensors."""

    rows: list[dict[str, Any]]


class _Rollouts:
    """Stands in for `_prepare_inputs`. To TRL, each core's batch is a round of accumulation."""

    def __init__(self, session: "Session") -> None:
        self._session, self._trainer = session, session.trainer
        self._cores = session.hardware.replicas
        # Of batches: how many the run has taken, and those of the latest sampling.
        self._taken: int | None = None
        self._batches: list[Named] = []
        # Shapes only grow, so that few are compiled. The rows are by the size of a group.
        self._prompt_width, self._rows = _LEAST_PROMPT_WIDTH, dict[int, int]()

    def loader(self, original: Callable[[], Any]) -> Any:
        args = self._trainer.args
        sizes = ("steps_per_generation", "generation_batch_size")
        with (
            replaced(args, **{name: getattr(args, name) * self._cores for name in sizes}),
            replaced(self._trainer, data_collator=_collate),
        ):
            return original()

    def __call__(self, given: dict[str, _Prompts]) -> Named:
        """The loader repeats a sampling's prompts for each batch that is to be made of them."""
        trainer, args = self._trainer, self._trainer.args
        count, in_step = args.steps_per_generation, args.gradient_accumulation_steps
        if self._taken is None:
            self._taken = (
                trainer.state.global_step * in_step * self._cores * (not args.ignore_data_skip)
            )
        uses = count * args.num_iterations
        if self._taken % (uses * self._cores) == 0 or not self._batches:
            seed = script_seed(Purpose.ROLLOUT, self._taken)
            whole = self._roll_out(given["prompts"].rows, trainer.num_generations, seed)
            if in_step % uses:
                whole["old_log_probs"] = self._log_probs("policy", whole)
            draws = torch.Generator().manual_seed(seed)
            parts = torch.randperm(len(whole["labels"]), generator=draws).view(
                count * self._cores, -1
            )
            self._batches = [{name: column[p] for name, column in whole.items()} for p in parts]
        self._taken += 1
        return self._batches[(self._taken - 1) % len(self._batches)]

    def evaluate(self, rows: list[dict[str, Any]], seed: int) -> torch.Tensor:
        """Gives the loss. With no KL term, that does not depend on the log-probabilities."""
        trainer = self._trainer
        whole = self._roll_out(rows, trainer.num_generations_eval, seed)
        log_probs = torch.zeros(whole["labels"].shape)
        if trainer.beta:
            log_probs = self._log_probs("policy", whole)
        found = _loss_of(trainer).of(log_probs, whole)
        if trainer.beta:
            trainer._metrics["eval"]["kl"].append(float(found["kl"]))
        return found["loss"]

    def _roll_out(self, rows: list[dict[str, Any]], size: int, seed: int) -> Named:
        from trl.trainer import grpo_trainer

        trainer = self._trainer
        if any(rows[0].get(name) for name in ("image", "images")):
            raise InputError("The cores sample from text alone. Remove the data's images.")
        prompts, _ = trainer._tokenize_prompts(copy.deepcopy([row["prompt"] for row in rows]))
        completions = self._sample(prompts[::size], size, seed)
        # With these settings TRL scores the completions, and runs no model on the host.
        with (
            replaced(trainer, beta=0.0, num_iterations=1),
            replaced(trainer, _generate_single_turn=lambda *_: (completions, None, None)),
            replaced(trainer.args, steps_per_generation=1),
            # It would give the model new hooks, and so start the cores again.
            replaced(grpo_trainer, disable_gradient_checkpointing=lambda *_: nullcontext()),
        ):
            scored = trainer._generate_and_score_completions(rows)
        are_learned = scored["completion_mask"].any(1).tolist()
        learned = [
            ids * is_learned for ids, is_learned in zip(completions, are_learned, strict=True)
        ]
        while self._prompt_width < max(map(len, prompts)):
            self._prompt_width *= 2
        longest = _settings(trainer, size).room(positions := most_positions(trainer.model))
        whole = lay_out(prompts, learned, row_width(self._prompt_width, longest, positions))
        whole |= token_weights(
            whole["labels"], trainer.loss_type, trainer.max_completion_length or longest
        )
        whole["advantages"] = scored["advantages"]
        if trainer.beta:
            whole["reference_log_probs"] = self._log_probs("reference", whole)
        return whole

    def _sample(self, prompts: list[list[int]], size: int, seed: int) -> list[list[int]]:
        self._rows[size] = rows = max(self._rows.get(size, 0), -(-len(prompts) // self._cores))
        model, settings = self._trainer.model, _settings(self._trainer, size)
        seeds = [derive(seed, number) for number in range(len(prompts))]
        shares = zip(groups(prompts, rows), groups(seeds, rows), strict=True)
        requests = [
            Generate(pad_prompts(model, own), settings, draws, rows) for own, draws in shares
        ]
        return [answer.tokens for reply in self._session.ask_some(requests) for answer in reply]

    def _log_probs(self, whose: str, whole: Named) -> torch.Tensor:
        """In batches as large as training's. The last is filled up with its own last row."""
        session, size = self._session, self._trainer.args.per_device_train_batch_size
        count, requests = len(whole["labels"]), []
        for start in range(0, count, size):
            rows = torch.arange(start, start + size).clamp(max=count - 1)
            text = {name: whole[name][rows] for name in ("input_ids", "attention_mask", "labels")}
            batch = Collated({"inputs": {whose: text}, **session.position()}, size)
            requests.append(Predict(batch, (False, None), None))
        replies = [
            reply for some in groups(requests, self._cores) for reply in session.ask_some(some)
        ]
        return torch.cat([log_probs for (_, log_probs, _), _ in replies])[:count]


def _collate(rows: list[dict[str, Any]]) -> dict[str, _Prompts]:
    return {"prompts": _Prompts(rows)}


def _loss_of(trainer: Any) -> PolicyLoss:
    return PolicyLoss(trainer.temperature, trainer.beta, trainer.epsilon_low, trainer.epsilon_high)


def _settings(trainer: Any, group_size: int) -> Settings:
    check_model(trainer.model)
    given = {name: value for name, value in trainer.generation_kwargs.items() if value is not None}
    return read_settings(trainer.model, given | {"num_return_sequences": group_size})

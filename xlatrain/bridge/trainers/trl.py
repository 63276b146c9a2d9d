"""TRL's `SFTTrainer` and `DPOTrainer`. `hf.trl_logs` brings their metrics to the log."""

from typing import ClassVar

from xlatrain.bridge.arguments import TRAINING_ARGUMENTS, Fields, honoured, refused
from xlatrain.bridge.trainers.base import Support


class TRL(Support):
    """What TRL's trainers have in common."""

    bookkeeping = ("_metrics", "_total_train_tokens")
    fields: ClassVar[Fields] = {
        **TRAINING_ARGUMENTS,
        **honoured("""
            model_init_kwargs trust_remote_code router_aux_loss_coef dataset_num_proc max_length
            truncation_mode padding_free pad_to_multiple_of pad_token loss_type
        """),
        **refused("activation_offloading", "It is for GPUs. Use gradient checkpointing instead."),
    }


class SFT(TRL):
    fields: ClassVar[Fields] = {
        **TRL.fields,
        **honoured("""
            chat_template_path dataset_text_field dataset_kwargs eos_token shuffle_dataset packing
            packing_strategy eval_packing completion_only_loss assistant_only_loss
        """),
    }


class DPO(TRL):
    fields: ClassVar[Fields] = {
        **TRL.fields,
        **honoured("""
            disable_dropout precompute_ref_log_probs precompute_ref_batch_size loss_weights ld_alpha
            f_divergence_type f_alpha_divergence_coef label_smoothing beta use_weighting
            discopop_tau sync_ref_model ref_model_mixup_alpha ref_model_sync_steps
        """),
    }

"""What a large model costs the host: its memory while loading and saving, and its disk."""

import json
import tempfile
from functools import cache
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import save_file

from benchmarks.meters import cost_of_children
from xlatrain import Trainer
from xlatrain.training.progress import RunSchedule

_CORES = 8
# With 22 layers, 1.1B parameters.
_LLAMA = {"vocab_size": 32_000, "hidden_size": 2048, "intermediate_size": 5632}
_LLAMA |= {"num_attention_heads": 32, "num_key_value_heads": 4}
# With 2 layers, 62M.
_SMALL = _LLAMA | {"hidden_size": 768, "intermediate_size": 2048, "num_attention_heads": 12}


def state_mebibytes(layers: int, optimizer: str) -> float:
    """What all the cores hold together: the weights and the optimizer's state, in fp32."""
    weights = sum(weight.nbytes for weight in _weightless(layers, _LLAMA).parameters())
    return {"sgd": 1, "adamw": 3}[optimizer] * weights / 2**20


def peak_mebibytes(layers: int, optimizer: str, resumes: bool) -> float:
    """Of a run under fsdp that loads, writes a checkpoint and the final model, and takes no step.

    On the CPU device the cores' memory is the host's, so a step's gradients would count too.
    """
    with tempfile.TemporaryDirectory() as folder:
        trainer = Trainer(
            model={"name": "hf_causal_lm", "pretrained": _pretrained(layers)},
            data=_tokens_for_no_step,
            optimizer=optimizer,
            checkpoint={"background": False},
            parallel="fsdp",
            cores=_CORES,
            batch_size=1,
            device="cpu",
            output_dir=folder,
        )
        if resumes:
            trainer.fit()
            Path(folder, "model.safetensors").unlink()
        return cost_of_children(trainer.fit).mebibytes


def process_mebibytes(layers: int, parallel: str) -> dict[str, float]:
    """The state that each of 4 processes holds, and the highest peak of one over two steps."""
    sizes = {"hidden_size": 512, "intermediate_size": 1408, "num_attention_heads": 8}
    sizes |= {"vocab_size": 1024, "num_hidden_layers": layers}
    with tempfile.TemporaryDirectory() as folder:
        trainer = Trainer(
            model={"name": "hf_causal_lm", "args": {"model_type": "llama", **sizes}},
            data=_tokens(),
            **{"backend": "torch", "device": "cpu", "cores": 4, "parallel": parallel},
            **{"optimizer": "adamw", "batch_size": 1, "max_steps": 2, "output_dir": folder},
        )
        peak = cost_of_children(trainer.fit).mebibytes
        state = json.loads(Path(folder, "summary.json").read_text())["state_bytes"]
    return {"state in each": state / 2**20, "highest peak": peak}


def bf16_mebibytes(layers: int) -> float:
    return state_mebibytes(layers, "sgd") / 2


def nf4_mebibytes(layers: int) -> float:
    """The peak of a LoRA run that loads its base in nf4 and takes no step, less a tiny model's.

    On the CPU device the core's copy of the weights is in the host's memory, and counts too.
    """

    def peak(**model: Any) -> float:
        with tempfile.TemporaryDirectory() as folder:
            trainer = Trainer(
                model={"name": "hf_causal_lm", "lora": True, "frozen_dtype": "nf4", **model},
                data=_tokens_for_no_step,
                **{"precision": "bf16", "batch_size": 1, "device": "cpu", "output_dir": folder},
            )
            return cost_of_children(trainer.fit).mebibytes

    tiny = {"hidden_size": 32, "intermediate_size": 32, "vocab_size": 32, "num_hidden_layers": 1}
    tiny |= {"num_attention_heads": 2}
    return peak(pretrained=_pretrained(layers)) - peak(args={"model_type": "llama", **tiny})


def lora_kibibytes(pattern: str) -> float:
    """The size of the files that match `pattern`, in the folder of a LoRA run with AdamW."""
    with tempfile.TemporaryDirectory() as folder:
        sizes = {"model_type": "llama", "num_hidden_layers": 2, **_SMALL}
        lora = {"r": 16, "targets": ["q_proj", "v_proj"]}
        model = {"name": "hf_causal_lm", "args": sizes, "lora": lora}
        keys = {"optimizer": "adamw", "batch_size": 1, "max_steps": 2, "device": "cpu"}
        Trainer(model=model, data=_tokens(), output_dir=folder, **keys).fit()
        return sum(file.stat().st_size for file in Path(folder).glob(pattern)) / 2**10


def _tokens() -> dict[str, torch.Tensor]:
    tokens = torch.arange(_CORES * 4).view(_CORES, 4)
    return {"input_ids": tokens, "labels": tokens}


def _tokens_for_no_step() -> dict[str, torch.Tensor]:
    """The worker calls this. No recipe can ask for a run of no steps."""
    RunSchedule.is_finished = lambda *_: True  # type: ignore[method-assign]
    return _tokens()


def _weightless(layers: int, sizes: dict[str, int]) -> Any:
    with torch.device("meta"):
        return transformers.LlamaForCausalLM(
            transformers.LlamaConfig(num_hidden_layers=layers, **sizes)
        )


@cache
def _pretrained(layers: int) -> str:
    """A folder of bf16 weights, as models are published. A file at a time, to spare memory."""
    folder, model, files = Path(tempfile.mkdtemp()), _weightless(layers, _LLAMA), {}
    model.config.save_pretrained(folder)
    for number, (name, weight) in enumerate(model.named_parameters()):
        files[name] = f"model-{number:05}.safetensors"
        values = (0.02 * torch.randn(weight.shape[-1])).bfloat16().expand(weight.shape)
        save_file({name: values.contiguous()}, folder / files[name])
    index = {"metadata": {}, "weight_map": files}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return str(folder)

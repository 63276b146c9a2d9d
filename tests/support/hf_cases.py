"""Tiny Hugging Face models, a tokenizer of twenty words, and files of text in those words."""

import json
import random
from pathlib import Path

import tokenizers
import transformers

PAD, END, UNKNOWN = 0, 1, 2
WORDS = [f"w{number}" for number in range(3, 22)] + ["café"]
IDS = {word: number for number, word in enumerate(["<pad>", "</s>", "<unk>", *WORDS])}

_TOKENS = {"vocab_size": len(IDS), "eos_token_id": END}
T5 = {"model_type": "t5", "d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2}
T5 |= _TOKENS | {"dropout_rate": 0.0}
GPT2 = {"model_type": "gpt2", "n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 128}
GPT2 |= _TOKENS | {"bos_token_id": END, "resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
BERT = {"model_type": "bert", "hidden_size": 16, "num_hidden_layers": 1, "intermediate_size": 32}
BERT |= _TOKENS | {"num_attention_heads": 2}
LLAMA = BERT | {"model_type": "llama"}
BART = _TOKENS | {"model_type": "bart", "d_model": 16, "encoder_layers": 1, "decoder_layers": 1}
BART |= {"pad_token_id": PAD, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32}


def tokenizer(ends=True):
    """With `ends`, it closes each text with </s>, as T5's does and GPT-2's does not."""
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(IDS, unk_token="<unk>"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    if ends:
        core.post_processor = tokenizers.processors.TemplateProcessing(
            single="$A </s>", pair="$A </s> $B:1 </s>:1", special_tokens=[("</s>", END)]
        )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core,
        eos_token="</s>",
        unk_token="<unk>",
        pad_token="<pad>" if ends else None,
        model_input_names=["input_ids", "token_type_ids", "attention_mask"],
    )


def config(sizes, **more):
    return transformers.AutoConfig.for_model(**sizes | more)


def sentences(count, longest, seed):
    draw = random.Random(seed)
    return [" ".join(draw.choices(WORDS, k=draw.randint(1, longest))) for _ in range(count)]


def ids(text):
    return [IDS[word] for word in text.split()]


def write_jsonl(path, **columns):
    rows = (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))
    lines = (json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
    Path(path).write_text("".join(lines), encoding="utf-8")
    return str(path)

"""Chat templates in several families' formats, and a tokenizer of single characters."""

import json
import string
from pathlib import Path

import hf_cases
import tokenizers
import transformers

from xlatrain.data.sources.load import load_data
from xlatrain.data.sources.text.prompts import PromptEncoder, as_records
from xlatrain.recipe.loading import make_recipe


def _template(turn, prompt="", start=""):
    loop = "{% for m in messages %}" + turn + "{% endfor %}"
    return start + loop + "{% if add_generation_prompt %}" + prompt + "{% endif %}"


_CALL = "{{ m.tool_calls[0].function.arguments | tojson }}"
TEMPLATES = {
    "chatml": _template(
        "<|im_start|>{{ m.role }}\n{{ m.content }}{% if m.tool_calls %}" + _CALL + "{% endif %}"
        "<|im_end|>\n",
        "<|im_start|>assistant\n",
    ),
    # It writes the date, trims each message, and ends a call of a tool with a token of its own.
    "llama3": _template(
        "<|head|>{{ m.role }}<|/head|>\n\n{% if m.tool_calls %}" + _CALL + "<|eom_id|>"
        "{% else %}{{ m.content | trim }}<|eot_id|>{% endif %}",
        "<|head|>assistant<|/head|>\n\n",
        start="<s>{{ strftime_now('%Y') }}",
    ),
    # It has no system role, and another name for the assistant.
    "gemma": _template(
        "{% if m.role == 'system' %}{{ raise_exception('No system role') }}{% endif %}"
        "<turn>{{ 'model' if m.role == 'assistant' else m.role }}\n{{ m.content | trim }}</turn>\n",
        "<turn>model\n",
        start="<s>",
    ),
    # The system message goes into the last turn, if that is the user's.
    "mistral": _template(
        "{% if m.role == 'user' %}[INST]"
        "{% if loop.last and messages[0].role == 'system' %}{{ messages[0].content }}{% endif %}"
        "{{ m.content }}[/INST]{% elif m.role == 'assistant' %}{{ m.content }}</s>{% endif %}",
        start="<s>",
    ),
    # Only the last turn has its thoughts.
    "thinking": _template(
        "<|im_start|>{{ m.role }}\n{% if m.role == 'assistant' and loop.last %}"
        "({{ m.reasoning_content }}){% endif %}{{ m.content }}<|im_end|>\n",
        "<|im_start|>assistant\n",
    ),
    "plain": _template("{{ m.role }}:{{ m.content }} ##\n", "assistant:"),
}
_SPECIAL = "<pad> </s> <unk> <s> <|im_start|> <|im_end|> <|head|> <|/head|> <|eot_id|> <|eom_id|>"
SPECIAL = [*_SPECIAL.split(), "<turn>", "</turn>", "[INST]", "[/INST]"]
IDS = {token: number for number, token in enumerate([*SPECIAL, *string.printable, "é"])}
LLAMA = hf_cases.LLAMA | {"vocab_size": len(IDS), "initializer_range": 0.2}
LLAMA_MODEL = {"name": "hf_causal_lm", "args": LLAMA}


def tokenizer(family="chatml"):
    """Like Llama's, it starts each text with <s>, which a template must not get twice."""
    core = tokenizers.Tokenizer(tokenizers.models.BPE(IDS, [], unk_token="<unk>"))
    core.add_special_tokens(SPECIAL)
    core.decoder = tokenizers.decoders.Fuse()
    core.post_processor = tokenizers.processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", IDS["<s>"])]
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core,
        eos_token="</s>",
        pad_token="<pad>",
        chat_template=TEMPLATES.get(family, family),
    )


def save_model(folder):
    """A tiny Llama with its tokenizer, as `from_pretrained` loads them."""
    transformers.set_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(hf_cases.config(LLAMA))
    model.save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return model


def chat(*texts, system=None):
    """The user and the assistant in turn."""
    roles = ("user", "assistant") * len(texts)
    turns = [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]
    return [{"role": "system", "content": system}] * bool(system) + turns


def write_lines(path, lines):
    Path(path).write_text("".join(json.dumps(line) + "\n" for line in lines))
    return str(path)


def recipe_for(root, family="chatml", model=LLAMA_MODEL, **keys):
    data = {"name": "text", "root": root, "tokenizer": tokenizer(family)} | keys
    objective = (lambda model, batch: 0) if keys.get("preferences") else None
    return make_recipe(model=model, data=data, objective=objective)


def load(lines, family="chatml", notices=None, **keys):
    root = lines if isinstance(lines, str) else write_lines("a.jsonl", lines)
    recipe = recipe_for(root, family, **keys)
    notice = [].append if notices is None else notices.append
    return load_data(recipe.data, 0, notice=notice, model=recipe.model)


def encoder_of(splits, most_tokens=100):
    return PromptEncoder(splits.tokenizer, "hf_causal_lm", splits.prompt_format, most_tokens)


def prompt_ids(splits, prompts):
    return [encoder_of(splits).prompt(record).ids for record in as_records("Prompts", prompts)]


def shown(example):
    """The example's text, with what is trained on between « and »."""
    tokens, text, was_trained = list(IDS), "", False
    length = int(example["attention_mask"].sum())
    assert (example["labels"][length:] == -100).all()
    for token, label in zip(example["input_ids"][:length], example["labels"], strict=False):
        assert label in (token, -100)
        if (label == token) != was_trained:
            text, was_trained = text + "«»"[was_trained], not was_trained
        text += tokens[token]
    return text + "»" * was_trained


def sides(pair):
    return [shown({name: rows[side] for name, rows in pair.items()}) for side in (0, 1)]

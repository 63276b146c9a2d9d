"""Token classification: which token gets a word's tag, and a run from files to a pipeline."""

from pathlib import Path

import hf_cases
import pytest
import tokenizers
import torch
import transformers
from harness import summary, xlatrain
from hf_cases import sentences, write_jsonl

from xlatrain import Trainer
from xlatrain.data.sources.load import load_data
from xlatrain.errors import InputError
from xlatrain.recipe.schema import Data, Model

MODEL = {"name": "hf_token_classifier", "args": hf_cases.BERT}
NO = -100


def word_pieces():
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "in", "os", "##lo", "ada", "."]
    return transformers.BertTokenizer(vocab={word: number for number, word in enumerate(words)})


def with_lone_spaces():
    """As SentencePiece, which gives a rare word's leading space a token of its own."""
    pieces = [(piece, -1.0) for piece in ("<unk>", "▁", "▁in", "Os", "lo", "▁Ada")]
    core = tokenizers.Tokenizer(tokenizers.models.Unigram(pieces, 0, False))
    core.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core)


def load(root, tokenizer, **keys):
    section = Data(name="text", root=root, tokenizer=tokenizer, **{"max_length": 8} | keys)
    return load_data(section, 0, print, print, Model(**MODEL))


@pytest.mark.parametrize(
    ("tokenizer", "expected"),
    [
        (word_pieces, [NO, 2, 1, 0, NO, NO, NO, NO]),
        (with_lone_spaces, [2, 1, NO, 0, NO, NO, NO, NO]),
    ],
)
def test_a_words_first_token_gets_its_tag(tokenizer, expected):
    write_jsonl("a.jsonl", tokens=[["Ada", "in", "Oslo"]], ner_tags=[["PER", "O", "LOC"]])
    Path("a.csv").write_text("words,tags\nAda in Oslo,PER O LOC\n")
    for file in ("a.jsonl", "a.csv"):
        splits = load(file, tokenizer())
        assert splits.classes == ["LOC", "O", "PER"]
        assert splits.train[0]["labels"].tolist() == expected


def test_numbers_are_kept_and_a_long_sentence_loses_its_last_tags(capsys):
    write_jsonl("a.jsonl", tokens=[["Oslo", "in", "Ada", "in", "in"]], labels=[[4, NO, 0, 1, 1]])
    splits = load("a.jsonl", word_pieces(), max_length=6)
    assert (splits.num_classes, splits.train[0]["labels"].tolist()) == (5, [NO, 4, NO, NO, 0, NO])
    assert "1 of 1 examples were too long" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("tokens", "tags", "message"),
    [
        (["in", "Oslo"], ["O"], "line 1: there are 2 words, but 1 tags"),
        ("['in', 'Oslo']", "['O', 'LOC']", "'tokens' must be a list"),
        (["in"], [None], "'labels' must be a class's name"),
    ],
)
def test_a_bad_record_is_refused(tokens, tags, message):
    with pytest.raises(InputError, match=message):
        load(write_jsonl("a.jsonl", tokens=[tokens], labels=[tags]), word_pieces())


@pytest.mark.slow
def test_a_tagger_learns_under_lora_and_merges_into_a_pipeline(where):
    torch.manual_seed(0)
    body = transformers.AutoModel.from_config(hf_cases.config(hf_cases.BERT, initializer_range=0.2))
    body.embeddings.position_embeddings.weight.data.zero_()
    body.save_pretrained("bert")
    hf_cases.tokenizer().save_pretrained("bert")
    tokens = [text.split() for text in sentences(160, 6, seed=1)]
    tags = [["LOW" if len(word) == 2 else "HIGH" for word in words] for words in tokens]
    data = {"name": "text", "root": write_jsonl("a.jsonl", tokens=tokens, tags=tags)}
    result = Trainer(
        model={"name": "hf_token_classifier", "pretrained": "bert", "lora": True},
        data=data | {"max_length": 8, "val_fraction": 0.2},
        optimizer={"name": "adamw", "lr": 2e-2},
        eval={"metrics": ["f1"], "every_steps": 60},
        precision="bf16",
        global_batch_size=32,
        max_steps=60,
        capture=True,
        **where,
    ).fit()
    assert summary(result.run_dir)["replayed"]
    assert result.metrics["val_f1"] == 1
    xlatrain("merge", result.run_dir)
    tag = transformers.pipeline("token-classification", str(result.run_dir / "merged"))
    assert [found["entity"] for found in tag("w4 w12 w9")] == ["LOW", "HIGH", "LOW"]

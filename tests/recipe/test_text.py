"""The keys of text and of Hugging Face models, and keys that would be ignored."""

import pytest

from xlatrain.errors import InputError
from xlatrain.recipe.loading import from_plain

T5 = {"model": {"name": "hf_seq2seq", "pretrained": "google-t5/t5-small"}, "data": "text"}


@pytest.mark.parametrize(
    ("overrides", "problem"),
    [
        (["model=google-t5/t5-small"], "name: hf_seq2seq, pretrained: google-t5/t5-small"),
        (["model.pretrained=true"], "give a hub name or a folder"),
        (["model.pretrained=null"], "needs model.pretrained, model.config or"),
        (["model.pretrained=a", "model.config=b"], "not both"),
        (["model=resnet18", "model.pretrained=ture"], "expected true or false, not 'ture'"),
        (["data.max_length=[64, 32]"], "from the shortest to the longest"),
        (["data.max_length=[]"], "give one length"),
        (["data.max_length=[8, 16]", "data.max_target_length=[2, 4, 8]"], "2 buckets"),
        (["data.max_length=[8, 16]", "data.pack=true"], "need no buckets"),
        (["data.flip=true"], "no effect with 'text'"),
        (["data.mixup=0.2"], "no effect with text"),
        (["data=digits", "data.max_length=8"], "this is for text"),
        (["schedule=mine:decay", "schedule.warmup_steps=5"], "this is for built-in schedules"),
    ],
)
def test_keys_that_disagree_are_refused(overrides, problem):
    with pytest.raises(InputError, match=problem):
        from_plain(T5, overrides)


def test_overrides_displace_only_what_cannot_stay():
    assert from_plain(T5, ["model.config=mine.json"]).model.pretrained is False
    assert from_plain(T5, ["model=resnet18"]).model.pretrained is False
    assert from_plain(T5, ["model=hf_classifier"]).model.pretrained == "google-t5/t5-small"
    warming = T5 | {"schedule": {"name": "cosine", "warmup_steps": 5}}
    assert from_plain(warming, ["schedule=mine:decay"]).schedule.warmup_steps is None

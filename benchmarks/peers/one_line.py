"""An ordinary `transformers.Trainer` script on one XLA device. Each sample is a fresh process."""

import random
import subprocess
import sys
import tempfile
import time

_BATCH_SIZE, _VOCABULARY, _LONGEST = 8, 4096, 128


def seconds_to_train(is_patched: bool, steps: int) -> float:
    command = [sys.executable, "-m", __name__, str(steps), *["patched"] * is_patched]
    return float(subprocess.check_output(command, text=True).split()[-1])


def _script(steps: int) -> float:
    import tokenizers
    import transformers

    draw = random.Random(0)
    count = steps * _BATCH_SIZE
    lengths = [min(int(draw.lognormvariate(3.2, 0.6)) + 2, _LONGEST) for _ in range(count)]
    examples = [
        {"input_ids": draw.choices(range(1, _VOCABULARY), k=length), "label": length % 2}
        for length in lengths
    ]
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<pad>": 0}, unk_token="<pad>"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>")
    sizes = {"hidden_size": 128, "intermediate_size": 512, "num_attention_heads": 2}
    # Without the line each of dozens of shapes is compiled, so the model is kept quick to compile.
    dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    config = transformers.BertConfig(
        vocab_size=_VOCABULARY, num_hidden_layers=1, **dropout, **sizes
    )
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            per_device_train_batch_size=_BATCH_SIZE,
            num_train_epochs=1,
            optim="adamw_torch",  # The default is fused, which XLA's device does not take.
            disable_tqdm=True,
        )
        model = transformers.BertForSequenceClassification(config)
        trainer = transformers.Trainer(
            model, arguments, train_dataset=examples, processing_class=tokenizer
        )
        started = time.perf_counter()
        trainer.train()
        return time.perf_counter() - started


if __name__ == "__main__":
    if "patched" in sys.argv:
        import xlatrain

        xlatrain.patch_transformers(cores=1, backend="torch_xla")
    print(_script(int(sys.argv[1])))

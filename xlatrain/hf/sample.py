"""`python -m xlatrain.hf.sample FOLDER` writes a toy task to try a seq2seq recipe on."""

import argparse
import json
import random
from pathlib import Path

_DIGITS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
_SIZES = {"train.jsonl": 4096, "val.jsonl": 256}


def write_sample(folder: Path) -> None:
    """Numbers to spell out digit by digit. No file is overwritten."""
    numbers = iter(random.Random(0).sample(range(100_000), sum(_SIZES.values())))
    folder.mkdir(parents=True, exist_ok=True)
    for name, size in _SIZES.items():
        with (folder / name).open("x", encoding="utf-8") as file:
            for _, number in zip(range(size), numbers, strict=False):
                words = " ".join(_DIGITS[int(digit)] for digit in str(number))
                print(json.dumps({"text": f"spell: {number}", "target": words}), file=file)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Write a toy task: train.jsonl and val.jsonl.")
    parser.add_argument("folder", type=Path)
    try:
        write_sample(parser.parse_args().folder)
    except OSError as error:
        parser.error(f"cannot write {error.filename}: {error.strerror}. Name another folder.")

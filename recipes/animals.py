"""A task for grpo.yaml whose answers can be checked: name the animal among three words.

The held-out prompts share no word with the training prompts, so a model cannot learn them by heart.
"""

import random
import re

ANIMALS = """
cat dog horse cow sheep goat pig duck lion tiger bear wolf fox rabbit deer frog snake whale
shark monkey elephant chicken eagle turtle owl bee rat camel dolphin spider squirrel goose
"""
THINGS = """
table chair lamp spoon clock door book shoe hat cup bed box window pencil phone bottle car knife
plate shirt bag key ball road bridge wall desk boat coin rope hammer mirror
"""


def prompts(train=1024, val=16):
    """Each row has a prompt, and the columns that the rewards take by name."""
    draw, animals, things = random.Random(0), ANIMALS.split(), THINGS.split()

    def rows(count, animals, things):
        for _ in range(count):
            animal = draw.choice(animals)
            words = draw.sample([animal, *draw.sample(things, 2)], 3)
            yield {
                "prompt": f"Words: {', '.join(words)}. Animal:",
                "words": words,
                "animal": animal,
            }

    return list(rows(train, animals[:-8], things[:-8])), list(rows(val, animals[-8:], things[-8:]))


def first_word(completion):
    return next(iter(re.findall(r"[a-z]+", completion.lower())), None)


def correct(completions, animal, **_):
    return [first_word(text) == right for text, right in zip(completions, animal, strict=True)]


def among_the_words(completions, words, **_):
    return [first_word(text) in given for text, given in zip(completions, words, strict=True)]

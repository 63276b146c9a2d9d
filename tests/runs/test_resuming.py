import json
import math

import pytest

from xlatrain.errors import InputError
from xlatrain.recipe.schema import Recipe
from xlatrain.runs.resuming import compare

BASE = {"model": {"name": "mlp"}, "data": {"name": "digits"}, "global_batch_size": 64}


def recipe(**changes):
    return Recipe(**(BASE | changes)).model_dump()


def test_how_and_where_may_change():
    given = recipe(
        data={"name": "digits", "root": "elsewhere", "cache": True, "on_device": False},
        cores=8,
        checkpoint={"keep": 9},
        callbacks=[{"name": "mine:hook"}],
        output_dir="moved",
        epochs=3,
    )
    given |= {"batch_size": 8, "import_paths": ["/x"]}
    assert compare(recipe(max_steps=30), given, 30, 30) == []


def test_only_a_run_from_before_data_invariant_may_gain_it():
    saved, given = recipe(), recipe(data={"name": "digits", "invariant": "1"})
    with pytest.raises(InputError, match=r"data\.invariant"):
        compare(saved, given, 30, 30)
    del saved["data"]["invariant"]
    assert compare(saved, given, 30, 30) == []


def test_every_other_change_is_named():
    given = recipe(
        model={"name": "mlp", "args": {"cores": None}},
        optimizer={"name": "adam", "lr": 0.1},
        seed=1,
        global_batch_size=32,
    )
    with pytest.raises(InputError, match="init_from") as refusal:
        compare(recipe(), given, 30, 20)
    assert {line.strip() for line in str(refusal.value).splitlines()[1:-1]} == {
        "model.args.cores: (not set) -> None",
        "optimizer.lr: None -> 0.1",
        "seed: 42 -> 1",
        "global_batch_size: 64 -> 32",
        "epochs, max_steps: 30 steps -> 20 steps (a run can only grow)",
    }


@pytest.mark.parametrize(("schedule", "recomputed"), [("cosine", True), ("constant", False)])
def test_a_longer_run_is_extended(schedule, recomputed):
    both = recipe(schedule={"name": schedule})
    (note,) = compare(both, both, 30, 60)
    assert "from 30 to 60 steps" in note and ("recomputed" in note) == recomputed


def test_keys_added_since_count_as_their_defaults():
    old = BASE | {"optimizer": {"name": "sgd", "ema": {}, "groups": [{"match": ["a"], "lr": 0.1}]}}
    old |= {"loss": {"name": "mse"}}
    assert compare(old, recipe(**old), 5, 5) == []
    with pytest.raises(InputError, match=r"data\.flip: False -> True"):
        compare(old, recipe(**old | {"data": {"name": "digits", "flip": True}}), 5, 5)


def test_a_trip_through_json_changes_nothing():
    given = recipe(optimizer={"name": "adam", "betas": (0.9, 0.99), "args": {"x": (math.nan,)}})
    assert compare(json.loads(json.dumps(given)), given, 5, 5) == []

import pytest
from support.preferences import preference_recipe

import sealrun
from sealrun.errors import InputError


def planned(folder, method="dpo", lora=True, **training):
    keys = {"training": {"learning_rate": None} | training, "lora": {} if lora else None}
    return sealrun.plan(preference_recipe(folder, method=method, **keys))


@pytest.mark.parametrize(
    ("given", "stated"),
    [
        ({}, {"loss_type": "sigmoid", "beta": 0.1}),
        ({"lora": False}, {"loss_type": "sigmoid", "beta": 0.1, "learning_rate": 1e-6}),
        ({"loss_type": "orpo"}, {"beta": 0.1, "sft_weight": 1.0}),
        ({"loss_type": "simpo"}, {"beta": 2.0}),
        ({"method": "kto"}, {"loss_type": "kto", "beta": 0.1}),
    ],
)
def test_a_methods_defaults_are_in_the_id_just_as_if_they_were_written(tmp_path, given, stated):
    plan = planned(tmp_path, **given)
    assert stated.items() <= plan["definition"]["training"].items()
    assert planned(tmp_path, **given | stated)["plan_id"] == plan["plan_id"]


def test_a_value_that_is_the_schemas_default_still_overrides_the_methods(tmp_path):
    plan = planned(tmp_path, lora=False, loss_type="orpo", sft_weight=0.0, learning_rate=2e-5)
    assert (plan["recipe"]["training"]["sft_weight"], plan["recipe"]["training"]["learning_rate"]) == (0, 2e-5)
    assert plan["plan_id"] != planned(tmp_path, lora=False, loss_type="orpo")["plan_id"]


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"label_smoothing": 0.1}, "label_smoothing has no effect with loss_type sigmoid.*robust or simpo"),
        ({"loss_type": "ipo", "simpo_gamma": 1.0}, "simpo_gamma has no effect with loss_type ipo"),
        ({"loss_type": "robust", "label_smoothing": 0.5}, "less than 0.5"),
        ({"loss_type": "dapo"}, "With method dpo, use sigmoid or ipo"),
        ({"method": "grpo", "loss_type": "sigmoid"}, "With method grpo, use dapo"),
        ({"desirable_weight": 2.0}, "belongs to method kto"),
        ({"method": "kto", "sft_weight": 1.0}, "belongs to method dpo"),
        ({"beta": 0.0}, "training.beta is 0"),
    ],
)
def test_a_key_that_would_have_no_effect_is_refused(tmp_path, given, words):
    with pytest.raises(InputError, match=words):
        planned(tmp_path, **given)

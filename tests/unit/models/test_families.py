"""A model family is one module, found by its name."""

import sys

import pytest
import transformers

from rl.core.errors import UserError
from rl.learner.scorer import Scorer
from rl.models import families
from rl.models.families import Family, family_of
from tests.support import models
from tests.support.helpers import write


def model_of(monkeypatch, model_type, **options):
    monkeypatch.setitem(models.FAMILIES, model_type, (model_type, options))
    return models.build(model_type)


@pytest.fixture
def add_module(tmp_path, monkeypatch):
    """As if the file were put in rl/models/families."""
    before = set(sys.modules)

    def add_module(name, text):
        write(tmp_path / name / f"{name}.py", text)
        monkeypatch.setattr(families, "__path__", [*families.__path__, str(tmp_path / name)])

    yield add_module
    for name in set(sys.modules) - before:
        if str(tmp_path) in str(vars(sys.modules[name]).get("__file__")):
            del sys.modules[name]


def test_one_new_module_makes_a_refused_model_trainable(monkeypatch, add_module):
    """HyperCLOVAX multiplies by the field that Granite divides by."""
    model = model_of(monkeypatch, "hyperclovax", logits_scaling=4.0)
    with pytest.raises(UserError, match="changes its logits"):
        Scorer(model).choose_attention()
    add_module(
        "hyperclovax",
        """
        from rl.models.families import Family

        class HyperClovaX(Family):
            @property
            def logit_scale(self):
                return self.config.logits_scaling
        """,
    )
    assert Scorer(model).choose_attention() is None
    assert type(family_of(transformers.LlamaConfig())) is Family


def test_the_module_with_the_longest_fitting_name_is_used(add_module):
    add_module("granitemoe", "from rl.models.families.granite import Granite\nclass Experts(Granite): pass")
    configs = map(transformers.AutoConfig.for_model, ("granite", "granitemoe", "granitemoeshared"))
    assert [type(family_of(config)).__name__ for config in configs] == ["Granite", "Experts", "Experts"]


@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("cohere", {"logit_scale": 0.25}),
        ("granite", {"logits_scaling": 4.0}),
        ("granitemoe", {"logits_scaling": 4.0}),
        ("minicpm3", {"dim_model_base": 32, "num_key_value_heads": 4}),
    ],
)
def test_the_learner_reproduces_scaled_logits(monkeypatch, model_type, options):
    model = model_of(monkeypatch, model_type, **options)
    assert family_of(model.config).logit_scale == 0.25
    Scorer(model).choose_attention()  # It raises if they differ from the model's own.


def test_vllm_has_adapters_for_all_but_gpt2():
    assert not family_of(transformers.GPT2Config()).vllm_has_lora
    assert family_of(transformers.LlamaConfig()).vllm_has_lora

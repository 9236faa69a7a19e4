"""Models that must be refused, and those that need care."""

import json
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from layermix import InputError
from layermix.llm.model import fastest_dtype
from tests import tiny
from tests.test_cache import load, states


@pytest.mark.parametrize("kind", ["bert", "t5", "bart", "vit"])
def test_a_model_that_is_not_causal_is_refused(kind):
    transformers.AutoConfig.for_model(kind).save_pretrained("model")
    with pytest.raises(InputError, match="not a causal language model"):
        load("model")


def test_a_folder_without_tokenizer_files_is_refused():
    tiny.model("gpt2").save_pretrained("model")
    with pytest.raises(InputError, match="tokenizer"):
        load("model")


def test_a_missing_weight_is_not_replaced_by_noise():
    file = Path(tiny.save("model")) / "model.safetensors"
    weights = {name: value.clone() for name, value in load_file(file).items()}
    del weights["model.layers.1.mlp.up_proj.weight"]
    save_file(weights, file)
    with pytest.raises(InputError, match="lacks the weight"):
        load("model")


def test_sharded_weights_give_the_same_states(llama):
    tiny.model().save_pretrained("model", max_shard_size="40KB")
    tiny.tokenizer().save_pretrained("model")
    assert Path("model/model.safetensors.index.json").exists()
    assert torch.equal(states(load("model")), states(load(llama)))


def test_chat_needs_a_template_and_is_the_default_with_one(llama):
    with pytest.raises(InputError, match="no chat template"):
        load(llama, format="chat")
    assert load(llama).activations.origin.format == "plain"
    assert load(tiny.save("chat", chat_template=tiny.CHAT)).activations.origin.format == "chat"


def test_a_models_own_code_runs_only_when_asked(tmp_path, monkeypatch):
    monkeypatch.setattr(
        "transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "code")
    )
    folder = Path(tiny.save("model"))
    (folder / "modeling_own.py").write_text(
        "import pathlib, transformers\n"
        "pathlib.Path('ran').touch()\n"
        "class Config(transformers.LlamaConfig):\n    model_type = 'own'\n"
        "class Model(transformers.LlamaForCausalLM):\n    config_class = Config\n"
    )
    classes = {"AutoConfig": "modeling_own.Config", "AutoModelForCausalLM": "modeling_own.Model"}
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(
        json.dumps(config | {"model_type": "own", "auto_map": classes})
    )
    with pytest.raises(InputError, match=r"--llm\.trust_remote_code"):
        load(folder)
    assert not Path("ran").exists()
    assert states(load(folder, trust_remote_code=True)).isfinite().all()
    assert Path("ran").exists()


@pytest.mark.parametrize(("flag", "dtype"), [("avx2", "float32"), ("avx512_bf16", "bfloat16")])
def test_the_default_dtype_is_one_that_the_cpu_has(flag, dtype, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {flag: True})
    assert fastest_dtype(torch.device("cpu")) == dtype

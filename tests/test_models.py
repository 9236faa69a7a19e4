"""Loading models of many families, recognising them, and refusing those that cannot be read."""

import hashlib
import json
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from layermix.core.devices import fastest_dtype
from layermix.core.errors import InputError
from layermix.core.sites import Site
from layermix.llm import canary
from layermix.llm.generation import Generator
from layermix.llm.head import unembedding
from layermix.llm.model import LanguageModel
from layermix.llm.settings import GenerationSettings, ModelSettings
from layermix.llm.weights import ModelFiles
from tests import tiny
from tests.tiny import language_model as load

IDS = [0, *range(300, 319)]


def origin_of(folder):
    model = load(folder)
    assert model.extractor
    return model.origin


def same_as(origin, name=None, loaded=None, **settings):
    return LanguageModel.of(origin, ModelSettings(name, **settings), torch.device("cpu"), loaded)


def states(model):
    return canary.block_outputs(model.extractor, [IDS], range(tiny.LAYERS))[:, 0]


def edit_config(folder, **changes):
    path = Path(folder, "config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    "kind",
    [
        "gemma3",
        "glm4_moe",
        "gpt_oss",
        "llama4",
        "mistral3",
        "mllama",
        "qwen2_5_vl",
        "qwen2_vl",
        "qwen3_5",
        "qwen3_vl",
    ],
)
def test_a_recent_family_is_read_generates_and_is_recognised(kind):
    network = tiny.model(kind, tie_word_embeddings=True)
    model = load(tiny.save("model", network))
    with torch.no_grad():
        logits = network(torch.tensor([IDS])).logits[0]

    # The last layer's states, through the final norm and the head, are the model's own logits.
    last = states(model)[-1]
    through_head = last * last.pow(2).mean(1, keepdim=True).rsqrt() @ unembedding(model.extractor).T
    assert tiny.relative_error(through_head, logits) < 1e-3

    prompts = [np.array(IDS), np.array(IDS[:5])]
    for prompt, answer in zip(
        prompts, Generator(model, GenerationSettings(4), model.sites)(prompts), strict=True
    ):
        assert answer.text == tiny.decode(tiny.greedy(network, prompt, 4))

    same_as(model.origin, loaded=network)
    with pytest.raises(InputError, match="does not have the weights"):
        same_as(model.origin, loaded=tiny.model(kind, seed=1))


def test_the_unembedding_of_llama_4_has_the_final_norms_gain():
    network = tiny.model("llama4_text", num_local_experts=2)
    torch.nn.init.constant_(network.model.norm.weight, 3)
    found = unembedding(load(tiny.save("model", network)).extractor)
    assert torch.allclose(found, 3 * network.lm_head.weight, rtol=1e-3)


def test_a_block_that_text_skips_has_the_states_of_the_one_before():
    found = states(load(tiny.save("model", tiny.model("mllama"))))
    assert torch.equal(found[0], found[1]) and not torch.equal(found[1], found[2])


def test_the_same_tensors_in_other_files_are_the_same_model(llama):
    origin = origin_of(llama)
    tiny.model().save_pretrained("copy", max_shard_size="40KB")
    tiny.tokenizer().save_pretrained("copy")
    assert same_as(origin, "copy", dtype="bfloat16").origin.weights != origin.weights
    with pytest.raises(InputError, match="does not have the weights"):
        same_as(origin, tiny.save("other", tiny.model(seed=1)))
    with pytest.raises(InputError, match="does not have the tokenizer"):
        same_as(origin, tiny.save("words", size=300))


@pytest.mark.parametrize("layer", range(tiny.LAYERS))
def test_a_change_to_any_block_is_noticed_though_it_barely_moves_the_states(layer):
    def network(sign):
        built = tiny.model("gemma3_text")
        for name, weight in built.model.layers.named_parameters():
            if "post_" in name:  # the norms that scale what a block adds, by 1 + weight
                weight.data.fill_(-1 + 0.04 * (sign if name.startswith(f"{layer}.") else 1))
        return built

    origin = origin_of(tiny.save("model", network(1)))
    same_as(origin, loaded=network(1).bfloat16())
    if layer:  # the first block's part is not told from the embedding
        with pytest.raises(InputError, match="does not have the weights"):
            same_as(origin, loaded=network(-1).bfloat16())
    with pytest.raises(InputError, match="does not have the weights"):
        same_as(origin, loaded=network(-1))


def test_a_quantised_copy_is_accepted_with_how_far_it_moves_and_another_model_is_not(llama, caplog):
    def quantised(seed):
        network = tiny.model(seed=seed)
        for weight in network.model.layers.parameters():
            step = weight.data.abs().max() / 63
            weight.data = (weight.data / step).round() * step
        network.config.quantization_config = {"quant_method": "bitsandbytes"}
        return network

    origin, network = origin_of(llama), quantised(0)
    same_as(origin, loaded=network)
    said = int(caplog.text.partition("differ by up to ")[2].partition("%")[0]) / 100
    ids = canary.encode(tiny.tokenizer())
    ours, theirs = (
        torch.cat([tiny.plain_states(n, row) for row in ids], 1).flatten(1)
        for n in (network, tiny.model())
    )
    assert 0.5 < said / tiny.relative_error(ours, theirs) < 2
    with pytest.raises(InputError, match="does not have the weights"):
        same_as(origin, loaded=quantised(1))


def test_a_loaded_model_needs_no_weight_files_and_is_left_as_it_was():
    origin, network = origin_of(tiny.save("model")), tiny.model().train()
    Path("model/model.safetensors").unlink()
    extractor, seen = same_as(origin, loaded=network).extractor, []
    with extractor.watching([0], lambda *args: seen.append(args)):
        network.generate(torch.tensor([IDS]), max_new_tokens=2)
    assert not seen and network.training and not extractor.model.training
    assert extractor.model.lm_head.weight is network.lm_head.weight
    with pytest.raises(InputError, match="loaded transformers model, not str"):
        same_as(origin, loaded="model")


def test_an_origin_without_a_canary_is_judged_by_its_own_files():
    origin = load(tiny.save("model")).origin
    assert not origin.canary
    same_as(origin, loaded=tiny.model())
    with pytest.raises(InputError, match="states differ"):
        same_as(origin, loaded=tiny.model(seed=1))
    shutil.rmtree("model")
    with pytest.raises(InputError, match="without their files"):
        same_as(origin, tiny.save("other", tiny.model(seed=1)))


def test_the_canary_is_remembered_and_equal_files_need_no_pass(llama, monkeypatch, no_weights):
    origin = origin_of(llama)
    monkeypatch.setattr(canary, "compute", lambda *args: pytest.fail("a canary pass"))
    with monkeypatch.context() as elsewhere:
        elsewhere.setenv("LAYERMIX_CACHE", "empty")
        assert same_as(origin).extractor and same_as(replace(origin, canary=())).extractor
    no_weights()
    assert load(llama).origin.canary == origin.canary != ()


def test_threads_load_the_weights_once(llama):
    model = load(llama)
    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(lambda _: model.extractor, range(4)))) == 1


def test_chosen_layers_are_the_sites(llama):
    assert load(llama, layers=(-1, 0, 2), poolings=("last",)).sites == [Site(0), Site(2)]
    for layer in (3, -4):
        with pytest.raises(InputError, match="has layers 0 to 2"):
            load(llama, layers=(layer,))


@pytest.mark.parametrize("place", ["model", "adapter"])
def test_an_adapter_is_applied_wherever_it_lies_or_refused_without_peft(place, monkeypatch):
    peft = pytest.importorskip("peft")
    base = origin_of(folder := tiny.save(Path("model").resolve()))
    network = transformers.AutoModelForCausalLM.from_pretrained(folder)
    adapted = peft.get_peft_model(network, peft.LoraConfig(init_lora_weights=False))
    adapted.save_pretrained(place)
    model = load(place)
    assert tiny.relative_error(states(model), tiny.plain_states(network, IDS)) < 1e-5
    assert model.origin.weights != base.weights
    same_as(model.origin, loaded=adapted)
    with pytest.raises(InputError, match="does not have the weights"):
        same_as(base, loaded=adapted)
    monkeypatch.setitem(sys.modules, "peft", None)
    with pytest.raises(InputError, match="pip install peft"):
        load(place)


def test_a_missing_quantisation_package_is_named_before_the_weights_are_sought():
    edit_config(tiny.save("model"), quantization_config={"quant_method": "awq", "bits": 4})
    Path("model/model.safetensors").unlink()
    with pytest.raises(InputError, match="needs a package that is not installed"):
        load("model")


def test_the_recorded_dtype_is_the_one_that_a_quantised_model_runs_in(monkeypatch):
    edit_config(tiny.save("model"), quantization_config={"quant_method": "awq", "bits": 4})
    awq = "transformers.quantizers.quantizer_awq.AwqQuantizer"
    monkeypatch.setattr(f"{awq}.validate_environment", lambda *args, **kwargs: None)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert load("model", dtype="bfloat16").origin.dtype == "float16"


def test_weights_that_do_not_fit_are_tried_once_and_explained(llama, monkeypatch):
    tries = []

    def too_large(*args, **kwargs):
        tries.append(args)
        raise torch.OutOfMemoryError

    monkeypatch.setattr("transformers.AutoModelForCausalLM.from_pretrained", too_large)
    with pytest.raises(InputError, match="does not fit in memory"):
        Generator(load(llama), GenerationSettings())([np.array(IDS)] * 64)
    assert len(tries) == 1


def test_weights_in_the_hubs_shared_store_are_not_hashed(llama, tmp_path):
    expected = ModelFiles(llama, None).digest(tmp_path)
    weights = Path(shutil.copytree(llama, "snapshot"), "model.safetensors")
    blob = Path("blobs", hashlib.sha256(weights.read_bytes()).hexdigest())
    blob.parent.mkdir()
    Path("shared").write_text("Hashing this would give another digest.")
    blob.symlink_to("../shared")
    weights.unlink()
    weights.symlink_to(".." / blob)
    assert ModelFiles("snapshot", None).digest(tmp_path) == expected


@pytest.mark.parametrize("kind", ["bert", "t5", "bart", "vit"])
def test_a_model_that_is_not_causal_is_refused(kind):
    transformers.AutoConfig.for_model(kind).save_pretrained("model")
    with pytest.raises(InputError, match="not a causal language model"):
        load("model")


def test_a_folder_without_tokenizer_files_is_refused():
    tiny.model("gpt2").save_pretrained("model")
    with pytest.raises(InputError, match="tokenizer"):
        load("model")


@pytest.mark.parametrize("kind", ["llama", "llama4_text"])
@pytest.mark.parametrize(
    ("weight", "said"),
    [("model.layers.1.self_attn.q_proj", "lacks the weight"), ("lm_head", "no output head")],
)
def test_a_missing_weight_is_not_replaced_by_noise(kind, weight, said):
    file = Path(tiny.save("model", tiny.model(kind))) / "model.safetensors"
    weights = {name: value.clone() for name, value in load_file(file).items()}
    del weights[f"{weight}.weight"]
    save_file(weights, file)
    with pytest.raises(InputError, match=said):
        Generator(load("model"), GenerationSettings(1))([np.array(IDS)])


def test_sharded_weights_give_the_same_states(llama):
    tiny.model().save_pretrained("model", max_shard_size="40KB")
    tiny.tokenizer().save_pretrained("model")
    assert Path("model/model.safetensors.index.json").exists()
    assert torch.equal(states(load("model")), states(load(llama)))


def test_chat_needs_a_template_and_is_the_default_with_one(llama):
    with pytest.raises(InputError, match="no chat template"):
        load(llama, format="chat")
    assert load(llama).origin.format == "plain"
    assert load(tiny.save("chat", chat_template=tiny.CHAT)).origin.format == "chat"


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
    edit_config(folder, model_type="own", auto_map=classes)
    with pytest.raises(InputError, match=r"--llm\.trust_remote_code"):
        load(folder)
    assert not Path("ran").exists()
    assert states(load(folder, trust_remote_code=True)).isfinite().all()
    assert Path("ran").exists()


@pytest.mark.parametrize(("flag", "dtype"), [("avx2", "float32"), ("avx512_bf16", "bfloat16")])
def test_the_default_dtype_is_one_that_the_cpu_has(flag, dtype, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {flag: True})
    assert fastest_dtype(torch.device("cpu")) == dtype

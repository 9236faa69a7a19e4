"""Tiny random models, planted data, and the plain computations that tests compare with."""

import copy
import csv
import functools
import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from layermix.llm.model import LanguageModel
from layermix.llm.settings import LLMSettings
from layermix.sources.named import bundled_facts

ROOT = Path(__file__).resolve().parents[1]
LAYERS, WIDTH, VOCABULARY = 3, 32, 600
CHAT = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}] {{ m.content }}{{ eos_token }}"
    "{% endfor %}{% if add_generation_prompt %}[assistant]\n{% endif %}"
)


def language_model(folder, **settings):
    settings = LLMSettings(str(folder), **{"dtype": "float32"} | settings)
    return LanguageModel(settings, torch.device("cpu"))


def tokenizer(wrap="<s> $A", chat_template=None, size=VOCABULARY, **options):
    """A byte-level BPE with no pad token."""
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=size,
        special_tokens=["<s>", "</s>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    facts = bundled_facts().columns
    core.train_from_iterator(facts["prompt"] + facts["response"], trainer)
    core.post_processor = processors.TemplateProcessing(
        wrap, special_tokens=[("<s>", 0), ("</s>", 1)]
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core,
        bos_token="<s>",
        eos_token="</s>",
        chat_template=chat_template,
        **options,
    )


SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": WIDTH,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "intermediate_size": 48,
    "intermediate_size_mlp": 48,
    "ffn_dim": 48,
    "word_embed_proj_dim": WIDTH,
    "moe_intermediate_size": 16,
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "max_position_embeddings": 256,
    # Large weights, so that a wrong mask or position is far outside any tolerance.
    "initializer_range": 0.3,
    "init_std": 0.3,
    "pad_token_id": None,
    "bos_token_id": 0,
    "eos_token_id": 1,
}
VISION = {
    **dict.fromkeys(["depth", "num_hidden_layers", "num_global_layers"], LAYERS),
    **dict.fromkeys(["num_heads", "num_attention_heads", "attention_heads"], 2),
    **dict.fromkeys(["hidden_size", "embed_dim", "intermediate_size", "image_size"], 16),
    **dict.fromkeys(["out_hidden_size", "vision_output_dim"], WIDTH),
    **dict.fromkeys(["projector_input_dim", "projector_output_dim"], WIDTH),
    **dict.fromkeys(["head_dim", "patch_size"], 8),
}
MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}}
# What a family needs, besides the sizes above, to be small and to use each kind of its layers.
PARTICULAR = {
    "glm4_moe": {"n_routed_experts": 4},
    "gpt_oss": {"num_local_experts": 4, "sliding_window": 8},
    "llama4": {"num_local_experts": 4, "attention_chunk_size": 8, "no_rope_layer_interval": 2},
    "mllama": {"cross_attention_layers": [1]},
    "qwen2_vl": MROPE,
    "qwen2_5_vl": MROPE,
    "qwen3_vl": MROPE,
    "qwen3_5": {
        "layer_types": ["linear_attention", "full_attention", "linear_attention"],
        **dict.fromkeys(["linear_key_head_dim", "linear_value_head_dim"], 8),
        **dict.fromkeys(["linear_num_key_heads", "linear_num_value_heads"], 2),
    },
}


def model(kind="llama", seed=0, attention=None, **changes):
    """A multimodal `kind` comes whole, and `changes` go to its text model."""
    default = transformers.AutoConfig.for_model(kind)
    text = _known(default.get_text_config(), SIZES) | PARTICULAR.get(kind, {}) | changes
    if kind == "falcon":
        del text["head_dim"]
    options, auto = text, transformers.AutoModelForCausalLM
    if hasattr(default, "vision_config"):
        options = {"text_config": text, "vision_config": _known(default.vision_config, VISION)}
        options |= {key: value for key, value in changes.items() if key == "tie_word_embeddings"}
        auto = transformers.AutoModelForImageTextToText
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(kind, **copy.deepcopy(options))
    return auto.from_config(config, attn_implementation=attention).eval()


def _known(config, sizes):
    return {key: value for key, value in sizes.items() if hasattr(config, key)}


def save(folder, network=None, **tokenizer_options):
    (network or model()).save_pretrained(folder)
    tokenizer(**tokenizer_options).save_pretrained(folder)
    return str(folder)


@torch.no_grad()
def plain_states(network, ids):
    """(layer, token, width) raw block outputs of one row, alone, through the whole model."""
    decoder = network.get_decoder()
    decoder = getattr(decoder, "model", decoder)
    last = next(getattr(decoder, n) for n in ("layers", "h", "blocks") if hasattr(decoder, n))[-1]
    raw = []
    with last.register_forward_hook(lambda _, __, out: raw.append(out)):
        states = network(torch.tensor([list(ids)]).long(), output_hidden_states=True).hidden_states
    final = raw[0][0] if isinstance(raw[0], tuple) else raw[0]
    return torch.cat([*states[1:-1], final])


@torch.no_grad()
def greedy(network, prompt, count, ends=(1,)):
    """The likeliest continuation of one row, read whole for each token."""
    ids = list(map(int, prompt))
    for _ in range(count):
        token = int(network(torch.tensor([ids]), use_cache=False).logits[0, -1].argmax())
        if token in ends:
            break
        ids.append(token)
    return ids[len(prompt) :]


_usual_tokenizer = functools.cache(tokenizer)


def decode(ids):
    return _usual_tokenizer().decode(ids, skip_special_tokens=True).strip()


def relative_error(found, expected):
    return float(((found - expected).norm(dim=-1) / expected.norm(dim=-1)).max())


def planted(rows=400, layers=6, width=12, signal=(3,), shift=3.0, seed=0):
    """Noise, with a mean shift of length `shift` at the `signal` layers."""
    random = np.random.default_rng(seed)
    labels = random.permutation(np.arange(rows) % 2)
    hidden = random.normal(size=(rows, layers, width))
    hidden[:, list(signal)] += labels[:, None, None] * shift / width**0.5
    return hidden.astype(np.float32), labels


def save_planted(path="planted.npz", **options):
    hidden, labels = planted(**options)
    np.savez(path, hidden=hidden, labels=labels)
    return path


def save_grounded(path="grounded.jsonl"):
    """Pairs of two-sentence answers to a context. In the wrong one, the last word is not in it."""
    rows, cities = [], ["Rome", "Paris", "Lima", "Oslo"]
    for number in range(48):
        pair, is_wrong = divmod(number, 2)
        said, true = cities[(pair + is_wrong) % 4], cities[pair % 4]
        response = f"Box {pair} is red. It is in {said}."
        start = response.index(said)
        rows.append(
            {
                "prompt": f"Where is box {pair}?",
                "context": f"Box {pair} is red. It is in {true}.",
                "response": response,
                "spans": [[start, start + len(said)]] * is_wrong,
                "task": "ab"[pair % 2],
            }
        )
    Path(path).write_text("\n".join(map(json.dumps, rows)))
    return path


def read_csv(path):
    with Path(path).open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def scores(run):
    return np.array([float(row["score"]) for row in read_csv(Path(run) / "predictions.csv")])


def results(run):
    return json.loads((Path(run) / "results.json").read_text())


def python(*args, **options):
    """Run a new interpreter, which must succeed."""
    done = subprocess.run(
        [sys.executable, *map(str, args)], capture_output=True, text=True, timeout=300, **options
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def train_py(*args, **options):
    """The main job as a user launches it."""
    return python(ROOT / "train.py", *args, **options)


def documented(page, containing):
    """The one Python example of a docs page that contains this text."""
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), flags=re.DOTALL)
    (block,) = (block for block in blocks if containing in block)
    return block


def stand_in(folder, name=LLMSettings.name):
    """Put a model into the current folder under a hub id, for commands that are run as written."""
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).symlink_to(folder)

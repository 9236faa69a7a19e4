import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

from layermix import DataSettings, InputError, LLMSettings, load_data
from layermix.core.sites import Site
from layermix.datamodules.activations import Activations, Block
from layermix.llm import caching
from layermix.llm.extractor import Extractor
from layermix.llm.packing import rows_of
from layermix.numerics.kernels import allocate
from tests import tiny


def rows(count=8):
    return [
        {"prompt": f"Question {i // 2}?", "response": f"Answer {i}", "hallucinated": i % 2}
        for i in range(count)
    ]


def load(model, records=None, **llm):
    Path("rows.json").write_text(json.dumps(records or rows()))
    settings = LLMSettings(**{"name": str(model), "dtype": "float32"} | llm)
    return load_data(DataSettings(source="rows.json"), settings, device="cpu")


def states(data):
    return data.activations.read(data.activations.sites)


@pytest.fixture
def computed(monkeypatch):
    """The rows that go through the model."""
    seen, run = [], Extractor.run

    def spy(self, tokens, batch, sites):
        seen.extend(rows_of(batch))
        return run(self, tokens, batch, sites)

    monkeypatch.setattr(Extractor, "run", spy)
    return seen


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_cached_states_equal_a_plain_pass_despite_left_padding_and_inner_eos(kind, tmp_path):
    network = tiny.model(kind)
    folder = tiny.save(tmp_path / "model", network, padding_side="left", wrap="$A")
    texts = ["a</s>b</s>", "The capital of France is Paris and not Rome", "Hi"]
    data = load(folder, [{"text": t, "hallucinated": i % 2} for i, t in enumerate(texts)])
    encoded = transformers.AutoTokenizer.from_pretrained(folder)(texts)["input_ids"]
    assert len(encoded[0]) == 4
    plain = [tiny.plain_states(network, ids) for ids in encoded]
    expected = torch.stack([torch.cat([s[:, -1], s.mean(dim=1)]) for s in plain])
    assert tiny.relative_error(states(data), expected) < 1e-5


@pytest.mark.parametrize(
    "change", ["template", "max_length", "dtype", "tokenizer", "weights", "config", "version"]
)
def test_whatever_changes_a_vector_is_a_miss(change, tmp_path, computed, monkeypatch):
    folder, options = Path(tiny.save(tmp_path / "model")), {}
    load(folder)
    if change == "tokenizer":
        tiny.tokenizer(size=260).save_pretrained(folder)
    elif change == "weights":  # in place, with the same size and modification time
        file = folder / "model.safetensors"
        stat = file.stat()
        with file.open("r+b") as weights:
            weights.seek(-4, os.SEEK_END)
            weights.write(bytes(4))
        os.utime(file, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    elif change == "config":
        tiny.model(rms_norm_eps=0.1).config.save_pretrained(folder)
    elif change == "version":
        monkeypatch.setattr("layermix.datamodules.cache.FORMAT_VERSION", 2)
    else:
        options = {
            change: {"template": "Q: {prompt}", "max_length": 8, "dtype": "bfloat16"}[change]
        }
    computed.clear()
    load(folder, **options)
    assert sorted(computed) == list(range(8))


def test_a_large_file_edited_in_place_is_hashed_again(tmp_path):
    from layermix.llm.weights import ModelFiles

    folder = Path(tiny.save(tmp_path / "model", tiny.model(vocab_size=70_000)))
    first = ModelFiles(str(folder), None).digest(tmp_path / "memo")
    assert len(list((tmp_path / "memo").iterdir())) == 1
    assert ModelFiles(str(folder), None).digest(tmp_path / "memo") == first
    stat = (folder / "model.safetensors").stat()
    tiny.model(vocab_size=70_000, seed=1).save_pretrained(folder)
    os.utime(folder / "model.safetensors", ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert ModelFiles(str(folder), None).digest(tmp_path / "memo") != first


def test_changed_added_and_repeated_rows_cost_only_themselves(llama, computed):
    load(llama)
    records = [*rows(10), rows(10)[9]]
    records[2]["response"] = "Another"
    records[4] |= {"prompt": "Question", "response": "2? Answer 4"}  # only the boundary moves
    computed.clear()
    load(llama, records)
    assert sorted(computed) == [2, 4, 8, 9]


def test_labels_order_batch_size_and_location_are_not_in_the_key(llama, tmp_path, no_weights):
    before = states(load(llama))
    no_weights()
    records = [row | {"hallucinated": 1 - row["hallucinated"]} for row in rows()][::-1]
    records[0]["prompt"] += " "
    copy = shutil.copytree(llama, tmp_path / "copy")
    after = load(copy, records, batch_tokens=7, packing=False)
    assert torch.equal(states(after), before.flip(0))
    assert after.labels.tolist() == [0, 1] * 4
    assert after.groups.tolist() == [0, 0, 1, 1, 2, 2, 3, 3]


def test_a_partial_extraction_is_not_a_full_hit(llama, computed):
    assert len(load(llama, poolings=("last",)).activations.sites) == tiny.LAYERS
    assert len(load(llama).activations.sites) == 2 * tiny.LAYERS
    load(llama, poolings=("mean",))
    assert len(computed) == 16


def test_an_interrupted_extraction_resumes_to_identical_half_precision_states(
    llama, computed, monkeypatch
):
    options = {"dtype": "bfloat16", "batch_tokens": 60}
    whole = states(load(llama, rows(40), **options))
    shutil.rmtree("cache")
    monkeypatch.setattr(caching, "SHARD_BYTES", 1)
    load(llama, rows(40), **options)
    shards = sorted(Path("cache").glob("*/*.safetensors"))
    assert len(shards) > 4
    for shard in shards[::2]:
        shard.unlink()
    computed.clear()
    assert torch.equal(states(load(llama, rows(40), **options)), whole)
    assert 0 < len(computed) < 40


@pytest.mark.parametrize("damage", ["truncated", "altered"])
def test_a_damaged_shard_is_rebuilt(llama, damage, caplog):
    before = states(load(llama))
    (shard,) = Path("cache").glob("*/*.safetensors")
    content = shard.read_bytes()
    shard.unlink()
    shard.write_bytes(content[:3000] + (b"" if damage == "truncated" else b"!!" + content[3002:]))
    assert torch.equal(states(load(llama)), before)
    assert "damaged" in caplog.text


def test_huge_channels_survive_bfloat16_and_are_refused_in_float16(tmp_path):
    network = tiny.model(mlp_bias=True)
    with torch.no_grad():
        for layer in (0, 1):
            network.model.layers[layer].mlp.down_proj.bias[0] = 5e4
    folder = tiny.save(tmp_path / "model", network)
    with pytest.raises(InputError, match=r"Row 0 .* layer 1\. float16 overflows"):
        load(folder, dtype="float16")
    assert not list(Path("cache").glob("*/*.safetensors"))
    hidden = states(load(folder, dtype="bfloat16"))
    assert hidden.dtype == torch.bfloat16 and hidden.isfinite().all() and hidden.max() > 9e4


def test_too_little_disk_is_refused_before_the_weights_load(llama, no_weights, monkeypatch):
    no_weights()
    usage = shutil.disk_usage(".")._replace(free=100)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(InputError, match="--cache_dir"):
        load(llama)


def test_device_map_gives_the_same_states(llama):
    expected = states(load(llama))
    shutil.rmtree("cache")
    assert tiny.relative_error(states(load(llama, device_map="auto")), expected) < 1e-4


@pytest.mark.parametrize("seed", range(10))
def test_any_rows_and_sites_are_read_from_any_blocks(seed):
    random, sites = np.random.default_rng(seed), [Site(layer) for layer in range(4)]
    hidden = torch.from_numpy(random.normal(size=(30, 4, 5)))
    blocks, places = [], np.empty((30, 2), int)
    for index, members in enumerate(np.array_split(random.permutation(30), 1 + 3 * seed)):
        order = random.permutation(4)
        stored = hidden[members][:, order].transpose(0, 1).contiguous()
        blocks.append(Block([sites[i] for i in order], stored))
        places[members] = [(index, position) for position in range(len(members))]
    wanted, layers = random.integers(30, size=17), random.permutation(4)[:3]
    found = Activations(blocks, places, sites).read([sites[i] for i in layers], wanted)
    assert torch.equal(found, hidden[wanted][:, layers])


def test_memory_is_lent_again_only_when_no_view_of_it_is_left():
    kept = allocate((2**21,), torch.float32).fill_(1)[5:].numpy()
    allocate((2**21,), torch.float32).fill_(2)
    assert kept.max() == 1
    address = allocate((2**21,), torch.float32).data_ptr()
    assert allocate((2**21,), torch.float32).data_ptr() == address


def test_wide_rows_are_read_from_any_blocks():
    hidden, sites = torch.randn(3, 2, 9, 20_000), [Site(0), Site(1)]
    places = np.random.default_rng(0).integers((3, 9), size=(30, 2))
    found = Activations([Block(sites, block) for block in hidden], places, sites).read(sites[::-1])
    assert torch.equal(found, hidden[places[:, 0], :, places[:, 1]].flip(1))

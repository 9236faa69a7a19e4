import json
import os
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from layermix import DataSettings, InputError, LLMSettings, load_data
from layermix.commands.extract import extract
from layermix.core.processes import Processes
from layermix.core.rows import Row
from layermix.core.sites import Site
from layermix.datamodules import cache
from layermix.datamodules.activations import Activations, Block
from layermix.fitting import preparation
from layermix.llm import caching
from layermix.llm.extractor import Extractor
from layermix.llm.loading import Loader
from layermix.llm.packing import rows_of
from layermix.llm.weights import ModelFiles
from layermix.numerics.kernels import allocate
from layermix.probes import LayerMixSpans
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

    def spy(self, tokens, batch, **options):
        seen.extend(rows_of(batch))
        return run(self, tokens, batch, **options)

    monkeypatch.setattr(Extractor, "run", spy)
    return seen


def test_load_data_extracts_a_probes_own_sites_in_the_same_pass(llama, computed):
    Path("rows.json").write_text(json.dumps(rows()))
    data = load_data("rows.json", {"name": str(llama)}, probe="layermix_spans")
    assert len(data.holding(LayerMixSpans().extra_sites(data.supply))) == 8
    assert sorted(computed) == list(range(8))


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_cached_states_equal_a_plain_pass_despite_left_padding_and_a_typed_eos(kind, tmp_path):
    network = tiny.model(kind)
    folder = tiny.save(tmp_path / "model", network, padding_side="left", wrap="$A")
    texts = ["a</s>b</s>", "The capital of France is Paris and not Rome", "Hi"]
    data = load(folder, [{"text": t, "hallucinated": i % 2} for i, t in enumerate(texts)])
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    encoded = tokenizer(texts, split_special_tokens=True)["input_ids"]
    assert 1 not in encoded[0]  # typed, an end token is text
    plain = [tiny.plain_states(network, ids) for ids in encoded]
    expected = torch.stack([torch.cat([s[:, -1], s[:, 1:].mean(dim=1)]) for s in plain])
    assert tiny.relative_error(states(data), expected) < 1e-5


@pytest.mark.parametrize(
    "change", ["template", "max_length", "dtype", "tokenizer", "weights", "config"]
)
def test_whatever_changes_a_vector_is_a_miss(change, tmp_path, computed):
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
    else:
        options = {
            change: {"template": "Q: {prompt}", "max_length": 14, "dtype": "bfloat16"}[change]
        }
    computed.clear()
    load(folder, **options)
    assert sorted(computed) == list(range(8))


def test_a_large_file_edited_in_place_is_hashed_again(tmp_path):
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


def damage_last_site():
    """Of the only shard. Returns its path."""
    (shard,) = Path("cache").glob("*/*.safetensors")
    with safe_open(shard, "pt") as file:
        tensors, metadata = load_file(shard), file.metadata()
    tensors["hidden"] = tensors["hidden"].clone()
    tensors["hidden"][-1, 3, 5] += 1
    save_file(tensors, "damaged", metadata)
    return Path("damaged").replace(shard)


def test_only_what_is_read_is_checksummed_and_only_once(llama, monkeypatch):
    load(llama)
    checked, checksum = [], cache._checksum
    monkeypatch.setattr(
        cache, "_checksum", lambda *args: checked.append(args[1]) or checksum(*args)
    )
    activations = load(llama).activations
    assert not checked
    for rows in (np.arange(3), None):
        activations.read([Site(1)], rows)
        activations.take(np.arange(2)).read([Site(1)])
    assert checked == [Site(1)]


@pytest.mark.parametrize("view", ["whole", "taken", "joined", "pickled"])
def test_damage_is_repaired_when_it_is_first_read(view, llama, computed):
    before = states(load(llama))
    damage_last_site()
    computed.clear()
    activations = load(llama).activations
    assert torch.equal(activations.read([Site(0)]), before[:, :1]) and not computed
    seen = {
        "whole": lambda: activations,
        "taken": lambda: activations.take(np.arange(8)),
        "joined": lambda: activations.followed_by(activations),
        "pickled": lambda: pickle.loads(pickle.dumps(activations)),
    }[view]()
    assert torch.equal(seen.read(seen.sites, np.arange(8)), before)
    assert torch.equal(states(load(llama)), before)
    assert len(computed) == 8


def test_an_error_that_is_not_the_files_fault_deletes_no_shard(llama, monkeypatch):
    def broken(*args, **kwargs):
        raise TypeError("a bug")

    load(llama)
    for name in ("safe_open", "_checksum"):
        with monkeypatch.context() as patch, pytest.raises(TypeError, match="a bug"):
            patch.setattr(cache, name, broken)
            states(load(llama))
        assert len(list(Path("cache").glob("*/*.safetensors"))) == 1


@pytest.mark.parametrize(("umask", "mode"), [(0o002, 0o664), (0o027, 0o640)])
def test_every_file_of_the_cache_has_the_mode_that_the_umask_gives(umask, mode, llama):
    usual = os.umask(umask)
    try:
        load(llama)
    finally:
        os.umask(usual)
    files = [path for path in Path("cache").rglob("*") if path.is_file()]
    assert any(file.suffix == ".safetensors" for file in files)
    assert {file.stat().st_mode & 0o777 for file in files} == {mode}


def test_what_a_killed_run_left_is_removed_once_no_live_run_can_own_it(llama, monkeypatch):
    def killed(tensors, path, metadata):
        path.with_name(".tmp1234").write_text("half a shard")
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(cache, "save_file", killed)
        patch.setattr("layermix.core.files._remove", lambda path: None)  # a kill runs no cleanup
        load(llama)
    load(llama)
    (left,) = Path("cache").rglob(".tmp*")
    os.utime(left.parent, (0, 0))
    load(llama)  # a full hit
    assert not list(Path("cache").rglob(".*"))


def test_an_earlier_format_is_read_and_added_to_and_a_later_one_is_refused(llama, computed):
    load(llama)
    (manifest,) = Path("cache").glob(f"*/{cache.MANIFEST}")
    about = json.loads(manifest.read_text())
    manifest.write_text(json.dumps(about | {"format_version": 1}))
    computed.clear()
    load(llama, rows(10))
    assert sorted(computed) == [8, 9] and json.loads(manifest.read_text()) == about
    manifest.write_text(json.dumps(about | {"format_version": cache.FORMAT_VERSION + 1}))
    with pytest.raises(InputError, match="Upgrade layermix"):
        load(llama)


def test_chosen_layers_are_all_that_is_stored_and_a_full_cache_serves_them(llama, computed):
    some = states(load(llama, layers=(0, -1), poolings=("last",)))
    (shard,) = Path("cache").glob("*/*.safetensors")
    assert load_file(shard)["hidden"].shape == (2, 8, tiny.WIDTH)
    assert torch.equal(states(load(llama))[:, [0, 2]], some)
    load(llama, layers=(1,))
    assert len(computed) == 16


@pytest.mark.parametrize("unit", ["response", "sentence"])
@pytest.mark.parametrize("named", [False, True])
def test_a_long_file_is_extracted_in_pieces_to_the_rows_that_training_reads(
    unit, named, llama, monkeypatch, no_weights
):
    records = [row | {"response": f"No. {row['response']} is. So"} for row in rows(40)]
    records[7]["response"] = ""
    if named:  # a copy of HaluEval, which has a template of its own
        records = [
            {
                "knowledge": f"Fact {n}",
                "question": "Why?",
                "right_answer": f"It is {n}. Yes",
                "hallucinated_answer": "No",
            }
            for n in range(20)
        ]
    Path("rows.json").write_text(json.dumps(records))
    monkeypatch.setattr("layermix.sources.unlabelled.PIECE_CHARACTERS", 300)
    held, loads, tokenise, network = [], [], preparation.tokenise, Loader.network
    monkeypatch.setattr(
        preparation, "tokenise", lambda *args: held.append(len(args[1])) or tokenise(*args)
    )
    monkeypatch.setattr(Loader, "network", lambda *args: loads.append(1) or network(*args))
    data, llm = {"source": "rows.json", "unit": unit}, {"name": llama, "dtype": "float32"}
    extract(data, llm=llm)
    assert max(held) < sum(held) / 4 and len(loads) == 1
    extracted = sum(held)
    no_weights()
    assert len(states(load_data(data, llm, device="cpu"))) == extracted


def test_the_list_counts_a_row_once_whatever_was_read_of_it(llama):
    for options in ({"signal": "heads"}, {"layers": (0,)}, {"layers": (1,)}):
        load(llama, **options)
        assert [entry.rows for entry in cache.list_entries(Path("cache"))] == [8]


def test_a_process_that_fails_to_extract_tells_the_others(llama, monkeypatch):
    told, model = [], tiny.language_model(llama)
    monkeypatch.setattr(Processes, "gather", lambda _, value: told.append(value) or [value] * 2)
    monkeypatch.setattr(Extractor, "run", lambda *args, **kwargs: 1 / 0)
    extraction = caching.Extraction(
        model, model.encoder.encode([Row("Who?", "Ann")]), Path("cache")
    )
    with pytest.raises(ZeroDivisionError):
        extraction.fill(model.sites, Processes(count=2))
    assert "ZeroDivisionError" in str(told[-1])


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
    blocks, places = [], np.empty((30, 3), int)
    for index, members in enumerate(np.array_split(random.permutation(30), 1 + 3 * seed)):
        order = random.permutation(4)
        stored = hidden[members][:, order].transpose(0, 1).contiguous()
        blocks.append(Block([sites[i] for i in order], stored))
        places[members] = [(index, position, 1) for position in range(len(members))]
    wanted, layers = random.integers(30, size=17), random.permutation(4)[:3]
    found = Activations(blocks, places, sites).read([sites[i] for i in layers], wanted)
    assert torch.equal(found, hidden[wanted][:, layers])


def test_memory_is_not_lent_again_while_a_view_of_it_is_left():
    kept = allocate((2**21,), torch.float32).fill_(1)[5:].numpy()
    allocate((2**21,), torch.float32).fill_(2)
    assert kept.max() == 1


def test_wide_rows_are_read_from_any_blocks():
    hidden, sites = torch.randn(3, 2, 9, 20_000), [Site(0), Site(1)]
    places = np.random.default_rng(0).integers((0, 0, 1), (3, 9, 2), size=(30, 3))
    found = Activations([Block(sites, block) for block in hidden], places, sites).read(sites[::-1])
    assert torch.equal(found, hidden[places[:, 0], :, places[:, 1]].flip(1))

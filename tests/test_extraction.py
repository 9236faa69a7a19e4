import numpy as np
import pytest
import torch

from layermix.core.sites import Site
from layermix.llm.extractor import PACKABLE, Extractor
from layermix.llm.packing import lay_out, pack_trees, rows_of
from layermix.llm.passes import routing
from layermix.llm.tokens import Tokens
from tests import tiny

SITES = [Site(layer, pooling) for pooling in ("last", "mean") for layer in range(tiny.LAYERS)]
LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 10000.0,
    "short_factor": [1.0] * 4,
    "long_factor": [4.0] * 4,
    "original_max_position_embeddings": 16,
}
CASES = [(kind, {}) for kind in [*sorted(PACKABLE), "bloom", "mpt", "falcon"]] + [
    ("llama", {"attention": "eager"}),
    ("gpt2", {"attention": "eager", "max_position_embeddings": 32}),
    ("mistral", {"sliding_window": 12}),
    ("phi3", {"sliding_window": 12}),
    ("gemma2", {"sliding_window": 12}),
    ("gemma3_text", {"sliding_window": 12}),
    ("qwen2", {"sliding_window": 12, "use_sliding_window": True, "max_window_layers": 1}),
    ("phi3", {"rope_parameters": LONGROPE, "original_max_position_embeddings": 16}),
    ("mixtral", {"sliding_window": 12}),
    ("qwen3", {"sliding_window": 12, "use_sliding_window": True, "max_window_layers": 1}),
    ("qwen3_moe", {"sliding_window": 12, "use_sliding_window": True}),
    ("smollm3", {"sliding_window": 12, "use_sliding_window": True, "no_rope_layer_interval": 2}),
    ("gemma2", {"attn_logit_softcapping": 0.3, "sliding_window": 12}),
    ("gemma3_text", {"attn_logit_softcapping": 0.3}),
    ("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
    ("gpt2", {"scale_attn_weights": False}),
    ("granite", {"attention_multiplier": 0.1, "residual_multiplier": 0.5}),
    ("opt", {"word_embed_proj_dim": 16, "do_layer_norm_before": False}),
]


def branching_rows(seed, count=24, alphabet=50):
    """Rows of 1 to 30 tokens that share prefixes, repeat, and contain one another."""
    random, rows = np.random.default_rng(seed), []
    while len(rows) < count:
        stem = rows[random.integers(len(rows))].ids if rows and random.random() < 0.8 else []
        stem = stem[: random.integers(len(stem) + 2)]
        ids = np.concatenate([stem, random.integers(alphabet, size=random.integers(14))])[:30]
        if len(ids):
            rows.append(Tokens(ids.astype(np.int32), int(random.integers(len(ids)))))
    return rows


def read(extractor, tokens, sites, by_row=None, prefixes=None):
    """For each row, its (unit, width) at each site."""
    found = {}
    batches = extractor.plan(tokens, range(len(tokens)), by_row=routing(sites, prefixes) or by_row)
    for batch in batches:
        rows = rows_of(batch)
        for site, states in extractor.run(tokens, batch, sites, prefixes).items():
            counts = [len(tokens[row].ids) - tokens[row].start for row in rows]
            parts = states.float().cpu().split(counts if site.pooling == "tokens" else 1)
            for row, part in zip(rows, parts, strict=True):
                found.setdefault(row, {})[site] = part
    return [found[row] for row in range(len(tokens))]


def extract(extractor, tokens, sites=SITES, **options):
    """(row, site, width)"""
    rows = read(extractor, tokens, sites, **options)
    return torch.stack([torch.cat([row[site] for site in sites]) for row in rows])


def one_by_one(network, tokens):
    states = [(tiny.plain_states(network, ids), start) for ids, start, *_ in tokens]
    return torch.stack([torch.cat([s[:, -1], s[:, start:].mean(dim=1)]) for s, start in states])


def each_of(cases):
    names = ["-".join([kind, *changes]) for kind, changes in cases]
    return pytest.mark.parametrize(("kind", "changes"), cases, ids=names)


@each_of(CASES)
def test_extraction_equals_a_plain_pass(kind, changes):
    network, tokens = tiny.model(kind, **changes), branching_rows(0)
    extractor = Extractor(network, batch_tokens=200)
    packs = [pack for batch in extractor.plan(tokens, range(len(tokens))) for pack in batch]
    assert any(len(pack.rows) > 1 for pack in packs) == (kind in PACKABLE)
    assert max(len(row.ids) for row in tokens) > 16
    expected = one_by_one(network, tokens)
    for by_row in (None, False, True):
        assert tiny.relative_error(extract(extractor, tokens, by_row=by_row), expected) < 1e-4


@pytest.mark.parametrize("kind", ["llama", "gpt2", "bloom"])
@pytest.mark.parametrize("batch_tokens", [1, 27])
@pytest.mark.parametrize("order", [(2, 5, 9), (9, 2, 5)])
def test_padding_and_batch_size_change_nothing(kind, batch_tokens, order):
    network = tiny.model(kind)
    tokens = [Tokens(np.arange(length) + 10 * length, 0) for length in order]
    found = extract(Extractor(network, packing=False, batch_tokens=batch_tokens), tokens)
    assert tiny.relative_error(found, one_by_one(network, tokens)) < 1e-5


def test_the_last_layer_has_not_passed_the_final_norm():
    network, row = tiny.model(), Tokens(np.arange(7), 3)
    torch.nn.init.constant_(network.model.norm.weight, 3)
    found = extract(Extractor(network), [row])[0, 2]
    normed = network.model(torch.arange(7)[None]).last_hidden_state[0, -1].detach()
    assert tiny.relative_error(found, normed) > 0.1
    assert tiny.relative_error(network.model.norm(found).detach(), normed) < 1e-5


def test_the_pass_stops_at_the_deepest_layer_read():
    network, tokens = tiny.model(), branching_rows(1)
    expected = one_by_one(network, tokens)[:, [1]]
    network.model.layers[2].register_forward_pre_hook(lambda *_: pytest.fail("ran too deep"))
    assert tiny.relative_error(extract(Extractor(network), tokens, [Site(1)]), expected) < 1e-4


@pytest.mark.parametrize("seed", range(30))
def test_every_row_sees_exactly_its_own_tokens_in_its_pack(seed):
    tokens, limit = branching_rows(seed, 40, alphabet=3), 10 + 3 * seed
    packs = pack_trees(tokens, range(40), limit, attention_cost=0.01)
    assert sorted(rows_of(packs)) == list(range(40))
    assert all(pack.length <= limit or len(pack.rows) == 1 for pack in packs)
    layout = lay_out(tokens, packs)
    for row, response in zip(rows_of(packs), layout.responses, strict=True):
        ids, start, *_ = tokens[row]
        assert len(response) == len(ids) - start
        for depth, slot in enumerate(response, start):
            line, column = divmod(slot, layout.ids.shape[1])
            seen = np.flatnonzero(layout.ends[line, : column + 1] > column)
            assert layout.ids[line, seen].tolist() == ids[: depth + 1].tolist()
            assert layout.depths[line, seen].tolist() == list(range(depth + 1))


def test_with_free_attention_each_prefix_is_computed_once():
    tokens = branching_rows(0, 60)
    prefixes = {tuple(ids[: n + 1]) for ids, *_ in tokens for n in range(len(ids))}
    assert sum(pack.length for pack in pack_trees(tokens, range(60), 10**6, 0)) == len(prefixes)


def test_a_model_wide_enough_for_the_fast_products_equals_a_plain_pass():
    network = tiny.model("qwen2", hidden_size=512, intermediate_size=512, head_dim=128)
    tokens = branching_rows(0)
    for name, bias in network.named_parameters():
        bias.data.normal_(std=0.02 if "norm" not in name else 1)
    found = extract(Extractor(network), tokens)
    assert tiny.relative_error(found, one_by_one(network, tokens)) < 1e-4

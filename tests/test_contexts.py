"""Long contexts are computed once: within a pass, and across passes with `Prefixes`."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from layermix import Detector
from layermix.core.sites import Site
from layermix.llm.attention import Prefixes
from layermix.llm.extractor import Extractor
from layermix.llm.tokens import Tokens
from tests import tiny
from tests.test_extraction import LONGROPE, each_of, extract, one_by_one
from tests.test_signals import check_attention, grounded_rows

CONTEXT, ANSWER = 40, 10
# Keys and values, of 2 heads of width 8, in float32.
ROW_BYTES = (CONTEXT + ANSWER) * tiny.LAYERS * 2 * 2 * 8 * 4


def answer(context, number, length=CONTEXT):
    """Rows with one `context` number share their first `length` tokens, and no others do."""
    lead = np.random.default_rng(context).integers(tiny.VOCABULARY, size=length - 1)
    ids = np.r_[context, lead, number + np.arange(ANSWER)].astype(np.int32)
    return Tokens(ids, length, (1, length), np.zeros((ANSWER, 2)))


def counting(network):
    """A list that gains the number of tokens in each pass."""
    counts = []
    network.get_input_embeddings().register_forward_pre_hook(
        lambda _, inputs: counts.append(inputs[0].numel())
    )
    return counts


def held_bytes(prefixes):
    kept = [keys for _, keys, _ in prefixes._kept.values()]
    return sum(part.untyped_storage().nbytes() for keys in kept for pair in keys for part in pair)


def test_a_shared_context_of_6000_tokens_is_computed_once():
    network = tiny.model(max_position_embeddings=8192)
    tokens = [answer(0, number, 6000) for number in range(6)]
    expected, counts = one_by_one(network, tokens[::5]), counting(network)
    found = extract(Extractor(network), tokens)
    assert sum(counts) == 6000 + 6 * ANSWER
    assert tiny.relative_error(found[::5], expected) < 1e-4


@each_of(
    [
        ("llama", {}),
        ("gpt2", {}),
        ("opt", {}),
        ("gemma2", {"attn_logit_softcapping": 0.3, "sliding_window": 12}),
        ("phi3", {"rope_parameters": LONGROPE, "original_max_position_embeddings": 16}),
    ]
)
def test_kept_keys_give_the_states_and_statistics_of_a_plain_pass(kind, changes):
    network, tokens = tiny.model(kind, attention="eager", **changes), grounded_rows()
    extractor, prefixes = Extractor(network), Prefixes(np.inf)
    for rows in (tokens[::2], tokens[1::2], tokens):
        found = extract(extractor, rows, prefixes=prefixes)
        assert tiny.relative_error(found, one_by_one(network, rows)) < 1e-4
        check_attention(extractor, network, rows, prefixes=prefixes)


def test_the_contexts_used_last_are_kept_within_the_budget():
    network, prefixes = tiny.model(), Prefixes(2.5 * ROW_BYTES)
    extractor, counts = Extractor(network), counting(network)
    for number, context in enumerate([1, 2, 1, 3, 1, 2]):
        extract(extractor, [answer(context, number)], prefixes=prefixes)
        assert prefixes.size == held_bytes(prefixes) <= prefixes.budget
    whole, own = CONTEXT + ANSWER, 1 + ANSWER
    assert counts == [whole, whole, own, whole, own, whole]


def test_a_context_beyond_the_budget_pushes_no_other_out():
    extractor, prefixes = Extractor(tiny.model()), Prefixes(2 * ROW_BYTES)
    for row in (answer(1, 0), answer(2, 0, 200)):
        extract(extractor, [row], prefixes=prefixes)
    assert prefixes.size == held_bytes(prefixes) == ROW_BYTES


def test_the_keys_of_a_shallow_pass_do_not_serve_a_deeper_one():
    network, prefixes, rows = tiny.model(), Prefixes(np.inf), [answer(1, 0)]
    extract(Extractor(network), rows, [Site(0)], prefixes=prefixes)
    found = extract(Extractor(network), rows, prefixes=prefixes)
    assert tiny.relative_error(found, one_by_one(network, rows)) < 1e-4


def test_threads_share_kept_keys():
    network, prefixes = tiny.model(), Prefixes(3.5 * ROW_BYTES)
    tokens = [answer(context, n) for n, context in enumerate([1, 2, 1, 3, 4, 5, 2, 1] * 5)]
    expected, counts = one_by_one(network, tokens), counting(network)
    extractor = Extractor(network)
    with ThreadPoolExecutor(8) as pool:
        found = list(pool.map(lambda row: extract(extractor, [row], prefixes=prefixes), tokens))
    assert tiny.relative_error(torch.cat(found), expected) < 1e-4
    assert prefixes.size == held_bytes(prefixes) <= prefixes.budget
    assert min(counts) == 1 + ANSWER


def test_a_users_model_keeps_its_own_attention_while_ours_runs(trained):
    network, ids, seen = tiny.model(), torch.arange(9)[None], []
    expected = network(ids).logits
    extractor = Detector.load(trained, model=network).model.extractor

    def meanwhile(*_):
        seen.append((extractor.config._attn_implementation, network.config._attn_implementation))
        assert torch.equal(network(ids).logits, expected)

    with extractor.watching([0], meanwhile):
        extract(extractor, [answer(1, 0)], by_row=True)
    assert seen == [("layermix_by_row", "sdpa")]


def test_a_pass_that_fails_leaves_the_attention_and_the_kept_keys_as_they_were():
    extractor, prefixes = Extractor(tiny.model()), Prefixes(np.inf)
    with extractor.watching([1], lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
        extract(extractor, [answer(1, 0)], prefixes=prefixes)
    assert extractor.config._attn_implementation == "sdpa" and prefixes.size == 0

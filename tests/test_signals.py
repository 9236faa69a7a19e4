"""Every signal, pooling and unit against a plain pass of one row."""

import json
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest
import torch

import layermix
from layermix.core.rows import Row
from layermix.core.sentences import sentences
from layermix.core.sites import Site, evidence_layers
from layermix.llm import attention
from layermix.llm.extractor import PACKABLE, Extractor
from layermix.llm.signals import width_of
from layermix.llm.tokens import Tokens
from tests import tiny
from tests.test_extraction import CASES, branching_rows, each_of, read

LAYERS = range(tiny.LAYERS)
POOLINGS = {
    "last": lambda states, start: states[-1:],
    "mean": lambda states, start: states[start:].mean(dim=0, keepdim=True),
    "max": lambda states, start: states[start:].amax(dim=0, keepdim=True),
    "prompt": lambda states, start: states[start - 1 : start],
    "tokens": lambda states, start: states[start:],
}
# Within a block, what takes the heads' outputs and what gives the MLP's, if not as in Llama.
PARTS = {
    "bloom": ("self_attention.dense", "mlp.dense_4h_to_h"),
    "falcon": ("self_attention.dense", "mlp"),
    "gpt2": ("attn.c_proj", "mlp"),
    "gpt_neox": ("attention.dense", "mlp"),
    "mpt": ("attn.out_proj", "ffn.down_proj"),
    "opt": ("self_attn.out_proj", "fc2"),
    "phi": ("self_attn.dense", "mlp"),
}


def grounded_rows(seed=0):
    """Branching rows with a context. Their few distinct tokens recur in it."""
    rows = [row for row in branching_rows(seed, 16, alphabet=6) if row.start > 1]
    return [
        Tokens(ids, start, (1, 1 + start // 2), np.zeros((len(ids) - start, 2)))
        for ids, start, *_ in rows
    ]


@torch.no_grad()
def plain_signals(network, ids):
    """(token, width) by layer and signal."""
    decoder, found = network.get_decoder(), {}
    blocks = next(getattr(decoder, n) for n in ("layers", "h", "blocks") if hasattr(decoder, n))
    heads, mlp = PARTS.get(network.config.model_type, ("self_attn.o_proj", "mlp"))

    def hook(module, layer, signal):
        def keep(_, inputs, output):
            values = inputs[0] if signal == "heads" else output
            found[layer, signal] = values.reshape(len(ids), -1).clone()

        return module.register_forward_hook(keep)

    with ExitStack() as hooks:
        for layer, block in enumerate(blocks):
            hooks.enter_context(hook(block.get_submodule(heads), layer, "heads"))
            hooks.enter_context(hook(block.get_submodule(mlp), layer, "mlp"))
        outputs = tiny.plain_states(network, ids)
    return found | {(layer, "output"): states for layer, states in enumerate(outputs)}


@torch.no_grad()
def plain_attention(network, row):
    """(token, layer, head) lookback ratios and (token, layer, head, 5) statistics."""
    ids, start = torch.from_numpy(row.ids).long(), row.start
    weights = torch.cat(network(ids[None], output_attentions=True).attentions)
    context, ratios, statistics = torch.arange(*row.context), [], []
    for at in range(start, len(ids)):
        looked, own = weights[:, :, at, context], weights[:, :, at, start : at + 1]
        copies = context[ids[context] == ids[at]]
        ratios.append(looked.mean(2) / (looked.mean(2) + own.mean(2)))
        on_copies = [weights[:, :, query, copies].sum(2) for query in (at, at - 1)]
        statistics.append(torch.stack([looked.sum(2), looked.amax(2), own.sum(2), *on_copies], 2))
    return torch.stack(ratios), torch.stack(statistics)


def check_attention(extractor, eager, tokens, **options):
    evidence = Site(tiny.LAYERS - 1, "tokens", "evidence")
    lookback = [Site(layer, "mean", "lookback") for layer in LAYERS]
    found = read(extractor, tokens, [evidence, *lookback], **options)
    for row, own in zip(tokens, found, strict=True):
        ratios, statistics = plain_attention(eager, row)
        states = tiny.plain_states(eager, row.ids)[evidence_layers(evidence.layer), row.start :]
        states = states.transpose(0, 1).flatten(1)
        assert all(own[site].shape[1] == width_of(site, eager.config) for site in own)
        assert tiny.relative_error(own[evidence][:, : states.shape[1]], states) < 1e-4
        # The signal holds their square roots.
        squares = own[evidence][:, states.shape[1] :].square()
        assert (squares - statistics.flatten(1)).abs().max() < 1e-4
        assert (torch.cat([own[site] for site in lookback]) - ratios.mean(0)).abs().max() < 1e-4


@each_of([case for case in CASES if case[0] in PACKABLE])
def test_attention_statistics_equal_those_of_a_plain_eager_pass(kind, changes):
    network, tokens = tiny.model(kind, **changes), grounded_rows()
    eager = tiny.model(kind, **changes | {"attention": "eager"})
    assert max(len(row.ids) for row in tokens) > 16
    for packing in (True, False):
        extractor = Extractor(network, packing=packing)
        packs = [p for b in extractor.plan(tokens, range(len(tokens)), by_row=True) for p in b]
        assert any(any(pack.shared) for pack in packs) == packing
        check_attention(extractor, eager, tokens)


@pytest.mark.parametrize("kind", ["mistral", "gemma2"])
def test_weights_that_come_in_chunks_give_the_same_statistics(kind, monkeypatch):
    monkeypatch.setattr(attention, "CHUNK_WEIGHTS", 200)
    network = tiny.model(kind, attention="eager", sliding_window=12)
    check_attention(Extractor(network), network, grounded_rows(1))


@pytest.mark.parametrize("kind", [*sorted(PACKABLE), "bloom", "falcon", "mpt"])
def test_every_signal_under_every_pooling_equals_a_plain_hooked_pass(kind):
    network, tokens = tiny.model(kind), grounded_rows()
    expected = [plain_signals(network, row.ids) for row in tokens]
    sites = [Site(k, pooling, signal) for k, signal in expected[0] for pooling in POOLINGS]
    for packing, by_row in [(True, False), (True, True), (False, None)]:
        found = read(Extractor(network, packing=packing), tokens, sites, by_row)
        for site in sites:
            wanted = [
                POOLINGS[site.pooling](own[site.layer, site.signal], row.start)
                for own, row in zip(expected, tokens, strict=True)
            ]
            states = torch.cat([own[site] for own in found])
            assert states.shape[1] == width_of(site, network.config)
            assert tiny.relative_error(states, torch.cat(wanted)) < 1e-4, site


@pytest.mark.parametrize(
    ("signal", "pooling"), [("heads", "max"), ("mlp", "prompt"), ("heads", "last")]
)
def test_a_saved_detector_reads_the_signal_and_pooling_that_it_was_trained_on(signal, pooling, cli):
    network = tiny.model(head_dim=16)  # its heads together are wider than a layer
    folder = tiny.save("model", network)
    records = [
        {"prompt": f"Who is {n}?", "response": "Ann", "hallucinated": n % 2} for n in range(40)
    ]
    Path("a.json").write_text(json.dumps(records))
    options = f"--llm.signal {signal} --probe l2lr --probe.pooling {pooling} --data.source a.json"
    cli(*options.split(), "--llm.name", folder, "--llm.dtype", "float32", "--output", "run")
    detector = layermix.Detector.load("run")
    (site,) = detector.sites
    assert site[1:] == (pooling, signal)
    (answer,) = detector.generate("Who wrote Emma?", max_new_tokens=4)
    assert answer.score == pytest.approx(detector.score("Who wrote Emma?", answer.text)[0])

    detector.calibration = None  # which is flat where a model knows nothing
    rows = [Row("Who wrote Emma?", "Jane Austen did"), Row("Name a city", "Rome")]
    pooled = [
        POOLINGS[pooling](plain_signals(network, row.ids)[site.layer, signal], row.start)
        for row in detector.model.encoder.encode(rows)
    ]
    expected = detector.score_hidden({pooling: torch.stack(pooled)})
    found = detector.score([row.prompt for row in rows], [row.response for row in rows])
    assert found == pytest.approx(expected, abs=1e-5) and abs(found[0] - found[1]) > 1e-4


def test_a_sentence_has_the_states_of_its_tokens_in_a_plain_pass_of_the_whole_row(llama):
    responses = ["Paris is big. It lies in France!\nRome is old.", "No. One more, Zoë?", "Yes"]
    records = [
        {"prompt": f"Say {n}", "response": response, "hallucinated": n % 2}
        for n, response in enumerate(responses)
    ]
    Path("rows.json").write_text(json.dumps(records))
    llm = {"name": llama, "dtype": "float32", "poolings": ("last", "max", "mean", "prompt")}
    data = layermix.load_data({"source": "rows.json", "unit": "sentence"}, llm, device="cpu")

    network, tokenizer, expected = tiny.model(), tiny.tokenizer(), []
    for record in records:
        lead, response = f"{record['prompt']} ", record["response"]
        encoded = tokenizer(lead + response)
        states = tiny.plain_states(network, encoded["input_ids"])
        for start, end in sentences(response):
            first, last = (encoded.char_to_token(len(lead) + at) for at in (start, end - 1))
            own = states[:, : last + 1]
            pooled = [POOLINGS[name](own[k], first) for name in llm["poolings"] for k in LAYERS]
            expected.append(torch.cat(pooled))
    assert len(expected) > len(records)
    found = data.activations.read(data.activations.sites)
    assert tiny.relative_error(found, torch.stack(expected)) < 1e-4

"""Scores from the language model alone, against plain one-row computations."""

import math
from pathlib import Path

import numpy as np
import pytest
import torch

from layermix.core.processes import Processes
from layermix.core.rows import Row
from layermix.llm.extractor import Extractor
from layermix.llm.head import unembedding
from layermix.llm.packing import rows_of
from layermix.llm.token_scores import (
    HiddenScore,
    OfPass,
    attention_score,
    eigenscore,
    hidden_score,
    token_scores,
)
from layermix.llm.training_free import TRAINING_FREE, Desk, PTrue, Verbalized, stated_doubt
from tests import tiny
from tests.test_extraction import branching_rows

PROMPTS = ["Who wrote Emma?", "Who wrote Emma?", "Where is Rome, the city?"]
RESPONSES = ["Jane Austen", "Jane Eyre did", "Italy"]
SHARED_PASS = [method for method in TRAINING_FREE.values() if isinstance(method, OfPass)]


def packed(network, tokens):
    extractor = Extractor(network)
    found = {method.name: np.empty(len(tokens)) for method in SHARED_PASS}
    for batch in extractor.plan(tokens, range(len(tokens)), by_row=False):
        for method, scores in token_scores(extractor, tokens, batch, SHARED_PASS).items():
            found[method.name][rows_of(batch)] = scores.cpu().numpy()
    return found


@torch.no_grad()
def plain(network, ids, start):
    """For a model of 8 layers."""
    targets = torch.tensor(ids[start:]).long()[:, None]
    output = network(torch.tensor(ids[None]).long(), output_attentions=True)
    states = tiny.plain_states(network, ids)
    late = output.logits[0, start - 1 : -1].double().log_softmax(-1)
    head = network.get_output_embeddings()
    early = torch.stack(
        [head(states[j - 1, start - 1 : -1]).double().log_softmax(-1) for j in (4, 6)]
    )
    mixture = (late.exp() + early.exp()) / 2
    divergence = sum((mixture * (mixture.log() - q)).sum(-1) for q in (late, early))
    chosen = early[divergence.argmax(0), torch.arange(len(targets))]
    z = states[4, start:].double().numpy()
    z, ridge = z - z.mean(axis=1, keepdims=True), 1e-3 * np.eye(len(targets))
    own = output.attentions[4][0].diagonal(dim1=1, dim2=2)[:, start:]
    return {
        "perplexity": (-late.gather(1, targets).mean()).exp(),
        "entropy": -(late.exp() * late).sum(-1).mean(),
        "dola": -(late - chosen).gather(1, targets).mean(),
        "llm_check_hidden": np.linalg.slogdet(z @ z.T + ridge)[1] / len(z),
        "llm_check_attention": -own.clamp_min(1e-12).log().mean(1).sum(),
        "inside": np.log10(np.linalg.eigvalsh(np.cov(states[3, start:].double()) + ridge)).mean(),
    }


@pytest.mark.parametrize("kind", ["llama", "gpt2", "gemma2", "granite", "bloom"])
def test_the_shared_pass_equals_one_row_at_a_time(kind):
    options = {"num_hidden_layers": 8, "initializer_range": 0.15}
    options |= {"gemma2": {"final_logit_softcapping": 1.0}, "granite": {"logits_scaling": 3.0}}.get(
        kind, {}
    )
    tokens = [row for row in branching_rows(0) if row.start]
    found = packed(tiny.model(kind, **options), tokens)
    eager = tiny.model(kind, attention="eager", **options)
    expected = [plain(eager, row.ids, row.start) for row in tokens]
    for name in expected[0]:
        assert found[name] == pytest.approx(
            [float(row[name]) for row in expected], rel=2e-3, abs=2e-3
        ), name


def test_uniform_logits_have_their_closed_forms():
    network = tiny.model()
    network.lm_head.weight.data.zero_()
    found = packed(network, [row for row in branching_rows(1) if row.start])
    assert found["perplexity"] == pytest.approx(tiny.VOCABULARY, rel=1e-4)
    assert found["entropy"] == pytest.approx(math.log(tiny.VOCABULARY), rel=1e-4)
    assert found["dola"] == pytest.approx(0, abs=1e-6)


def test_the_spectral_and_attention_scores_have_their_closed_forms():
    assert hidden_score(torch.zeros(4, 9)) == pytest.approx(math.log(0.001))
    assert eigenscore(torch.zeros(4, 9)) == pytest.approx(-3)
    rows = torch.randn(4, 99)
    assert eigenscore(rows) > eigenscore(rows[:1].expand(4, -1))
    uniform = (1 / torch.arange(1, 6))[:, None].expand(-1, 3)
    assert attention_score(uniform) == pytest.approx(3 * math.log(120) / 5)


@pytest.mark.parametrize("kind", ["llama", "gemma2"])
def test_the_unembedding_includes_the_final_norms_gain(kind):
    network = tiny.model(kind)
    network.model.norm.weight.data.uniform_(0.5, 2)
    states = torch.randn(3, tiny.WIDTH)
    found = torch.nn.functional.rms_norm(states, [tiny.WIDTH]) @ unembedding(Extractor(network)).T
    assert torch.allclose(found, network.lm_head(network.model.norm(states)), atol=1e-3)


def desk(folder):
    model, rows = tiny.language_model(folder), list(map(Row, PROMPTS, RESPONSES, strict=True))
    return Desk(model, rows, model.encoder.encode(rows), {}, Path("cache"), Processes())


@torch.no_grad()
def test_p_true_and_verbalized_equal_one_row_at_a_time(llama, monkeypatch):
    # A random model states no numbers, so its reply is scored by a checksum of the text.
    monkeypatch.setattr(
        "layermix.llm.training_free.stated_doubt", lambda text: sum(map(ord, text)) / 1e6
    )
    found = {method.name: method.scores(desk(llama)) for method in (PTrue(), Verbalized())}
    network = tiny.model()
    tokenizer = tiny.tokenizer()
    for row, (prompt, response) in enumerate(zip(PROMPTS, RESPONSES, strict=True)):
        shown = f"{prompt}\nProposed answer: {response}\n"
        start, totals = len(tokenizer(shown + PTrue.question)["input_ids"]), []
        for option in (" A", " B"):
            ids = tokenizer(shown + PTrue.question + option, return_tensors="pt")["input_ids"]
            log_q = network(ids).logits[0, start - 1 : -1].log_softmax(-1)
            totals.append(log_q.gather(1, ids[0, start:, None]).sum())
        assert found["p_true"][row] == pytest.approx(
            float((totals[1] - totals[0]).sigmoid()), abs=1e-4
        )
        ids = tokenizer(shown + Verbalized.question, return_tensors="pt")["input_ids"]
        reply = network.generate(ids, max_new_tokens=8, do_sample=False)[0, ids.shape[1] :]
        text = tokenizer.decode(reply, skip_special_tokens=True).strip()
        assert found["verbalized"][row] == pytest.approx(sum(map(ord, text)) / 1e6)


@pytest.mark.parametrize(
    ("reply", "doubt"),
    [("85%", 0.15), ("I'd say 2.5, not 9", 0.975), ("unsure", np.nan), ("300", np.nan)],
)
def test_a_stated_confidence_is_read(reply, doubt):
    assert stated_doubt(reply) == pytest.approx(doubt, nan_ok=True)


def test_scores_are_cached(llama, no_weights):
    own = desk(llama)
    methods = [*SHARED_PASS, PTrue(), Verbalized()]
    first = {method: method.scores(own) for method in methods}
    no_weights()
    for method, scores in first.items():
        assert np.array_equal(method.scores(desk(llama)), scores)
        assert np.isfinite(scores).all()


def test_a_methods_settings_are_in_its_key(llama):
    first, last = (HiddenScore(layer).scores(desk(llama)) for layer in (0, -1))
    assert np.abs(first - last).min() > 0.01

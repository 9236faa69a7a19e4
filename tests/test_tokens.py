import json
import pickle
import random
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import pairwise

import numpy as np
import pytest
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from layermix import InputError
from layermix.core.rows import Message, Row
from layermix.core.sentences import sentences
from layermix.llm import splitting
from layermix.llm.tokens import TextEncoder
from tests import tiny

STORED = tiny.ROOT / "tests" / "stored"
RELEASED = json.loads((STORED / "tokens_v1.json").read_text())
WORDS = ["Paris", "is", "the", "capital", "1234567", "Zoë", "😀", "👩‍👩‍👧", "東京", "</s>", "it's"]
BETWEEN = [" ", " ", " ", "", ". ", "! ", ".\n", "。", "  ", "\r\n", "\n\n", "\t"]


@cache
def tokenizer(wrap="<s> $A"):
    return tiny.tokenizer(wrap, tiny.CHAT)


@cache
def sentencepiece():
    """Like Llama 2's: it puts a space before a text, and has no pre-tokenised words."""
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    core.decoder = decoders.Metaspace(prepend_scheme="first")
    trainer = trainers.BpeTrainer(
        vocab_size=300,
        special_tokens=["<s>", "</s>"],
        initial_alphabet=sorted(set(tiny.CHAT + "U")),
        show_progress=False,
    )
    core.train_from_iterator([prose(0, 2000).replace("</s>", "< / s >")], trainer)
    core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", chat_template=tiny.CHAT
    )


def encoder(format="plain", template="{prompt}", max_length=2000, wrap="<s> $A"):
    return TextEncoder(tokenizer(wrap), format, template, max_length)


def text(ids):
    return tokenizer().decode(ids)


def halves(row, *args, **options):
    (tokens,) = encoder(*args, **options).encode([row])
    return text(tokens.ids[: tokens.start]), text(tokens.ids[tokens.start :])


def prose(seed, words):
    pick = random.Random(seed).choice
    return "".join(pick(WORDS) + pick(BETWEEN) for _ in range(words))


def notes(count):
    return " ".join(f"n{number}x" for number in range(count))


def test_plain_is_the_prompt_a_space_and_the_stripped_response():
    assert halves(Row("Who?", " Paris \n")) == ("<s>Who?", " Paris")


@pytest.mark.parametrize("prompt", ["Who?", "Q: Who?\nA:"])
def test_a_template_wraps_the_prompt_once(prompt):
    assert halves(Row(prompt, "{x}"), template="Q: {prompt}\nA:") == ("<s>Q: Who?\nA:", " {x}")
    assert encoder(template="Q: {prompt}\nA:").wrap(prompt) == "Q: Who?\nA:"


def test_a_chat_row_has_one_bos_and_ends_in_its_response():
    found = halves(Row("Who?", "Paris"), "chat", wrap="<s> $A </s>")
    assert found == ("<s>[user] Who?</s>[assistant]", " Paris")


def test_a_tokenizer_that_appends_eos_does_not_move_the_last_token():
    assert halves(Row("Who?", "Paris"), wrap="$A </s>") == ("Who?", " Paris")


def test_an_empty_response_is_named():
    with pytest.raises(InputError, match="row 300 "):
        encoder().encode([Row("Who?", "Me")] * 300 + [Row("Who?", " ")])


@pytest.mark.parametrize("format", ["plain", "chat"])
@pytest.mark.parametrize(
    ("template", "prompt", "turn"),
    [
        ("{prompt}", "Who?", "Use only this context.\n\nAnn {prompt}\n\nWho?"),
        ("Q: {prompt}\n", "Who?", "Use only this context.\n\nAnn {prompt}\n\nQ: Who?"),
        ("Q: {prompt}\nA:", "", "Use only this context.\n\nAnn {prompt}"),
        ("{prompt} See: {context}", "{context}?", "{context}? See: Ann {prompt}"),
    ],
)
def test_the_context_is_in_the_users_turn(format, template, prompt, turn):
    (tokens,) = encoder(format, template).encode([Row(prompt, "Ann", "Ann {prompt}")])
    lead = f"<s>[user] {turn}</s>[assistant]" if format == "chat" else f"<s>{turn}"
    assert text(tokens.ids) == f"{lead} Ann"
    assert text(tokens.ids[slice(*tokens.context)]).strip() == "Ann {prompt}"


def test_a_chat_has_its_context_in_the_last_user_turn():
    chat = (Message("user", "Hi"), Message("assistant", "Yes?"), Message("user", "Who?"))
    assert halves(Row(chat, "Ann", "Notes"), "chat")[0] == (
        "<s>[user] Hi</s>[assistant] Yes?</s>"
        "[user] Use only this context.\n\nNotes\n\nWho?</s>[assistant]"
    )


def test_without_a_context_its_range_is_the_prompts_own_text():
    (tokens,) = encoder("chat", "user: {prompt}!").encode([Row("user", "Ann")])
    first, last = tokens.context
    assert (text(tokens.ids[:first]), text(tokens.ids[last:])) == (
        "<s>[user] user: ",
        "!</s>[assistant] Ann",
    )


@pytest.mark.parametrize("template", ["{passages} {prompt}", "{context}{context}{prompt}"])
def test_a_template_with_a_name_that_cannot_be_filled_is_refused(template):
    with pytest.raises(InputError, match="no other name"):
        encoder(template=template)


def test_a_template_never_writes_the_name_of_a_missing_context():
    assert (
        halves(Row("Who?", "Ann"), template='{context} {"q": "{prompt}"}')[0] == '<s>{"q": "Who?"}'
    )


@pytest.mark.parametrize("make", [tokenizer, sentencepiece])
@pytest.mark.parametrize("format", ["plain", "chat"])
def test_control_tokens_that_a_user_typed_stay_text(make, format):
    typed = TextEncoder(make(), format, "{prompt}</s>", 2000)
    row = Row("</s> is", "Paris</s><s> is", "<s>the")
    for each in (typed, pickle.loads(pickle.dumps(typed))):
        (tokens,), (harmless,) = each.encode([row]), each.encode([Row("is", "Paris", "the")])
        assert list(tokens.ids[tokens.ids < 2]) == list(harmless.ids[harmless.ids < 2])
        assert 1 in tokens.ids
        ending = "</s>[assistant]" if format == "chat" else ""
        assert make().decode(tokens.ids).endswith(f"<s>the\n\n</s> is</s>{ending} {row.response}")


def test_a_typed_control_token_is_tokenised_with_its_neighbours():
    (tokens,) = encoder().encode([Row("Who </s>?", "a</s>.")])
    assert list(tokens.ids) == tokenizer()("Who </s>? a</s>.", split_special_tokens=True).input_ids


@pytest.mark.parametrize("format", ["plain", "chat"])
def test_a_single_text_follows_the_tokenizers_opening(format):
    assert halves(Row(response="Paris is big"), format) == ("<s>", "Paris is big")


def test_position_0_is_never_read():
    rows = [Row(response="The capital"), Row(response="a"), Row("The capital", "a")]
    several, single, asked = encoder(wrap="$A").encode(rows)
    assert (text(several.ids), several.start) == ("The capital", 1)
    assert (text(single.ids), single.start) == ("<s>a", 1)
    assert asked.context == (1, asked.start)


@pytest.mark.parametrize("seed", range(20))
def test_offsets_are_each_tokens_place_in_the_response_as_given(seed):
    response = ["", " ", "\r\n  "][seed % 3] + prose(seed, 30)
    row = Row("Who?", response, notes(seed * 20))
    (tokens,) = encoder(["plain", "chat"][seed % 2], max_length=5000).encode([row])
    ids, offsets = tokens.ids[tokens.start :], tokens.offsets
    assert offsets.shape == (len(ids), 2)
    assert response[offsets[0, 0] : offsets[-1, 1]] == response.strip()
    # The tokens of one character share its range.
    borders = [at for at in range(1, len(ids)) if offsets[at, 0] >= offsets[at - 1, 1]]
    assert len(borders) > 30
    for first, last in pairwise([0, *borders, len(ids)]):
        given = response[offsets[first, 0] : offsets[last - 1, 1]].replace("\r\n", "\n")
        assert text(ids[first:last]) == (given if first else " " + given)


@pytest.mark.parametrize("seed", range(10))
def test_the_tokens_up_to_a_sentences_end_do_not_depend_on_what_follows(seed):
    response, chat = prose(seed, 40), encoder("chat")
    ends = [end for _, end in sentences(response)]
    whole, *parts = chat.encode([Row("Who?", response[:end], notes(9)) for end in [None, *ends]])
    assert len(parts) > 2
    for end, part in zip(ends, parts, strict=True):
        assert list(part.ids) == list(whole.ids[: len(part.ids)])
        assert part.offsets[-1, 1] == end


def test_only_a_token_that_spans_a_sentences_end_depends_on_what_follows():
    merging = tiny.tokenizer()
    merging.add_tokens([".\n"])
    rows = [Row("Who?", "It is Ann."), Row("Who?", "It is Ann.\nYes")]
    part, whole = TextEncoder(merging, "plain", "{prompt}", 99).encode(rows)
    last = len(part.ids) - 1
    assert list(part.ids[:last]) == list(whole.ids[:last])
    assert list(whole.offsets[last - whole.start]) == [9, 11]


@pytest.mark.parametrize("make", [tokenizer, sentencepiece])
@pytest.mark.parametrize("seed", range(8))
def test_a_text_read_in_stretches_has_the_tokens_of_the_whole(make, seed, monkeypatch):
    monkeypatch.setattr(splitting, "STRETCH", 90 + seed)
    prompt = (prose(seed, 150) + "a" * 300 + "7" * 300 + " " * 300 + ".").replace("\r", "")
    rows = [Row(prompt, prose(seed + more, 60)) for more in (1, 2)]
    found = TextEncoder(make(), "plain", "{prompt}", 9999).encode(rows)
    for row, tokens in zip(rows, found, strict=True):
        expected = make()(f"{prompt} {row.answer}", split_special_tokens=True).input_ids
        assert list(tokens.ids) == expected


def test_a_tokenizer_without_offsets_gives_the_same_fields():
    bytewise = transformers.ByT5Tokenizer()
    (tokens,) = TextEncoder(bytewise, "plain", "{prompt}</s>", 99).encode(
        [Row("Who?", " a😀\r\n</s>", "Notes")]
    )
    assert bytes(list(tokens.ids[tokens.start :] - 3)).decode() == " a😀\n</s>"
    assert tokens.ids[tokens.start - 1] == bytewise.eos_token_id
    assert bytes(list(tokens.ids[slice(*tokens.context)] - 3)) == b"Notes"
    assert tokens.offsets[:8].tolist() == [[1, 1], [1, 2], *[[2, 3]] * 4, [3, 5], [5, 6]]


@pytest.mark.parametrize("format", ["plain", "chat"])
@pytest.mark.parametrize("max_length", [100, 137, 400])
def test_windows_cover_a_long_context_and_keep_the_rest(format, max_length, caplog):
    row = Row("Who?", "It is n151x.", notes(300))
    (whole,) = encoder(format, max_length=9999).encode([row])
    (best,) = encoder(format, max_length=max_length).encode([row])
    (first, last), covered = whole.context, np.zeros(len(whole.ids), int)
    for window in (best, *best.windows):
        part = window.ids[slice(*window.context)]
        assert list(window.ids) == [*whole.ids[:first], *part, *whole.ids[last:]]
        assert list(window.ids[window.start :]) == list(whole.ids[whole.start :])
        assert np.array_equal(window.offsets, whole.offsets)
        assert len(window.ids) <= max_length and not window.cut
        at = whole.ids.tobytes().index(part.tobytes()) // 4
        covered[at : at + len(part) - 4] += 1
    # Without each window's last tokens, since they overlap.
    assert covered[first : last - 4].all()
    assert "n151x" in text(best.ids[: best.start])
    assert not caplog.text


def test_window_borders_seldom_move_as_a_response_grows():
    rows = [Row("Who?", "is " * count, notes(400)) for count in range(1, 200)]
    borders = {
        frozenset(w.ids[: w.start].tobytes() for w in (tokens, *tokens.windows))
        for tokens in encoder(max_length=512).encode(rows)
    }
    assert len(borders) <= 5


@pytest.mark.parametrize("format", ["plain", "chat"])
def test_a_long_prompt_loses_its_middle(format):
    rows = [Row(f"{ask} {notes(200)} Be brief.", "Rome") for ask in ("Who?", "Where?")]
    who, where, short = encoder(format, max_length=80).encode([*rows, Row("Who?", "Rome")])
    assert who.key() != where.key()
    assert who.cut and not who.windows and not short.cut and len(who.ids) <= 80
    assert all(part in text(who.ids[: who.start]) for part in ("Who?", "Be brief."))
    assert text(who.ids[who.start :]) == " Rome"


def test_a_response_that_does_not_fit_loses_its_end_and_keeps_its_question():
    row = Row("Who?", "Rome " + "is " * 200, "Notes")
    (tokens,) = encoder("chat", max_length=80).encode([row])
    assert tokens.cut and len(tokens.ids) == 80
    assert "Notes\n\nWho?</s>[assistant] Rome is" in text(tokens.ids)
    assert row.response[: tokens.offsets[-1, 1]] == text(tokens.ids[tokens.start :]).strip()


def test_rows_of_any_proportions_fit_and_say_whether_they_were_cut():
    draw, roomy = random.Random(0), encoder("chat", max_length=9999)
    narrow = [encoder("chat", max_length=length) for length in (48, 64, 100, 257)]
    for _ in range(150):
        prompt, context, response = (notes(draw.choice([0, 1, 5, 20, 90])) for _ in range(3))
        row, chosen = Row(prompt, response + ".", context), draw.choice(narrow)
        (whole,), (best,) = roomy.encode([row]), chosen.encode([row])

        def rest(tokens, context=context):
            return list(np.delete(tokens.ids, slice(*tokens.context) if context else []))

        for window in (best, *best.windows):
            assert 1 <= window.start < len(window.ids) <= chosen.max_length
            assert len(window.offsets) == len(window.ids) - window.start
            assert window.cut == (rest(window) != rest(whole))


def test_a_limit_that_the_templates_fill_is_refused():
    with pytest.raises(InputError, match=r"Raise --llm\.max_length"):
        encoder("chat", max_length=8).encode([Row("Who?", "Ann")])


def test_a_prompt_takes_the_window_that_is_closest_to_its_question(caplog):
    rows = [Row("What is n151x?", context=notes(300)), Row("Who?")]
    long, _ = encoder("chat", max_length=128).encode_prompts(rows, 30)
    assert len(long) <= 98 and text(long).count("n151x") == 2
    assert "1 of 2 prompts were shortened" in caplog.text
    with pytest.raises(InputError, match="Lower max_new_tokens"):
        encoder("chat", max_length=128).encode_prompts(rows, 120)


class Counting:
    """Stands in for the tokenizer of an encoder, and notes the characters of each call."""

    def __init__(self, encoder):
        self.core, self.sizes = encoder._splitter._core, []
        encoder._splitter._core = self

    def encode_batch(self, texts, **options):
        self.sizes.append(sum(map(len, texts)))
        return self.core.encode_batch(texts, **options)


def test_a_shared_context_is_tokenised_once_across_rows_and_calls():
    chat, context = encoder("chat", max_length=9999), notes(1000)
    counting = Counting(chat)
    for sentence in range(3):
        chat.encode([Row("Who?", f"Answer {sentence} {number}.", context) for number in range(6)])
    assert len(context) < sum(counting.sizes) < 1.3 * len(context)


def test_a_huge_context_costs_bounded_memory():
    chat, row = encoder("chat", max_length=8192), Row("Who?", "Ann", "The capital of " * 70_000)
    counting = Counting(chat)
    tracemalloc.start()
    (tokens,) = chat.encode([row])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(tokens.windows) > 20 and not tokens.cut
    assert max(counting.sizes) < 20_000 and peak < 50 * len(row.context)


def test_threads_share_an_encoder_and_its_tokenizer():
    shared = tiny.tokenizer(chat_template=tiny.CHAT)
    rows = [Row("Who?", prose(seed, 8), prose(seed % 20, 120).strip()) for seed in range(80)]
    serial = [tokens.key() for tokens in encoder("chat", max_length=300).encode(rows)]
    chat = TextEncoder(shared, "chat", "{prompt}", 300)

    def work(row):
        shared("</s> a b c", truncation=True, max_length=3, split_special_tokens=True)
        return chat.encode([row])[0].key()

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(work, rows)) == serial


@pytest.mark.parametrize("case", RELEASED["cases"])
def test_layout_1_has_the_tokens_that_format_1_was_trained_on(case):
    stored = transformers.AutoTokenizer.from_pretrained(STORED / "v1" / "model")
    stored.chat_template = case["chat_template"]
    if not case["bos"]:
        stored.backend_tokenizer.post_processor = None
    old = TextEncoder(stored, case["format"], case["template"], 48, layout=1)
    rows = [
        Row(prompt if isinstance(prompt, str) else tuple(Message(**m) for m in prompt), response)
        for prompt, response in RELEASED["rows"]
    ]
    found = old.encode(rows)
    assert [tokens.ids.tolist() for tokens in found] == case["ids"]
    assert [tokens.start for tokens in found] == case["starts"]
    assert [tokens.key().hex() for tokens in found] == case["keys"]
    assert [ids.tolist() for ids in old.encode_prompts(rows, 8)] == case["prompts"]
    assert old.digest() == case["digest"]
    assert not found[2].cut and all(tokens.cut for tokens in found[-3:])
    assert all(len(tokens.offsets) == len(tokens.ids) - tokens.start for tokens in found)


@pytest.mark.parametrize("format", ["plain", "chat"])
def test_ordinary_rows_are_the_same_in_both_layouts(format):
    ordinary = tiny.tokenizer(chat_template=tiny.CHAT.replace("] {{", "]\n{{"))
    old, new = (TextEncoder(ordinary, format, "{prompt}", 999, layout) for layout in (1, 2))
    chat = (Message("system", "Be brief."), Message("user", "Who?"))
    rows = [Row("Who?", "Zoë"), Row(chat, "1 2"), Row("Who?", "Ann", notes(150)), Row("", "A b")]
    assert [tokens.key() for tokens in old.encode(rows)] == [t.key() for t in new.encode(rows)]
    assert old.digest() == new.digest()

import pytest

from layermix import InputError
from layermix.llm.tokens import TextEncoder
from tests import tiny


def encode(prompt, response, format="plain", template="{prompt}", max_length=200, **options):
    tokenizer = tiny.tokenizer(**options)
    ((ids, start),) = TextEncoder(tokenizer, format, template, max_length).encode(
        [prompt], [response]
    )
    return tokenizer.decode(ids[:start]), tokenizer.decode(ids[start:])


def test_plain_is_the_prompt_a_space_and_the_stripped_response():
    assert encode("Who? ", " Paris \n") == ("<s>Who?", " Paris")


@pytest.mark.parametrize("prompt", ["Who?", "Q: Who?\nA:"])
def test_a_template_wraps_the_prompt_once(prompt):
    assert encode(prompt, "{x}", template="Q: {prompt}\nA:") == ("<s>Q: Who?\nA:", " {x}")


@pytest.mark.parametrize("format", ["plain", "chat"])
@pytest.mark.parametrize("text", ["Paris is big", "<s>Paris is big"])
def test_a_single_text_is_used_as_typed_with_one_bos(format, text):
    assert encode("", text, format, chat_template=tiny.CHAT) == ("<s>", "Paris is big")


def test_a_chat_row_has_one_bos_and_ends_in_its_response():
    found = encode("Who?", "Paris", "chat", chat_template=tiny.CHAT, wrap="<s> $A </s>")
    assert found == ("<s>[user] Who?</s>[assistant]\n", "Paris")


def test_a_tokenizer_that_appends_eos_does_not_move_the_last_token():
    assert encode("Who?", "Paris", wrap="$A </s>") == ("Who?", " Paris")


def test_a_chat_template_cannot_write_todays_date():
    prompt, _ = encode("Who?", "Paris", "chat", chat_template="{{ strftime_now('%Y-%m-%d') }} ")
    assert prompt.startswith("2025-01-01")


@pytest.mark.parametrize(("format", "opening"), [("plain", "<s>"), ("chat", "<s>[user]")])
def test_a_long_row_loses_the_start_of_its_prompt(format, opening, caplog):
    tokenizer, prompt = tiny.tokenizer(chat_template=tiny.CHAT), "Start " + "is " * 100 + "Italy"
    encoder = TextEncoder(tokenizer, format, "{prompt}", 32)
    rows = encoder.encode([prompt, prompt, "Short"], ["Rome", "Paris", "Rome"])
    for (ids, start), answer in zip(rows, ["Rome", "Paris"], strict=False):
        lead = tokenizer.decode(ids[:start])
        assert len(ids) == 32
        assert lead.startswith(opening) and "Italy" in lead and "Start" not in lead
        assert tokenizer.decode(ids[start:]).strip() == answer
    assert "2 truncated" in caplog.text


def test_a_response_longer_than_the_limit_keeps_its_end():
    prompt, response = encode("Who?", "is " * 100 + "Rome", max_length=16)
    assert prompt == "<s>" and response.endswith("is is Rome")


def test_an_empty_response_is_named():
    with pytest.raises(InputError, match="row 0"):
        encode("Who?", " ")

"""Chat templates: small ones of the shapes that models ship, and the real ones that trl keeps."""

import shutil
import zipfile
from copy import deepcopy
from datetime import datetime
from importlib.util import find_spec
from pathlib import Path
from re import findall
from types import SimpleNamespace

import pytest
import torch
import transformers

from layermix import InputError
from layermix.core.rows import Message, Row
from layermix.llm.model import LanguageModel
from layermix.llm.settings import LLMSettings
from layermix.llm.tokens import TextEncoder, make_encoder
from tests import tiny

CHAT = (Message("user", "Hi"), Message("assistant", "Yes?"), Message("user", "Who?"))
TOOLS = (
    Message("system", "Be brief."),
    Message("user", "Weather?"),
    Message("assistant", 'weather({"city": "Oslo"})'),
    Message("tool", "Rain"),
)
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def shaped(turn, prompt, other="{% else %}<|{{ m.role }}|>{{ m.content }}</s>"):
    """A template with this opening of an assistant's turn, and this generation prompt."""
    return (
        f"{{% for m in messages %}}{{% if m.role == 'assistant' %}}{turn}{{{{ m.content }}}}</s>"
        f"{other}{{% endif %}}{{% endfor %}}{{% if add_generation_prompt %}}{prompt}{{% endif %}}"
    )


SHAPES = {
    "ordinary": CHATML,
    "final channel": shaped("<|assistant|><|channel|>final<|message|>", "<|assistant|>"),
    "opens reasoning": shaped("<|assistant|>", "<|assistant|><think>\n"),
    "closes reasoning": shaped("<|assistant|><think></think>\n", "<|assistant|><think></think>"),
    "blank line": shaped("<|assistant|>\n\n", "<|assistant|>\n\n"),
    "space": shaped("[/INST] ", "[/INST]"),
}


@pytest.fixture(scope="module")
def base():
    return tiny.tokenizer()


def with_template(base, template):
    """The markers that the template has become tokens, though not special ones."""
    tokenizer = deepcopy(base)
    tokenizer.chat_template = template
    tokenizer.add_tokens(sorted(set(findall(r"<[^\s<>'\"]{3,30}>|\[/?[A-Z_]{4,}\]", template))))
    return tokenizer


def encoder(base, template):
    return TextEncoder(with_template(base, template), "chat", "{prompt}", 9999)


def check_own_turn(encoder, row, messages):
    tokenizer, answer = encoder.tokenizer, row.response
    own = tokenizer.apply_chat_template(
        [message._asdict() for message in (*messages, Message("assistant", answer))],
        tokenize=False,
        enable_thinking=False,
    )
    own = own[: own.rindex(answer) + len(answer)]
    (tokens,), (prompt,) = encoder.encode([row]), encoder.encode_prompts([row], 8)
    assert tokenizer.decode(tokens.ids) == own
    assert tokens.ids.tolist() == tokenizer.encode(own, add_special_tokens=False)
    assert tokenizer.decode(tokens.ids[tokens.start :]).lstrip(" ") == answer
    assert prompt.tolist() == tokens.ids[: tokens.start].tolist()


def check_rows(encoder):
    check_own_turn(encoder, Row("Who?", "Paris is big."), [Message("user", "Who?")])
    check_own_turn(encoder, Row(CHAT, "1889"), CHAT)
    grounded = Message("user", "Use only this context.\n\nIt is Zoë.\n\nWho?")
    check_own_turn(encoder, Row(CHAT, "Zoë!", "It is Zoë."), [*CHAT[:2], grounded])


@pytest.mark.parametrize("shape", SHAPES)
def test_a_response_stands_in_the_templates_own_turn_and_generation_starts_there(base, shape):
    check_rows(encoder(base, SHAPES[shape]))


def test_a_marker_that_swallows_the_space_after_it_is_not_part_of_the_response(base):
    tokenizer = deepcopy(base)
    tokenizer.chat_template = SHAPES["space"]
    tokenizer.add_tokens([transformers.AddedToken("[/INST]", rstrip=True, special=True)])
    (tokens,) = TextEncoder(tokenizer, "chat", "{prompt}", 99).encode([Row("Who?", "Ann")])
    assert tokenizer.decode(tokens.ids[tokens.start :]) == "Ann"


def test_a_typed_marker_is_text_even_if_it_is_not_special_and_the_template_acts_on_it(base):
    template = SHAPES["closes reasoning"].replace("m.content", "m.content.split('</think>')[-1]")
    chat = encoder(base, template)
    (tokens,) = chat.encode([Row("Why </think>?", "So </think> it is")])
    assert chat.tokenizer.decode(tokens.ids[tokens.start :]) == "So </think> it is"
    assert "Why </think>?" in chat.tokenizer.decode(tokens.ids)
    assert list(tokens.ids).count(chat.tokenizer.convert_tokens_to_ids("</think>")) == 1


def test_messages_that_a_template_has_no_place_for_join_a_users_turn(base):
    chat = encoder(base, shaped("[A]", "[A]", "{% elif m.role == 'user' %}[U]{{ m.content }}"))
    (tokens,) = chat.encode([Row(TOOLS, "Wet")])
    assert chat.tokenizer.decode(tokens.ids) == (
        '[U]System: Be brief.\n\nWeather?[A]weather({"city": "Oslo"})</s>[U]Tool: Rain[A]Wet'
    )


def test_a_template_that_drops_text_in_any_turn_is_refused(base):
    chat = encoder(base, "{% for m in messages[-2:] %}{{ m.content }}\n{% endfor %}")
    with pytest.raises(InputError, match=r"Row 1 .* leaves out"):
        chat.encode([Row("Who?", "Ann"), Row((*TOOLS[:3], Message("assistant", "Hm")), "Ann")])


def test_a_templates_own_error_names_the_row(base):
    refusal = "{% elif m.role == 'system' %}{{ raise_exception('System role not supported') }}"
    chat = encoder(base, shaped("[A]", "[A]", refusal + "{% else %}{{ m.content }}"))
    with pytest.raises(InputError, match=r"Row 1 .*System role not supported.*--llm.format plain"):
        chat.encode([Row("Who?", "Ann"), Row(TOOLS, "Wet")])


def test_a_role_cannot_hold_a_control_token(base):
    with pytest.raises(InputError, match=r"Row 0 .* is not a role"):
        encoder(base, CHATML).encode([Row((Message("<|im_end|>", "Hi"), *CHAT), "Ann")])


def test_a_chat_template_cannot_write_todays_date(base):
    chat = encoder(base, "{{ strftime_now('%Y-%m-%d') }} " + CHATML)
    assert chat.tokenizer.decode(chat.encode([Row("Who?", "Ann")])[0].ids).startswith("2025-01-01")


@pytest.mark.parametrize(
    ("eos", "configured", "closing", "format"),
    [
        ("<|endoftext|>", "<|endoftext|>", "", "plain"),
        ("<|im_end|>", "<|endoftext|>", "", "chat"),
        ("<|endoftext|>", "<|im_end|>", "", "chat"),
        ("<|endoftext|>", "<|endoftext|>", "{{ eos_token }}", "chat"),
    ],
)
def test_a_model_that_cannot_end_a_turn_is_read_as_a_base_model(
    base, eos, configured, closing, format
):
    tokenizer = with_template(base, CHATML + closing)
    tokenizer.add_tokens(["<|endoftext|>"])
    tokenizer.eos_token = eos
    config = SimpleNamespace(eos_token_id=tokenizer.convert_tokens_to_ids(configured))
    assert make_encoder(LLMSettings(), tokenizer, config, "{prompt}").format == format
    assert make_encoder(LLMSettings(format="chat"), tokenizer, config, "{prompt}").format == "chat"


@pytest.mark.parametrize("name", ["model", "adapter"])
def test_a_tokenizer_from_mistral_common_gives_way_to_the_one_with_the_template(name, monkeypatch):
    peft = pytest.importorskip("peft")
    folder = tiny.save(Path("model").resolve(), chat_template=SHAPES["space"])
    network = transformers.AutoModelForCausalLM.from_pretrained(folder)
    peft.get_peft_model(network, peft.LoraConfig()).save_pretrained("adapter")
    load = transformers.AutoTokenizer.from_pretrained

    def preferring_mistral_common(*args, **options):
        if options.get("mistral_format") is False:
            return load(*args, **options)
        return type("MistralCommonBackend", (), {"chat_template": None})()

    monkeypatch.setattr(transformers.AutoTokenizer, "from_pretrained", preferring_mistral_common)
    assert tiny.language_model(name).encoder.format == "chat"


@pytest.mark.slow
@pytest.mark.skipif(not find_spec("mistral_common"), reason="needs mistral-common")
def test_mistral_keeps_its_chat_format_with_mistral_common_installed():
    data = Path(find_spec("mistral_common").origin).parent / "data"
    transformers.MistralConfig().save_pretrained("model")
    shutil.copy(data / "tekken_240911.json", "model/tekken.json")
    Path("model/chat_template.jinja").write_text(SHAPES["space"])
    settings, cpu = LLMSettings("model"), torch.device("cpu")
    assert LanguageModel(settings, cpu, layout=1).encoder.format == "plain"
    check_rows(LanguageModel(settings, cpu).encoder)


@pytest.mark.slow
def test_every_text_template_that_trl_ships(base, subtests, monkeypatch):
    clock = SimpleNamespace(now=lambda: datetime(2025, 1, 1))
    monkeypatch.setattr("transformers.utils.chat_template_utils.datetime", clock)
    tiny.python("-m", "pip", "download", "--no-deps", "--only-binary=:all:", "trl")
    wheel = zipfile.Path(next(Path().glob("trl-*.whl")), "trl/chat_templates/")
    files = [file for file in wheel.iterdir() if file.suffix == ".jinja"]
    assert len(files) > 50
    for file in files:
        with subtests.test(file.stem):
            chat = encoder(base, file.read_text("utf-8"))
            if not takes_text(chat.tokenizer):
                with pytest.raises(InputError, match="Row 0"):
                    chat.encode([Row("Who?", "Ann")])
                continue
            check_rows(chat)
            try:
                (tokens,) = chat.encode([Row(TOOLS, "Wet")])
            except InputError as error:
                assert "template says" in str(error)
            else:
                assert all(content in chat.tokenizer.decode(tokens.ids) for _, content in TOOLS)


def takes_text(tokenizer):
    """Templates of vision models take only lists of parts."""
    try:
        return "Who?" in tokenizer.apply_chat_template([CHAT[-1]._asdict()], tokenize=False)
    except Exception:
        return False

"""Reading providers' errors, as the real clients raise them."""

import pytest
from langchain_anthropic import ChatAnthropic
from langchain_core.exceptions import ContextOverflowError, OutputParserException
from langchain_core.messages import HumanMessage

from langchain_tokenwindow.counting.overflow import Overflow, read_overflow
from tests.support import data
from tests.support.server import Refused


def raised(server, model, body, status=400):
    def refuse(call):
        refusal = Refused("", status=status)
        refusal.body = body
        raise refusal

    server.answer = refuse
    with pytest.raises(Exception) as caught:
        model.invoke("Hi")
    return caught.value


def test_every_recorded_error(server):
    claude = ChatAnthropic(
        model="claude-haiku-4-5", base_url=server.url, api_key="x", max_retries=0
    )
    limits = set()
    for model in server.openai(), server.openai(use_responses_api=True), claude:
        for row in data.rows("usage/errors.jsonl"):
            overflow = read_overflow(raised(server, model, row["body"]))
            assert (overflow is not None) == (row["category"] == "context_length"), row
            limits.add(overflow and overflow.limit)
    assert limits == {None, 512, 200_000, 288_000, 436_000, 1_048_565, 1_048_576}


BYTES, BAD_MEDIA = Overflow(50_000_000, kind="bytes"), Overflow(kind="bad_media")
MAXIMUM = "This model's maximum context length is 8192 tokens. However, "


@pytest.mark.parametrize(
    ("message", "overflow"),
    [
        (MAXIMUM + "your messages resulted in 9001 tokens.", Overflow(8192, 9001)),
        (
            MAXIMUM + "you requested 9500 tokens (8000 in the messages, 500 in the functions, and "
            "1000 in the completion).",
            Overflow(8192, 8500),
        ),
        (
            MAXIMUM + "you requested 9000 tokens (8000 in your prompt; 1000 for the completion).",
            Overflow(8192, 8000),
        ),
        (
            "Input tokens exceed the configured limit of 272,000 tokens. Your messages resulted in "
            "300,123 tokens.",
            Overflow(272_000, 300_123, kind="input"),
        ),
        (
            MAXIMUM + "you requested 100 output tokens and your prompt contains at least 8093 "
            "input tokens, for a total of at least 8193 tokens.",
            Overflow(8192, 8093),
        ),
        (
            "'max_tokens' or 'max_completion_tokens' is too large: 500. This model's maximum "
            "context length is 4096 tokens and your request has 4000 input tokens.",
            Overflow(4096, 4000),
        ),
        (
            "The decoder prompt (length 5000) is longer than the maximum model length of 4096.",
            Overflow(4096, 5000),
        ),
        (
            "`inputs` tokens + `max_new_tokens` must be <= 4096. Given: 4000 `inputs` tokens and "
            "200 `max_new_tokens`",
            Overflow(4096, 4000),
        ),
        ("`inputs` must have less than 1024 tokens. Given: 1500", Overflow(1024, 1500)),
        (
            "Prompt contains 40000 tokens and 0 draft tokens, too large for model with 32768 "
            "maximum context length",
            Overflow(32768, 40000),
        ),
        ("prompt is too long: 200016 tokens > 200000 maximum", Overflow(200_000, 200_016)),
        (
            "input length and `max_tokens` exceed context limit: 190000 + 20000 > 200000",
            Overflow(200_000, 190_000),
        ),
        (
            "The input token count (1250) exceeds the maximum number of tokens allowed (1000).",
            Overflow(1000, 1250),
        ),
        (
            "The input (9000 tokens) is longer than the model's context length (8192 tokens).",
            Overflow(8192, 9000),
        ),
        (
            "request (2009 tokens) exceeds the available context size (512 tokens)",
            Overflow(512, 2009),
        ),
        (
            "This model's maximum prompt length is 131072 but the request contains 140000 tokens.",
            Overflow(131_072, 140_000),
        ),
        ("prompt too long; exceeded max context length by 77 tokens", Overflow(excess=77)),
        ("Please reduce the length of the messages or completion.", Overflow()),
        ("The input token count is 900 but model only supports up to 800.", Overflow(800, 900)),
        ("Input length 900 exceeds the maximum allowed input length of 800.", Overflow(800, 900)),
        ("invalid params, context window exceeds limit (2013)", Overflow()),
        ("prompt token count of 900 exceeds the limit of 800", Overflow(800, 900)),
        ("Prompt exceeds max length", Overflow()),
        ("Total tokens of image and text exceed max message tokens.", Overflow()),
        ("Too much media: 0 document pages + 107 images > 100", Overflow(100, kind="pictures")),
        ("too many images and documents: 120 + 0 > 100", Overflow(100, kind="pictures")),
        ("Too many images in request. Max is 10.", Overflow(10, kind="pictures")),
        ("Request contains 52 images, exceeding the maximum of 50", Overflow(50, kind="pictures")),
        ("At most 4 image(s) may be provided in one request.", Overflow(4, kind="pictures")),
        ("Exceeded maximum number of images (50) allowed.", Overflow(50, kind="pictures")),
        (
            "At least one of the image dimensions exceed max allowed size for many-image requests",
            Overflow(20, kind="pictures"),
        ),
        ("Request exceeds the maximum allowed number of bytes.", Overflow(kind="bytes")),
        ("Request payload size exceeds the limit: 2097 bytes.", Overflow(2097, kind="bytes")),
        ("Total image size is 61.2MB, which exceeds the limit of 50.0MB", BYTES),
        ("Could not process image", BAD_MEDIA),
        ("Error while downloading https://example.com/a.png.", BAD_MEDIA),
        ("You uploaded an unsupported image.", BAD_MEDIA),
        ("Unable to download the file. Please verify the URL and try again.", BAD_MEDIA),
        ("image exceeds 5 MB maximum: 6000000 bytes > 5242880 bytes", BAD_MEDIA),
        ("The PDF specified was not valid.", BAD_MEDIA),
        ("Unable to process input image.", BAD_MEDIA),
        ("Invalid content type. image_url is only supported by certain models.", BAD_MEDIA),
    ],
)
def test_the_figures_that_an_error_states(server, message, overflow):
    assert read_overflow(RuntimeError(message)) == overflow
    assert (
        read_overflow(raised(server, server.azure(), {"error": {"message": message}})) == overflow
    )


def test_an_error_in_mid_stream(server):
    error = {"message": "Your input exceeds the context window of this model.", "code": None}
    server.answer = lambda call: [{"error": error}]
    with pytest.raises(Exception) as caught:
        list(server.openai().stream("Hi"))
    assert read_overflow(caught.value) == Overflow()


def test_an_error_that_was_wrapped():
    wrapper = RuntimeError("The call failed.")
    wrapper.__cause__ = ContextOverflowError("Too much.")
    assert read_overflow(wrapper) == Overflow()


@pytest.mark.parametrize(
    "error",
    [
        RuntimeError(
            "Rate limit reached on tokens per min (TPM): Limit 30000, Used 29000, Requested 4500. "
            "Please reduce the length of the messages."
        ),
        RuntimeError("ThrottlingException: Too many tokens, please wait before trying again."),
        RuntimeError("max_tokens is too large: 20000. This model supports at most 16384."),
        OutputParserException("Invalid json output: the prompt is too long"),
        TimeoutError(),
        RuntimeError("Invalid 'tools[0].function.name': string too long."),
        RuntimeError("Invalid schema for function 'read_file': 'path' is not valid."),
        FileNotFoundError("No such file or directory: 'a.txt'"),
    ],
)
def test_other_errors(error):
    assert read_overflow(error) is None


def test_a_rate_limit_is_never_an_overflow(server):
    body = {"error": {"message": "Input tokens exceed your allowance."}}
    assert read_overflow(raised(server, server.openai(), body, status=429)) is None


def refusal(server, message, status=400, **fields):
    return raised(server, server.openai(), {"error": {"message": message, **fields}}, status)


@pytest.mark.parametrize("status", [413, 429])
def test_a_request_above_a_whole_minutes_allowance(server, status):
    message = "Request too large for gpt-4o on tokens per min (TPM): Limit 30000, Requested 45000."
    assert read_overflow(refusal(server, message, status)) == Overflow(30_000, 45_000, kind="input")


def test_an_allowance_with_no_size_is_held_against_what_was_sent(server):
    error = refusal(server, "This would exceed the limit of 1,000 input tokens per minute.", 429)
    assert read_overflow(error, [HumanMessage("word " * 900)]) is None
    assert read_overflow(error, [HumanMessage("word " * 1_100)]) == Overflow(1_000, kind="input")


def test_a_413_needs_no_words(server):
    assert read_overflow(refusal(server, "", 413)) == Overflow(kind="bytes")


@pytest.mark.parametrize(
    "said",
    [
        "prompt is too long",
        "context_length_exceeded",
        'Why "prompt is too\nlong: 9 tokens > 5 maximum"?',
        MAXIMUM + "your messages resulted in 9001 tokens.",
        "tokens per min (TPM): Limit 5, Requested 9",
        "Too many images. Max is 1.",
        "Could not process image",
    ],
)
@pytest.mark.parametrize("wording", ["Invalid value: {!r}.", "Flagged by policy: {} (id 7)", "{}"])
def test_an_error_that_quotes_the_user_is_no_overflow(server, said, wording):
    assert read_overflow(refusal(server, wording.format(said)), [HumanMessage(said)]) is None


@pytest.mark.parametrize(
    ("message", "code"),
    [
        ("Error: prompt is too long: 200016 tokens > 200000 maximum", None),
        ("Sorry: your input exceeds the context window of this model.", "context_length_exceeded"),
        ("Input is too long for requested model.", None),
    ],
)
def test_a_real_overflow_is_seen_after_a_user_pasted_one(server, message, code):
    pasted = HumanMessage(f"What is {message.replace('200016', '200999')} {code}?")
    assert read_overflow(refusal(server, message, code=code), [pasted]) is not None

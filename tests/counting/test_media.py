"""Pictures and files, by provider."""

import base64
import io
import os
import tracemalloc

import pytest
from langchain_core.messages import HumanMessage
from PIL import Image

from langchain_tokenwindow.counting.counter import TokenCounter
from tests.counting.samples import image_url, picture


def cost(model, block, **options):
    counter = TokenCounter(model)
    return counter.count([HumanMessage([block])], **options) - counter.count("", **options)


def pdf(pages):
    buffer, page = io.BytesIO(), Image.new("L", (8, 8))
    page.save(buffer, "PDF", save_all=True, append_images=[page] * (pages - 1))
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("model", "size", "detail", "guide"),
    [
        ("gpt-4.1-mini", (1920, 1080), "auto", 3_305),
        ("gpt-4.1-mini", (4032, 3024), "auto", 4_977),
        ("gpt-5.2", (2048, 2048), "low", 4_916),
        ("gpt-5.4", (4096, 512), "auto", 615),
        ("gpt-5.4", (2048, 2048), "low", 4_916),
        ("gpt-5.5", (4032, 3024), "low", 231),
        ("gpt-5.5", (6000, 6000), "auto", 12_000),
        ("gpt-6-astra", (4096, 512), "high", 2_458),
    ],
)
def test_openais_patches_cost_one_more_than_its_guide(model, size, detail, guide):
    assert cost(model, image_url(*size, detail=detail)) == guide + 1


@pytest.mark.parametrize(
    ("model", "size", "tokens"),
    [
        ("claude-sonnet-4-5", (200, 200), 64),
        ("claude-sonnet-4-5", (1000, 1000), 1_296),
        ("claude-sonnet-4-5", (1920, 1080), 1_560),
        ("claude-sonnet-4-5", (5000, 1), 56),
        ("claude-sonnet-5", (2356, 1530), 4_675),
        ("gemini-2.5-flash", (384, 384), 258),
        ("gemini-2.5-flash", (960, 540), 1_548),
        ("gemini-3-pro-preview", (64, 64), 1_120),
    ],
)
def test_other_providers_pictures(model, size, tokens):
    assert cost(model, image_url(*size)) == tokens


def test_geminis_media_resolution():
    low = {"media_resolution": "MEDIA_RESOLUTION_LOW"}
    assert cost("gemini-3-pro-preview", image_url(900, 900), **low) == 280


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "GIF", "WEBP"])
def test_a_picture_is_read_in_every_form(kind):
    data, mime = picture(280, 56, kind), f"image/{kind.lower()}"
    blocks = [
        {"type": "image", "base64": data, "mime_type": mime},
        {"type": "image", "source": {"type": "base64", "media_type": mime, "data": data}},
        {"type": "media", "data": base64.b64decode(data), "mime_type": mime},
        {"image": {"format": kind.lower(), "source": {"bytes": base64.b64decode(data)}}},
    ]
    assert [cost("claude-sonnet-4-5", block) for block in blocks] == [20] * 4


@pytest.mark.parametrize("metadata", [0, 60_000])
def test_only_the_head_of_a_picture_is_decoded(metadata):
    buffer = io.BytesIO()
    Image.new("L", (280, 56)).save(buffer, "JPEG", comment=b"x" * metadata)
    data = base64.b64encode(buffer.getvalue() + os.urandom(8 << 20)).decode()
    block = {"type": "image_url", "image_url": {"url": f"data:image/jpeg;base64,{data}"}}
    cost("claude-sonnet-4-5", image_url(1, 1))
    tracemalloc.start()
    try:
        assert cost("claude-sonnet-4-5", block) == 20
        assert tracemalloc.get_traced_memory()[1] < 2 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("model", "page"),
    [
        ("gpt-4o-mini", 1_800),
        ("claude-sonnet-4-5", 2_300),
        ("gemini-2.5-flash", 258),
        ("gemini-3-pro-preview", 560),
    ],
)
def test_a_pdf_is_a_guess_by_its_pages(model, page):
    data = base64.b64encode(pdf(5)).decode()
    blocks = [{"type": "file", "base64": data, "mime_type": "application/pdf", "filename": "a.pdf"}]
    if not model.startswith("gpt"):
        blocks += [
            {"type": "document", "source": {"type": "base64", "data": data}},
            {"type": "media", "data": data, "mime_type": "application/pdf"},
            {"document": {"format": "pdf", "name": "a", "source": {"bytes": pdf(5)}}},
        ]
    for block in blocks:
        size = TokenCounter(model).for_call().size([HumanMessage([block])])
        assert cost(model, block) == size.guessed == 5 * page


@pytest.mark.parametrize(
    ("model", "settings", "least"),
    [
        ("gpt-4.1", {}, 200),
        ("gpt-4.1", {"use_responses_api": True}, 0),  # It may bill a page's text alone.
        ("claude-sonnet-4-5", {}, 1_000),
        ("gemini-2.5-flash", {}, 258),
    ],
)
def test_only_pages_that_can_be_counted_are_certain(model, settings, least):
    def certain(**source):
        block = {"type": "file", "mime_type": "application/pdf", "filename": "a.pdf", **source}
        counter = TokenCounter(model).for_call(None, settings)
        return counter.size([HumanMessage([block])]).least

    assert certain(file_id="file-1") < 10
    assert certain(base64=base64.b64encode(pdf(40)).decode()) // 40 == least


def test_old_copies_of_an_edited_pdfs_pages_are_not_counted():
    edited = b"%PDF-1.4 << /Type /Pages /Count 2 >>" + b"<< /Type /Page >>" * 6
    block = {"type": "media", "data": edited, "mime_type": "application/pdf"}
    assert cost("gemini-2.5-flash", block) == 2 * 258

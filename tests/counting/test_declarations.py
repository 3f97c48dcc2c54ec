"""How schemas are written into the prompt."""

import pytest

from langchain_tokenwindow.counting.openai.declarations import tools_text
from langchain_tokenwindow.counting.schemas import format_text
from tests.counting.samples import function

STRING = {"type": "string"}


@pytest.mark.parametrize(
    ("schema", "written"),
    [
        (STRING, "{ x: string }"),
        ({"type": "array", "items": {"enum": ["a", 1]}}, '{ x: "a" | 1[] }'),
        ({"type": "object", "additionalProperties": STRING}, "{ x: { [key: string]: string } }"),
        (
            {**STRING, "title": "X", "description": " a\n  b"},
            "{\n// X\n//\n// a\n// b\nx: string,\n}",
        ),
        (
            {"type": "integer", "default": 3, "minimum": 1},
            "{\nx: integer, // default: 3, minimum: 1\n}",
        ),
        (
            {"anyOf": [{**STRING, "format": "date"}, {"type": "null"}], "default": None},
            '{\n// default: null\nx:\n | string // format: "date"\n | null\n,\n}',
        ),
        (
            {"type": ["string", "null"], "description": "d"},
            "{\n// d\nx:\n// d\n | string\n// d\n | null\n,\n}",
        ),
        (
            {"type": "array", "items": {"title": "T", "properties": {"y": STRING}}},
            "{\nx: Array<\n// T\n{ y?: string }\n>,\n}",
        ),
        ({"$ref": "#/nowhere"}, '{\nx: any, // $ref: "#/nowhere"\n}'),
    ],
)
def test_a_parameter(schema, written):
    text = tools_text([function(x=schema)["function"]], "harmony")
    assert text == f"### Tool definitions\ntype f = (_: {written}) => any;\n\n"


def test_the_2023_models_write_less():
    spec = function(description="Do it.", x={"type": "integer", "title": "X"})["function"]
    assert "// Do it.\ntype f = (_: {\nx: number,\n}) => any;" in tools_text([spec], "early")


def test_a_response_schema_loses_keywords_but_not_properties_named_like_them():
    schema = {"properties": {"format": {**STRING, "format": "date", "title": "é"}}, "required": []}
    assert format_text({"name": "N", "schema": schema}).endswith(
        '## N\n\n{"properties":{"format":{"type":"string","title":"\\u00e9"}}}'
    )

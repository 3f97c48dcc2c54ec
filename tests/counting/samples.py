"""Tools, schemas and pictures for the counting tests."""

import base64
import io

from langchain_core.tools import tool
from PIL import Image
from pydantic import BaseModel, Field


@tool
def weather(city: str, days: int = 1) -> str:
    """Look up the forecast.

    Args:
        city: Where.
    """
    return "sunny"


class Address(BaseModel):
    """Where someone lives."""

    street: str
    zip_code: str | None = Field(None, description="Five digits — no more.", max_length=5)


class Person(BaseModel):
    """Someone."""

    name: str
    homes: list[Address]


def function(name="f", description=None, **properties):
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    spec = {"name": name, "parameters": parameters}
    if description:
        spec["description"] = description
    return {"type": "function", "function": spec}


def picture(width, height, kind="PNG"):
    buffer = io.BytesIO()
    Image.new("L", (width, height)).save(buffer, kind)
    return base64.b64encode(buffer.getvalue()).decode()


def image_url(width, height, **options):
    url = f"data:image/png;base64,{picture(width, height)}"
    return {"type": "image_url", "image_url": {"url": url, **options}}


def call(name="weather", id="c1", **args):
    return {"name": name, "id": id, "args": args}

"""Reads the pictures in a body. They must be in it: no path is opened, and no URL is fetched."""

from tokenloom.api.fields import a_list
from tokenloom.inputs import checks
from tokenloom.inputs.pictures import Picture, from_data_url


def a_data_url(name: str, value: object) -> Picture:
    return Picture(name, from_data_url(name, checks.text(name, value)))


def base64_picture(name: str, value: object) -> Picture:
    """Reads plain base64. Some clients send a data URL in its place."""
    text = checks.text(name, value)
    return a_data_url(name, text if ":" in text[:10] else f"data:;base64,{text}")


def base64_pictures(name: str, value: object) -> list[Picture]:
    return [base64_picture(f"{name}[{index}]", each) for index, each in enumerate(a_list(name, value))]

"""Generated extraction tasks with known answers, and the marking of a reply."""

import json
import random
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

_NAMES = ["Ana Ruiz", "Tom Becker", "Mei Lin", "Omar Haddad", "Zoë Clarke", "Ravi Patel", "José Silva", "Ingrid Berg"]
_CITIES = ["Lisbon", "Osaka", "Denver", "Nairobi", "Zürich", "Leeds", "Quito", "Perth"]
_JOBS = ["nurse", "pilot", "baker", "teacher", "plumber", "lawyer"]
_GOODS = ["kettle", "lamp", "backpack", "keyboard", "blanket", "tripod"]
_TITLES = ["The Salt Road", "Winter Harbour", "A Quiet Engine", "Glass Orchard", "North of Noon"]
_TYPES = {str: "string", int: "integer", float: "number"}


@dataclass(frozen=True)
class Task:
    text: str
    answer: dict[str, Any]

    @property
    def prompt(self) -> list[dict[str, str]]:
        keys = ", ".join(f'"{key}"' for key in self.answer)
        return [{"role": "user", "content": f"{self.text}\n\nReturn a JSON object with the keys {keys} for this text."}]

    @property
    def schema(self) -> dict[str, Any]:
        fields = {key: {"type": _TYPES[type(value)]} for key, value in self.answer.items()}
        return {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}

    def fields_right(self, reply: str) -> int:
        """Marks a reply leniently, to be fair to a free one: it reads the first object in any prose, and "7" is 7."""
        found = {}
        for start in (at for at, character in enumerate(reply) if character == "{"):
            with suppress(ValueError):
                found = json.JSONDecoder().raw_decode(reply, start)[0]
                break
        return sum(_plain(found.get(key)) == _plain(value) for key, value in self.answer.items())


def _plain(value: object) -> object:
    with suppress(ValueError):
        return float(str(value))
    return str(value).casefold()


def tasks(count: int, seed: int = 0) -> list[Task]:
    rng, made = random.Random(seed), []
    for index in range(count):
        name, (city, other), number = rng.choice(_NAMES), rng.sample(_CITIES, 2), rng.randint(21, 69)
        job, item, title = rng.choice(_JOBS), rng.choice(_GOODS), rng.choice(_TITLES)
        year, price = rng.randint(1950, 2020), rng.randint(500, 9999) / 100
        email = f"{job}{number}@example.org"
        kinds: list[tuple[str, dict[str, Any]]] = [
            (
                "{name} is {age} and works as a {job} in {city}.",
                {"name": name, "age": number, "job": job, "city": city},
            ),
            (
                "We sold {quantity} units of the {product} at {price:.2f} euros each.",
                {"product": item, "quantity": number, "price": price},
            ),
            ("{author} published the novel {title} in {year}.", {"title": title, "author": name, "year": year}),
            (
                "The flight from {origin} to {destination} leaves from gate {gate}.",
                {"origin": city, "destination": other, "gate": number},
            ),
            ("Write to {name} of our {city} office at {email}.", {"name": name, "email": email, "city": city}),
            (
                "In {city} it is {temperature} degrees, with {humidity} percent humidity.",
                {"city": city, "temperature": number - 30, "humidity": rng.randint(20, 95)},
            ),
        ]
        text, answer = kinds[index % len(kinds)]
        made.append(Task(text.format(**answer), answer))
    return made

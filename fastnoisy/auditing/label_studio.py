"""Suspects as Label Studio tasks, and its JSON export as decisions."""

import json
from collections.abc import Iterator
from typing import Any
from xml.sax.saxutils import quoteattr

from fastnoisy.errors import FastnoisyError
from fastnoisy.storage.ownership import peek
from fastnoisy.storage.urls import Place

_ACTIONS = ("drop", "junk")
"""If both are ticked, the first holds."""
_CONFIG_START = (
    '<View>\n  <Image name="image" value="$image"/>\n  <Text name="given" value="Given label: $given_label"/>\n'
)


def is_config(path: Place) -> bool:
    return peek(path).startswith(_CONFIG_START.encode())


def is_tasks(path: Place) -> bool:
    """Return whether a file holds an audit's tasks, with nobody's annotations."""
    try:
        return peek(path, 1) == b"[" and all(
            entry.keys() == {"data", "predictions"} and entry["predictions"][0]["model_version"] == "fastnoisy"
            for entry in json.loads(path.read_bytes())
        )
    except (AttributeError, LookupError, TypeError, json.JSONDecodeError, UnicodeError):
        return False


def labelling_config(classes: list[str]) -> str:
    choices = "".join(f"    <Choice value={quoteattr(name)}/>\n" for name in classes)
    actions = "".join(f'<Choice value="{action}"/>' for action in _ACTIONS)
    return (
        f'{_CONFIG_START}  <Choices name="label" toName="image" choice="single">\n{choices}  </Choices>\n'
        f'  <Choices name="action" toName="image" choice="multiple">{actions}</Choices>\n</View>\n'
    )


def task(suspect: dict[str, Any], image: str) -> dict[str, Any]:
    """The suggestion is a prediction. It becomes a decision only when someone submits it."""
    field, choice = ("action", "junk") if "junk" in suspect["kinds"] else ("label", suspect["suggested"])
    result = {"from_name": field, "to_name": "image", "type": "choices", "value": {"choices": [choice]}}
    data = {"image": image, "path": suspect["path"], "image_id": suspect["image_id"]}
    return {
        "data": data | {"given_label": suspect["given"] or ""},
        "predictions": [{"model_version": "fastnoisy", "score": suspect["error"], "result": [result]}],
    }


def decisions(tasks: Any, source: object) -> Iterator[tuple[str, str, str, str, str]]:
    """Yield (where, path, action, label, image_id) for each annotation of a JSON or JSON-MIN export."""
    try:
        for number, entry in enumerate(tasks, 1):
            for answers in _answers(entry):
                where = f"task {number}"
                path = str(entry.get("data", entry)["path"])
                image_id = str(entry.get("data", entry).get("image_id") or "")
                if ticked := [action for action in _ACTIONS if action in answers.get("action", ())]:
                    yield where, path, ticked[0], "", image_id
                else:
                    yield from ((where, path, "relabel", str(label), image_id) for label in answers.get("label", ()))
    except (AttributeError, KeyError, TypeError):
        raise FastnoisyError(
            f"{source} is not Label Studio's JSON export of an audit's tasks: a list, with a `path` in each one's data."
        ) from None


def _answers(entry: dict[str, Any]) -> list[dict[str, list[Any]]]:
    if "data" not in entry:
        values = {name: entry[name] for name in ("label", "action") if entry.get(name)}
        return [{name: value["choices"] if isinstance(value, dict) else [value] for name, value in values.items()}]
    return [
        {
            result["from_name"]: result["value"]["choices"]
            for result in annotation["result"]
            if result["type"] == "choices"
        }
        for annotation in entry.get("annotations", ())
        if not annotation.get("was_cancelled")
    ]

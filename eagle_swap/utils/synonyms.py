"""Everyday English nouns that imply a common object class, such as "sofa" for `couch` and "woman" for `person`."""

from __future__ import annotations

from collections.abc import Sequence

# A noun is listed only if its usual sense implies the class, so "seat", "notebook", "desk" and "baby" are not.
_SYNONYMS_BY_CLASS = {
    "airplane": "plane, aircraft, jet",
    "bicycle": "bike",
    "bird": "duck, pigeon, seagull, goose",
    "boat": "ship, sailboat, yacht",
    "car": "automobile, van, sedan, taxi, SUV",
    "cat": "kitten",
    "cell phone": "phone, smartphone, cellphone, mobile phone",
    "chair": "armchair, stool",
    "couch": "sofa",
    "cow": "cattle, bull",
    "cup": "mug",
    "dining table": "table",
    "dog": "puppy",
    "donut": "doughnut",
    "fire hydrant": "hydrant",
    "handbag": "purse",
    "horse": "pony",
    "motorcycle": "motorbike, bike, scooter",
    "oven": "stove",
    "person": "man, woman, boy, girl, child, kid, lady, guy, player, pedestrian, skier, surfer, rider",
    "potted plant": "houseplant",
    "refrigerator": "fridge",
    "sandwich": "burger, hamburger",
    "sheep": "lamb",
    "sports ball": "ball",
    "suitcase": "luggage",
    "tennis racket": "racket",
    "traffic light": "traffic signal",
    "train": "locomotive",
    "tv": "television, monitor",
}


def find_synonyms(class_names: Sequence[str]) -> dict[str, list[int]]:
    """Return the synonyms of `class_names`, each with the indices of the classes that it may refer to.

    Those include every class whose name ends with the synonym, as `coffee table` does with "table". A synonym that is
    itself one of `class_names` is omitted.
    """
    names = [name.lower() for name in class_names]
    synonyms_by_index = [_SYNONYMS_BY_CLASS[name].split(", ") if name in _SYNONYMS_BY_CLASS else [] for name in names]
    return {
        synonym: [
            index
            for index, name in enumerate(names)
            if synonym in synonyms_by_index[index] or name.endswith(f" {synonym.lower()}")
        ]
        for synonyms in synonyms_by_index
        for synonym in synonyms
        if synonym.lower() not in names
    }

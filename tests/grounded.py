"""Model-written RAG rows with a planted wrong word."""

import numpy as np
import pandas as pd

PEOPLE = ["Ann", "Bob", "Cleo", "Dev", "Eli", "Fay", "Gus", "Hana"]
CITIES = ["Paris", "Tokyo", "Lima", "Oslo", "Cairo", "Quito", "Delhi", "Rome", "Bern", "Accra"]


def rows(count=40, seed=0, wrong_share=0.5, padding=""):
    """Two answers to each context. A wrong one names a city that its context does not."""
    random, records = np.random.default_rng(seed), []
    for case in range(count):
        people, cities = random.permutation(PEOPLE)[:3], random.permutation(CITIES)
        facts = [f"{who} lives in {city}." for who, city in zip(people, cities, strict=False)]
        for _ in range(2):
            said, spans = list(random.permutation(facts)), []
            if random.random() < wrong_share:
                at = random.integers(3)
                said[at] = f"{said[at].rpartition(' ')[0]} {cities[-1]}."
                start = " ".join(said).index(cities[-1])
                spans = [[start, start + len(cities[-1])]]
            records.append(
                {
                    "prompt": "Who lives where?",
                    "context": f"File {seed}-{case}. {padding}{' '.join(facts)}",
                    "response": " ".join(said),
                    "spans": spans,
                    "half": "ab"[case % 2],
                }
            )
    return pd.DataFrame(records)


def wrong_words(frame):
    pairs = zip(frame["response"], frame["spans"], strict=True)
    return [[text[start:end] for start, end in spans] for text, spans in pairs]

"""Generated text with sentences and paragraphs, and no meaning."""

from random import Random

_SYLLABLES = [consonant + vowel for consonant in "bdfgklmnprstvz" for vowel in "aeiou"]


def word(random: Random, syllables: int = 0) -> str:
    return "".join(random.choices(_SYLLABLES, k=syllables or random.randint(1, 4)))


def prose(random: Random, size: int) -> str:
    """Exactly `size` characters of ASCII."""
    sentences, length = [], 0
    while length < size:
        words = " ".join(word(random) for _ in range(random.randint(4, 20)))
        sentences.append(words.capitalize() + random.choice([". ", ". ", "? ", ". ", ".\n\n"]))
        length += len(sentences[-1])
    return "".join(sentences)[:size]

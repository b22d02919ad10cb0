"""Parallel sentences and a lookup-based translator, with which a test controls every hypothesis."""

from functools import partial
from pathlib import Path
from types import SimpleNamespace

from mmnmt.corpus.languages import find_language

SENTENCES = {
    "en": [
        "We worked in the garden all day yesterday.",
        "My brother would like to buy a new bicycle.",
        "The children are already sleeping in their room.",
        "I do not know where she left the keys.",
    ],
    "de": [
        "Wir haben gestern den ganzen Tag im Garten gearbeitet.",
        "Mein Bruder möchte ein neues Fahrrad kaufen.",
        "Die Kinder schlafen schon in ihrem Zimmer.",
        "Ich weiß nicht, wo sie die Schlüssel gelassen hat.",
    ],
    "fr": [
        "Nous avons travaillé dans le jardin toute la journée hier.",
        "Mon frère voudrait acheter un nouveau vélo.",
        "Les enfants dorment déjà dans leur chambre.",
        "Je ne sais pas où elle a laissé les clés.",
    ],
    "tlh": ["wa'Hu' Du'Daq mavum.", "Duj chu' je' neH loDnI'wI'.", "pa'chajDaq Qong puqpu'.", "Daq vISovbe'."],
}
SENTENCE_INDICES = {line: index for lines in SENTENCES.values() for index, line in enumerate(lines)}


def write_test_set(directory, languages, split="test", sentences=SENTENCES):
    directory.mkdir(exist_ok=True)
    for language in languages:
        (directory / f"{split}.{language}").write_text("".join(f"{line}\n" for line in sentences[language]), "utf-8")
    return str(directory)


def translate_correctly(source, target, index):
    return SENTENCES[target][index]


class FakeTranslator:
    """A `Translator` trained to and from English, with `pair_counts` training pairs for each other language.

    `translate_line(source, target, index)` translates `SENTENCES[source][index]`. Unknown lines are copied.
    """

    def __init__(self, translate_line=translate_correctly, pair_counts=None):
        pair_counts = pair_counts or {"de": 900, "fr": 100}
        self.translate_line, self.languages, self.calls = translate_line, ("en", *pair_counts), []
        directions = [
            {"source": source, "target": target, "pairs": count, "share": 0.5 / len(pair_counts)}
            for language, count in pair_counts.items()
            for source, target in [("en", language), (language, "en")]
        ]
        self.resolve_pivot = partial(find_language, available=self.languages)
        self.model = SimpleNamespace(path=Path("run"), directions=directions, history=[], config=None)

    def translate_mixed(self, lines, to, beam_size, images, protect):
        self.protect = protect
        self.calls.append((to, lines, beam_size))
        return [
            self.translate_line(source, to, SENTENCE_INDICES[line]) if line in SENTENCE_INDICES else line
            for line, source in lines
        ]

"""A synthetic multimodal corpus: scenes, noisy region features, and two languages that share no words or images.

A scene consists of an actor, an action, an object and a location. Word frequencies are Zipfian and each action has its
own distribution of actors, objects and locations, so co-occurrence statistics alone carry some alignment signal. The
languages differ in word order. An image does not determine its caption: it contains distractors, may omit a region,
never encodes the time, and does not indicate which optional attributes are mentioned.
"""

from dataclasses import dataclass
from itertools import product
from pathlib import Path

import numpy as np

from mmnmt.visual.store import write_features

LANGUAGES = ("qaa", "qab")  # from the range that ISO 639 reserves for private use
ALPHABETS = {"qaa": ("bdgklm", "aei"), "qab": ("prstvz", "ouy")}
MENTION_PROBABILITIES = {"color": 0.5, "location": 0.6, "time": 0.5}
FEATURE_DIM = 64
NOISE_STD = 1.5  # each attribute of a region contributes a variance of 1
MISS_PROBABILITY = 0.1  # of omitting a region
DISTRACTOR_COUNT_RANGE = (2, 5)

type Concept = tuple[str, int]  # category and index, such as ("color", 3)


@dataclass(frozen=True)
class ConceptCounts:
    actor: int = 24
    object: int = 24
    action: int = 16
    color: int = 10
    location: int = 10
    count: int = 3
    time: int = 3
    particle: int = 3


@dataclass(frozen=True)
class Entity:
    noun: Concept
    color: Concept
    count: Concept
    color_mentioned: bool


@dataclass(frozen=True)
class Scene:
    actor: Entity
    object: Entity
    action: Concept
    location: Concept
    location_mentioned: bool
    time: Concept | None


class SceneGenerator:
    def __init__(self, concept_counts: ConceptCounts, seed: int) -> None:
        self.rng = rng = np.random.default_rng(seed)
        sizes = vars(concept_counts)
        concepts = [(category, index) for category, count in sizes.items() for index in range(count)]
        self.embeddings = dict(zip(concepts, rng.normal(size=(len(concepts), FEATURE_DIM)), strict=True))
        self.words = {}
        for language, letters in ALPHABETS.items():
            word_forms = rng.permutation(["".join(word) for word in product(*letters, *letters)])
            self.words[language] = dict(zip(concepts, word_forms.tolist(), strict=False))
        self.frequencies = {
            category: _normalize_weights(1 / np.arange(2, count + 2)) for category, count in sizes.items()
        }
        self.conditionals = {
            (condition, category): _normalize_weights(self.frequencies[category] * rng.gamma(0.7, size=sizes[category]))
            for condition in concepts
            for category in {"action": ("actor", "object", "location"), "actor": ("color",), "object": ("color",)}.get(
                condition[0], ()
            )
        }

    def sample_scene(self) -> Scene:
        action = self._sample_concept("action")
        actor, object_ = (
            self._sample_entity(self._sample_concept(category, action)) for category in ("actor", "object")
        )
        time = self._sample_concept("time") if self._sample_mention("time") else None
        return Scene(
            actor, object_, action, self._sample_concept("location", action), self._sample_mention("location"), time
        )

    def sample_features(self, scene: Scene) -> np.ndarray:
        """Return [region_count, FEATURE_DIM] features in random order. Only the actor's region encodes the action."""
        scene_regions = [
            self._embed_entity(scene.actor) + self.embeddings[scene.action],
            self._embed_entity(scene.object),
            self.embeddings[scene.location],
        ]
        regions = [region for region in scene_regions if self.rng.random() >= MISS_PROBABILITY]
        for category in self.rng.choice(["actor", "object"], self.rng.integers(*DISTRACTOR_COUNT_RANGE)).tolist():
            regions.append(self._embed_entity(self._sample_entity(self._sample_concept(category))))
        return self.rng.permutation(regions) + self.rng.normal(0, NOISE_STD, (len(regions), FEATURE_DIM))

    def format_caption(self, scene: Scene, language: str) -> str:
        """Return the caption of `scene`. qaa is SVO, as in `today two red dog chase a ball in park`.

        qab is SOV and has no indefinite article, as in `park in dog red two GA ball O chase today`.
        """
        actor, object_ = (
            [entity.count, entity.color if entity.color_mentioned else None, entity.noun]
            for entity in (scene.actor, scene.object)
        )
        location = [("particle", 0), scene.location] if scene.location_mentioned else []
        if language == LANGUAGES[0]:
            concepts = [scene.time, *actor, scene.action, *object_, *location]
        else:
            phrases = [*location[::-1], *actor[::-1], ("particle", 1), *object_[::-1], ("particle", 2)]
            concepts = [concept for concept in (*phrases, scene.action, scene.time) if concept != ("count", 0)]
        return " ".join(self.words[language][concept] for concept in concepts if concept)

    def _sample_concept(self, category: str, condition: Concept | None = None) -> Concept:
        probabilities = self.conditionals[condition, category] if condition else self.frequencies[category]
        return category, int(self.rng.choice(len(probabilities), p=probabilities))

    def _sample_mention(self, category: str) -> bool:
        return bool(self.rng.random() < MENTION_PROBABILITIES[category])

    def _sample_entity(self, noun: Concept) -> Entity:
        return Entity(
            noun, self._sample_concept("color", noun), self._sample_concept("count"), self._sample_mention("color")
        )

    def _embed_entity(self, entity: Entity) -> np.ndarray:
        return self.embeddings[entity.noun] + self.embeddings[entity.color] + self.embeddings[entity.count]


def _normalize_weights(weights: np.ndarray) -> np.ndarray:
    return weights / weights.sum()


def write_synthetic_corpus(
    directory: Path, concept_counts: ConceptCounts, caption_count: int, pair_count: int, seed: int
) -> None:
    """Write `text` (disjoint monolingual captions), `pairs` (parallel evaluation sets) and `features` (all images)."""
    generator = SceneGenerator(concept_counts, seed)
    images: dict[str, np.ndarray] = {}

    def write_split(path: Path, count: int, languages: tuple[str, ...], image_list_suffix: str) -> None:
        scenes = {f"{len(images) + index}.jpg": generator.sample_scene() for index in range(count)}
        images.update({name: generator.sample_features(scene) for name, scene in scenes.items()})
        write_lines(path.with_suffix(image_list_suffix), list(scenes))
        for language in languages:
            write_lines(
                path.with_suffix(f".{language}"),
                [generator.format_caption(scene, language) for scene in scenes.values()],
            )

    for language in LANGUAGES:
        for split, count in (("train", caption_count), ("valid", caption_count // 20)):
            write_split(directory / "text" / split, count, (language,), f".{language}.images")
    for split in ("valid", "test"):
        write_split(directory / "pairs" / split, pair_count, LANGUAGES, ".images")
    write_features(directory / "features", images.items(), "generated")


def write_lines(path: Path, lines: list[str]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")

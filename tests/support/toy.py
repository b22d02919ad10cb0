"""Toy languages that a tiny model learns in seconds, and helpers that run the installed commands."""

import os
import random
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]

# A meaning is an index into each language's word list. French also reverses the word order.
WORDS = {
    "en": ["cat", "dog", "bird", "fish", "horse", "red", "blue", "green", "small", "big", "runs", "sleeps"],
    "de": ["katze", "hund", "vogel", "forelle", "pferd", "rot", "blau", "grün", "klein", "groß", "rennt", "schläft"],
    "fr": ["chat", "chien", "oiseau", "poisson", "cheval", "rouge", "azur", "vert", "petit", "grand", "court", "dort"],
    "ru": ["кот", "пёс", "птица", "рыба", "конь", "красный", "синий", "зелёный", "малый", "большой", "бежит", "спит"],
    # Absent from the toy corpus, for tests of `mmnmt extend`:
    "el": [
        "γάτα",
        "σκύλος",
        "πουλί",
        "ψάρι",
        "άλογο",
        "κόκκινο",
        "μπλε",
        "πράσινο",
        "μικρό",
        "μεγάλο",
        "τρέχει",
        "ύπνος",
    ],
    "uk": ["кіт", "пес", "птах", "риба", "кінь", "червоний", "синій", "зелений", "малий", "великий", "біжить", "спить"],
}
WORDS["eng"] = WORDS["en"]
TRAINING_PAIR_COUNTS = {"de": 1500, "fr": 1000, "ru": 300}
SMALL_MODEL_FLAGS = ["--arch", "mmnmt_tiny", "--width", "64", "--feed-forward-width", "128"]


def render_sentence(row, language):
    """Return the text of `row` in `language`. Integers are meanings, and strings are copied verbatim."""
    words = [WORDS[language][meaning] if isinstance(meaning, int) else meaning for meaning in row]
    return " ".join(reversed(words) if language == "fr" else words)


def sample_meanings(count, seed):
    rng = random.Random(seed)
    return [rng.sample(range(12), rng.randint(3, 5)) for _ in range(count)]


def write_parallel_files(directory, split, languages, rows):
    directory.mkdir(parents=True, exist_ok=True)
    for language in languages:
        text = "".join(render_sentence(row, language) + "\n" for row in rows)
        (directory / f"{split}.{'-'.join(languages)}.{language}").write_text(text, encoding="utf-8")


def write_corpus(directory):
    """Write an English-centric corpus with de, fr and ru. The pair de-fr has only validation and test splits."""
    for language, count in TRAINING_PAIR_COUNTS.items():
        write_parallel_files(directory, "train", (language, "en"), sample_meanings(count, language))
    for split in ("valid", "test"):
        for languages in [*((language, "en") for language in TRAINING_PAIR_COUNTS), ("de", "fr")]:
            write_parallel_files(directory, split, languages, sample_meanings(20, split))
    return directory


def run_command(command, *arguments, stdin=None, check=True, cwd=ROOT, env=None):
    """Run an installed `command` on the CPU with one thread. If `check`, assert that it exits with status 0."""
    argv = [str(Path(sys.executable).with_name(command)), *map(str, arguments)]
    environment = {**os.environ, "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": "", **(env or {})}
    result = subprocess.run(argv, input=stdin, capture_output=True, text=True, cwd=cwd, env=environment, timeout=600)
    assert not check or result.returncode == 0, result.stderr[-4000:]
    return result


def run_fairseq(command, data, *flags, **options):
    return run_command(f"fairseq-{command}", data, "--user-dir", "mmnmt", "--task", "mmnmt", *flags, **options)


def get_training_flags(max_update):
    return [
        *SMALL_MODEL_FLAGS, "--criterion", "mmnmt", "--optimizer", "muon", "--lr", "5e-3", "--dropout", "0",
        "--lr-scheduler", "polynomial_decay", "--warmup-updates", "20",
        "--max-update", str(max_update), "--max-tokens", "512", "--precision", "fp32", "--log-format", "json",
        "--validate-interval", "1000", "--save-interval", "1000", "--no-epoch-checkpoints",
    ]  # fmt: skip

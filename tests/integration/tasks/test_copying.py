"""The restricted output layer must still copy names and numbers that a target language's training text lacks."""

import random

from mmnmt import Translator
from mmnmt.data.prepare import Options, prepare
from mmnmt.storage.resources import PACKAGE_DIRECTORY
from tests.support import runs, toy

SYLLABLES = [consonant + vowel for consonant in "bdkmtz" for vowel in "aiou"]
NAMES = [(first + second).title() for first in SYLLABLES for second in SYLLABLES]
NUMBERS = [str(number) for number in range(100, 1000)]


def generate_rows(count, seed, words):
    rng = random.Random(seed)
    return [[*row[:1], rng.choice(words), *row[1:2]] for row in toy.sample_meanings(count, seed)]


def test_shortlist_copies_unseen_names_and_numbers_as_well_as_full_output_layer(tmp_path):
    words = NAMES + NUMBERS
    random.Random(0).shuffle(words)
    russian_words, german_words, unseen_words = words[:400], words[400:1300], words[1300:]
    toy.write_parallel_files(
        tmp_path / "corpus", "train", ("de", "en"), generate_rows(3000, 1, russian_words + german_words)
    )
    toy.write_parallel_files(tmp_path / "corpus", "train", ("en", "ru"), generate_rows(1500, 2, russian_words))
    prepare([tmp_path / "corpus"], tmp_path / "data", Options(vocab_size=520, valid_size=0, workers=1))
    test_rows = generate_rows(100, 3, german_words) + generate_rows(100, 4, unseen_words)

    def measure_copy_rate(name, *flags):
        base_flags = [tmp_path / "data", "--user-dir", PACKAGE_DIRECTORY, "--task", "mmnmt"]
        base_flags += ["--save-dir", tmp_path / name]
        training_flags = [*toy.get_training_flags(300), "--cpu", "--disable-validation", "--directions", "en-*"]
        runs.run_command([str(argument) for argument in (*base_flags, *training_flags, *flags)])
        hypotheses = Translator(tmp_path / name).translate(
            [toy.render_sentence(row, "en") for row in test_rows], to="ru"
        )
        return sum(row[1] in line.split() for row, line in zip(test_rows, hypotheses, strict=True)) / len(test_rows)

    restricted, full = measure_copy_rate("restricted"), measure_copy_rate("full", "--full-output-layer")
    assert restricted > 0.8
    assert restricted > full - 0.03

"""The effect of the training data augmentation on translation quality, and its cost in the reader thread.

    python -m benchmarks.augmentation quality CORPUS MODEL [MODEL ...]
    python -m benchmarks.augmentation speed DATA

`quality` translates the files `valid.en-XX.en` of CORPUS. `speed` reads the training split of the prepared DATA.
"""

import argparse
import re
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from sacrebleu.metrics import CHRF

from mmnmt import Translator
from mmnmt.data.augmentation import AugmentationConfig, Augmenter
from mmnmt.data.dataset import BinarizedDataset
from mmnmt.data.mixture import DEFAULT_TEMPERATURE, Mixture
from mmnmt.data.sampler import BatchSampler
from mmnmt.data.sizing import UpdateSize
from mmnmt.inference.backend import translate_token_ids

NUMBER = re.compile(r"[0-9]+")
IDENTIFIER = re.compile(r"\b[A-Za-z]+[0-9_][A-Za-z0-9_]*\b|\b[A-Za-z]+[A-Z][A-Za-z]*\b")
SPEED_CONFIGS = {
    "none": None,
    "--uppercase-prob 0.05": AugmentationConfig(uppercase_probability=0.05),
    "--titlecase-prob 0.02": AugmentationConfig(titlecase_probability=0.02),
    "--copy-prob 0.2": AugmentationConfig(copy_probability=0.2),
    "all three": AugmentationConfig(0.05, 0.02, 0.2),
}


def format_recall(pattern: re.Pattern[str], outputs: Sequence[str], *texts: Sequence[str]) -> str:
    """Return the fraction of the matches of `pattern` that all of `texts` have in a line and `outputs` has too."""
    found_count = total_count = 0
    for output, first, *others in zip(outputs, *texts, strict=True):
        expected = Counter(pattern.findall(first))
        for other in others:
            expected &= Counter(pattern.findall(other))
        found_count += (expected & Counter(pattern.findall(output))).total()
        total_count += expected.total()
    return f"{found_count / max(total_count, 1):.1%} of {total_count}"


def translate_lines(translator: Translator, lines: Sequence[str], target: str, process_text: bool) -> list[str]:
    """Translate English `lines`. `process_text` adds segmentation and truecasing, which hide the model's errors."""
    if process_text:
        return translator.translate(lines, to=target, source="en")
    vocabulary = translator.model.vocabulary
    return vocabulary.decode(translate_token_ids(translator.backend, vocabulary.encode(lines, "en"), target, 4))


def measure_quality(corpus: Path, models: Sequence[Path], process_text: bool) -> None:
    """Print a row for each model and target language. Identifiers count only if the reference copies them."""
    print("model | target | chrF | lowercased chrF of normal, upper-case, title-case input", end=" | ")
    print("source numbers in the output (in the reference) | identifiers")
    for model in models:
        translator = Translator(model)
        for source_path in sorted(corpus.glob("valid.en-*.en")):
            target = source_path.stem.partition("-")[2]
            paths = source_path, source_path.with_suffix(f".{target}")
            sources, references = (path.read_text().removesuffix("\n").split("\n") for path in paths)
            upper = [line.upper() for line in sources]
            title = [" ".join(word[:1].title() + word[1:] for word in line.split(" ")) for line in sources]
            outputs = [translate_lines(translator, lines, target, process_text) for lines in (sources, upper, title)]
            scores = [CHRF(lowercase=True).corpus_score(lines, [references]).score for lines in outputs]
            cells = (
                str(model),
                target,
                f"{CHRF().corpus_score(outputs[0], [references]).score:.1f}",
                ", ".join(f"{score:.1f}" for score in scores),
                f"{format_recall(NUMBER, outputs[0], sources)} ({format_recall(NUMBER, references, sources)})",
                format_recall(IDENTIFIER, outputs[0], sources, references),
            )
            print(*cells, sep=" | ", flush=True)


def measure_speed(directory: Path, max_tokens: int, batch_count: int) -> None:
    """Print the target tokens per CPU second of reading and augmenting, from empty caches, and the batch sizes."""
    dataset = BinarizedDataset(directory)
    split, vocabulary = dataset.get_split("train"), dataset.vocabulary
    mixture = Mixture(np.array([direction.pair.record_count for direction in split.directions]), DEFAULT_TEMPERATURE)
    sampler = BatchSampler(split, split.directions, vocabulary.languages, mixture, UpdateSize(max_tokens, 1, 32), 1)
    for name, config in SPEED_CONFIGS.items():
        augmenter = config and Augmenter(vocabulary, config)
        state, rng, token_counts, start = sampler.initial_state, np.random.default_rng(0), [], time.process_time()
        for _ in range(batch_count):
            (batch,), state = sampler.sample_update(state)
            examples = sampler.read_examples(batch)
            if augmenter:
                is_eligible = np.ones(len(examples), bool)
                examples = augmenter.augment_examples(
                    examples, sampler.source_languages[batch.buckets], is_eligible, rng
                )
            token_counts.append(examples.target_token_count)
        rate = sum(token_counts) / (time.process_time() - start)
        print(f"{name} | {rate:,.0f} tokens/s | {min(token_counts)} to {max(token_counts)} tokens", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    quality, speed = commands.add_parser("quality"), commands.add_parser("speed")
    quality.add_argument("corpus", type=Path)
    quality.add_argument("models", type=Path, nargs="+")
    quality.add_argument("--process-text", action="store_true", help="translate as `mmnmt translate` does")
    speed.add_argument("data", type=Path)
    speed.add_argument("--max-tokens", type=int, default=65536)
    speed.add_argument("--batches", type=int, default=100)
    arguments = parser.parse_args()
    if arguments.command == "quality":
        measure_quality(arguments.corpus, arguments.models, arguments.process_text)
    else:
        measure_speed(arguments.data, arguments.max_tokens, arguments.batches)


if __name__ == "__main__":
    main()

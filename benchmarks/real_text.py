"""How well a model translates markup, numbers, upper case and paragraphs, and how well sentence splitters split.

    python -m benchmarks.real_text model MODEL CORPUS de ru [--split valid]
    python -m benchmarks.real_text splitters FILE...

CORPUS has files such as `test.en-de.en` with inline HTML; the plain text is derived from them. Each FILE has one
sentence per line and its language code as a part of its name. `splitters` needs `pip install icu4py pysbd yasbd-lib`.
"""

import argparse
import html
import re
import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import accumulate, batched
from pathlib import Path
from statistics import fmean

from sacrebleu import CHRF
from tabulate import tabulate

from mmnmt import Translator
from mmnmt.corpus.languages import get_base_language
from mmnmt.corpus.lines import read_lines
from mmnmt.text.segmentation import split_segments
from mmnmt.text.spans import find_spans

TAG_PATTERN = re.compile(r"<[^>]*>")
NUMBER_PATTERN = re.compile(r"\d+")
PARAGRAPH_SIZE = 5
MIN_RELATIVE_SIMILARITY, MIN_ABSOLUTE_SIMILARITY = 0.8, 0.5

type Translate = Callable[[Sequence[str]], list[str]]


def strip_markup(text: str) -> str:
    return " ".join(html.unescape(TAG_PATTERN.sub("", text)).split())


def compute_chrf(hypotheses: Sequence[str], references: Sequence[str], lowercase: bool = False) -> float:
    return CHRF(lowercase=lowercase).corpus_score(hypotheses, [references]).score


def parse_elements(text: str) -> list[tuple[str, str]] | None:
    """Return the opening tag and the plain content of each tag pair, or None if the tags are not well nested."""
    elements, stack = [], list[re.Match[str]]()
    for tag in re.finditer(r"<(/?)(?!(?:br|img|input|wbr)\b)(\w+)[^>]*(?<!/)>", text):
        if not tag[1]:
            stack.append(tag)
        elif not stack or (opening := stack.pop())[2] != tag[2]:
            return None
        else:
            elements.append((opening[0], strip_markup(text[opening.end() : tag.start()])))
    return None if stack else elements


def is_markup_kept(source: str, output: str) -> bool:
    """Return whether `output` has the tags and other spans of `source`, well nested if those of `source` are."""
    return (
        Counter(TAG_PATTERN.findall(source)) == Counter(TAG_PATTERN.findall(output))
        and not Counter(span.text for span in find_spans(source)) - Counter(span.text for span in find_spans(output))
        and (parse_elements(output) is not None or parse_elements(source) is None)
    )


def count_trigrams(text: str) -> Counter[str]:
    padded = f" {text.casefold()} "
    return Counter(padded[index : index + 3] for index in range(len(padded) - 2))


def compute_similarity(text: str, trigrams: Counter[str]) -> float:
    """Return the F1 of the character trigrams of `text` against `trigrams`."""
    own = count_trigrams(text)
    return 2 * (own & trigrams).total() / (own.total() + trigrams.total())


def score_placements(source: str, output: str, reference: str) -> Iterable[tuple[bool, bool, bool]]:
    """Yield for each non-empty tag pair that `source` and `reference` share: is it partial, placed, and similar?

    It is partial unless it encloses the whole line. It is placed if its content in `output` is similar to that in
    `reference` at all, and nearly as much as the best range of words in `output` is. It is similar if that holds in
    absolute terms, which also requires a good translation.
    """
    available = Counter(tag for tag, content in parse_elements(source) or () if content)
    candidates, plain = parse_elements(output) or [], strip_markup(output)
    words = [word.span() for word in re.finditer(r"\w+|\S", plain)]
    for tag, content in parse_elements(reference) or ():
        if not content or available[tag] <= 0:
            continue
        available[tag] -= 1
        trigrams = count_trigrams(content)
        matches = [(compute_similarity(text, trigrams), text) for other, text in candidates if other == tag]
        similarity, text = max(matches, default=(0.0, ""))
        if matches:
            candidates.remove((tag, text))
        ranges = (plain[start:end] for start, _ in words for _, end in words if 0 < end - start < 2 * len(content) + 20)
        is_partial = content != strip_markup(reference)
        is_placed = (similarity > 0 and not is_partial and text == plain) or 0 < similarity >= (
            MIN_RELATIVE_SIMILARITY * max((compute_similarity(range_, trigrams) for range_ in ranges), default=0)
        )
        yield is_partial, is_placed, similarity >= MIN_ABSOLUTE_SIMILARITY


def measure_markup(translate: Translate, sources: Sequence[str], references: Sequence[str]) -> dict[str, float]:
    rows = [(source, reference) for source, reference in zip(sources, references, strict=True) if find_spans(source)]
    sources, references = [source for source, _ in rows], [reference for _, reference in rows]
    outputs, plain_references = translate(sources), list(map(strip_markup, references))
    placements = [score for row in zip(sources, outputs, references, strict=True) for score in score_placements(*row)]
    return {
        "lines with tags or placeholders": len(rows),
        "  % with all kept and well nested": 100 * fmean(map(is_markup_kept, sources, outputs)),
        "  chrF without the tags": compute_chrf(list(map(strip_markup, outputs)), plain_references),
        "  chrF of their plain text": compute_chrf(translate(list(map(strip_markup, sources))), plain_references),
        "tag pairs": len(placements),
        "  % placed": 100 * fmean(is_placed for _, is_placed, _ in placements),
        "  % placed, of the partial pairs": 100 * fmean(placed for is_partial, placed, _ in placements if is_partial),
        "  % similar to the reference's": 100 * fmean(is_similar for _, _, is_similar in placements),
    }


def measure_plain_text(translate: Translate, sources: Sequence[str], references: Sequence[str]) -> dict[str, float]:
    outputs = translate(sources)
    numbers = [[Counter(NUMBER_PATTERN.findall(line)) for line in lines] for lines in (sources, outputs, references)]
    number_count = sum(map(Counter.total, numbers[0]))
    scores = {
        "chrF": compute_chrf(outputs, references),
        "numbers": number_count,
        "  % in the output": 100 * sum((a & b).total() for a, b, _ in zip(*numbers, strict=True)) / number_count,
        "  % in the reference": 100 * sum((a & c).total() for a, _, c in zip(*numbers, strict=True)) / number_count,
        "case-insensitive chrF": compute_chrf(outputs, references, lowercase=True),
        "  of upper-case input": compute_chrf(translate(list(map(str.upper, sources))), references, lowercase=True),
    }
    groups = list(batched((i for i, line in enumerate(sources) if line.endswith((".", "?", "!"))), PARAGRAPH_SIZE))
    paragraphs, joined, expected = (
        [" ".join(lines[index] for index in group) for group in groups] for lines in (sources, outputs, references)
    )
    quoted = [output.strip('"„“”«»') for output in translate([f'"{paragraph}"' for paragraph in paragraphs])]
    return scores | {
        "chrF of sentences, one by one": compute_chrf(joined, expected),
        "  in paragraphs": compute_chrf(translate(paragraphs), expected),
        "  in quoted paragraphs": compute_chrf(quoted, expected),
    }


def benchmark_model(arguments: argparse.Namespace) -> None:
    translator, columns = Translator(arguments.model), {}
    for language in arguments.languages:
        translate = partial(translator.translate, to=language, source="en", protect=not arguments.no_protect)
        stem = arguments.corpus / f"{arguments.split}.en-{language}"
        sources, references = (list(read_lines(f"{stem}.{code}")) for code in ("en", language))
        plain = list(map(strip_markup, sources)), list(map(strip_markup, references))
        columns[language] = measure_markup(translate, sources, references) | measure_plain_text(translate, *plain)
    rows = [[name, *(column[name] for column in columns.values())] for name in columns[arguments.languages[0]]]
    print(tabulate(rows, ["", *columns], floatfmt=".1f"))


def create_splitters(language: str) -> dict[str, Callable[[str], Iterable[str]]]:
    """Return the splitters that support `language`, by name."""
    import pysbd
    import sentencex
    import yasbd
    from icu4py.breakers import SentenceBreaker

    splitters: dict[str, Callable[[str], Iterable[str]]] = {
        "mmnmt": lambda text: [text[start:end] for start, end in split_segments(text, language)],
        "sentencex": partial(sentencex.segment, language),
        "icu4py": lambda text: SentenceBreaker(text, f"{language}@ss=standard"),
    }
    if language in pysbd.languages.LANGUAGE_CODES:
        splitters["pysbd"] = pysbd.Segmenter(language).segment
    if language in yasbd.get_supported_langs():
        splitters["yasbd"] = yasbd.BoundaryDetector(lang=language).segment
    return splitters


def find_boundaries(sentences: Iterable[str]) -> set[int]:
    """Return the inner boundaries of `sentences` as counts of letters and digits, which no splitter drops."""
    *inner, total = accumulate(sum(map(str.isalnum, sentence)) for sentence in sentences)
    return set(inner) - {0, total}


def benchmark_splitters(arguments: argparse.Namespace) -> None:
    """Print the recall of the joints between lines, and the other boundaries; those include true ones inside lines."""
    rows = []
    for path in arguments.files:
        language = get_base_language(path.stem if path.suffix == ".devtest" else path.suffix[1:]) or "en"
        lines = [line for line in read_lines(path) if not line.rstrip('"”»)')[-1:].isalnum() and line[-1:] not in ":,"]
        groups, separator = list(batched(lines, PARAGRAPH_SIZE)), "" if language in ("ja", "zh") else " "
        for name, split in create_splitters(language).items():
            start = time.perf_counter()
            outputs = [list(split(separator.join(group))) for group in groups]
            microseconds = 1e6 * (time.perf_counter() - start) / len(lines)
            pairs = list(zip(map(find_boundaries, outputs), map(find_boundaries, groups), strict=True))
            recall = sum(len(found & true) for found, true in pairs) / sum(len(true) for _, true in pairs)
            other_count = sum(len(found - true) for found, true in pairs)
            rows.append([path.name, name, 100 * recall, 100 * other_count / len(lines), microseconds])
    print(tabulate(rows, ["file", "splitter", "% of joints", "others per 100 lines", "µs per line"], floatfmt=".1f"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(required=True)
    model = commands.add_parser("model")
    model.add_argument("model", type=Path)
    model.add_argument("corpus", type=Path)
    model.add_argument("languages", nargs="+", help="target languages; the source is English")
    model.add_argument("--split", default="test")
    model.add_argument("--no-protect", action="store_true")
    model.set_defaults(run=benchmark_model)
    splitters = commands.add_parser("splitters")
    splitters.add_argument("files", type=Path, nargs="+")
    splitters.set_defaults(run=benchmark_splitters)
    arguments = parser.parse_args()
    arguments.run(arguments)


if __name__ == "__main__":
    main()

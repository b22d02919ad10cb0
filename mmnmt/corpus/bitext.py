"""The `Bitext` record that every corpus format is read into, and the metadata that file names provide.

File and directory names give the split and the languages. An image list is a file beside a text file that names the
image of each line; a blank line means no image.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from mmnmt.corpus.languages import is_valid_language, list_hyphen_splits
from mmnmt.corpus.lines import count_lines, get_uncompressed_name, read_lines
from mmnmt.errors import UserError

SPLIT_PATTERNS = {
    "train": re.compile(r"train(ing)?(set)?\d*"),
    "valid": re.compile(r"(valid|validation|val|(news)?dev|devel|development)(set)?\d*"),
    "test": re.compile(r"((news|dev)?test|testing|tst|eval)(set)?\d*"),
}
SIDE_INDICES = {"src": 0, "source": 0, "tgt": 1, "trg": 1, "target": 1}
# ISO 639-3 assigns most three-letter strings to a language. In file and column names these have other meanings.
NON_LANGUAGE_WORDS = frozenset(
    "all bin bpe csv dev doc ids idx key log new num old out raw ref row sgm src tag tgt tmp tmx tok trg tst tsv "  # noqa: SIM905
    "txt uid url val xml zip".split()
)
IMAGE_LIST_SUFFIX = ".images"

PairIterator = Iterator[tuple[str, ...]]


@dataclass(frozen=True)
class Bitext:
    """The sentence pairs of one corpus, split and language pair. Monolingual text has one side.

    No sentence contains a line feed.
    """

    split: str  # "train", "valid" or "test"
    languages: tuple[str, ...]
    files: tuple[Path, ...]
    # Reopens the files on each call. It must be picklable, because it is sent to worker processes.
    read_pairs: Callable[[], PairIterator] = field(compare=False, repr=False)
    image_list_path: Path | None = None

    def read_pairs_with_images(self) -> PairIterator:
        """Yield each pair with its image name appended, or an empty string if it has no image."""
        if self.image_list_path is None:
            return ((*pair, "") for pair in self.read_pairs())
        return _append_image_names(self.read_pairs(), self.image_list_path, self.files[0])


class NotACorpusError(Exception):
    """A file is in no supported corpus format. The message is the reason, and is printed after the file name."""


def replace_line_breaks(text: str) -> str:
    """Return `text` with each CRLF or LF replaced by a space."""
    return text.replace("\r\n", " ").replace("\n", " ")


def is_language_code(word: str) -> bool:
    """Return whether `word`, as part of a file or column name, denotes a language."""
    return word.casefold() not in NON_LANGUAGE_WORDS and is_valid_language(word)


def parse_split_name(word: str) -> str | None:
    """Return the split that `word` denotes (`dev` gives `valid`), or None."""
    return next((split for split, pattern in SPLIT_PATTERNS.items() if pattern.fullmatch(word.casefold())), None)


def infer_split(name: str, directories: Sequence[str]) -> str:
    """Return the split of the last split word in `name`, else of the innermost of `directories`, else `train`."""
    words = [*directories, *re.split(r"[\W_]+", name)]
    return next(filter(None, map(parse_split_name, reversed(words))), "train")


def infer_language_pair(name: str, directories: Sequence[str]) -> tuple[str, str] | None:
    """Return the languages in a `name` like `train.de-en` or `news_de_en`, or in a directory like `de-en`, or None."""
    for part in [*reversed(name.split(".")), *reversed(directories[-2:])]:
        words = re.split(r"([-_])", part)
        ends = range(len(words), 0, -2)
        spans = sorted(("".join(words[start:end]) for end in ends for start in range(0, end, 2)), key=len, reverse=True)
        for span in spans if part not in directories else [part]:
            for first, second in list_hyphen_splits(span) or [span.partition("_")[::2]]:
                if _is_simple_language_code(first) and _is_simple_language_code(second) and first != second:
                    return first, second
    return None


def _is_simple_language_code(word: str) -> bool:
    """Like `is_language_code`, but reject `en-train` and `en-00001`, which are well-formed BCP 47 tags."""
    pattern = r"[a-z]{2,3}([-_][a-z]{4})?([-_]([a-z]{2}|419))?(@[a-z]+)?"
    return bool(re.fullmatch(pattern, word.casefold())) and is_language_code(word)


def find_image_list(text_path: Path) -> Path | None:
    """Return the image list of `train.de`: `train.de.images`, else `train.images` (for all languages), else None."""
    path = text_path.with_name(get_uncompressed_name(text_path))
    candidates = path.with_name(path.name + IMAGE_LIST_SUFFIX), path.with_suffix(IMAGE_LIST_SUFFIX)
    return next(filter(Path.is_file, candidates), None)


def get_shared_image_list(first_path: Path, second_path: Path, image_lists: Mapping[Path, Path | None]) -> Path | None:
    """Return the image list of two aligned text files, given each file's own in `image_lists`.

    Raises `UserError` if both have one and the contents differ.
    """
    first, second = image_lists[first_path], image_lists[second_path]
    if first and second and first != second and list(read_image_names(first)) != list(read_image_names(second)):
        raise UserError(
            f"{first_path} and {second_path} describe different images; if they are not translations, use --monolingual"
        )
    return first or second


def read_image_names(path: Path) -> Iterator[str]:
    """Yield the lines of the image list `path` without surrounding whitespace."""
    return map(str.strip, read_lines(path))


def _append_image_names(rows: Iterable[tuple[str, ...]], list_path: Path, text_path: Path) -> PairIterator:
    try:
        yield from ((*row, name) for row, name in zip(rows, read_image_names(list_path), strict=True))
    except ValueError:
        raise UserError(
            f"{text_path} has {count_lines(text_path)} lines but {list_path} has {count_lines(list_path)}; "
            "an image list needs one line per sentence"
        ) from None

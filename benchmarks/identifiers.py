"""Language coverage and error rate of a language ID library on a corpus's validation text.

    python -m benchmarks.identifiers py3langid CORPUS

The other two libraries need `pip install heliport lingua-language-detector`.
"""

import argparse
from collections import defaultdict
from collections.abc import Callable
from functools import cache
from statistics import fmean

from mmnmt.corpus.discovery import find_bitexts
from mmnmt.corpus.languages import can_identify_language, is_identified_as, normalize_language_code

Identifier = tuple[Callable[[str], bool], Callable[[str, str], bool]]  # can_identify_language, is_identified_as


@cache
def _get_language(code: str) -> str:
    return normalize_language_code(code).partition("-")[0]


def _create_identifier(labels: list[str], identify: Callable[[str], str]) -> Identifier:
    supported = set(map(_get_language, labels))
    return (
        lambda code: _get_language(code) in supported,
        lambda line, code: _get_language(identify(line)) == _get_language(code),
    )


def _load_heliport() -> Identifier:
    import heliport

    model = heliport.Identifier()
    return _create_identifier(
        list(model.get_confidence_all()), lambda line: model.identify(line, ignore_confidence=True)
    )


def _load_lingua() -> Identifier:
    import lingua

    model = lingua.LanguageDetectorBuilder.from_all_languages().build()
    codes = {language: language.iso_code_639_3.name for language in lingua.Language.all()}
    return _create_identifier(list(codes.values()), lambda line: codes.get(model.detect_language_of(line), "und"))


IDENTIFIERS = {
    "py3langid": lambda: (can_identify_language, is_identified_as),
    "heliport": _load_heliport,
    "lingua": _load_lingua,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("identifier", choices=IDENTIFIERS)
    parser.add_argument("corpus")
    arguments = parser.parse_args()
    is_supported, is_correct = IDENTIFIERS[arguments.identifier]()
    lines_by_language = defaultdict(list)
    for bitext in find_bitexts([arguments.corpus]):
        if bitext.split == "valid":
            for pair in bitext.read_pairs():
                for language, line in zip(bitext.languages, pair, strict=True):
                    lines_by_language[language].append(line)
    error_rates = {
        code: fmean(not is_correct(line, code) for line in lines_by_language[code])
        for code in sorted(lines_by_language)
        if is_supported(code)
    }
    print(*(f"{code} {error:.1%}" for code, error in error_rates.items()), sep=", ")
    mean_error = fmean(error_rates.values())
    print(f"supports {len(error_rates)} of {len(lines_by_language)} languages; mean error {mean_error:.1%}")


if __name__ == "__main__":
    main()

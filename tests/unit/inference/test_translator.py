import os
import shutil
import unicodedata
from concurrent.futures import ThreadPoolExecutor

import ctranslate2
import pytest

from mmnmt import Translator, UserError
from mmnmt.generation.length import truncate_repetition
from mmnmt.inference import ctranslate2_backend
from mmnmt.inference.backend import translate_token_ids
from mmnmt.vocab.vocabulary import BOS, EOS, PAD, UNK
from tests.support.models import (
    build_constant_transformer,
    build_random_transformer,
    generate_sentences,
    get_vocabulary,
    save_checkpoint,
)
from tests.support.text import generate_strings


@pytest.fixture
def translator(random_export):
    return Translator(random_export, threads=2)


@pytest.mark.parametrize("beam", [1, 4])
def test_translate_is_independent_of_batch(random_export, beam):
    translator = Translator(random_export, threads=1)
    lines = ["", *generate_sentences("en", 30), "  ", *generate_sentences("de", 3) * 2, ""]
    batched = translator.translate(lines, "de", beam=beam)
    assert batched == [translator.translate([line], "de", beam=beam)[0] for line in lines]
    assert [batched[index] for index in (0, 31, -1)] == ["", "  ", ""]
    assert len(set(batched)) > 20


def test_translate_splits_paragraph_into_sentences(translator):
    parts = [sentence.capitalize() + "!" for sentence in generate_sentences("ru", 4)]
    assert translator.translate([" ".join(parts)], "en") == [" ".join(translator.translate(parts, "en"))]


def test_translate_does_not_drop_end_of_long_line(translator):
    prefix = "the " * 2000
    assert len(set(translator.translate([prefix + "in, " * 9, prefix + "so, " * 9], "de", beam=1))) == 2


@pytest.mark.parametrize("protect", [True, False])
def test_translate_returns_one_output_for_any_string(translator, protect):
    lines = generate_strings(60, "translator")
    for line, output in zip(lines, translator.translate(lines, "de", beam=1, protect=protect), strict=True):
        assert output.count("\n") == line.count("\n")
        assert "\ufffd" not in output


@pytest.mark.parametrize("backend", ["ctranslate2", "torch"])
@pytest.mark.parametrize("pivot", [None, "en"])
def test_translate_keeps_spans_and_glossary_terms_with_constant_model(tmp_path, backend, pivot):
    transformer = build_constant_transformer(EOS, get_vocabulary().pieces.index("x"))
    translator = Translator(save_checkpoint(tmp_path / "checkpoint.pt", transformer))
    if backend == "torch":
        translator.backend = translator._image_backend
    (tmp_path / "terms.csv").write_text("cell;Zelle\n")
    options = {"to": "ru", "pivot": pivot, "beam": 1}
    lines = ["  <b>the %s</b> cell is at https://a.org/b"]
    (output,) = translator.translate(lines, glossary=tmp_path / "terms.csv", **options)
    assert [output.count(span) for span in ("<b>", "</b>", "%s", "Zelle", "https://a.org/b")] == [1] * 5
    assert output.startswith("  ") and [output] == translator.translate(lines, glossary={"cell": "Zelle"}, **options)
    assert "https" not in translator.translate(lines, protect=False, **options)[0]


def test_translate_ignores_decomposition_and_byte_order_mark(translator):
    lines = generate_sentences("de", 20)
    variants = ["\ufeff" + unicodedata.normalize("NFD", line) for line in lines]
    assert translator.translate(variants, "en") == translator.translate(lines, "en")


def test_translate_truecases_sentence_in_capitals(translator):
    line = " ".join(generate_sentences("en", 2))
    (expected,) = translator.translate([line.capitalize()], "de")
    assert translator.translate([line.upper()], "de") == [expected.upper()]
    assert translator.translate([line.upper()], "de", protect=False) != [expected.upper()]


def test_pivot_translates_twice_unless_it_is_source_or_target(translator):
    lines = generate_sentences("de", 4)
    direct = translator.translate(lines, "ru")
    pivoted = translator.translate(iter(lines), "ru", pivot="eng")
    assert pivoted == translator.translate(translator.translate(lines, "en"), "ru", "en") != direct
    assert translator.translate(lines, "ru", source="EN", pivot="en") == translator.translate(lines, "ru", "en")
    assert translator.translate(lines, "ru", pivot="ru") == direct


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"to": "xx"}, "unknown language 'xx'; choose from: de, en, fr, ru"),
        ({"to": "de", "source": "xx"}, "unknown language"),
        ({"to": "fra"}, "'fr' is not supported by this model; supported target languages: de, en, ru"),
        ({"to": "de", "pivot": "fr"}, "target language 'fr' is not supported"),
        ({"to": "de", "pivot": "ru"}, "pivot language 'ru' is not a source language"),
        ({"to": "de", "beam": 0}, "beam"),
    ],
)
def test_translate_validates_options_for_empty_input(translator, options, message):
    with pytest.raises(UserError, match=message):
        translator.translate([], **options)


def test_translate_rejects_string_as_lines(translator):
    with pytest.raises(TypeError, match="list of lines"):
        translator.translate("the", "de")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": "cuda:63"}, "device cuda:63 is not available"),
        ({"device": "gpu"}, "device must be cpu, cuda or cuda:N, got 'gpu'"),
        ({"compute_type": "int3"}, "float32"),
        ({"threads": 0}, "threads must be at least 1"),
    ],
)
def test_translator_rejects_invalid_settings(random_export, options, message):
    with pytest.raises(UserError, match=message):
        Translator(random_export, **options)


@pytest.mark.parametrize(
    ("driver_count", "has_torch_cuda", "compute_type", "expected"),
    [(0, False, None, "cpu"), (1, False, None, "cpu"), (1, True, None, "cuda"), (1, True, "int8", "cpu")],
)
def test_auto_selects_a_usable_gpu(random_export, monkeypatch, driver_count, has_torch_cuda, compute_type, expected):
    monkeypatch.setattr(ctranslate2, "get_cuda_device_count", lambda: driver_count)
    monkeypatch.setattr("torch.cuda.is_available", lambda: has_torch_cuda)
    monkeypatch.setattr("mmnmt.inference.torch_backend.TorchBackend", lambda *_: None)
    assert Translator(random_export, "auto", compute_type).device == expected


def translate_one_word(transformer, directory, to="de"):
    return Translator(save_checkpoint(directory / "checkpoint.pt", transformer)).translate(["the"], to)[0]


@pytest.mark.parametrize("restricted", [True, False])
def test_translate_never_generates_special_tokens(tmp_path, restricted):
    ranked_ids = (UNK, PAD, BOS, get_vocabulary().get_tag_id("ru"), EOS, get_vocabulary().pieces.index("x"))
    assert translate_one_word(build_constant_transformer(*ranked_ids, restricted_output=restricted), tmp_path) == "x"


def test_translate_applies_target_shortlist_and_truncates_repetition(tmp_path):
    transformer = build_constant_transformer(get_vocabulary().pieces.index("к"), get_vocabulary().pieces.index("x"))
    assert [translate_one_word(transformer, tmp_path, to) for to in ("ru", "de")] == ["к", "x"]


def test_translate_never_generates_line_break(tmp_path):
    assert translate_one_word(build_constant_transformer(get_vocabulary().byte_ids[ord("\n")]), tmp_path) == ""


@pytest.mark.parametrize(("length", "expected_length"), [(60, 60), (500, 104)])
def test_length_limit_is_raised_for_non_repetitive_output(translator, monkeypatch, caplog, length, expected_length):
    output = list(range(length))
    monkeypatch.setattr(translator.backend, "generate", lambda *arguments: [output[: arguments[3][0]]])
    assert translate_token_ids(translator.backend, [[5]], "de", 4) == [output[:expected_length]]
    assert ("are truncated" in caplog.text) == (expected_length < length)


@pytest.mark.parametrize(
    ("pieces", "expected"),
    [("xy" + "abc" * 9 + "a", "xyabc"), ("a" * 30, "a"), ("x1000000", "x1000000"), ("ab" * 20 + "c", "ab" * 20 + "c")],
)
def test_truncate_repetition_affects_only_trailing_repetition(pieces, expected):
    assert truncate_repetition(list(pieces)) == list(expected)


def test_cache_is_invalidated_by_new_weights_with_same_file_metadata(tmp_path):
    path, lines = tmp_path / "checkpoint_best.pt", generate_sentences("en", 3)
    file_status = save_checkpoint(path, build_random_transformer(seed=1)).stat()
    before = Translator(path).translate(lines, "de")
    path.write_bytes(save_checkpoint(tmp_path / "checkpoint_next.pt", build_random_transformer(seed=2)).read_bytes())
    os.utime(
        path, ns=(file_status.st_atime_ns, file_status.st_mtime_ns)
    )  # as `cp -p` can leave it: same inode, size and mtime
    assert (
        before
        != Translator(path).translate(lines, "de")
        == Translator(tmp_path / "checkpoint_next.pt").translate(lines, "de")
    )


def test_corrupt_cache_entry_is_rebuilt_without_writing_to_model_directory(random_export, cache_directory, tmp_path):
    export, lines = shutil.copytree(random_export, tmp_path / "export"), generate_sentences("en", 3)
    expected = Translator(export).translate(lines, "de")
    (weights,) = cache_directory.glob("*/model.bin")
    size = weights.stat().st_size
    os.truncate(weights, size // 2)
    assert Translator(export).translate(lines, "de") == expected
    assert weights.stat().st_size == size
    assert sorted(os.listdir(export)) == sorted(os.listdir(random_export))  # noqa: PTH208


def test_translator_is_thread_safe_and_limits_loaded_targets(translator, monkeypatch):
    monkeypatch.setattr(ctranslate2_backend, "MAX_LOADED_TARGETS", 2)
    targets, lines = ["de", "en", "ru"] * 2, generate_sentences("en", 4)
    with ThreadPoolExecutor(3) as pool:
        batched = list(pool.map(lambda to: translator.translate(lines, to), targets))
    assert batched == [translator.translate(lines, to) for to in targets]
    assert len(translator.backend._loaded) == 2

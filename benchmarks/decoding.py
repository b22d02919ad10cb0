"""Decoding throughput in sentences per second: mmnmt against CTranslate2, with and without vmap, and fairseq.

    python -m benchmarks.decoding CORPUS --json

The weights are random, so every system is forced to generate the same index of tokens per sentence: the mean source
length. The sentences are real text in the corpus's most frequent language. Tokenization is timed and loading is not.
Each baseline reports its best batch size and thread layout; mmnmt, which has no such settings, the better of two runs.
"""

import argparse
import json
import logging
import os
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

import ctranslate2
import numpy as np
import torch
from sentencepiece import SentencePieceProcessor

from mmnmt import Translator, UserError
from mmnmt.checkpoint.stored import StoredModel, export_model
from mmnmt.corpus.bitext import Bitext
from mmnmt.corpus.discovery import find_bitexts
from mmnmt.cpu import count_available_cores
from mmnmt.evaluation.metrics import Scorer
from mmnmt.inference.ctranslate2_backend import DEFAULT_COMPUTE_TYPE, CTranslate2Backend
from mmnmt.inference.export import export_ctranslate2
from mmnmt.inference.segmentation import encode_sentences
from mmnmt.nn.config import ARCHITECTURES, ModelConfig
from mmnmt.nn.transformer import Transformer
from mmnmt.vocab.training import parse_model, train_model
from mmnmt.vocab.vocabulary import EOS, PAD, UNK, Vocabulary

Translate = Callable[[Sequence[str], int], object]  # takes the lines and the beam size
Setting = tuple[str, Translate]  # a description, and the function to time
TARGET_LANGUAGE = "xx"
BEAM_SIZES = {"beam4": 4, "greedy": 1}
BASELINE_BATCH_SIZES = (32, 128)
FLOAT32_STRIDE = 8  # the two slow float32 baselines translate only every n-th sentence


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpus", type=Path, metavar="CORPUS")
    parser.add_argument("--json", action="store_true", help="print one line of JSON, with `ratio` last")
    parser.add_argument("--threads", type=int, default=count_available_cores())
    parser.add_argument("--arch", choices=list(ARCHITECTURES), default="mmnmt_base")
    parser.add_argument("--fast-arch", choices=list(ARCHITECTURES), default="mmnmt_fast")
    parser.add_argument("--vocab-size", type=int, default=64_000)
    parser.add_argument("--output-set", type=int, default=8_000, help="size of the shortlist, and of the vmap")
    parser.add_argument("--sentences", type=int, default=1024, help="index of sentences translated in batches")
    parser.add_argument("--single-sentences", type=int, default=12, help="index of sentences translated one at a time")
    parser.add_argument("--no-fairseq", action="store_true", help="skip fairseq's generator")
    parser.add_argument("--trained", type=Path, metavar="MODEL", help="also compare this model's chrF with float32")
    return parser.parse_args(argv)


def read_most_frequent_language(bitexts: Sequence[Bitext]) -> list[str]:
    """Return distinct lines of the language that occurs in the most `bitexts`, shuffled."""
    language = Counter(code for bitext in bitexts for code in bitext.languages).most_common(1)[0][0]
    selected = [bitext for bitext in bitexts if language in bitext.languages]
    lines = {
        pair[bitext.languages.index(language)]
        for bitext in selected
        for pair in islice(bitext.read_pairs(), 100_000 // len(selected))
    }
    return random.Random(0).sample(sorted(lines), len(lines))


def build_padded_vocabulary(lines: Sequence[str], size: int, shortlist_size: int) -> Vocabulary:
    """Train `shortlist_size` pieces on `lines`, and pad to `size` with unmatchable pieces for the other languages."""
    words = Counter(chain.from_iterable(map(str.split, lines)))
    model = parse_model(
        train_model(words, [TARGET_LANGUAGE], shortlist_size, False, "unigram", 0.9995), "the trained model"
    )
    for index in range(len(model.pieces), size):
        model.pieces.add(piece=f"\ue000{index}", score=-99)
    first_piece = UNK + 2  # after the tag
    return Vocabulary(
        model.SerializeToString(), {TARGET_LANGUAGE: np.r_[EOS, first_piece : first_piece + shortlist_size - 1]}
    )


def build_random_model(name: str, vocabulary: Vocabulary) -> StoredModel:
    architecture = ARCHITECTURES[name]
    config = ModelConfig(
        vocab_size=len(vocabulary),
        num_languages=1,
        embed_dim=architecture.embed_dim,
        encoder_layers=architecture.encoder_layers,
        decoder_layers=architecture.decoder_layers,
        ffn_dim=architecture.ffn_dim,
        num_heads=architecture.num_heads,
        attention_dim=architecture.embed_dim * architecture.attention_expansion,
    )
    torch.manual_seed(0)
    weights = Transformer(config, vocabulary).state_dict()
    return StoredModel(
        Path(name),
        vocabulary,
        config,
        [{"source": TARGET_LANGUAGE, "target": TARGET_LANGUAGE, "pairs": 1}],
        [],
        name,
        lambda: weights,
        {},
    )


def iter_mmnmt_settings(
    export_directory: Path, arguments: argparse.Namespace, length: int, batched: bool
) -> Iterator[Setting]:
    translator = Translator(export_directory, "cpu", threads=arguments.threads)
    assert isinstance(translator.backend, CTranslate2Backend)
    translator.backend.options |= {"min_decoding_length": length, "max_decoding_length": length}
    for _ in range(2):
        yield "defaults", lambda lines, beam: translator.translate(lines, TARGET_LANGUAGE, beam=beam)


def iter_ctranslate2_settings(
    directory: Path, vmap: bool, compute_type: str, arguments: argparse.Namespace, length: int, batched: bool
) -> Iterator[Setting]:
    pieces = SentencePieceProcessor(str(directory / "sentencepiece.model"))
    options = {"min_decoding_length": length, "max_decoding_length": length, "use_vmap": vmap}

    def translate_lines(engine: ctranslate2.Translator, size: int, lines: Sequence[str], beam: int) -> list[str]:
        sources = pieces.encode(lines, out_type=str, num_threads=1)
        results = engine.translate_batch(sources, beam_size=beam, max_batch_size=size, **options)
        return [pieces.decode(result.hypotheses[0]) for result in results]

    if batched:
        layouts = [(arguments.threads, 1, size) for size in BASELINE_BATCH_SIZES]
    else:
        layouts = [(1, threads, 1) for threads in sorted({1, min(4, arguments.threads), arguments.threads})]
    for workers, threads, size in layouts:
        engine = ctranslate2.Translator(
            str(directory), "cpu", compute_type=compute_type, inter_threads=workers, intra_threads=threads
        )
        yield f"{workers} workers of {threads} threads, batches of {size}", partial(translate_lines, engine, size)


def iter_fairseq_settings(
    model: StoredModel, arguments: argparse.Namespace, length: int, batched: bool
) -> Iterator[Setting]:
    """Yield the settings of the upstream Transformer, with its cache, in the generator of `fairseq-generate`."""
    from fairseq.data import Dictionary, data_utils
    from fairseq.models.transformer import TransformerModel
    from fairseq.sequence_generator import SequenceGenerator

    config, vocabulary, dictionary = model.config, model.vocabulary, Dictionary()
    for piece in vocabulary.pieces[UNK + 1 :]:
        dictionary.add_symbol(piece)
    flags = argparse.Namespace(share_all_embeddings=True)
    for side, layers in (("encoder", config.encoder_layers), ("decoder", config.decoder_layers)):
        shape = {"embed_dim": config.embed_dim, "ffn_embed_dim": config.ffn_dim, "attention_heads": config.num_heads}
        for name, value in {"layers": layers, "normalize_before": True, **shape}.items():
            setattr(flags, f"{side}_{name}", value)
    task = argparse.Namespace(source_dictionary=dictionary, target_dictionary=dictionary)
    upstream_model = TransformerModel.build_model(flags, task).eval()
    upstream_model.make_generation_fast_()
    torch.set_num_threads(arguments.threads)

    def translate_lines(size: int, lines: Sequence[str], beam: int) -> None:
        generator = SequenceGenerator(
            [upstream_model], dictionary, beam_size=beam, min_len=length - 1, max_len_b=length - 1
        )
        sources = sorted(
            (torch.tensor([vocabulary.get_tag_id(TARGET_LANGUAGE), *ids, EOS]) for ids in vocabulary.encode(lines)),
            key=len,
        )
        for start in range(0, len(sources), size):
            tokens = data_utils.collate_tokens(sources[start : start + size], PAD, left_pad=True)
            sample = {"net_input": {"src_tokens": tokens, "src_lengths": (tokens != PAD).sum(1)}}
            vocabulary.decode(best[0]["tokens"].tolist() for best in generator.generate([upstream_model], sample))

    for size in BASELINE_BATCH_SIZES if batched else (1,):
        yield f"batches of {size}", partial(translate_lines, size)


def measure_best_throughput(
    settings: Iterator[Setting], lines: Sequence[str], batched: bool
) -> dict[str, tuple[float, str]]:
    """Return, for each beam size, the highest throughput in sentences per second and the setting that reached it."""
    best = dict.fromkeys(BEAM_SIZES, (0.0, ""))
    calls = [lines] if batched else [[line] for line in lines]
    for setting, translate in settings:
        translate(calls[0][:8], 1)  # loads and warms up
        for name, beam in BEAM_SIZES.items():
            start = time.perf_counter()
            for call in calls:
                translate(call, beam)
            best[name] = max(best[name], (round(len(lines) / (time.perf_counter() - start), 2), setting))
    return best


def time_first_translation(export_directory: Path, line: str) -> float:
    """Return the seconds that `mmnmt translate` takes for `line`, including start-up, with its conversion cached."""
    command = [
        sys.executable,
        "-m",
        "mmnmt",
        "translate",
        str(export_directory),
        "--to",
        TARGET_LANGUAGE,
        "--device",
        "cpu",
    ]
    start = time.perf_counter()
    subprocess.run(command, input=line.encode(), capture_output=True, check=True)
    return round(time.perf_counter() - start, 2)


def compute_chrf_by_precision(bitexts: Sequence[Bitext], arguments: argparse.Namespace) -> dict[str, float]:
    """Return each compute type's mean chrF over both directions of the 8 largest test sets, up to 200 lines each."""
    tests = [(bitext.languages, list(islice(bitext.read_pairs(), 200))) for bitext in bitexts if bitext.split == "test"]
    tests = sorted(tests, key=lambda test: -len(test[1]))[:8]
    means = {}
    for compute_type in (DEFAULT_COMPUTE_TYPE, "float32"):
        translator = Translator(arguments.trained, "cpu", compute_type, arguments.threads)
        scores = []
        for languages, pairs in tests:
            sides = list(zip(*pairs, strict=True))
            for side, language in enumerate(languages):
                scores.append(
                    Scorer(language).compute_scores(translator.translate(sides[1 - side], language), sides[side])
                )
        means[compute_type] = round(float(np.mean([score["chrf"] for score in scores])), 2)
    return means


def run_benchmark(arguments: argparse.Namespace, work_directory: Path) -> dict[str, Any]:
    """Build the models in `work_directory`, time all systems, and return the JSON result."""
    bitexts = find_bitexts([arguments.corpus])
    text = read_most_frequent_language(bitexts)
    vocabulary = build_padded_vocabulary(text, arguments.vocab_size, arguments.output_set)
    single_sentences = (line for line in text if len(encode_sentences(line, vocabulary, None)) == 1)
    lines = list(islice(single_sentences, arguments.sentences))
    length = round(sum(map(len, vocabulary.encode(lines))) / len(lines)) + 1  # one more step for EOS

    model = build_random_model(arguments.arch, vocabulary)
    export_model(model, work_directory / "base")
    export_model(build_random_model(arguments.fast_arch, vocabulary), work_directory / "fast")
    full_model = replace(model, config=replace(model.config, use_shortlist=False))
    compute_type = DEFAULT_COMPUTE_TYPE
    export_ctranslate2(full_model, [TARGET_LANGUAGE], work_directory / "plain", int8=compute_type == "int8")
    export_ctranslate2(full_model, [TARGET_LANGUAGE], work_directory / "float32", int8=False)
    candidates = " ".join(vocabulary.pieces[token_id] for token_id in vocabulary.get_shortlist(TARGET_LANGUAGE))
    (work_directory / "plain" / TARGET_LANGUAGE / "vmap.txt").write_text(f"\t{candidates}\n", encoding="utf-8")

    systems: dict[str, Callable[..., Iterator[Setting]]] = {
        "mmnmt": partial(iter_mmnmt_settings, work_directory / "base"),
        "vmap": partial(iter_ctranslate2_settings, work_directory / "plain" / TARGET_LANGUAGE, True, compute_type),
        "mmnmt_fast": partial(iter_mmnmt_settings, work_directory / "fast"),
        "plain": partial(iter_ctranslate2_settings, work_directory / "plain" / TARGET_LANGUAGE, False, compute_type),
        "plain_float32": partial(
            iter_ctranslate2_settings, work_directory / "float32" / TARGET_LANGUAGE, False, "float32"
        ),
    }
    if not arguments.no_fairseq:
        systems["fairseq"] = partial(iter_fairseq_settings, model)
    rates: dict[str, dict[str, float]] = {}
    settings: dict[str, dict[str, str]] = {}
    for system, iter_settings in systems.items():
        for mode, selected in (("batched", lines), ("single", lines[: arguments.single_sentences])):
            if mode == "batched" and system in ("plain_float32", "fairseq"):
                selected = selected[::FLOAT32_STRIDE]
            best = measure_best_throughput(
                iter_settings(arguments, length, mode == "batched"), selected, mode == "batched"
            )
            for beam, (rate, setting) in best.items():
                rates.setdefault(f"{mode}_{beam}", {})[system] = rate
                settings.setdefault(f"{mode}_{beam}", {})[system] = setting
                print(f"{system}, {mode}, {beam}: {rate} sentences per second ({setting})", file=sys.stderr)

    def compute_ratios(**pairs: tuple[str, str]) -> dict[str, float]:
        throughputs = rates["batched_beam4"]
        return {
            name: round(throughputs[system] / throughputs[baseline], 2)
            for name, (system, baseline) in pairs.items()
            if baseline in throughputs
        }

    return {
        **{name: getattr(arguments, name) for name in ("threads", "arch", "fast_arch", "output_set")},
        "vocab_size": len(vocabulary),
        "sentences": len(lines),
        "output_pieces": length,
        "sentences_a_second": rates,
        "best_settings": settings,
        "first_translation_seconds": time_first_translation(work_directory / "base", lines[0]),
        **({"chrf": compute_chrf_by_precision(bitexts, arguments)} if arguments.trained else {}),
        "gains": compute_ratios(  # batched at beam size 4; each is relative to the previous one
            engine=("plain_float32", "fairseq"),
            precision=("plain", "plain_float32"),
            output_set=("vmap", "plain"),
            cut_matrix_and_batching=("mmnmt", "vmap"),
            shallow_decoder=("mmnmt_fast", "mmnmt"),
        ),
        **compute_ratios(
            ratio_fairseq=("mmnmt", "fairseq"), ratio_plain=("mmnmt", "plain"), ratio_vmap=("mmnmt", "vmap")
        ),
        **compute_ratios(ratio=("mmnmt_fast", "vmap")),
    }


def main(argv: Sequence[str] | None = None) -> None:
    arguments = parse_arguments(argv)
    logging.getLogger("mmnmt.corpus").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory(prefix="mmnmt-decoding-") as work_directory:
        os.environ["XDG_CACHE_HOME"] = work_directory  # random models would push real ones out of the user's cache
        try:
            result = run_benchmark(arguments, Path(work_directory))
        except UserError as error:
            sys.exit(f"benchmarks.decoding: {error}")
    print(json.dumps(result, indent=None if arguments.json else 2))


if __name__ == "__main__":
    main()

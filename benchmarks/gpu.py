"""Training and translation on one GPU, with the default settings, against upstream fairseq and CTranslate2.

python -m benchmarks.gpu CORPUS --json

CORPUS needs test sets into English. mmnmt runs the README's command and the bundled recipes unchanged, apart from their
length, warm-up, logging, validation and saving. Each baseline gets the best of its batch sizes.
"""

import argparse
import json
import logging
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import ctranslate2
import torch
from sentencepiece import SentencePieceProcessor

from benchmarks.training import count_flops_per_token, time_fairseq
from benchmarks.upstream import build_mmnmt_flags, build_upstream_flags, prepare_datasets
from mmnmt import Translator
from mmnmt.corpus.discovery import find_bitexts
from mmnmt.corpus.languages import get_base_language
from mmnmt.data.prepare import Options
from mmnmt.evaluation.metrics import Scorer
from mmnmt.inference.export import export_ctranslate2
from mmnmt.nn.config import ARCHITECTURES

type Results = dict[str, Any]

README_FLAGS = ["--optimizer", "muon", "--lr", "2e-3", "--lr-scheduler", "inverse_sqrt", "--tokens-per-update", "64k"]
# With its default of one worker, upstream's loader cannot feed a GPU. A low initial scale saves it skipped updates.
UPSTREAM_FLAGS = ["--fp16", "--fp16-init-scale", 4, "--num-workers", 10, "--lr", 1e-4, "--dropout", 0.1]
UPSTREAM_MAX_TOKENS = {"mmnmt_base": (65536, 131072), "mmnmt_big": (32768, 65536)}
DATASHEET_FLOPS = {"H100": 989e12, "H200": 989e12, "A100": 312e12}  # dense 16-bit, SXM
CTRANSLATE2_BATCH_SIZES = (256, 1024, 2048)
MAX_SENTENCES, SINGLE_SENTENCES, BEAM_SIZE = 8192, 100, 4


class GpuBenchmark:
    """The parts of the benchmark. They share `work_directory`, which keeps the prepared data and a trained model."""

    def __init__(self, corpus: Path, work_directory: Path, vocab_size: int | None) -> None:
        self.corpus, self.work_directory, self.run_directory = corpus, work_directory, work_directory / "readme"
        self.dataset, self.data_bin = prepare_datasets(corpus, Options(vocab_size=vocab_size), work_directory)
        self.checkpoint = self.run_directory / "checkpoint_last.pt"

    def measure_base(self) -> Results:
        """The README's command and `opus100-6`, also with small micro-batches and with back-translation."""
        results = {"readme": self._train_readme(), "opus100-6": self._run_recipe("opus100-6", 96, 16)}
        results["opus100-6, 4096 tokens"] = self._run_recipe("opus100-6", 64, 16, "--max-tokens", 4096)
        phase = "--finetune-from-model", self.checkpoint, "--backtranslation-start", 0
        results["opus100-6, back-translation"] = self._run_recipe("opus100-6", 96, 16, *phase)
        results["upstream"] = self._run_upstream("mmnmt_base", 30)
        rates = {name: result["tokens_per_second"] for name, result in results.items()}
        return results | {
            "model_flop_utilization": self._compute_utilization(rates["opus100-6"], "mmnmt_base"),
            "small_micro_batch_fraction": round(rates["opus100-6, 4096 tokens"] / rates["opus100-6"], 2),
            "backtranslation_cost": round(rates["opus100-6"] / rates["opus100-6, back-translation"], 2),
            "ratio": round(min(rates["readme"], rates["opus100-6"]) / rates["upstream"], 2),
        }

    def measure_big(self) -> Results:
        """`massive-400m`. Its second update is timed."""
        mmnmt_system, upstream = self._run_recipe("massive-400m", 2, 1), self._run_upstream("mmnmt_big", 20)
        return {
            "massive-400m": mmnmt_system,
            "upstream": upstream,
            "model_flop_utilization": self._compute_utilization(mmnmt_system["tokens_per_second"], "mmnmt_big"),
            "ratio": round(mmnmt_system["tokens_per_second"] / upstream["tokens_per_second"], 2),
        }

    def measure_translation(self) -> Results:
        """Text to text into English with the README's model, against its CTranslate2 export with the shortlist."""
        if not self.checkpoint.exists():
            self._train_readme()
        translator, (language, sources, references) = Translator(self.checkpoint), self._test_set
        mmnmt_system = partial(translator.translate, to=language, beam=BEAM_SIZE)
        with tempfile.TemporaryDirectory() as directory:
            export_ctranslate2(translator.model, [language], Path(directory), int8=False)
            model_directory = Path(directory) / language
            engine = ctranslate2.Translator(str(model_directory), "cuda", compute_type="float16")
            tokenizer = SentencePieceProcessor(str(model_directory / "sentencepiece.model"))

        def translate_with_baseline(batch_size: int, lines: Sequence[str]) -> list[str]:
            pieces = sorted(
                enumerate(tokenizer.encode(lines, out_type=str, num_threads=1)), key=lambda row: len(row[1])
            )
            outputs = [""] * len(lines)
            for start in range(0, len(lines), batch_size):
                indices, batch = zip(*pieces[start : start + batch_size], strict=True)
                results = engine.translate_batch(
                    batch, beam_size=BEAM_SIZE, max_decoding_length=2 * len(batch[-1]) + 24
                )
                for index, result in zip(indices, results, strict=True):
                    outputs[index] = tokenizer.decode(result.hypotheses[0])
            return outputs

        def measure_translator(translate: Callable[[Sequence[str]], list[str]], calls: list[list[str]]) -> Results:
            seconds = []
            for _ in range(3):  # the first compiles and loads the kernels
                start = time.perf_counter()
                outputs = [line for call in calls for line in translate(call)]
                seconds.append(time.perf_counter() - start)
            chrf = Scorer(language).compute_scores(outputs, references[: len(outputs)])["chrf"]
            rates = {"sentences_per_second": len(outputs) / min(seconds), "first_call_seconds": seconds[0]}
            return {name: round(value, 2) for name, value in (rates | {"chrf": chrf}).items()}

        results: Results = {"sentences": len(sources)}
        for name, calls in {"batched": [sources], "single": [[line] for line in sources[:SINGLE_SENTENCES]]}.items():
            sizes = CTRANSLATE2_BATCH_SIZES if name == "batched" else (1,)
            baselines = [
                measure_translator(partial(translate_with_baseline, size), calls) | {"batch_size": size}
                for size in sizes
            ]
            system, baseline = (
                measure_translator(mmnmt_system, calls),
                max(baselines, key=lambda result: result["sentences_per_second"]),
            )
            ratio = round(system["sentences_per_second"] / baseline["sentences_per_second"], 2)
            results[name] = {"mmnmt": system, "ctranslate2": baseline, "ratio": ratio}
        return results | {"ratio": min(results["batched"]["ratio"], results["single"]["ratio"])}

    @cached_property
    def _test_set(self) -> tuple[str, list[str], list[str]]:
        """English's code, and distinct sources with their references, spread evenly over all test sets into it."""
        english = next(code for code in self.dataset.vocabulary.languages if get_base_language(code) == "en")
        pairs = {
            pair[1 - bitext.languages.index(english)]: pair[bitext.languages.index(english)]
            for bitext in find_bitexts([self.corpus])
            if bitext.split == "test" and english in bitext.languages
            for pair in bitext.read_pairs()
        }
        order = torch.randperm(len(pairs), generator=torch.Generator().manual_seed(0))[:MAX_SENTENCES].tolist()
        sources = list(pairs)
        return english, [sources[index] for index in order], [pairs[sources[index]] for index in order]

    def _train_readme(self) -> Results:
        shutil.rmtree(self.run_directory, ignore_errors=True)
        flags = [*build_mmnmt_flags(self.dataset, "mmnmt_base"), *README_FLAGS]
        flags += ["--warmup-updates", 100, "--save-interval", 1000]
        return self._report_result("README", time_fairseq([*flags, "--save-dir", self.run_directory], 100, 500, 20))

    def _run_recipe(self, name: str, update_count: int, log_interval: int, *flags: object) -> Results:
        with tempfile.TemporaryDirectory() as directory:
            arguments = ["train", name, "--data", self.dataset.directory, "--out", directory, "--no-save", *flags]
            warm_up_count = max(1, update_count // log_interval // 3) * log_interval
            return self._report_result(
                name, time_fairseq(arguments, warm_up_count, update_count, log_interval, "mmnmt")
            )

    def _run_upstream(self, architecture: str, update_count: int) -> Results:
        results = []
        flags = build_upstream_flags(
            self.data_bin, self.dataset.get_split("train").directions, ARCHITECTURES[architecture]
        )
        for max_tokens in UPSTREAM_MAX_TOKENS[architecture]:
            with tempfile.TemporaryDirectory() as directory:
                extra_flags = ["--max-tokens", max_tokens, "--update-freq", 2, "--no-save", "--save-dir", directory]
                result = time_fairseq([*flags, *UPSTREAM_FLAGS, *extra_flags], 4, update_count // 2 + 1, 1)
            results.append(self._report_result("upstream", result | {"max_tokens": max_tokens}))
        return max(results, key=lambda result: result["tokens_per_second"])

    def _compute_utilization(self, tokens_per_second: float, architecture: str) -> float | None:
        temperature = {"mmnmt_base": 1, "mmnmt_big": 5}[architecture]  # of the two recipes
        flops = tokens_per_second * count_flops_per_token(self.dataset, ARCHITECTURES[architecture], temperature)
        peaks = (peak for name, peak in DATASHEET_FLOPS.items() if name in torch.cuda.get_device_name())
        return next((round(flops / peak, 3) for peak in peaks), None)

    @staticmethod
    def _report_result(name: str, result: Results) -> Results:
        print(f"{name}: {result}", file=sys.stderr, flush=True)
        return result


PARTS = {
    "base": GpuBenchmark.measure_base,
    "big": GpuBenchmark.measure_big,
    "translation": GpuBenchmark.measure_translation,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpus", type=Path, help="a directory of raw parallel text")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS), help="default: all")
    parser.add_argument("--vocab-size", type=int, help="default: that of `mmnmt prepare`")
    parser.add_argument("--work", type=Path, help="keep the prepared data and the trained model here, for the next run")
    parser.add_argument("--json", action="store_true", help="print one line of JSON, with the lowest `ratio` last")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("this benchmark needs a CUDA device")
    logging.getLogger("mmnmt").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as directory:
        benchmark = GpuBenchmark(arguments.corpus, arguments.work or Path(directory), arguments.vocab_size)
        results = {name: benchmark._report_result(name, PARTS[name](benchmark)) for name in arguments.parts}
    summary = {"device": torch.cuda.get_device_name(), "vocab_size": len(benchmark.dataset.vocabulary), **results}
    ratio = min(result["ratio"] for result in results.values())
    print(json.dumps(summary | {"ratio": ratio}, indent=None if arguments.json else 2))


if __name__ == "__main__":
    main()

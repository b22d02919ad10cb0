import json

from tests.support import toy


def test_decoding_benchmark_reports_every_system_and_ratio_last(toy_corpus):
    sizes = ["--vocab-size", 900, "--output-set", 400, "--sentences", 16, "--single-sentences", 1]
    models = ["--arch", "mmnmt_tiny", "--fast-arch", "mmnmt_tiny"]
    result = json.loads(
        toy.run_command("python", "-m", "benchmarks.decoding", toy_corpus, "--json", *sizes, *models).stdout
    )
    rates = result["sentences_a_second"]["batched_beam4"]
    assert set(rates) == {"mmnmt", "mmnmt_fast", "vmap", "plain", "plain_float32", "fairseq"}
    assert list(result.items())[-1] == ("ratio", round(rates["mmnmt_fast"] / rates["vmap"], 2))

import json

from tests.support import toy


def test_scale_benchmark_runs_at_reduced_size():
    flags = ["--pairs", "2e4", "--updates", "8k", "--json"]
    results = json.loads(toy.run_command("python", "-m", "benchmarks.scale", *flags).stdout.splitlines()[-1])
    (dataset,), (update,) = results["stores"], results["updates"]
    assert dataset["ours"].keys() == dataset["stock"].keys() == {"first_batch_seconds", "resume_seconds", "megabytes"}
    assert abs(update["tokens"] / 8192 - 1) < 0.1

import base64
import json
import re
import subprocess
import sys

import numpy as np
import pytest

from benchmarks import embedding as benchmark
from benchmarks.embedding_data import read_training_data
from mmnmt import Embedder, UserError
from mmnmt.cli.main import dispatch_command
from tests.integration.embedding.toy_intents import generate_sentences


def run_command(*arguments):
    dispatch_command(list(map(str, arguments)))


@pytest.fixture
def corpus(tmp_path):
    for split, count in (("train", 64), ("test", 30)):
        for code in ("en", "ru"):
            texts, labels = generate_sentences(code, count, seed=count)
            (tmp_path / f"{split}.{code}").write_text("\n".join(texts) + "\n")
        (tmp_path / f"{split}.intent").write_text("\n".join(labels) + "\n")
    return tmp_path


def test_specialize_forwards_flags_to_settings(pretrained_model, corpus):
    data = [corpus / "train.en", "--labels", corpus / "train.intent", "--unlabelled", corpus / "train.ru"]
    run_command(
        "specialize", pretrained_model, *data, "--out", corpus / "out", "--epochs", 1, "--norm", 0, "--no-intent-part"
    )
    embedder = Embedder(corpus / "out")
    assert not embedder.head.normalize_features and embedder.embed(["x"]).shape == (1, 32)


def test_embed_preserves_line_order_and_rejects_existing_output(specialized_model, corpus, monkeypatch):
    monkeypatch.setattr("mmnmt.inference.line_reader.MAX_BATCH_LINES", 7)
    command = "embed", specialized_model, corpus / "test.ru", "--out", corpus / "vectors.npy"
    run_command(*command)
    expected = Embedder(specialized_model).embed((corpus / "test.ru").read_text().splitlines())
    assert np.load(corpus / "vectors.npy") == pytest.approx(expected, abs=1e-5)
    with pytest.raises(UserError, match="already exists"):
        run_command(*command)


def test_embed_writes_no_output_for_invalid_utf8(specialized_model, tmp_path):
    (tmp_path / "text").write_bytes(b"good\n\xff\n")
    with pytest.raises(UserError, match="line 2"):
        run_command("embed", specialized_model, tmp_path / "text", "--out", tmp_path / "vectors.npy")
    assert [path.name for path in tmp_path.iterdir()] == ["text"]


def test_embed_streams_intents_without_importing_torch(specialized_model):
    Embedder(specialized_model)  # populates the int8 cache
    program = "import sys; from mmnmt.cli.main import main; main(); sys.exit('torch' in sys.modules)"
    command = [sys.executable, "-c", program, "embed", specialized_model, "--intents", "2"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, bufsize=1) as process:
        for text, label in zip(*generate_sentences("en", 3, seed=1), strict=True):
            print(text, file=process.stdin)
            assert re.fullmatch(rf"{label}\t[01]\.\d{{4}}\t\w+\t0\.\d{{4}}\n", process.stdout.readline())
    assert process.returncode == 0


def test_assess_reports_baseline_and_escapes_labels(specialized_model, pretrained_model, corpus, capsys):
    labels = corpus / "test.intent"
    labels.write_text(labels.read_text().replace("music", "_<b>$x$"))
    tests = [corpus / "test.en", corpus / "test.ru", "--labels", labels]
    run_command("assess", specialized_model, *tests, "--baseline", pretrained_model, "--out", corpus / "report")
    scores, page = json.loads((corpus / "report/scores.json").read_text()), (corpus / "report/report.html").read_text()
    assert scores["error_reduction"] > 0.5 and scores["before"]["classifier"] is None
    assert f"error reduction: {scores['error_reduction']:.1%}" in capsys.readouterr().out
    assert f"<strong>{scores['after']['cross_lingual']:.1%}</strong>" in page
    svg = base64.b64decode(re.search(r'src="data:image/svg\+xml;base64,([^"]*)', page)[1]).decode()
    assert "Before, by language" in svg and "_&lt;b&gt;$x$" in svg


def test_benchmark_training_data_has_no_parallel_text(corpus):
    for code in ("en", "ru", "de"):
        (corpus / f"train.{code}").write_text("".join(f"{code} {index}\n" for index in range(64)))
    data = read_training_data(corpus, ["ru", "de"])
    texts = {"en": data.sentences, **data.unlabeled}
    assert sorted(int(line.removeprefix(code)) for code in texts for line in texts[code]) == list(range(64))


def test_benchmark_reports_error_reduction_and_cosine(pretrained_model, corpus, capsys, monkeypatch):
    monkeypatch.setattr("mmnmt.embedding.specialize.MIN_DEFAULT_STEPS", 2)
    common_arguments = [str(corpus), "--encoder", str(pretrained_model), "--languages", "ru", "--hard", "--json"]
    benchmark.main([*common_arguments, "--arms", "untuned", "specialized", "sentence_transformers", "float32"])
    result = json.loads(capsys.readouterr().out)
    before, after = (result["arms"][arm]["cross_lingual"] for arm in ("untuned", "specialized"))
    assert result["error_reduction"] == pytest.approx(1 - (1 - after) / (1 - before))
    benchmark.main([*common_arguments, "--time", "embed"])
    assert json.loads(capsys.readouterr().out)["float32"]["least_cosine"] > 0.9999

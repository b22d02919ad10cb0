import numpy as np
import pytest

from mmnmt import Translator, UserError
from mmnmt.data.examples import RaggedTokens
from mmnmt.inference.torch_backend import TorchBackend
from tests.support.models import (
    build_terminating_transformer,
    generate_images,
    generate_sentences,
    get_vocabulary,
    save_checkpoint,
)

LINES = generate_sentences("en", 12)


@pytest.fixture(scope="module")
def translator(tmp_path_factory):
    model = build_terminating_transformer(RaggedTokens.from_sequences(get_vocabulary().encode(LINES)), object_width=6)
    path = save_checkpoint(tmp_path_factory.mktemp("run") / "checkpoint_last.pt", model)
    return Translator(path, "cpu", compute_type="float32", threads=1)


@pytest.mark.parametrize("beam_size", [1, 2, 4])
def test_output_equals_ctranslate2(translator, beam_size):
    arguments = get_vocabulary().encode(LINES), "de", beam_size, np.full(len(LINES), 12)
    actual = TorchBackend(translator.model, "cpu").generate(*arguments)
    assert actual == translator.backend.generate(*arguments)
    assert len(set(map(len, actual))) > 1


def test_translate_uses_image_of_each_line_and_falls_back_to_text(translator):
    lines, images = [LINES[0]] * 4 + [""], [*generate_images(4), np.ones((2, 6))]
    batched = translator.translate(lines, "de", images=images, beam=2)
    assert batched == [
        translator.translate([line], "de", images=[image], beam=2)[0] for line, image in zip(lines, images, strict=True)
    ]
    assert batched[0] == translator.translate(lines[:1], "de", beam=2)[0]
    assert len(set(batched[:4])) > 1 and batched[4] == ""


@pytest.mark.parametrize(
    ("images", "message"),
    [([], "1 lines but 0 images"), ([np.ones((2, 5))], "dimension 6, got 5"), (["cat.jpg"], "finite array")],
)
def test_translate_rejects_invalid_images(translator, images, message):
    with pytest.raises(UserError, match=message):
        translator.translate(LINES[:1], "de", images=images)


def test_text_only_model_rejects_images(random_export):
    with pytest.raises(UserError, match="is text-only"):
        Translator(random_export).translate(LINES[:1], "de", images=[np.ones((2, 6))])

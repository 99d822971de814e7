from pathlib import Path

import numpy as np
import pytest
import tokenizers
import torch
import transformers
from PIL import Image
from run_kit import paint, rows
from serve.kit import in_a_loop, serving
from task_kit import MODELS

import staysharp
from staysharp import zoo
from staysharp.cli import app
from staysharp.errors import OptionError

WORDS = ["<pad>", "<unk>", "a", "photo", "of", "cat", "red", "fox", "sketch", ".", "<end>"]
NAMES = ["Cat", "red_fox", "a sketch."]
PROMPTS = ["a photo of a cat.", "a photo of a red fox.", "a sketch."]
TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
TEXT = TOWER | {"vocab_size": 11, "max_position_embeddings": 12, "bos_token_id": 1, "eos_token_id": 10}


@pytest.fixture(scope="module", params=["CLIP", "Siglip"])
def published(request, tmp_path_factory):
    """A tiny random model, its folder, and the prompts as that kind of model was trained to read them."""
    kind, folder = request.param, tmp_path_factory.mktemp("published")
    torch.manual_seed(0)
    config = getattr(transformers, f"{kind}Config")(
        text_config=TEXT, vision_config=TOWER | {"image_size": 16, "patch_size": 8}
    )
    model = getattr(transformers, f"{kind}Model")(config).eval()
    model.logit_scale.data.fill_(2)
    if kind == "Siglip":
        model.logit_bias.data.fill_(-3)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: n for n, w in enumerate(WORDS)}, "<unk>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    words.post_processor = tokenizers.processors.TemplateProcessing(
        "$A <end>", special_tokens=[("<end>", 10)]
    )
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>")
    for part in (model, tokenizer, transformers.SiglipImageProcessor(size={"height": 16, "width": 16})):
        part.save_pretrained(folder)
    return model, folder, tokenizer(PROMPTS, padding="max_length", max_length=12, return_tensors="pt")


@pytest.mark.parametrize(("weights", "size"), [(None, 16), ("model.safetensors", 16), (None, 24)])
def test_the_classifier_gives_the_whole_models_logits(published, weights, size):
    model, folder, text = published
    classifier = zoo.load(f"hf:{folder}", weights and folder / weights, size=size, class_names=NAMES)
    images = torch.randn(2, 3, size, size)
    expected = model(pixel_values=images, interpolate_pos_encoding=size != 16, **text).logits_per_image
    torch.testing.assert_close(classifier.module(images), expected)
    assert classifier.class_names == NAMES
    assert not any("text" in key for key in classifier.module.state_dict())


def test_the_whole_model_adapts_as_it_is_called_and_reads_its_texts_once(published):
    model, _, text = published
    images, reads = torch.randn(64, 3, 16, 16), []
    theirs = model(pixel_values=images[:3], **text)
    adapter = staysharp.adapt(model, gate=False, precision="float32")
    with model.text_model.register_forward_hook(lambda *_: reads.append(1)):
        ours = adapter(pixel_values=images[:3], **text)
        for key in ("logits_per_image", "logits_per_text", "text_embeds", "image_embeds"):
            torch.testing.assert_close(ours[key], theirs[key])
        reads.clear()
        adapter(pixel_values=images, **text)
    assert (all(adapter.last_step.adapted), reads) == (True, [])
    with pytest.raises(staysharp.errors.InputError, match="classes"):
        adapter(pixel_values=images, **{name: values[:2] for name, values in text.items()})


@pytest.mark.parametrize("names", [None, []])
def test_class_names_are_asked_for(published, names):
    with pytest.raises(OptionError, match=r"zero-shot model.*--class-names"):
        zoo.load(f"hf:{published[1]}", class_names=names)


@pytest.mark.parametrize("kind", ["zero-shot", "one logit"])
def test_every_command_takes_it_as_an_ordinary_classifier(published, kind, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(staysharp, "tune_process", lambda: None)
    Path("names.txt").write_text("cat\nfox")
    for index in range(32):
        paint(f"in/{('cat', 'fox')[index % 2]}/{index}.png", index % 2, index)
    name = f"hf:{published[1]}" if kind == "zero-shot" else f"{MODELS}:one_logit"
    model = f"--model {name} --class-names names.txt --device cpu --precision float32"

    def command(text):
        app(text.split(), standalone_mode=False)
        return " ".join(capsys.readouterr().out.split())

    assert "Labels: used" in command(f"calibrate in {model} --output ref")
    printed = command(f"run in {model} --reference ref --shadow --top-k 2 --state s")
    right = sum(row["file"].startswith(row["class_name"]) for row in rows())
    assert f"({right} of 32)" in printed
    assert right == 32 or kind == "zero-shot"
    command(f"bench --data in {model} --method source --stream clean --output out")
    assert float(rows("out/summary.csv")[0]["accuracy"]) == pytest.approx(100 * right / 32)
    command("audit predictions.csv --pick 4")
    header, *picked = Path("labels.csv").read_text("utf-8-sig").splitlines()
    Path("labels.csv").write_text("\n".join([header, *(f"{row}cat" for row in picked)]))
    before = Path("s").read_bytes()
    command("audit predictions.csv --labels labels.csv --state s")
    assert Path("s").read_bytes() != before

    @in_a_loop
    async def served():
        async with serving(model=name, overrides={"class_names": ["cat", "fox"]}) as client:
            [answer] = await client.film("gate", [np.array(Image.open(f"in/{rows()[0]['file']}"))])
        assert answer["confidence"] == pytest.approx(float(rows()[0]["confidence"]), abs=1e-4)

    served()

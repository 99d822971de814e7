"""Labels, masks, boxes and one logit over HTTP."""

import base64
import io

import numpy as np
import pytest
from PIL import Image
from serve.kit import in_a_loop, serving
from task_kit import MODELS, painted, scene

FRAMES = [painted(scene(index), index) for index in range(16)]


def is_right(model, answer):
    if model == "masks":
        return (np.array(Image.open(io.BytesIO(base64.b64decode(answer["mask"])))) == scene(0)).mean() > 0.99
    if model == "squashed":
        return {each["class_name"] for each in answer["labels"]} == {"red", "green"}
    found = {each["class_name"]: each["box"] for each in answer["boxes"]}
    return found == {"red": [0, 0, 64, 32], "green": [16, 8, 32, 24]}


@pytest.mark.parametrize("model", ["masks", "boxes", "listed", "squashed"])
@in_a_loop
async def test_answers_are_in_the_pictures_pixels_and_are_learned_from(model):
    async with serving(model=f"{MODELS}:{model}") as client:
        [first] = await client.film("gate", FRAMES[:1])
        assert is_right(model, first)
        kept = client.streams["gate"].waiting[0].kept
        assert kept.logits.numel() + kept.features.numel() < 32
        await client.teach("gate", FRAMES[1:])
        for gain in (3, 4):
            await client.teach("gate", [frame // gain for frame in FRAMES])
        assert (await client.film("gate", [FRAMES[0] // 4]))[0]["adapted"]
        refusal = await client.post("/streams/gate/labels", json={"any": 0})
        assert (refusal.status_code, "cannot serve task=" in refusal.json()["error"]) == (400, True)
        assert (await client.get("/")).status_code == 200


@pytest.mark.parametrize(("model", "field"), [("masks", "mask"), ("listed", "boxes"), ("squashed", "labels")])
@in_a_loop
async def test_a_method_with_a_pass_of_its_own(model, field):
    async with serving(model=f"{MODELS}:{model}", method="bn") as client:
        await client.teach("gate", FRAMES)
        assert (await client.film("gate", FRAMES[:1]))[0].keys() == {field, "adapted"}


@in_a_loop
async def test_one_logit_is_an_ordinary_classifier():
    async with serving(model=f"{MODELS}:one_logit") as client:
        [answer] = await client.film("gate", FRAMES[:1])
        assert answer["class_name"] == "red"
        await client.teach("gate", FRAMES[1:])
        assert (await client.post("/streams/gate/labels", json={answer["id"]: "red"})).json()["learned"] == 1

"""What a client sees: answers, labels, health, refusals and access."""

import asyncio
from base64 import b64decode

import numpy as np
import pytest
from browser import chromium, wait_for
from prometheus_client.parser import text_string_to_metric_families
from serve import plugin
from serve.kit import TOKEN, files, in_a_loop, listening, normalized, pictures, png, serving, until

from staysharp.apps.serve import access, routes
from staysharp.errors import OptionError

[PICTURE] = pictures(1)
BLACK, WHITE = np.zeros_like(PICTURE), np.full_like(PICTURE, 255)


@in_a_loop
async def test_an_answer_has_the_columns_of_run():
    top = plugin.tiny().module(normalized(PICTURE[None])).softmax(1)[0].topk(2)
    guesses = [
        {"class_index": at, "class_name": plugin.NAMES[at], "confidence": pytest.approx(value, abs=1e-5)}
        for value, at in zip(top.values.tolist(), top.indices.tolist(), strict=True)
    ]
    async with serving(top_k=2) as client:
        first, second = await client.film("gate", [PICTURE] * 2)
    assert first.pop("id") != second["id"]
    assert first == guesses[0] | {"top": guesses, "adapted": False}


@in_a_loop
async def test_labels_count_once_and_only_for_their_own_stream():
    async with serving() as client:
        *answers, spare = await client.film("gate", pictures(13))
        [other] = await client.film("yard", [PICTURE])
        labels = {
            each["id"]: each["class_name" if n % 2 else "class_index"] for n, each in enumerate(answers)
        }

        async def send(labels):
            return await client.post("/streams/gate/labels", json=labels)

        for wrong in (4, -1, "cow", True, 1.0, None):
            assert (await send(labels | {spare["id"]: wrong})).status_code == 400
        assert (await send({str(n): 0 for n in range(257)})).status_code == 413
        assert (await send(labels | {other["id"]: 0})).json() == {"learned": 12, "unknown": [other["id"]]}
        assert (await send(labels)).json() == {"learned": 0, "unknown": list(labels)}
        health = await client.health("gate")
        assert health["labels"] == 12
        assert health["accuracy"]["low"] > 0.6
        assert (await client.post("/streams/nowhere/labels", json={})).status_code == 404


@in_a_loop
async def test_a_busy_stream_forgets_its_own_ids_first():
    async with serving(recent_bytes=45_000) as client:  # ten frames
        quiet = await client.film("quiet", pictures(3))
        busy = await client.film("busy", pictures(30))
        assert list(client.streams["quiet"].recent) == [each["id"] for each in quiet]
        assert list(client.streams["busy"].recent) == [each["id"] for each in busy[-7:]]


@in_a_loop
async def test_health_sees_covered_and_stuck_cameras_in_frames_that_go_unobserved():
    async with serving() as client:
        with client.learning:
            shown = {"covered": [*pictures(2), *[BLACK] * 30], "stuck": [PICTURE] * 100, "fine": pictures(30)}
            await asyncio.gather(*(client.film(*each) for each in shown.items()))
            found = {name: [a["kind"] for a in (await client.health(name))["alerts"]] for name in shown}
    assert found == {"covered": ["covered"], "stuck": ["stuck"], "fine": []}


@in_a_loop
async def test_bad_requests_are_refused_and_leave_nothing_behind(tmp_path):
    async def endless():
        while True:
            yield b"x" * 500

    good, large = png(PICTURE), png(np.zeros((101, 100, 3), np.uint8))
    async with serving(state_dir=tmp_path, max_upload=2000, max_pixels=10_000, max_streams=2) as client:
        for name, body, status, cause in [
            ("gate", b"", 400, "empty"),
            ("gate", b"no picture", 400, "not an image"),
            ("gate", good[:100], 400, "damaged"),
            ("gate", b"x" * 2001, 413, "2,000 bytes"),
            ("gate", endless(), 413, "2,000 bytes"),
            ("gate", large[:-30], 413, "pixels"),  # by its header, so the damage goes unnoticed
            *((name, good, 400, "name") for name in (".hidden", "a%5Cb", "a%00", "gate%0A", "é", "a" * 65)),
            ("..%2Fup", good, 404, "Not Found"),
        ]:
            response = await client.post(f"/streams/{name}/predict", content=body)
            assert (response.status_code, cause in response.json()["error"]) == (status, True), name
        assert (await client.get("/streams/gate")).status_code == 404
        assert not client.streams
        assert not files(tmp_path)
        assert [(await client.predict(name, PICTURE)).status_code for name in "abca"] == [200, 200, 503, 200]


@in_a_loop
async def test_a_slow_camera_fills_only_its_own_places(monkeypatch):
    resumed, begun = asyncio.Event(), []

    async def slowly():
        begun.append(True)
        await resumed.wait()
        yield png(PICTURE)

    def upload(name):
        return asyncio.create_task(client.post(f"/streams/{name}/predict", content=slowly()))

    async with serving(max_queue=9) as client:
        uploads = [upload("slow") for _ in range(8)]
        await until(lambda: len(begun) == 8)
        refused = await client.predict("slow", PICTURE)
        assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
        assert (await client.predict("other", PICTURE)).status_code == 200
        uploads.append(upload("other"))
        await until(lambda: len(begun) == 9)
        assert (await client.predict("third", PICTURE)).status_code == 503
        resumed.set()
        assert {each.status_code for each in await asyncio.gather(*uploads)} == {200}
        resumed.clear()
        monkeypatch.setattr(routes, "UPLOAD_SECONDS", 0.01)
        assert (await upload("slow")).status_code == 408


@in_a_loop
async def test_a_frame_that_breaks_the_model_spoils_no_other_row_of_its_batch():
    async with serving(model=f"{plugin.__file__}:fussy") as client:
        await client.film("gate", [PICTURE])
        stream, pixels = client.streams["gate"], client.streams["gate"].waiting[0].pixels
        good, bad = client.worker._predicted([stream] * 2, [pixels, pixels * 0 + 255], [None] * 2)
        assert (good[0]["class_name"] in plugin.NAMES, bad.status) == (True, 500)
        assert "too bright" in (await client.predict("glare", WHITE)).json()["error"]
        assert (await client.predict("glare", PICTURE)).status_code == 200


@in_a_loop
async def test_a_token_guards_every_route_but_liveness():
    async with serving(TOKEN) as client:
        for route in (
            "POST /streams/a/predict",
            "POST /streams/a/labels",
            "GET /streams/a",
            "GET /",
            "GET /metrics",
        ):
            for offered in ("", TOKEN, f"Bearer {TOKEN}x", f"Bearer {TOKEN[:-1]}", "Basic !", b"Basic \xe9"):
                response = await client.request(*route.split(), headers={"authorization": offered})
                assert response.status_code == 401
        assert (await client.get("/healthz")).status_code == 200
        assert (await client.get("/", auth=("anyone", TOKEN))).status_code == 200
        bearer = {"authorization": f"Bearer {TOKEN}", "host": "cameras.example"}
        assert (await client.predict("a", PICTURE, headers=bearer)).status_code == 200
        assert (await client.predict("a", PICTURE, headers=bearer | {"origin": "null"})).status_code == 403


@in_a_loop
async def test_pages_of_other_sites_cannot_use_a_loopback_server():
    async with serving() as client:
        for headers, status in [
            ({"host": "localhost:8000", "origin": "http://localhost:8000"}, 200),
            ({"host": "[::1]:8000"}, 200),
            ({"host": "rebound.example:8000"}, 403),
            ({"host": "127.0.0.1.example"}, 403),
            ({"origin": "https://other.example"}, 403),
            ({"origin": "http://127.0.0.1:3000"}, 403),
        ]:
            assert (await client.predict("a", PICTURE, headers=headers)).status_code == status
            assert (await client.get("/", headers=headers)).status_code == status
        assert (await client.get("/docs")).status_code == 404  # it would load scripts from elsewhere


def test_only_loopback_goes_without_a_token(tmp_path, monkeypatch):
    monkeypatch.delenv(access.VARIABLE, raising=False)
    assert [access.find_token(None, host) for host in ("127.0.0.1", "::1", "localhost")] == [None] * 3
    for host in ("0.0.0.0", "::", "", "cameras.example"):
        with pytest.raises(OptionError, match="Give a token"):
            access.find_token(None, host)
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        (tmp_path / "token").write_bytes(f"{TOKEN} \r\n".encode(encoding))
        assert access.find_token(tmp_path / "token", "0.0.0.0") == TOKEN
    for weak in ("", "short"):
        monkeypatch.setenv(access.VARIABLE, weak)
        with pytest.raises(OptionError, match="16 or more"):
            access.find_token(None, "127.0.0.1")


@in_a_loop
async def test_metrics_count_requests_and_name_no_stream():
    async with serving() as client:
        await client.film("secret", [*pictures(2), *[BLACK] * 30])
        await client.get("/streams/secret2")
        text = (await client.get("/metrics")).text
    samples = (sample for family in text_string_to_metric_families(text) for sample in family.samples)
    values = {(each.name.removeprefix("staysharp_"), *each.labels.values()): each.value for each in samples}
    assert "secret" not in text
    assert values["requests_total", "predict", "200"] == values["predict_seconds_count",] == 32
    assert values["requests_total", "health", "404"] == values["alerts", "covered"] == values["streams",] == 1
    assert values["queued_requests",] == 0


@in_a_loop
async def test_the_status_page_in_chromium(tmp_path):
    def shown(port):
        with chromium(tmp_path) as tab:
            tab.send("Page.navigate", url=f"http://127.0.0.1:{port}/")
            wait_for(lambda: tab.value("location.protocol + document.readyState") == "http:complete")
            (tmp_path / "status.png").write_bytes(b64decode(tab.send("Page.captureScreenshot")["data"]))
            return (
                tab.text("tbody"),
                tab.text(".warning"),
                tab.value("performance.getEntriesByType('resource')"),
            )

    async with serving(state_dir=tmp_path) as client, listening(client.app) as (_, port):
        assert "No stream is in memory" in (await client.get("/")).text
        await client.teach("dock", pictures(16))
        answers = await client.film("dock", pictures(12, seed=1))
        await client.post("/streams/dock/labels", json={each["id"]: each["class_index"] for each in answers})
        await client.film("gate", pictures(2))
        await client.film("yard", [*pictures(2), *[BLACK] * 30])
        client.streams["gate"].state_error, client.streams["gate"].saves = "<img src=x> is damaged.", False
        table, warning, fetched = await asyncio.to_thread(shown, port)
    rows = [line.split("\t") for line in table.splitlines()]
    assert [row[:3] for row in rows] == [["gate", "–", "2"], ["yard", "covered", "32"], ["dock", "–", "28"]]
    assert (rows[2][7], warning, fetched) == ("12", "gate: <img src=x> is damaged.", [])

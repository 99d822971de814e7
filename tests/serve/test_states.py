"""States on disk, and the lives of servers and workers."""

import asyncio
import signal
from contextlib import suppress

import psutil
import pytest
from browser import wait_for
from serve import plugin
from serve.kit import TOKEN, files, in_a_loop, launched, listening, pictures, post, serving, until

import staysharp
from staysharp.apps.serve import routes, server
from staysharp.apps.serve.states import StateFolder
from staysharp.core.fleet import Member
from staysharp.errors import StateError

PROBE = pictures(1, seed=99)


def guess(answers):
    return answers[0]["adapted"], answers[0]["class_index"], round(answers[0]["confidence"], 4)


def saved_images(folder, name):
    """The library reads a stream's file."""
    adapter = staysharp.adapt(plugin.tiny().module, gate=False)
    with suppress(FileNotFoundError):
        adapter.load(StateFolder(folder).file(name))
    return adapter.health().images


@in_a_loop
async def test_an_idle_stream_is_evicted_and_comes_back(tmp_path):
    async with serving(state_dir=tmp_path, idle_after=0.05, max_streams=1) as client:
        await client.film("Gate", pictures(16))
        await until(lambda: not client.streams)
        await client.film("gate", pictures(16, gain=0.2))
        await until(lambda: not client.streams)
        assert len({file.name.lower() for file in files(tmp_path)}) == 2
        assert (await client.health("Gate"))["images"] == 16
        assert (await client.film("Gate", PROBE))[0]["adapted"]


@in_a_loop
async def test_damaged_and_foreign_files_are_left_alone(tmp_path):
    file, module = StateFolder(tmp_path).file, plugin.tiny().module
    staysharp.adapt(plugin.tiny(seed=1).module, gate=False).save(file("model"))
    staysharp.adapt(module, "tent").save(file("recipe"))
    staysharp.adapt(module, gate=False).save(file("run"), {"progress": "7"})
    file("short").write_bytes(file("run").read_bytes()[:-9])
    file("empty").touch()
    causes = {"model": "another model", "recipe": "another recipe", "run": "another program"}
    causes |= {"short": "damaged", "empty": "damaged"}
    async with serving(state_dir=tmp_path, save_every=0.05) as client:
        await client.film("late", PROBE)
        with client.learning:
            file("late").write_text("notes")
        before = {each: each.read_bytes() for each in files(tmp_path)}
        for name in (*causes, "late", "sound"):
            await client.teach(name, pictures(15 if name == "late" else 16))
        await until(lambda: file("sound").exists() and client.streams["late"].state_error)
        for name, cause in (causes | {"late": "changed by another program"}).items():
            assert cause in (await client.health(name))["state_error"]
            assert (await client.film(name, PROBE))[0]["adapted"] or name == "late"
    assert {each: each.read_bytes() for each in before} == before
    assert (client.failures, saved_images(tmp_path, "sound")) == ([], 16)


@in_a_loop
async def test_a_state_that_cannot_be_saved_stays_in_memory_until_it_can(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    async with serving(state_dir=tmp_path, save_every=0.05, idle_after=0.05) as client:
        with monkeypatch.context() as patch:
            patch.setattr(Member, "save", full)
            await client.teach("gate", pictures(16))
            await until(lambda: client.streams["gate"].state_error)
        await until(lambda: not client.streams)
        assert saved_images(tmp_path, "gate") == 16
        monkeypatch.setattr(Member, "save", full)
        await client.teach("yard", pictures(16))
    assert client.failures == ["Stream yard: Its state cannot be saved: No space left on device."]


@in_a_loop
async def test_a_connection_that_sends_half_a_header_is_closed(monkeypatch):
    monkeypatch.setattr(routes, "UPLOAD_SECONDS", 0.05)
    async with serving() as client, listening(client.app) as (http, port):
        sweeping = asyncio.create_task(server._sweep(http))
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        writer.write(b"POST /str")
        assert await reader.read() == b""
        writer.close()
        sweeping.cancel()


def test_states_survive_sigterm_and_sigkill(tmp_path):
    def observed(name):
        return client.get(f"/streams/{name}").json()["observed"]

    with launched("--state-dir", tmp_path, "--save-every", 1000, STAYSHARP_TOKEN=TOKEN) as (process, client):
        assert client.base_url.host == "127.0.0.1"
        assert client.get("/").status_code == 401
        client.auth = "", TOKEN
        with pytest.raises(StateError, match="Another server"):
            StateFolder(tmp_path).claim()
        post(client, "gate", pictures(16, gain=0.3))
        wait_for(lambda: observed("gate") == 16)
        learned = guess(post(client, "gate", PROBE))
        assert learned[0]
        assert not files(tmp_path)
    assert process.returncode == 0
    with launched("--state-dir", tmp_path, "--save-every", 0.1) as (process, client):
        assert guess(post(client, "gate", PROBE)) == learned
        post(client, "yard", pictures(16))
        wait_for(lambda: saved_images(tmp_path, "yard") == 16)
        post(client, "yard", pictures(64, seed=1))
        process.send_signal(signal.SIGKILL)
    (tmp_path / f".{'a' * 32}.partial").write_text("as a kill leaves it")
    with StateFolder(tmp_path).claim():
        assert not list(tmp_path.glob("*.partial"))
        assert min(saved_images(tmp_path, name) for name in ("gate", "yard")) >= 16


def test_on_ray_a_stream_resumes_from_its_saved_state_when_its_worker_dies(tmp_path):
    pytest.importorskip("ray")
    names = {routes.owner(name, 2): name for name in "abcd"}

    def descendants(wanted):
        found = []
        for child in psutil.Process(process.pid).children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                found += [child] if wanted(child) else []
        return found

    def is_first_worker(child):
        return any(each.path.endswith(".worker-0.lock") for each in child.open_files())

    with launched("--state-dir", tmp_path, "--save-every", 0.1, "--workers", 2) as (process, client):
        assert descendants(lambda child: "raylet" in child.name())
        assert not descendants(lambda child: "dashboard.py" in " ".join(child.cmdline()))
        for index, name in names.items():
            post(client, name, pictures(16, seed=index, gain=0.3))
        wait_for(lambda: [saved_images(tmp_path, names[index]) for index in (0, 1)] == [16, 16])
        learned = guess(post(client, names[0], PROBE))
        assert learned[0]
        assert client.post(f"/streams/{names[0]}/predict", content=b"no picture").status_code == 400
        [worker] = descendants(is_first_worker)
        worker.kill()
        assert post(client, names[1], PROBE)[0]["adapted"]
        statuses = set()
        wait_for(lambda: statuses.add(client.get(f"/streams/{names[0]}").status_code) or 200 in statuses)
        assert statuses <= {200, 503}
        assert guess(post(client, names[0], PROBE)) == learned
        assert [client.get(f"/streams/{names[index]}").json()["frames"] for index in (0, 1)] == [1, 17]
        assert "staysharp_streams 2.0" in client.get("/metrics").text
        started = descendants(bool)
    assert process.returncode == 0
    wait_for(lambda: not any(each.is_running() and each.status() != "zombie" for each in started))

"""Learning in the background, and its pools."""

import asyncio
import os
import sys

import pytest
from serve.kit import in_a_loop, pictures, serving, until

from staysharp.apps.serve import learner

FRAME = 8 * 8 * 3 * 4
"""Bytes of a frame that an adapter holds."""


def adapted(stream):
    return stream.member.deployment.lanes[0].adapted


@in_a_loop
async def test_answers_do_not_wait_for_a_stalled_learner_and_a_flood_takes_no_more_than_its_turn():
    async with serving() as client:
        with client.learning:
            flood = await client.film("flood", pictures(100))
            await client.film("quiet", pictures(16, seed=1))
            assert not any(each["adapted"] for each in flood)
            assert [(each.observed, len(each.waiting)) for each in client.streams.values()] == [(0, 16)] * 2
        await until(lambda: all(map(adapted, client.streams.values())))
        assert (await client.film("quiet", pictures(1)))[0]["adapted"]
        assert (await client.health("flood"))["observed"] <= 32


@in_a_loop
async def test_with_small_pools_every_stream_comes_to_be_adapted(monkeypatch):
    monkeypatch.setattr(learner, "WAITING_BYTES", 0)  # one block
    monkeypatch.setattr(learner, "HELD_BYTES", 40 * FRAME)
    names, most_waiting = [f"camera-{n}" for n in range(8)], 0
    async with serving() as client:
        streams = client.streams.values()
        for seed in range(2000):
            await asyncio.gather(*map(client.predict, names, pictures(8, seed), strict=True))
            most_waiting = max(most_waiting, sum(len(each.waiting) for each in streams))
            if all(map(adapted, streams)):
                break
        assert all(map(adapted, streams))
        await until(lambda: not (client.worker._learner.busy_with or any(each.waiting for each in streams)))
        held = [each.member.held_bytes for each in streams]
    assert most_waiting <= 16
    assert sum(held) <= max(40 * FRAME, *held)  # the first in line may always hold its own


@in_a_loop
async def test_a_slow_cameras_frames_are_observed_without_a_full_block(monkeypatch):
    monkeypatch.setattr(learner, "PATIENCE", 0.02)
    async with serving(method="tent") as client:
        await client.teach("gate", pictures(3))
        assert (await client.health("gate"))["images"] == 3


@pytest.mark.skipif(sys.platform != "linux", reason="threads have priorities of their own only on Linux")
@in_a_loop
async def test_only_the_learner_yields_the_cores():
    own = os.nice(0)
    async with serving() as client:
        assert await client.worker._learner.thread.run(os.nice, 0) == min(19, own + learner.NICENESS)
        assert await client.worker._predictor.run(os.nice, 0) == own == os.nice(0)

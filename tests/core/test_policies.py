"""The equations of ABR, DSS and ASR, worked by hand."""

import math
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from nets import adapt, batches, make, run
from pytest import approx  # noqa: PT013

from staysharp import resets
from staysharp.errors import OptionError
from staysharp.monitor.monitor import Monitor
from staysharp.parts.policies import Recovery
from staysharp.parts.policies.abr import label_flips

FAST = partial(torch.optim.SGD, lr=2.0)


def fired(adapter, stream):
    return [number for number, images in enumerate(stream) if (adapter(images), adapter.last_step.reset)[1]]


def observed(policy, values):
    signals = {}
    return [policy.observe(value, signals) for value in values], signals


def test_abr_equation_1_counts_only_flips():
    now = torch.tensor([[0.7, 0.2, 0.1], [0.1, 0.8, 0.1], [0.25, 0.25, 0.5]])
    before = torch.tensor([[0.3, 0.6, 0.1], [0.2, 0.5, 0.3], [0.5, 0.3, 0.2]])
    assert label_flips(now, before).tolist() == approx([0.7 * 0.4, 0, 0.5 * 0.3])


def test_abr_equations_2_and_3_smooth_and_keep_the_minimum():
    policy = resets.ABR(beta=1)
    observed(policy, [0.8, 0.4, 0.0, 0.5])  # smoothed: 0.8, 0.6, 0.3, 0.4
    assert (policy.smoothed, policy.minimum, policy.since_minimum) == approx((0.4, 0.3, 1))
    assert observed(resets.ABR(alpha=0.75), [0.8, 0.4])[1]["label_flip"] == approx(0.7)


@pytest.mark.parametrize(("last", "fires"), [(0.29, False), (0.31, True)])
def test_abr_equations_4_and_5_compare_the_slope(last, fires):
    # Four steps after the minimum of 0.1, the slope (LF − 0.1)/4 must pass 0.1/√4: LF > 0.3.
    decisions, signals = observed(resets.ABR(alpha=0, beta=0.1), [0.5, 0.1, 0.15, 0.15, 0.15, last])
    assert decisions == [False] * 5 + [fires]
    assert signals["label_flip_threshold"] == approx(0.3)


def test_abr_equation_7_and_its_guard():
    policy = resets.ABR()
    assert observed(policy, [0.1, 0.5])[0] == [False, True]
    assert policy.source_share(None) == approx(0.3 / (0.3 + 0.1))
    flat = resets.ABR()
    assert observed(flat, [0, 0])[0] == [False, False]
    assert flat.source_share(None) == 1


@given(st.lists(st.floats(0, 1), min_size=1, max_size=20))
def test_abr_never_fires_at_a_minimum_and_restores_at_least_half(values):
    policy = resets.ABR()
    for value in values:
        if policy.observe(value, {}):
            assert policy.smoothed > policy.minimum
            assert 0.5 <= policy.source_share(None) <= 1


@pytest.mark.parametrize("restore", ["shrink", "source", 0.25])
def test_abr_equation_6_on_a_real_adapter(restore):
    adapter = adapt("tent", reset=resets.ABR(interval=2, probes=2, restore=restore), optimizer=FAST)
    unreset, smoothed = adapt("tent", optimizer=FAST), []
    for images in batches(40):
        adapter(images)
        unreset(images)
        smoothed += (
            [adapter.last_step.signals["label_flip"]] if "label_flip" in adapter.last_step.signals else []
        )
        if adapter.last_step.reset:
            break
    share = {"shrink": smoothed[-1] / (smoothed[-1] + min(smoothed)), "source": 1}.get(restore, restore)
    assert adapter.last_step.reset
    assert not adapter.last_step.reset_before
    assert min(smoothed) > 0
    expected = share * make().bn1.weight + (1 - share) * unreset.export().bn1.weight
    torch.testing.assert_close(adapter.export().bn1.weight, expected)


def test_abr_as_printed_sums_flips_between_consecutive_models():
    first, second = batches(2, 64)
    adapter = adapt("tent", reset=resets.ABR(interval=1), optimizer=FAST)
    adapter(first)
    expected = label_flips(adapter(second).softmax(1), adapt("bn")(second).softmax(1)).sum()
    assert adapter.last_step.signals["label_flip"] == approx(float(expected), rel=1e-4)
    assert expected > 0


def test_abr_compares_every_25_batches_by_default():
    adapter = adapt("abr")
    compared = [
        n for n, x in enumerate(batches(52, 4)) if "label_flip" in (adapter(x), adapter.last_step.signals)[1]
    ]
    assert compared == [25, 50]


def watch(policy, degrees):
    """Show DSS batches whose mean feature points at each of these angles."""
    for angle in map(math.radians, degrees):
        mean = 3 * torch.tensor([math.cos(angle), math.sin(angle)])
        step = SimpleNamespace(frozen=SimpleNamespace(features=torch.stack([mean + 1, mean - 1])), signals={})
        yield policy.before(step), step.signals


def test_dss_equation_4():
    assert [signals.get("dss") for _, signals in watch(resets.DSS(), [0, 60, 150])] == [
        None,
        approx(0.5),
        approx(1),
    ]


def test_dss_equation_5_uses_the_values_before():
    # The signals are 1, 0.5, 0, 0.5 and 2. The thresholds are 3 × the mean of the two before.
    seen = list(watch(resets.DSS(window=2), [0, 90, 150, 150, 210, 30]))
    assert [signals.get("dss_threshold") for _, signals in seen] == [None] * 3 + [
        approx(v) for v in (2.25, 0.75, 0.75)
    ]
    assert [fires for fires, _ in seen] == [False] * 5 + [True]


def test_dss_resets_everything_before_the_shifted_batch_and_watches_the_frozen_model():
    calm, shifted, model = batches(12, 64), batches(3, 64, seed=1, shift=3.0), make()
    adapter = adapt("eta", reset="dss")
    run(adapter, calm)
    first = adapter(shifted[0])
    assert adapter.last_step.reset
    assert adapter.last_step.reset_before
    means = [model.features(images).mean(0).detach() for images in (calm[-1], shifted[0])]
    assert adapter.last_step.signals["dss"] == approx(float(1 - torch.cosine_similarity(*means, 0)), rel=1e-4)
    assert torch.equal(torch.cat([first, run(adapter, shifted[1:])]), run(adapt("eta"), shifted))


@pytest.mark.parametrize("size", [16, 64])
def test_pixels_resets_once_at_a_shift_and_runs_no_pass_of_its_own(size, monkeypatch):
    monkeypatch.setattr(Monitor, "_compare", lambda *_: None)  # health's passes are not the policy's
    model, passes = make(), []
    model.register_forward_hook(lambda *_: passes.append(1))
    adapter = adapt("tent", model, reset="pixels")
    stream = torch.cat([*batches(6, 64), *batches(3, 64, seed=1, shift=3.0)]).split(size)
    adapter.predict(stream[0])
    passes.clear()
    fired = [(adapter(images), adapter.last_step.reset_before)[1] for images in stream]
    assert [(index + 1) * size for index, reset in enumerate(fired) if reset] == [6 * 64 + size]
    assert len(passes) == len(stream)


def test_periodic_counts_skipped_batches_too():
    assert fired(adapt("rdumb", every=3, redundancy_margin=0), batches(7)) == [2, 5]


def test_given_and_random_batches():
    assert fired(adapt("tent", reset=resets.At([4, 1])), batches(6)) == [1, 4]
    times = [
        fired(adapt("bn", reset=resets.Random(every=4), seed=seed), batches(80, 2)) for seed in (0, 0, 1)
    ]
    assert times[0] == times[1] != times[2]
    assert 10 <= len(times[0]) <= 30


def test_one_policy_object_serves_two_adapters():
    policy = resets.Periodic(every=2)
    assert [fired(adapt("bn", reset=policy), batches(3)) for _ in range(2)] == [[1], [1]]


def asr_step(logits, weights, gradient):
    anchor = torch.tensor([[1.0, 0], [1.0, 0]])
    return SimpleNamespace(
        live=SimpleNamespace(logits=torch.tensor(logits)),
        anchor=SimpleNamespace(logits=anchor),
        weights=torch.full((8,), weights),
        student=SimpleNamespace(weights=torch.full((8,), 5.0)),
        gradient=gradient and torch.full((8,), gradient),
        network=SimpleNamespace(weights=SimpleNamespace(sizes=[1, 1, 3, 3])),
        classes=2,
        signals={},
    )


def test_asr_by_hand():
    policy = resets.ASR(alpha0=0.9, r1=5)
    # The mean logits are equal, so e = ln 2. Half the labels differ: φ = ½, μ = 0.925.
    assert not policy.after(asr_step([[1.0, 0], [0, 1.0]], 1.0, 2.0))
    threshold = 0.925 * math.log(1.8) + 0.075 * math.log(2)
    assert policy.threshold == approx(threshold)
    assert policy.pull(None) is None
    # Now the mean gives p = (¾, ¼), so e = 0.5623 and s = 0.5 − 5 × 0.0334: tensors 0 and 1 of 4 are below sN.
    step = asr_step([[2 * math.log(3) + 1, 0], [0, 1.0]], 3.0, None)
    assert policy.after(step)
    assert policy.source_share(step).tolist() == [0, 0, 1, 1, 1, 1, 1, 1]
    # λ = 5 × ¼, F = (4 + 0)/2 and the mean weight is 2.
    assert policy.pull(step).tolist() == approx([2 * 1.25 * 2 * (5 - 2)] * 8)


def test_sars_recovery_scales_its_floor():
    def fires(classes, losses):
        policy = Recovery()
        return [policy.after(SimpleNamespace(signals={"loss": loss}, classes=classes)) for loss in losses]

    assert fires(1000, [0.21, 0.15, 0.1]) == [False, False, True]  # averages 0.21, 0.204, 0.1936
    assert fires(10, [0.07, 0.0]) == [False, True]  # the floor is 0.0667


@pytest.mark.parametrize(
    "make_policy",
    [lambda: resets.Periodic(0), lambda: resets.ABR(interval=2.5), lambda: resets.DSS(restore="shrink")],
)
def test_wrong_settings_are_refused(make_policy):
    with pytest.raises(OptionError, match="must be"):
        make_policy()

import pytest

from staysharp.bench.grid import expand
from staysharp.bench.sweep import PRESETS, preset, read_sweep
from staysharp.errors import OptionError

BASE = {"data": "/data", "model": "m", "device": "cpu"}


@pytest.fixture
def jobs(tmp_path):
    def expand_file(text, **overrides):
        (tmp_path / "sweep.toml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return expand(read_sweep(tmp_path / "sweep.toml", BASE | overrides))

    return expand_file


def names(jobs):
    return [f"{job.method}+{job.reset}" for job in jobs]


def test_resets_cross_the_methods_that_name_none(jobs):
    found = jobs('method = ["tent", "eta+dss"]\nreset = ["none", "oracle"]')
    assert names(found) == ["tent+none", "tent+oracle", "eta+dss"]
    assert names(jobs('method = "rdumb, abr,tent,tent+none"')) == ["rdumb+periodic", "abr+abr", "tent+none"]


def test_an_option_reaches_only_those_that_take_it(jobs):
    found = jobs('method = ["source", "tent", "tent+periodic"]\nlr = [0.1, 0.2]\nevery = [5, 6]')
    assert [(job.of("method").get("lr"), job.of("reset").get("every")) for job in found] == [
        *[(None, None), (0.1, None), (0.2, None)],
        *[(0.1, 5), (0.1, 6), (0.2, 5), (0.2, 6)],
    ]


def test_optimizers_bring_their_own_options(jobs):
    found = jobs('method = ["bn", "tent"]\noptimizer = ["sgd", "Adam"]\nlr = 0.1\nsgd.momentum = [0, 0.9]')
    assert [(job.optimizer, job.of("optimizer"), job.of("method")) for job in found] == [
        (None, {}, {}),
        ("sgd", {"lr": 0.1, "momentum": 0}, {}),
        ("sgd", {"lr": 0.1, "momentum": 0.9}, {}),
        ("adam", {"lr": 0.1}, {}),
    ]


def test_the_command_line_beats_an_entry_which_beats_the_file(jobs):
    text = 'images_per_domain = 100\nmethod = ["tent", { name = "eta", images-per-domain = 10 }]'
    assert [job.of("stream")["images_per_domain"] for job in jobs(text)] == [100, 10]
    assert [job.of("stream")["images_per_domain"] for job in jobs(text, images_per_domain=7)] == [7, 7]


def test_either_length_of_ccc_replaces_the_other(jobs):
    (job,) = jobs('method = "bn"\nstream = { name = "ccc", images = 9000 }', images_per_domain=10)
    assert job.of("stream") == {"images_per_domain": 10}


def test_a_prefix_limits_an_option(jobs):
    found = jobs('method = ["tent", "rpl"]\nlr = 0.1\n[rpl]\nlr = 0.2')
    assert [job.of("method") for job in found] == [{"lr": 0.1}, {"lr": 0.2}]


def test_a_list_of_corruptions_is_one_value(jobs):
    def swept(value):
        return [job.of("stream")["corruptions"] for job in jobs(f'method = "bn"\ncorruptions = {value}')]

    assert swept('["fog", "snow"]') == [["fog", "snow"]]
    assert swept('[["fog"], ["snow"]]') == [["fog"], ["snow"]]
    assert swept('["standard", "extra"]') == ["standard", "extra"]


def test_paths_are_relative_to_the_file(tmp_path):
    (tmp_path / "s.toml").write_text('data = "d.npz"\nmodel = "net.py:make"\nmethod = "bn"\noutput = "out"')
    sweep = read_sweep(tmp_path / "s.toml", {})
    (job,) = expand(sweep)
    assert (job.data, job.model) == (f"{tmp_path}/d.npz", f"{tmp_path}/net.py:make")
    assert sweep.output == f"{tmp_path}/out"


def test_a_file_saved_on_windows(jobs):
    assert jobs(b'\xef\xbb\xbfmethod = "tent"\r\nseeds = [1, 2]\r\n') == jobs(
        'method = "tent"\nseed = [1, 2]'
    )


def test_scale_shrinks_lengths_periods_and_timings(jobs):
    text = 'method = ["tent+periodic", "tent+at"]\nimages_per_domain = 1000\nevery = 55\nbatches = [1, 200]'
    found = jobs(text, scale=0.1)
    assert [job.of("reset") for job in found] == [{"every": 6}, {"batches": [1, 20]}]
    assert {job.of("stream")["images_per_domain"] for job in found} == {100}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('method = "tnet"', "Try: tent"),
        ('method = "tent+dds"', "Try: dss"),
        ('method = "tent"\nstream = "continuous"', "Try: continual"),
        ('method = "tent"\noptimizer = "sdg"', "Try: sgd"),
        ('method = "tent"\nseverety = 3', "Try: severity"),
        ('method = "source"\nlr = 0.1', "takes the option 'lr'"),
        ('method = "source"\noptimizer = "sgd"', "takes the option 'optimizer'"),
        (
            'method = ["eta", { name = "tent", redundancy_margin = 1 }]',
            "takes the option 'redundancy_margin'",
        ),
        ('method = "tent"\nseeds = []', "empty list"),
        ('method = "tent"\nseeds = 1.5', "whole number"),
        ('method = "tent"\nbatch_size = 0', "from 1 up"),
        ('method = "tent"\nlr = nan', "finite"),
        ('method = "tent"\nseed = 1\nseeds = 2', "given twice"),
        ('method = "tent"\nworkers = [1, 2]', "one whole number"),
        ('method = "tent"\nscale = 0.5', "needs a length"),
        (f'method = "tent"\nseeds = {list(range(200))}\nbatch_size = {list(range(1, 200))}', "10,000 jobs"),
        ("method = [{ lr = 1 }]", "is a name, or a table"),
        ("method = tent", "not valid TOML"),
        ('method = "tent"'.encode("utf-16"), "not UTF-8"),
        ("", "Name the methods"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_refusals(jobs, text, message):
    with pytest.raises(OptionError, match=message):
        jobs(text)


def preset_jobs(name, **overrides):
    return expand(read_sweep(preset(name), BASE | overrides))


def test_there_is_a_preset_for_each_experiment():
    abr, dss = (
        ["table1", "figure2", "figure3", "figure4"],
        ["table2", "table3", "figure1", "figure2", "figure3"],
    )
    assert set(PRESETS) == {f"abr-{name}" for name in abr} | {f"dss-{name}" for name in dss}


@pytest.mark.parametrize("name", PRESETS)
def test_presets_scale_and_those_of_abr_include_the_printed_rule(name):
    def lengths(scale):
        streams = [job.of("stream") for job in preset_jobs(name, scale=scale)]
        return [options.get("images") or options["images_per_domain"] for options in streams]

    assert [10 * length for length in lengths(0.1)] == lengths(1)
    if name.startswith("abr"):
        forms = [job.of("method") | job.of("reset") for job in preset_jobs(name) if job.reset == "abr"]
        assert {} in forms
        assert {"interval": 1} in forms


def test_table_1_has_the_papers_runs():
    found = preset_jobs("abr-table1", method="rdumb", scale=0.1)
    assert [job.stream for job in found] == ["continual"] * 10 + ["ccc"] * 27
    assert all((job.of("method") | job.of("reset")) == {"every": 100} for job in found)


def test_choosing_from_a_preset_keeps_its_settings():
    found = preset_jobs("dss-table2", method="tent+dss,roid", seeds=[3])
    assert [(job.method, job.reset, job.seed, job.of("method")) for job in found] == [
        ("tent", "dss", 3, {"lr": 1e-3}),
        ("roid", "none", 3, {}),
    ]
    assert names(preset_jobs("dss-figure2", method="tent")) == ["tent+none"]  # its dss.k is now idle

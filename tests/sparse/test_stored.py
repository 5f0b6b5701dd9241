"""A table as a leaf of files, streams and checkpoints."""

import io
import re

import numpy as np
import pytest

import asynctensor as at
from asynctensor._runtime.future import Future
from asynctensor._trees.objects import KEPT
from tests.sparse.tools import contents, delta, ids, rows_of, table
from tests.training.helpers import held_writes


def as_previous(state):
    previous = Future()
    previous.set({name: KEPT if isinstance(value, np.ndarray) else value for name, value in state.items()})
    return previous


def next_state(m, state):
    """What a checkpointer would hold after one more save."""
    new = m._stored_state(as_previous(state)).result()
    return {name: state[name] if value is KEPT else value for name, value in new.items()}


def revived(state):
    return at.MapTensor._from_stored_state(state, "cpu")


@pytest.mark.asyncio
async def test_counters_stamps_clock_and_statuses_survive(place, tmp_path):
    m = table(place, permit_filter_value=2, evict_filter_value=1, default_value="normal", seed=2**70)
    m.get([1, 1, 2, 2, 3, 3, 4])
    m.export()
    m.put(ids(2), rows_of([2]))
    m.erase([3])
    saved = at.save({"step": 5, "tables": [m]}, tmp_path / "state")
    m.put(ids(1), rows_of([9]))  # after the save, so not in it
    await saved
    (loaded,) = (await at.load(tmp_path / "state", place))["tables"]
    assert (loaded.place, (await loaded.statuses()).tolist()) == (place, [0, 1])
    assert (await loaded.get([4], place="cpu")).tolist() == (await m.get([4], place="cpu")).tolist() != [[0, 0]]
    loaded.put(ids(), rows_of([]))
    assert delta(loaded) == {1: 2, 2: 1, 3: 2, 4: 1}


@pytest.mark.parametrize(("dtype", "default"), [("complex64", 1 + 2j), ("float32", -np.inf), ("uint64", 2**64 - 1)])
@pytest.mark.asyncio
async def test_an_empty_table_goes_through_a_stream_with_its_default(dtype, default):
    stream = io.BytesIO()
    await at.send(stream, at.MapTensor("int32", dtype, (), default_value=default))
    stream.seek(0)
    assert (await (await at.receive(stream)).get([1])).tolist() == [default]


def test_a_delta_is_from_whichever_state_is_given():
    m = table(keys=range(100))
    base = m._stored_state().result()
    m.put(ids(1), rows_of([-1]))
    next_state(m, base)  # as if its checkpoint had failed
    m.export()
    m.erase([2])
    m._stored_state()
    state = next_state(m, base)
    assert state["1/live/positions"].tolist() == [1, 2]
    assert (contents(revived(state)), delta(revived(state))) == (contents(m), delta(m))


def test_a_state_from_elsewhere_gets_a_new_base():
    m = table(keys=range(100))
    base = m._stored_state().result()
    resumed = revived(base)
    for each, key in ((m, 1), (resumed, 2)):
        each.put(ids(key), rows_of([-1]))
    for state in (base, next_state(m, base), next_state(revived(base), base)):
        new = next_state(resumed, state)
        assert (new["parts"], contents(revived(new))) == (1, contents(resumed))


def test_the_stored_names_of_version_1():
    options = (
        "key_dtype value_dtype value_shape default_value permit_filter_value evict_filter_value refresh_on_read seed"
    )
    others = "version on_device clock period exported token parts delta_rows"
    others += " may_have_replicas origins has_unnoted_erasures"
    part = "live/extent live/used live/keys live/periods live/stamps live/rows erased/extent pending/extent"
    state = table(keys=[1], evict_filter_value=1)._stored_state().result()
    assert set(state) == {*options.split(), *others.split(), *(f"0/{name}" for name in part.split())}


def test_a_chain_ends_when_it_is_long_or_as_large_as_the_table():
    m = table(keys=range(100))
    state, lengths = m._stored_state().result(), []
    for count in [0, *[1] * 18, 60, 60]:
        m.put(np.arange(count), rows_of(range(count), len(lengths)))
        state = next_state(m, state)
        lengths.append(state["parts"])
        assert contents(revived(state)) == contents(m)
    assert lengths == [*range(1, 18), 1, 2, 3, 1]


def size_of(folder):
    return sum({file.stat().st_ino: file.stat().st_size for file in folder.rglob("*") if file.is_file()}.values())


@pytest.mark.asyncio
async def test_an_incremental_checkpoint_writes_little_and_leaves_the_users_deltas_alone(tmp_path):
    m = table(keys=range(100_000))
    async with at.Checkpointer(tmp_path, incremental=True) as checkpointer:
        await (await checkpointer.save(0, {"table": m}))
        full = size_of(tmp_path)
        assert len(delta(m)) == 100_000
        changed = np.arange(0, 100_000, 100)
        m.put(changed, rows_of(changed, 1))
        await (await checkpointer.save(1, {"table": m}))
        assert size_of(tmp_path) - full < 0.03 * full
        assert contents((await checkpointer.restore())[1]["table"]) == contents(m)
    assert list(delta(m)) == changed.tolist()


@pytest.mark.asyncio
async def test_retention_never_breaks_a_chain(tmp_path):
    m, expected = table(keys=range(100)), {}
    async with at.Checkpointer(tmp_path, keep=2, keep_every=7, incremental=True) as checkpointer:
        for step in range(22):
            m.put(ids(step + 100), rows_of([step]))
            m.erase([step])
            await checkpointer.save(step, {"table": m})
            expected[step] = contents(m)
        await checkpointer.wait()
        assert checkpointer.steps() == [0, 7, 14, 20, 21]
        for step in checkpointer.steps():
            assert contents((await checkpointer.restore(step))[1]["table"]) == expected[step]
            assert contents((await at.load(checkpointer.path(step)))["table"]) == expected[step]


@pytest.mark.parametrize("incremental", [False, True])
def test_a_checkpoint_has_the_table_as_it_was_at_the_call(tmp_path, monkeypatch, incremental):
    m, rows = table(keys=range(100)), rows_of([1, 2])
    before = contents(m)
    with at.Checkpointer(tmp_path, incremental=incremental) as checkpointer:
        with held_writes(monkeypatch):
            checkpointer.save(0, {"m": m}).result(60)
            saving = checkpointer.save(1, {"m": m, "rows": rows})
            m.erase([5])
            at.tensor_copy(np.ones_like(rows), out=rows)  # waits for the save
            put = m.put(ids(1, 2), rows)  # waits for the copy
        try:
            saving.result(20)
        finally:
            saving.cancel()
        put.result(60)
        state = checkpointer.restore().result(60)[1]
    assert (contents(state["m"]), state["rows"].tolist()) == (before, rows_of([1, 2]).tolist())
    assert m.get([1]).result().tolist() == [[1, 1]]


@pytest.mark.parametrize("end", ["cancelled", "failed"])
def test_a_save_that_never_runs_does_not_hold_the_table(tmp_path, monkeypatch, end):
    m = table(keys=[1])
    with at.Checkpointer(tmp_path) as checkpointer:
        checkpointer.path(1).symlink_to("nowhere")
        with held_writes(monkeypatch):
            checkpointer.save(0, {"m": m}).result(60)
            saving, keys = checkpointer.save(1, {"m": m}), m.keys()
            if end == "cancelled":
                saving.cancel()
        with pytest.raises(at.TransferCancelled if end == "cancelled" else FileExistsError):
            saving.result(60)
        assert keys.result(60).tolist() == [1]


def test_keys_give_the_parts_of_a_table_and_copies_pass_it_through(tmp_path, sim):
    m = table(keys=[1])
    at.save({"m": m}, tmp_path / "file").result()
    assert at.load(tmp_path / "file", keys="m.*").result()["m.0/live/keys"].tolist() == [1]
    for options in {}, {"like": {"M": table()}}:
        assert at.load(tmp_path / "file", rename=str.upper, **options).result()["M"].keys().result().tolist() == [1]
    assert at.tensor_copy({"m": m}, "sim:0").result()["m"] is m
    assert [batch["m"] for batch in at.prefetch([{"m": m}], "sim:0")] == [m]
    assert m.place == "cpu"


@pytest.mark.asyncio
async def test_a_restore_leaves_a_host_table_on_the_host(device, tmp_path):
    async with at.Checkpointer(tmp_path) as checkpointer:
        await (await checkpointer.save(0, [table(keys=[1]), table(device, [1])]))
        _, tables = await checkpointer.restore(place=device)
    assert [each.place for each in tables] == ["cpu", device]


@pytest.fixture(scope="module")
def good_state():
    m = table(permit_filter_value=2, evict_filter_value=9)
    m.update(table().export().result())
    m.get([*range(20), *range(20), 50])
    base = m._stored_state().result()
    m.get([30, 30, 31])
    m.erase([3])
    return next_state(m, base)


def test_the_counts_of_release_0_1_have_no_age(good_state):
    old = {name: value for name, value in good_state.items() if "pending/stamps" not in name and "replicas" not in name}
    m = revived(old)
    assert m.evict().result() == 0
    m.get([50])
    assert 50 in m.keys().result()


@pytest.mark.parametrize(
    ("name", "value", "words"),
    [
        ("version", 2, "version 2, and this reads 1; upgrade"),
        pytest.param("version", 10**5000, "malformed", id="a version too long to print"),
        ("key_dtype", "float32", "key_dtype is float32"),
        ("value_dtype", "a", "'a', which names no type"),
        ("value_shape", "3", "is uint8[20, 8], and not uint8[20, 12]"),
        ("exported", 1, "period 1 is exported"),
        ("parts", 3, "lacks '2/live/extent'"),
        ("0/live/extent", 10**15, "from 0 to 20"),
        ("1/live/extent", 22, "grows from 20 to 22"),
        ("1/live/positions", ids(20, 3), "do not rise"),
        ("1/live/keys", ids(5, 30), "free positions"),
        ("1/live/keys", ids(0, 7), "1 of its 20 keys are repeats"),
        ("1/erased/keys", ids(7), "both live and erased"),
        ("1/pending/counts", ids(2), "counts run from 1 to 2"),
        ("0/live/stamps", np.full(20, 5), "stamps run from 0 to 5"),
    ],
)
def test_a_bad_state_says_what_is_wrong(good_state, name, value, words):
    with pytest.raises(at.FormatError, match=re.escape(words)):
        revived({**good_state, name: value})


def test_no_damage_to_one_entry_raises_anything_but_a_format_error(good_state):
    refused = 0
    for name in good_state:
        for value in (KEPT, None, -1, 2**70, 0.5, "x", b"x", ids(), ids(1, 2), np.zeros((2, 2))):
            state = {key: each for key, each in {**good_state, name: value}.items() if each is not KEPT}
            try:
                m = revived(state)
            except at.FormatError:
                refused += 1
            else:
                assert len(m.export().result().keys) == len(m)
                assert m._stored_state(as_previous(good_state)).result()["parts"] <= 3
    assert refused > 8 * len(good_state)

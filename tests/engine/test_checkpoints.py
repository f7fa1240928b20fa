import signal

import chex
import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest

from mmidax.engine import Checkpoints, Run, checkpoints
from mmidax.errors import InputError
from mmidax.run.saved import load_arrays, pack


def save_rounds(folder, n):
    store = Checkpoints(folder, "same")
    for index in range(n):
        store.save(None, {"x": np.random.default_rng(index).random(2000)}, {"round": index})
    return store


def newest_round(folder):
    return Checkpoints(folder, "same").latest()[1]["round"]


def damage(folder, how):
    files = [path for path in folder.rglob("*") if path.is_file()]
    for path in [max(files, key=lambda path: path.stat().st_size)] if how == "flip" else files:
        data = bytearray(path.read_bytes())
        if how == "delete":
            path.unlink()
        elif how == "truncate":
            path.write_bytes(data[: len(data) // 2])
        else:
            data[len(data) // 2] ^= 1
            path.write_bytes(data)


def test_what_is_saved_comes_back(toy, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    like = toy.start()
    like = like._replace(state=like.state._replace(statistics={"none": np.zeros((0, 2), "f4")}))
    changed = like.state._replace(params=jax.tree.map(np.sin, like.params))
    state = Run(changed, np.int32(9), jax.random.key(77))
    extras = {"a/b": np.array([2**40]), "none": np.zeros((0, 3)), "é": {"no.ne": {}}}
    Checkpoints("relative", "same").save(state, extras, {"path": [1, None]})

    store = Checkpoints("relative", "same")
    np.testing.assert_equal(store.latest(), (extras, {"path": [1, None]}))
    restored = store.restore(like)
    assert restored.key == state.key
    chex.assert_trees_all_equal(restored._replace(key=None), state._replace(key=None))
    with pytest.raises(InputError, match="no checkpoint of this model"):
        store.restore(like._replace(state=like.state._replace(statistics={"centre": np.zeros(4)})))


def test_the_first_modality_is_still_first_on_resuming(tmp_path):
    columns = {"rna": np.arange(3), "ephys": np.arange(2)}
    Checkpoints(tmp_path, "same").save(None, {"columns": columns}, {})
    restored = Checkpoints(tmp_path, "same").latest()[0]["columns"]
    assert list(restored) == ["rna", "ephys"] and restored["rna"].flags.writeable


def test_plain_orbax_reads_the_weights(toy, tmp_path):
    state = toy.start()
    Checkpoints(tmp_path, "same").save(state, {}, {})
    tree = ocp.PyTreeCheckpointer().restore(tmp_path / "1" / "arrays")
    chex.assert_trees_all_equal(tree["state"]["state"]["params"], state.params)


def test_two_are_kept(tmp_path):
    assert Checkpoints(tmp_path, "same").latest() is None
    assert save_rounds(tmp_path, 4).latest()[1] == {"round": 3}
    assert sorted(path.name for path in tmp_path.iterdir()) == ["3", "4"]


def test_no_folder_saves_nothing():
    store = save_rounds(None, 1)
    assert store.latest() is None
    assert not store.due()


@pytest.mark.parametrize("how", ["flip", "truncate", "delete"])
def test_a_damaged_checkpoint_gives_way_to_the_older(tmp_path, caplog, how):
    save_rounds(tmp_path, 2)
    damage(tmp_path / "2", how)
    assert newest_round(tmp_path) == 0
    assert "damaged checkpoint" in caplog.text

    save_rounds(tmp_path, 1)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["1", "2"]
    damage(tmp_path / "1", how)
    damage(tmp_path / "2", how)
    with pytest.raises(InputError, match="Every checkpoint"):
        newest_round(tmp_path)


def test_another_fit_can_neither_resume_nor_overwrite(tmp_path):
    save_rounds(tmp_path, 1)
    with pytest.raises(InputError, match="other data or settings"):
        Checkpoints(tmp_path, "other").latest()
    with pytest.raises(InputError, match="other data or settings"):
        Checkpoints(tmp_path, "other").save(None, {}, {})
    assert newest_round(tmp_path) == 0


def test_a_save_falls_due_with_time(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoints, "SECONDS_BETWEEN_SAVES", 1e9)
    store = Checkpoints(tmp_path, "same")
    assert not store.due()
    monkeypatch.setattr(checkpoints, "SECONDS_BETWEEN_SAVES", 0)
    assert store.due()


@pytest.fixture
def interrupts():
    """The Ctrl-Cs that reach the program's own handler."""
    seen = []
    before = signal.signal(signal.SIGINT, lambda number, _: seen.append(number))
    yield seen
    signal.signal(signal.SIGINT, before)


@pytest.mark.parametrize("then", ["save", "again", "close"])
def test_ctrl_c_waits_for_a_save_but_is_never_lost(tmp_path, interrupts, then):
    with Checkpoints(tmp_path, "same") as store:
        signal.raise_signal(signal.SIGINT)
        assert store.due()
        assert interrupts == []
        if then == "save":
            store.save(None, {}, {})
        elif then == "again":
            signal.raise_signal(signal.SIGINT)
        else:
            store.close()
        assert interrupts == [signal.SIGINT]
    assert interrupts == [signal.SIGINT]


def test_arrays_keep_their_nesting_whatever_the_names(tmp_path):
    tree = {"rna/atac": {"%": np.arange(3), "empty": {}, "": np.float32(2)}, "file": np.eye(2)}
    (tmp_path / "model.npz").write_bytes(pack(tree))
    np.testing.assert_equal(load_arrays(tmp_path / "model.npz"), tree)
    np.testing.assert_equal(np.load(tmp_path / "model.npz")["file"], np.eye(2))


def test_pickled_or_truncated_arrays_are_refused(tmp_path):
    np.savez(tmp_path / "pickled.npz", x=np.array([{}]))
    (tmp_path / "cut.npz").write_bytes(pack({"x": np.eye(9)})[:300])
    for name in ("pickled.npz", "cut.npz", "absent.npz"):
        with pytest.raises(InputError, match="missing or damaged"):
            load_arrays(tmp_path / name)

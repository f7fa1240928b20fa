import numpy as np
import pytest

from mmidax.errors import InputError
from mmidax.mmidas.settings import Settings, load_settings, presets, to_dict


def test_a_file_changes_a_preset_and_keywords_change_both(tmp_path):
    file = tmp_path / "settings.toml"
    file.write_bytes(b"\xef\xbb\xbfseed = 1\r\narms = 3\r\n[loss]\r\nkl = 2\r\n")
    settings = load_settings("paper-10x", file, {"seed": np.int64(7)})
    assert (settings.seed, settings.arms, settings.loss.kl) == (7, 3, 2)
    assert (settings.max_types, settings.likelihood, settings.loss.distance) == (100, "zinb", 1)


@pytest.mark.parametrize("preset", [None, *presets()])
def test_settings_survive_a_trip_through_plain_values(preset):
    settings = load_settings(preset)
    assert load_settings(None, to_dict(settings)) == settings
    assert (settings == Settings()) == (preset is None)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"max_type": 3}, "Did you mean max_types"),
        ({"batch_size": 3}, "Did you mean training.batch_size"),
        ({"training": 3}, "training is 3"),
        ({"arms": "two"}, "arms is 'two'"),
        ({"arms": 0}, "arms must be at least 1"),
        ({"likelihood": "poisson"}, "'nb'"),
        ({"architecture": {"input_dropout": 1}}, "must be below 1"),
        ({"training": {"learning_rate": float("nan")}}, "learning_rate"),
        ({"start": {"method": "graph"}}, "Set n_types"),
        ("missing.toml", "Cannot read missing.toml"),
    ],
)
def test_mistakes_are_named(config, message):
    with pytest.raises(InputError, match=message):
        load_settings(None, config)

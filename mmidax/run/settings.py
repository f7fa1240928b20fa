"""A method's settings from presets, TOML files and keywords, checked before any work is done."""

import difflib
import json
import re
import tomllib
from collections.abc import Callable, Collection, Mapping
from dataclasses import asdict, dataclass
from functools import reduce
from pathlib import Path
from typing import Any, Generic, TypeVar

from flax.traverse_util import flatten_dict

from mmidax.errors import InputError

S = TypeVar("S")
Config = str | Path | Mapping[str, Any]
"""A TOML file or a nested dict."""


@dataclass(frozen=True)
class Range:
    """What the numeric settings of these names must satisfy, besides not being negative."""

    names: Collection[str]
    holds: Callable[[float], bool]
    wanted: str


def at_least(least: int, *names: str) -> Range:
    return Range(names, lambda x: x >= least, f"at least {least}")


def positive(*names: str) -> Range:
    return Range(names, lambda x: x > 0, "above 0")


def below_one(*names: str) -> Range:
    return Range(names, lambda x: x < 1, "below 1")


def at_most_one(*names: str) -> Range:
    return Range(names, lambda x: x <= 1, "at most 1")


_SHARED_RANGES = (
    at_least(1, "n_genes", "hidden", "latent", "batch_size"),
    at_least(100, "sample_size"),
    positive("learning_rate"),
    below_one("input_dropout"),
    at_most_one("balance"),
)


def without_none(**values: Any) -> dict[str, Any]:
    """The keywords that were not left at None."""
    return {name: value for name, value in values.items() if value is not None}


def preset_files(method: str) -> dict[str, Path]:
    """A wheel holds the files inside the package, and a checkout beside it."""
    package = Path(__file__).parents[1]
    folder = package / "configs" if (package / "configs").is_dir() else package.parent / "configs"
    files = {path.stem: path for path in sorted(folder.glob("*.toml"))}
    return {key: file for key, file in files.items() if ("inclust" in key) == (method == "inclust")}


@dataclass(frozen=True)
class SettingsReader(Generic[S]):
    """Reads one method's frozen dataclass of settings."""

    method: str
    kind: type[S]
    ranges: Collection[Range]
    page: str
    """Where the settings are documented."""
    to_dict: Callable[[Any], dict[str, Any]] = asdict

    def load(self, preset: str | None, *configs: Config | S | None) -> S:
        """The defaults, changed by a preset and then by each TOML file or nested dict in turn."""
        from pydantic import TypeAdapter, ValidationError  # A bare image may lack it.

        presets = preset_files(self.method)
        if preset is not None and preset not in presets:
            raise InputError(f"There is no preset {preset!r}. Choose from {', '.join(presets)}.")
        layers = [None if preset is None else presets[preset], *configs]
        values = reduce(self._merged, map(self._read, layers), self.to_dict(self.kind()))
        try:
            text = json.dumps(values, default=_plain)
            settings = TypeAdapter(self.kind).validate_json(text, strict=True)
        except ValidationError as error:
            first = error.errors()[0]
            name = ".".join(map(str, first["loc"]))
            raise InputError(f"The setting {name} is {first['input']!r}. {first['msg']}.") from None
        for name, value in flatten_dict(self.to_dict(settings), sep=".").items():
            self._check(name, value)
        return settings

    def _read(self, config: Any) -> Mapping[str, Any]:
        if isinstance(config, self.kind):
            return self.to_dict(config)
        if config is None or isinstance(config, Mapping):
            return config or {}
        if not isinstance(config, str | Path):
            raise InputError(
                f"Give {self.method}'s settings as a TOML file, a nested dict or its own "
                f"Settings, not a {type(config).__module__}.{type(config).__name__}."
            )
        try:
            lines = Path(config).expanduser().read_text(encoding="utf-8-sig").split("\n")
            return tomllib.loads("\n".join(lines))
        except (OSError, ValueError) as error:
            place = re.search(r"\(at line (\d+)", str(error))
            line = f": {lines[int(place[1]) - 1]!r}" if place else ""
            raise InputError(
                f"Cannot read {config} as a TOML file in UTF-8: {error}{line}."
            ) from None

    def _merged(
        self, base: Mapping[str, Any], changes: Mapping[str, Any], table: str = ""
    ) -> dict[str, Any]:
        merged = dict(base)
        for key, value in changes.items():
            if key not in base:
                name = f"{table}{key}"
                raise InputError(f"There is no setting {name}. {self._suggestion(name)}")
            if isinstance(base[key], dict) and isinstance(value, Mapping):
                value = self._merged(base[key], value, f"{table}{key}.")
            merged[key] = value
        return merged

    def _suggestion(self, name: str) -> str:
        known = flatten_dict(self.to_dict(self.kind()), sep=".")
        elsewhere = [other for other in known if other.split(".")[-1] == name.split(".")[-1]]
        close = elsewhere or difflib.get_close_matches(name, known, 1)
        return f"Did you mean {close[0]}?" if close else f"{self.page} lists them all."

    def _check(self, name: str, value: Any) -> None:
        if isinstance(value, bool | str | None):
            if name.endswith(".dtype") and value not in ("float32", "bfloat16"):
                raise InputError(f"The setting {name} must be float32 or bfloat16, not {value!r}.")
            return
        key = name.split(".")[-1]
        always = Range([key], lambda x: 0 <= x < 2**31, "a number from 0 to 2,000,000,000")
        for rule in (always, *_SHARED_RANGES, *self.ranges):
            if key in rule.names and not rule.holds(value):
                raise InputError(f"The setting {name} must be {rule.wanted}, not {value}.")


def _plain(value: Any) -> Any:
    return value.item() if hasattr(value, "item") else repr(value)

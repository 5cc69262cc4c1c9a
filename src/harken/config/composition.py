"""Composes a recipe and its overrides with Hydra, and hands on plain values."""

import numbers
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import hydra.utils
import yaml
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.utils import create_config_search_path
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.core.utils import setup_globals
from hydra.errors import HydraException
from hydra.plugins.config_source import ConfigResult, ConfigSource
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from harken.config.recipes import RecipeIndex
from harken.config.resolution import Recipe
from harken.config.settings import Settings, flatten, lookup
from harken.errors import HarkenError, suggest

Overrides = Mapping[str, Any] | Sequence[str]
"""Values by dotted path, or `KEY=VALUE` strings as on the command line."""

_LENGTH = "max_steps", "max_epochs"
_PATHS = (
    *("run_dir", "data.root", "augment.noise", "augment.reverb", "data.train", "data.dev", "data.test"),
    *("data.replay", "data.unlabelled", "teacher"),
    *("init_from", "encoder.source", "model.source", "model.llm.source"),
    *("hydra.run.dir", "hydra.sweep.dir", "hydra.sweep.subdir"),
)
_SHORTHANDS = {"llm": "model.llm.source", "projector": "model.projector.kind"}


def compose_recipe(overrides: Sequence[str], config_dir: Path | None = None) -> Recipe:
    recipe, config = Composer(RecipeIndex(config_dir)).compose(overrides)
    plugins = "hydra/launcher", "hydra/sweeper", "hydra.launcher", "hydra.sweep"
    if config.hydra.mode == RunMode.MULTIRUN or any(key.startswith(plugins) for key in recipe.overridden):
        raise HarkenError("These settings of Hydra's act only in a sweep. Run `harken train --multirun`.")
    return recipe


class Composer(ConfigLoaderImpl):
    """Hydra's own loader. Its `compose` function would not work inside a program that uses Hydra itself."""

    def __init__(self, index: RecipeIndex) -> None:
        setup_globals()
        super().__init__(create_config_search_path(str(index.configs)))
        self.index = index

    def compose(self, overrides: Sequence[str]) -> tuple[Recipe, DictConfig]:
        """The recipe, and the config that it was read from, which also holds Hydra's own settings."""
        choices, values = _sort_overrides(overrides, self.index)
        if "recipe" not in choices:
            recipes = ", ".join(self.index.groups["recipe"])
            raise HarkenError(f"Name a recipe, as in recipe=ctc_conformer. There are: {recipes}.")
        groups = [f"{group}={name}" for group, name in choices.items()]
        changed = {key.lstrip("+~") for key in values}
        changes_length = any(f"trainer.{key}" in changed for key in _LENGTH)
        # One limit from the user replaces both of the recipe's.
        resets = [f"++trainer.{key}=null" for key in _LENGTH if changes_length]
        own_length = None
        with explaining_composition():
            config = self._load([*groups, *resets, *values.values()])
            settings = _plain(config) | {"recipe": choices["recipe"]}
            if changes_length and "schedule.warmup_steps" not in changed:
                own_length = self._own_length(groups)
            if config.hydra.run.dir and "run_dir" not in changed:
                settings["run_dir"] = config.hydra.run.dir
        _honour_overrides(settings, choices, changed, self.index)
        overridden = changed.union(choices, *map(_keys_within, values.values()))
        return Recipe(settings, own_length, frozenset(overridden), self.index.digests(choices)), config

    def _process_config_searchpath(self, config_name: str | None, parsed_overrides: Any, repo: Any) -> None:
        super()._process_config_searchpath(config_name, parsed_overrides, repo)  # It may reset the sources.
        repo.get_sources().insert(0, _IndexedFiles(self.index))

    def _own_length(self, groups: list[str]) -> Settings:
        config = self._load(groups)
        return {key: OmegaConf.select(config, f"trainer.{key}") for key in _LENGTH}

    def _load(self, overrides: list[str]) -> DictConfig:
        config = super().load_configuration("train", overrides, RunMode.RUN)
        config.hydra.job.override_dirname = config.hydra.job.override_dirname.replace("++", "")
        return config


class _IndexedFiles(ConfigSource):
    """Shows Hydra the choices of each group. A recipe needs no header, and may lie in any folder."""

    def __init__(self, index: RecipeIndex) -> None:
        super().__init__("harken", "indexed://")
        self._groups = index.groups

    @staticmethod
    def scheme() -> str:
        return "indexed"

    def available(self) -> bool:
        return True

    def is_group(self, config_path: str) -> bool:
        return config_path in self._groups

    def is_config(self, config_path: str) -> bool:
        group, _, name = config_path.removesuffix(".yaml").rpartition("/")
        return name in self._groups.get(group, ())

    def list(self, config_path: str, results_filter: Any) -> list[str]:
        return sorted(self._groups.get(config_path, ()))

    def load_config(self, config_path: str) -> ConfigResult:
        group, _, name = config_path.removesuffix(".yaml").rpartition("/")
        file = self._groups[group][name]
        try:
            node = OmegaConf.create(text := file.read_text(encoding="utf-8-sig"))
        except (yaml.YAMLError, ValueError, AssertionError) as error:
            raise HarkenError(f"{file} is not a YAML map of settings: {error}") from None
        whole = group == "recipe" or "@package _global_" in text
        return ConfigResult(self.provider, str(file.parent), node, {"package": "_global_" if whole else None})


def as_overrides(overrides: Overrides) -> list[str]:
    """In the command line's form, with every value as it was given."""
    if not isinstance(overrides, Mapping):
        return [overrides] if isinstance(overrides, str) else list(overrides)
    groups = RecipeIndex().groups
    return [
        f"{key}={value if key in groups and isinstance(value, str | os.PathLike) else _literal(key, value)}"
        for key, value in flatten(overrides)
    ]


def instantiate(settings: Mapping[str, Any], place: str) -> Any:
    """The object that `_target_` names."""
    try:
        return hydra.utils.instantiate(settings, _convert_="all")
    except HydraException as error:
        cause = str(error.__cause__ or error).splitlines()[0]
        raise HarkenError(
            f"{place}: {settings['_target_']} cannot be built: {cause}\n"
            "Check its arguments, and that its module is installed or on PYTHONPATH."
        ) from None


@contextmanager
def explaining_composition() -> Iterator[None]:
    try:
        yield
    except (HydraException, OmegaConfBaseException, ValueError) as error:
        cause = str(error).split("\n\n")[0].split("\nSee https")[0].split("\n    full_key")[0]
        if "hydra/launcher" in cause or "hydra/sweeper" in cause:
            cause += ". Each is a package of its own, such as hydra-joblib-launcher."
        raise HarkenError(f"The recipe and overrides cannot be composed: {cause}") from None


def _plain(config: DictConfig) -> Settings:
    own = OmegaConf.masked_copy(config, [str(key) for key in config if key != "hydra"])
    settings: Any = OmegaConf.to_container(own, resolve=True, throw_on_missing=True)
    return dict(settings)


def _keys_within(override: str) -> list[str]:
    """The settings that an override such as `schedule={decay:cosine}` names."""
    parsed = OverridesParser.create().parse_override(override)
    return [key for key, _ in flatten({parsed.key_or_group: parsed.value()})]


def _honour_overrides(
    settings: Settings, choices: dict[str, str], changed: set[str], index: RecipeIndex
) -> None:
    """Hydra merges a recipe after the groups, so what the recipe spells out would silently beat a choice."""
    ignored = [f"size={settings['size']}"] if "size" in changed and "baseline" in settings else []
    for group in choices.keys() - {"recipe", "callbacks"}:
        key, file = "corpus" if group == "data" else "kind", index.read(group, choices[group])
        chosen = lookup(file, path := f"{group}.{key}") or file.get(key)
        if path not in changed and chosen not in (None, "???", lookup(settings, path)):
            ignored.append(f"{group}={choices[group]}")
    if ignored:
        raise HarkenError(
            f"{ignored[0]} would have no effect, since {choices['recipe']} spells that part out. "
            "Change its settings one by one, or use a general recipe."
        )
    for part in ("encoder", "model", "model.llm"):
        if f"{part}.source" in changed and f"{part}.revision" not in changed:
            lookup(settings, part).pop("revision", None)  # It belongs to the recipe's own source.


def _sort_overrides(overrides: Sequence[str], index: RecipeIndex) -> tuple[dict[str, str], dict[str, str]]:
    """The choices of config groups, and the other overrides in Hydra's grammar, each by key."""
    choices, values = {}, {}
    for override in overrides:
        key, equals, value = override.partition("=")
        name = _SHORTHANDS.get(key.lstrip("+"), key.lstrip("+"))
        if name == "encoder" and value not in index.groups[name] and ("/" in value or Path(value).is_dir()):
            choices[name], name = "pretrained", "encoder.source"
        if key.startswith("~") or (name.startswith(("hydra/", "hydra.")) and name not in _PATHS):
            values[key] = override
        elif not equals or not name:
            raise HarkenError(
                f"'{override}' is not an override. Write KEY=VALUE, as in recipe=ctc_conformer."
            )
        elif name == "recipe" and not value:
            continue
        elif name in index.groups and not value.startswith("{"):
            for choice in index.names(name, value):
                if choice not in index.groups[name]:
                    own_corpus = " For your own corpus, set data.train=PATH." if name == "data" else ""
                    raise HarkenError(
                        f"There is no {name} '{choice}'. {suggest(choice, index.groups[name])}{own_corpus}"
                    )
            choices[name] = value
        else:
            # `++` admits a key that no YAML file spells out. The specs know them all, and refuse the rest.
            values[name] = f"++{name}={_quoted_if_needed(name, value)}"
    return choices, values


def _literal(key: str, value: Any) -> str:
    if isinstance(value, str | os.PathLike):
        return _quoted(os.fspath(value))
    if isinstance(value, Mapping):
        return "{" + ",".join(f"{name}:{_literal(key, item)}" for name, item in value.items()) + "}"
    if isinstance(value, Sequence):
        return "[" + ",".join(_literal(key, item) for item in value) + "]"
    if value is None or isinstance(value, numbers.Real):
        return "null" if value is None else str(value)
    raise HarkenError(
        f"The override {key} is a {type(value).__name__}. Give a number, a text, a path, or a list of them. "
        "Objects go in the arguments `train`, `dev`, `test`, `callbacks` and `logger`."
    )


def _quoted_if_needed(key: str, value: str) -> str:
    """Hydra's grammar refuses much that a path may hold, and reads the name `007` as a number."""
    is_map = value[:1] + value[-1:] == "{}" and "{audio}" not in value
    if is_map or value == "null" or value.startswith(("'", '"', "${")):
        return value
    if value.startswith("[") and value.endswith("]"):
        if _parses(value) and key not in _PATHS:
            return value
        items = [item.strip() for item in value[1:-1].split(",") if item.strip()]
        return value if {"'", '"'} & set(value) else f"[{','.join(map(_quoted, items))}]"
    return value if _parses(value) and key not in _PATHS else _quoted(value)


def _parses(value: str) -> bool:
    try:
        return not OverridesParser.create().parse_override(f"key={value}").is_sweep_override()
    except HydraException:
        return False


def _quoted(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()

"""Half of a tiny run is Hydra's, which reads and merges the same files for every command."""

import functools
import pickle

from hydra._internal import defaults_list
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.config_repository import ConfigRepository
from hydra._internal.hydra import Hydra
from hydra.core.config_store import ConfigStore
from hydra.core.object_type import ObjectType

from gptlab.config.compose import CONF_DIR, Verb


def quicken_hydra(patch):
    """Read and merge the shipped files once. A test's files and all overrides still go through Hydra."""
    get_mode, load, merge = (
        Hydra.get_mode,
        ConfigRepository.load_config,
        ConfigLoaderImpl._compose_config_from_defaults_list,
    )
    interpolation_map, pickles = defaults_list._create_interpolation_map, {}

    def copy_of(key, make):
        if key not in pickles:
            pickles[key] = pickle.dumps(make())
        return pickle.loads(pickles[key])

    def is_shipped(source):
        return source.provider in ("hydra", "schema") or source.path.removeprefix("file://") == str(CONF_DIR)

    def load_once(self, config_path):
        source = self._find_object_source(config_path, ObjectType.CONFIG)
        if source is None or not is_shipped(source):
            return load(self, config_path)
        return copy_of((source.provider, source.path, config_path), lambda: load(self, config_path))

    def merge_once(self, defaults, repo):
        if not all(is_shipped(repo.load_config(default.config_path)) for default in defaults):
            return merge(self, defaults, repo)
        files = tuple((default.config_path, default.package) for default in defaults)
        return copy_of(files, lambda: merge(self, defaults, repo))

    def mode(self, config_name, overrides):  # Hydra composes the whole config to read one key
        is_given = any("hydra.mode" in override for override in overrides)
        return get_mode(self, config_name, overrides) if is_given else None

    def map_if_needed(overrides, defaults, self_added):  # Hydra builds one for every file that has defaults
        is_needed = any(default.is_interpolation() for default in defaults)
        return interpolation_map(overrides, defaults, self_added) if is_needed else None

    patch.setattr(defaults_list, "_create_interpolation_map", map_if_needed)
    patch.setattr(ConfigRepository, "load_config", load_once)
    patch.setattr(ConfigLoaderImpl, "_compose_config_from_defaults_list", merge_once)
    patch.setattr(Hydra, "get_mode", mode)
    patch.setattr(Verb, "register", functools.cache(Verb.register))
    # Each composition copies every verb's defaults, though the store hands out copies by itself.
    patch.setattr(ConfigStore, "__deepcopy__", lambda self, _: self, raising=False)

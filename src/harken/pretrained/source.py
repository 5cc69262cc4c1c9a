"""Where pretrained weights come from: a name on the Hugging Face hub, or a folder."""

import json
import logging
import re
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import cache
from pathlib import Path
from typing import Any, Self, TypeVar

import torch

from harken.errors import HarkenError
from harken.files import expand_home
from harken.nn.weights import mark
from harken.spec import Spec
from harken.text.tokenizers import PretrainedTokenizer, TokenizerSpec

S = TypeVar("S", bound=Spec)

_SMALL_FILES = ["*.json", "*.txt", "*.jinja", "*.model"]
_WEIGHT_FILES = "model.safetensors", "pytorch_model.bin", "adapter_model.safetensors", "adapter_model.bin"
_OWN_FILES = {
    "AutoConfig": "config.json",
    "AutoTokenizer": "tokenizer_config.json",
    "AutoFeatureExtractor": "*processor_config.json",
    "GenerationConfig": "generation_config.json",
}
"""An adapter's folder may have these. For whatever it lacks, its base model is read."""
CONFIG_FILES = "config.json", "adapter_config.json"


def is_hub_name(name: str) -> bool:
    """Whether `name` could be one. A mistyped path, such as `runs/x` beside a folder `runs`, is not."""
    owner, slash, _ = name.partition("/")
    return bool(re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", name)) and not (slash and Path(owner).is_dir())


class Pretrained(Spec):
    source: str
    """A hub name or a folder."""
    revision: str | None = None
    """For a hub name. A run fixes it to a commit."""

    @property
    def folder(self) -> Path:
        """The files on this machine, downloaded if need be."""
        local = expand_home(self.source)
        if not local.is_dir():
            if not is_hub_name(self.source):
                raise HarkenError(f"{local} is not a folder. Restore it, or name a model on the hub.")
            return _download(self.source, self.revision)
        if not any((local / name).is_file() for name in CONFIG_FILES):
            raise HarkenError(f"{local} has no config.json. Name a folder that `save_pretrained` wrote.")
        return local.resolve()

    @property
    def base(self) -> "Pretrained | None":
        """The model that this one adapts, if it is a folder that peft saved."""
        config = self.folder / "adapter_config.json"
        if not config.is_file() or any(self.folder.glob("model*.safetensors*")):
            return None
        try:
            adapter = json.loads(config.read_bytes())
            base = Pretrained(source=adapter["base_model_name_or_path"], revision=adapter.get("revision"))
            if not base.folder.samefile(self.folder):
                return base
        except (ValueError, KeyError, HarkenError) as error:
            raise HarkenError(f"The base model that {config} names cannot be found. {error}") from None
        raise HarkenError(f"{config} names its own folder as base_model_name_or_path. Name the base model.")

    def pinned(self) -> Self:
        """The same weights, under a name that will mean them in any folder and on any day."""
        if expand_home(self.source).is_dir():
            return self.model_copy(update={"source": str(self.folder)})
        return self.model_copy(update={"revision": self.folder.name})

    def read(self, class_name: str, **options: Any) -> Any:
        """`transformers.<class_name>.from_pretrained`, which never runs code from the source."""
        import transformers

        folder, base = self.folder, self.base
        if base and not any(folder.glob(_OWN_FILES.get(class_name, "model.safetensors"))):
            return base.read(class_name, **options)
        try:
            with quiet_transformers():
                kind = getattr(transformers, class_name)
                return kind.from_pretrained(folder, trust_remote_code=False, **options)
        except Exception as error:  # Each file format has errors of its own.
            raise HarkenError(
                f"transformers cannot load {self.source} as {class_name}: {_first_line(error)}\n"
                "Check that it is whole, and the right sort of model for this part."
            ) from None

    def read_model(self, class_name: str, **options: Any) -> Any:
        """A model in fp32, with every weight marked as one that its source can supply again."""
        if self.base and class_name == "AutoModel":  # The adapter's names are those of the whole model.
            class_name = self.read("AutoConfig").architectures[0]
        model, report = self.read(class_name, dtype=torch.float32, output_loading_info=True, **options)
        if missing := sorted(report["missing_keys"]):
            raise HarkenError(
                f"{self.source} lacks {len(missing)} of the weights of a {type(model).__name__}, such as "
                f"{missing[0]}. They would be random. Name a whole model of that sort."
            )
        if self.base:
            model = self._merge_adapter(model)
        mark(model, "borrowed")
        return model

    def _merge_adapter(self, model: Any) -> Any:
        from peft import PeftModel

        try:
            with quiet_transformers():
                warnings.filterwarnings("error", ".*missing adapter keys")
                return PeftModel.from_pretrained(model, self.folder).merge_and_unload().requires_grad_()
        except Exception as error:  # Each sort of adapter has errors of its own.
            raise HarkenError(
                f"The adapter in {self.source} does not fit a {type(model).__name__}: {_first_line(error)}\n"
                "Merge it into its model with peft's merge_and_unload, and name that."
            ) from None

    def own_tokenizer(self, asked: TokenizerSpec | None = None) -> PretrainedTokenizer:
        """The one that a decoder came with."""
        if asked is not None:
            raise HarkenError(
                f"{self.source} can only use its own tokenizer. Leave the tokenizer settings out."
            )
        backend = getattr(self.read("AutoTokenizer"), "backend_tokenizer", None)
        if backend is None:
            raise HarkenError(f"{self.source} has no tokenizer in tokenizer.json's form. Name another model.")
        tokenizer = PretrainedTokenizer(backend.to_str())
        # Where the files are missing, transformers makes up a tokenizer with next to no tokens.
        if tokenizer.vocab_size < 0.9 * (size := self.read("AutoConfig").get_text_config().vocab_size) - 64:
            raise self.wrong_tokenizer(f"It has {tokenizer.vocab_size:,} tokens, and the weights {size:,}.")
        return tokenizer

    def wrong_tokenizer(self, evidence: str) -> HarkenError:
        return HarkenError(
            f"The tokenizer of {self.source} is missing, or does not belong with its weights. {evidence} "
            "Save the tokenizer that the model was trained with into its folder, with `save_pretrained`."
        )


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """Harken reports what was loaded itself. The calling program gets its own settings back."""
    import transformers

    logger = logging.getLogger("transformers")
    level = logger.level
    hook = transformers.logging.set_tqdm_hook(
        lambda bar, args, options: bar(*args, **options | {"disable": True})
    )
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings():  # The modules that it imports on first use add filters.
            yield
    finally:
        logger.setLevel(level)
        transformers.logging.set_tqdm_hook(hook)


def pin_sources(spec: S, before: Spec | None = None) -> S:
    """`spec` with every pretrained part downloaded and pinned, to the commits of `before` if given."""
    nested = {name: part for name, part in spec if isinstance(part, Spec)}
    parts = {name: pin_sources(part, getattr(before, name, None)) for name, part in nested.items()}
    if not isinstance(spec, Pretrained):
        return spec.model_copy(update=parts)
    revision = spec.revision
    if (
        isinstance(before, Pretrained)
        and before.source != spec.source
        and not expand_home(spec.source).is_dir()
    ):
        return spec  # The run goes on with its own model, or is refused. Neither needs this one downloaded.
    if isinstance(before, Pretrained) and before.source == spec.source and not _is_commit(revision):
        revision = before.revision
    return spec.model_copy(update=parts | {"revision": revision}).pinned()


def _is_commit(revision: str | None) -> bool:
    return bool(re.fullmatch(r"[0-9a-f]{40}", revision or ""))


@cache
def _download(name: str, revision: str | None) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import disable_progress_bars

    def fetch(patterns: list[str], commit: str | None) -> Path:
        nested = "*/*" if patterns is _SMALL_FILES else None
        return Path(snapshot_download(name, revision=commit, allow_patterns=patterns, ignore_patterns=nested))

    try:
        with disable_progress_bars():
            folder = fetch(_SMALL_FILES, _commit(name, revision))
            if _holds(folder, CONFIG_FILES):  # Granite Speech has an adapter beside its whole weights.
                fetch(["adapter_model.safetensors"], folder.name)
        for whole in _WEIGHT_FILES:  # A repository often holds the same weights in several formats.
            index = folder / f"{whole}.index.json"
            shards = {*json.loads(index.read_bytes())["weight_map"].values()} if index.is_file() else set()
            for names in filter(None, ([whole], sorted(shards))):
                with disable_progress_bars() if _holds(folder, names) else nullcontext():
                    fetch(names, folder.name)
                if _holds(folder, names):
                    return folder
    except Exception as error:  # The client's errors come from several libraries.
        raise HarkenError(
            f"'{name}' is not a folder, and cannot be downloaded from the Hugging Face hub: "
            f"{_first_line(error)}\nCheck the name and the network, run `hf auth login` for a gated model, "
            "or name a folder."
        ) from None
    return folder


def _commit(name: str, revision: str | None) -> str | None:
    """The one that the config comes from, as in transformers. A mirror may list another, which it lacks."""
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError

    for config in CONFIG_FILES:
        with suppress(EntryNotFoundError):
            return Path(hf_hub_download(name, config, revision=revision)).parent.name
    return revision


def _holds(folder: Path, names: Iterable[str]) -> bool:
    return all((folder / name).is_file() for name in names)


def _first_line(error: Exception) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0][:300]

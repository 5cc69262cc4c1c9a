import pytest

from harken.data.corpora.librispeech import ARCHIVES, PARTS
from harken.data.spec import DataSpec
from harken.errors import HarkenError


def test_a_folder_gives_each_part_to_its_split_or_says_which_are_missing(tmp_path):
    for part in PARTS["librispeech100"]:
        (tmp_path / "LibriSpeech" / part).mkdir(parents=True)
    paths = DataSpec(corpus="librispeech100", root=tmp_path).locate()
    assert {split: list(parts) for split, parts in paths.items()} == {
        "train": ["train-clean-100"],
        "dev": ["dev-clean", "dev-other"],
        "test": ["test-clean", "test-other"],
    }
    with pytest.raises(HarkenError, match="lacks train-clean-360, train-other-500"):
        DataSpec(corpus="librispeech960", root=tmp_path).locate()
    assert set(PARTS["librispeech960"]) == set(ARCHIVES)

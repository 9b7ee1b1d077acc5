import pytest
from hypothesis import settings

settings.register_profile("quick", derandomize=True, max_examples=40, deadline=None, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session")
def shapes(tmp_path_factory):
    """A folder with small generated train.jsonl and test.jsonl."""
    from sgg_d2.data.shapes import write_shapes

    folder = tmp_path_factory.mktemp("shapes")
    write_shapes(folder / "train.jsonl", 16, seed=1)
    write_shapes(folder / "test.jsonl", 4, seed=2)
    return folder

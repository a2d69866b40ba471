import pytest

from tests.models import build


@pytest.fixture(scope="package")
def config_only(tmp_path_factory):
    """A Hugging Face folder without weights, so whatever tries to load some fails."""
    folder = tmp_path_factory.mktemp("config")
    config = build("gemma2", num_hidden_layers=4).config
    config.architectures = ["Gemma2ForCausalLM"]
    config.save_pretrained(folder)
    return str(folder)

import pytest

from gptlab import api
from gptlab.errors import UserError
from tests.support import TINY


def test_words_dictionaries_and_keywords_are_the_keys_of_the_command_line(run_train, text_file, tmp_path):
    out = tmp_path / "it's a=b, c"
    summary = api.train(*TINY, {"data.path": text_file}, optim={"lr": 0.0123456789}, out=out)
    assert summary["val_loss"] == run_train("optim.lr=0.0123456789")["val_loss"]
    assert api.metrics(out)[-1]["val_loss"] == summary["val_loss"]
    assert len(api.load(summary["run"]).generate("The", max_tokens=5, temperature=0)) == 5
    assert api.report(run=out)["report"] == str(out / "report.html")
    api.export(run=out, to=tmp_path / "model")
    assert (tmp_path / "model/model.safetensors").is_file()


def test_the_verbs_that_start_no_run_return_their_json(text_file):
    facts = api.prepare(data={"path": text_file, "tokenizer": "char"})
    assert facts["characters"] == len(text_file.read_text(encoding="utf-8"))
    assert api.diagnose("gpu=8gb", "model=gpt_small", data={"path": text_file})["fits"]


def test_a_mistake_is_an_exception_with_the_commands_message():
    with pytest.raises(UserError, match=r"Did you mean train\.max_steps"):
        api.train(train={"max_step": 5})

"""Reading a report's page, and runs that need no training."""

import base64
import json
import shutil
from html.parser import HTMLParser

from gptlab import report
from gptlab.judging.matching import VERDICT_VERSION, judged, matches
from tests.support import ROOT, read_json

HOSTILE = "<img src=x onerror=alert(1)> & $a_$"
FIXTURES = ROOT / "tests/fixtures"


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.images, self.text, self.rows = set(), {}, "", []
        self.texts = {tag: [] for tag in ("pre", "mark", "h2", "h3", "dt")}
        self.blocks, self._open_tag = self.texts["pre"], None
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self._open_tag, values = tag, dict(attributes)
        assert "href" not in values and values.get("src", "data:").startswith("data:")  # so it opens offline
        if tag == "img":
            self.images[values["alt"].replace(" ", "-")] = base64.b64decode(values["src"].partition(",")[2])
        if tag == "tr":
            self.rows.append([])

    def handle_endtag(self, tag):
        self._open_tag = None

    def handle_data(self, data):
        self.text += data
        if self._open_tag in self.texts:
            self.texts[self._open_tag].append(data)
        if self._open_tag in ("td", "th"):
            self.rows[-1].append(data)


def page_of(run, *words):
    assert report.main([f"run={run}", *words]) == 0
    return Page(run / "report.html")


def edit_json(path, **values):
    path.write_text(json.dumps(read_json(path) | values), encoding="utf-8")


def side_of(pairs):
    """A side of a verdict, from each row's expected answer and the model's."""
    common = {"base_answer": "Well,", "stop": "eos", "base_stop": "length", "cut": False}
    rows = [
        {
            "prompt": f"Mail {number}",
            "expected": expected,
            "answer": answer,
            "match": matches(answer, expected),
        }
        for number, (expected, answer) in enumerate(pairs)
    ]
    return judged([row | common for row in rows])


def mail_side(right, wrong=0):
    """The wrong rows come last, and only their urgency differs."""
    expected, mistaken = (json.dumps({"category": "refund", "urgency": value}) for value in ("high", "low"))
    return side_of([(expected, expected)] * right + [(expected, mistaken)] * wrong)


def finished_fine_tune(folder, *, val_loss=0.5, **sides):
    shutil.copytree(FIXTURES / "format-2-memorize/run", folder)
    verdict = {"format_version": VERDICT_VERSION, "examples": 90, "memorized": False, **sides}
    keys = {"held_out": "val_match", "test": "test_match"}
    rates = {key: sides[name]["match"] for name, key in keys.items() if name in sides}
    summary = {"status": "finished", "val_loss": val_loss, "forgetting": 0.31, "verdict": verdict}
    edit_json(folder / "summary.json", **summary, **rates)
    return folder

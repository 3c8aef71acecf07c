"""The commands that only read, in this process, and what they print or write."""

import json
from html.parser import HTMLParser
from pathlib import Path

from typer.testing import CliRunner

from unbroken.cli import app
from unbroken.debugging.verify import verify


def call(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result


def status(path):
    return json.loads(call("status", path, "--json").stdout)


def findings(run):
    """What `verify` says, if it finds damage."""
    said = []
    return "" if verify(run, said.append) else said[0].text


def report(*paths):
    call("report", *paths, "--out", "page.html")
    return Page(Path("page.html").read_text())


def edit(file, **changes):
    content = json.loads(file.read_text()) | changes
    file.write_text(json.dumps({k: v for k, v in content.items() if k != "checksum"}))


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.source, self.elements, self.words = source, [], []
        self.feed(source)
        self.text = " ".join(self.words)

    def handle_starttag(self, tag, attributes):
        self.elements.append({"tag": tag, **dict(attributes)})

    def handle_data(self, data):
        self.words += data.split()

    def find(self, name):
        """By tag or by class."""
        return [e for e in self.elements if name in (e["tag"], *e.get("class", "").split())]

    def lines(self):
        """What the pointer reads out on each chart, by the chart's title."""
        titles = [svg["aria-label"].removesuffix(" by step") for svg in self.find("svg")]
        plots = [json.loads(plot["data-readout"])["lines"] for plot in self.find("plot")]
        return {
            title: {
                line["label"]: dict(zip(line["steps"], line["texts"], strict=True))
                for line in lines
            }
            for title, lines in zip(titles, plots, strict=True)
        }

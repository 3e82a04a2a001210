"""The report's page, parsed and in a browser."""

import dataclasses
import json
import math
import os
import re
import shutil
import subprocess
from html import unescape
from html.parser import HTMLParser

import pytest

from lastbit._render import charts
from lastbit._report.findings import Diagnosis, Location, Loop, Scope, Tensor
from sample_report import OUTPUT, at, located, sample, saying

MARKUP = "</title></style><script>alert(1)</script>\"'><img src=x onerror=alert(1)>{{7*7}}&lt;"


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.text = [], set(), ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, data):
        self.text += data


def test_the_page_has_each_part_and_fetches_nothing():
    html = sample().to_html()
    page = Page(html)
    assert "<mark>total / x.size - mean**2</mark>" in html
    assert re.findall(r'<tr class="lb-heat(\d)', html) == ["0", "1", "4"]
    for words in ("97% of the error", "backward pass", "flax/norm.py:7", "Subtract the mean"):
        assert words in page.text
    for words in ("ill-conditioned", "A callback", "2 to 4 ulps: 9 of 100", "1e-07 to 7e+04"):
        assert words in page.text
    assert "polyline" in page.tags and html.count('class="lb-outside"') == 1
    assert not {"script", "link", "img"} & set(page.tags)
    assert not {"src", "href"} & page.attributes and not re.search(r"url\(|@import|http:", html)


def test_a_line_is_coloured_by_its_narrowest_dtype():
    lacking = [("float32", 6.0), ("bfloat16", 1.5), ("bfloat16", 0.5), ("float32", 7.0)]
    tensors = tuple(Tensor(at(3), "add", d, (), False, lost, 1.0, 1.0) for d, lost in lacking)
    assert re.findall(r'lb-lost">([\d.]+)', sample(tensors=tensors).to_html()) == ["1.5"]


def test_the_users_text_stays_text():
    awkward, plain = Page(saying(MARKUP).to_html()), Page(saying("word_").to_html())
    assert (awkward.tags, awkward.attributes) == (plain.tags, plain.attributes)
    assert awkward.text.count(MARKUP) == plain.text.count("word_") > 10
    assert rb"\udc80" in saying("\udc80").to_html().encode()


def test_doubt_comes_first():
    html = sample(doubt="It did not settle.")._repr_html_()
    assert html.index("It did not settle.") < html.index("<h1>")


def test_a_notebook_keeps_its_own_styles():
    html = sample()._repr_html_()
    page = Page(html)
    assert not {"html", "body", "meta"} & set(page.tags) and "id" not in page.attributes
    rules = re.findall(r"([^{}]+)\{", re.search("<style>(.*)</style>", html, re.DOTALL)[1])
    selectors = [selector.strip() for rule in rules for selector in rule.split(",")]
    assert selectors and all(s.startswith((".lastbit", "@media")) for s in selectors)


def test_no_findings_no_floats_and_no_source():
    clean = Page(sample(**vars(Diagnosis("float64"))).to_html()).text
    assert "No findings" in clean and "Distribution" in clean and "Magnitudes" not in clean
    assert "returns no floats" in sample(outputs=(), **vars(Diagnosis("float64"))).to_html()
    bare = located(Location("<stdin>", 3, ""), tensors=(), sources={}).to_html()
    assert "&lt;stdin&gt;:3" in bare and "<h2>Source" not in bare


def test_a_huge_report_stays_small_and_keeps_the_worst():
    source = tuple(f"x{i} = layer(x{i - 1})" for i in range(1, 5001))
    tensors = [
        Tensor(Location("big.py", i, line), "dot", "float16", (8,), False, 0.1, 1.0, 2.0)
        for i, line in enumerate(source, 1)
    ]
    tensors[3999] = dataclasses.replace(tensors[3999], largest=1e9)
    tensors[4499] = dataclasses.replace(tensors[4499], digits_lost=3.0)
    loop = Loop(at(2), tuple(range(10_000)), tuple(5.0 * (i == 7777) for i in range(10_000)))
    html = sample(
        outputs=(OUTPUT,) * 2000, tensors=(*tensors,), loops=(loop,) * 9, sources={"big.py": source}
    ).to_html()
    assert len(html) < 100_000
    assert "big.py:4000" in html and "x4500 = layer" in html and " 77.8,0.0 " in html


def test_magnitudes_sit_where_they_belong():
    def tensor(smallest, largest):
        return Tensor(at(2), "mul", "float16", (), False, 0.0, smallest, largest)

    sizes = [(2.0**-14, 65504.0), (1e-300, 1.0), (1.0, math.inf), (math.inf, 0.0)]
    (chart,), hidden = charts.ranges([tensor(*size) for size in sizes])
    whole, low, high, zero = chart.rows
    assert (whole.band, low.band.start, sum(high.band), zero.band) == (chart.normal, 0, 100, None)
    assert [row.fits for row in chart.rows] == [True, False, False, True] and hidden == 0


def test_merged_bins_count_every_element():
    bins = charts.histogram([dataclasses.replace(OUTPUT, _ulp_counts=(1,) * 66), OUTPUT])
    counts = [int(re.search(r": (\d+) of 166", bin.title)[1]) for bin in bins]
    assert len(bins) <= 21 and sum(counts) == 166 and (counts[0], counts[-1]) == (61, 2)


# A notebook's part: it embeds two reports, and then says what the browser made of them.
MEASURE = """<h1 id="own">Notebook</h1><pre id="out"></pre><script>
const all = (selector) => [...document.querySelectorAll(selector)];
const boxes = (selector) => all(selector).map((e) => e.getBoundingClientRect());
out.textContent = JSON.stringify({
  ran: window.ran, scripts: document.scripts.length, images: document.images.length,
  overflow: document.documentElement.scrollWidth - innerWidth,
  heading: getComputedStyle(own).fontSize,
  marks: all(".lb-excerpt mark").map((e) => e.textContent),
  colours: all("[class^=lb-heat] .lb-code").map((e) => getComputedStyle(e).backgroundColor),
  bars: boxes(".lb-histogram rect").map((box) => box.height),
  curve: boxes("polyline")[0].width,
});</script>"""


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")
def test_in_a_browser(tmp_path):
    words = "<script>window.ran=1</script><img src=x>"
    file = tmp_path / "page.html"
    file.write_text(sample().to_html() + saying(words)._repr_html_(), encoding="utf-8")
    # The page's own policy would stop the measuring script, and hide a failure to escape.
    unguarded = re.sub("<meta http-equiv.*", "", file.read_text("utf-8"))
    file.write_text(unguarded + MEASURE, encoding="utf-8")
    flags = """
        --headless --disable-gpu --disable-quic --no-first-run --disable-background-networking
        --disable-component-update --disable-sync --window-size=1000,800 --dump-dom
    """.split()
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        flags.append("--no-sandbox")
    command = ["chromium", *flags, f"--user-data-dir={tmp_path / 'profile'}", file.as_uri()]
    dom = subprocess.run(command, capture_output=True, check=True, timeout=120).stdout.decode()
    seen = json.loads(unescape(re.search('<pre id="out">(.*?)</pre>', dom)[1]))
    assert ("ran" in seen, seen["scripts"], seen["images"]) == (False, 1, 0)
    assert seen["overflow"] <= 0 and seen["heading"] == "32px"
    assert seen["marks"] == ["total / x.size - mean**2", words]
    assert len(set(seen["colours"][:3])) == 3
    assert seen["bars"][:4] == pytest.approx([120, 60, 0, 18], abs=1) and seen["curve"] > 200


def test_many_scopes_stay_text_in_a_tree_of_bounded_size():
    name = '<img src=x onerror="alert(1)">'
    scopes = tuple(Scope(f"{name}_{i // 4}/{name}_{i % 4}", 1 / 4000, 2.0) for i in range(4000))
    page = sample(scopes=scopes).to_html()
    assert "<img" not in page and "&lt;img" in page
    assert len(page) < 100_000 and "smaller than these: 4850." in page

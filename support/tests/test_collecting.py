"""`data.py collect`, on pages that the tests write and servers that they start."""

import contextlib
import gzip
import io
import json
import os
import socket
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from PIL import Image

import data
import goodnews
from support.collecting import addresses, pages, visiting
from support.reading import web_pages
from support.tests.helpers import (
    TINY,
    in_scratch_folder,  # noqa: F401
    needs,
    refusal,
    run,
    run_json,
)

RESNET = "--resnet", "resnet18", "--image-size", 64
CAPTION = "Ana Ruiz at the new pier in Oslo."
STORY = (
    "The harbour of Oslo has a new pier, which took {n} years to build and many came to see. " * 3
)


@pytest.fixture(autouse=True)
def extras():
    needs("trafilatura")
    needs("protego")


def picture(n, size=(400, 300)):
    file = io.BytesIO()
    Image.new("RGB", size, (20 * n, 90, 30)).save(file, "PNG")
    return file.getvalue()


def figure(src, caption=CAPTION):
    return f'<figure><img src="{src}"><figcaption>{caption}</figcaption></figure>'


def page(inside, n=0, head=""):
    return f"""<!DOCTYPE html><html><head><title>Pier {n} opens | Post</title>{head}</head><body>
    <nav><a href="/">Home</a></nav><article><h1>Pier {n} opens</h1>{inside}
    <p>{STORY.format(n=n)}</p></article><footer>All rights reserved.</footer></body></html>"""


@pytest.fixture
def site():
    """`files` maps a path to a body, or to a list of (status, headers) to give in turn."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.log.append((self.path, time.monotonic(), self.headers["User-Agent"]))
            found = server.files.get(self.path.partition("?")[0], [(404, {})])
            if isinstance(found, list):
                found = found.pop(0) if len(found) > 1 else found[0]
            status, headers = found if isinstance(found, tuple) else (200, {})
            self.send_response(status)
            for header in headers.items():
                self.send_header(*header)
            self.end_headers()
            if status == 200:
                self.wfile.write(found.encode() if isinstance(found, str) else found)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.log = {}, []
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def publish(site, count):
    for n in range(count):
        site.files |= {f"/{n}": page(figure(f"{n}.png"), n), f"/{n}.png": picture(n)}


def collect(capsys, site, *paths, delay=0):
    Path("list.txt").write_text(
        "# mine\n" + "\r\n".join(site.url + path for path in paths), "utf-16"
    )
    return run_json(capsys, data, "collect", "list.txt", "--out", "out", "--delay", delay)


def records():
    return [json.loads(line) for line in Path("out/news.jsonl").read_text().splitlines()]


def asked(site):
    return [path for path, _, _ in site.log]


# ---- Reading a page -------------------------------------------------------------------------


@pytest.mark.parametrize(
    "markup",
    [
        figure("a.jpg", f'{CAPTION} <span class="credit">Photo: Bo Lind</span>'),
        figure("a.jpg", f"{CAPTION} Photo: Bo Lind"),
        figure("a.jpg", f"{CAPTION} (Bo Lind/Pier Post)"),
        figure("a.jpg", f'<span class="sr-only">Image</span>{CAPTION} Bo Lind/Reuters'),
        f"""<div class="wp-caption"><img src="data:image/gif;base64,R0" data-src="a.jpg">
        <p class="wp-caption-text">{CAPTION} © Bo Lind</p></div>""",
        f"""<div class="thumbinner"><a href="/File:a">
        <img src="s.jpg" srcset="m.jpg 1.5x,a.jpg 640w"></a>
        <div class="thumbcaption"><div class="magnify"><a></a></div>
        {CAPTION}<br>Image: Bo Lind</div></div>""",
        f"""<figure><picture><source srcset="w_90,h_60/s.jpg 90w, a.jpg 800w, l.jpg 4000w">
        <img></picture>
        <figcaption>{CAPTION}</figcaption><cite>Bo Lind</cite></figure>""",
        f'<div class="left"><img src="a.jpg"><br><b>{CAPTION}</b> photo by Bo Lind</div>',
    ],
)
def test_the_usual_forms_of_a_caption_and_its_credit(markup):
    found = web_pages.read_page(page(markup), "")
    [(caption, credit, places)] = found.figures
    assert (caption, places[0]) == (CAPTION, "a.jpg") and "Bo Lind" in credit
    assert (found.story, found.headline) == (STORY.format(n=0).strip(), "Pier 0 opens")


@pytest.mark.parametrize(
    "markup",
    [
        f'<p><img class="alignleft" src="a.jpg">{CAPTION}</p>',
        f'<div class="related-posts">{figure("a.jpg")}</div>',
        f'<div class="image"><a href="/other"><img src="a.jpg">{CAPTION}</a></div>',
    ],
)
def test_a_paragraph_or_a_teaser_is_no_caption(markup):
    assert web_pages.read_page(page(markup), "").figures == []


def paired(markup):
    figures = web_pages.read_page(page(markup), "").figures
    return [(figure.addresses[0], figure.caption) for figure in figures]


@pytest.mark.parametrize(
    "caption",
    [
        "Ana Ruiz meets Michael R. Bloomberg",
        "Pictures by schoolchildren line the new pier.",
        "FILE PHOTO: Ana Ruiz walks along the pier.",
        "File Photo: Ana Ruiz in Oslo.",
        "Copyright lawyer Ana Ruiz",
        "Written by Ana Ruiz, the play opens today.",
        "Courtesy visit: Ana Ruiz meets the King.",
        "The pier is new. It opens 24/7",
        "They are back. AC/DC",
        "Ana Ruiz and Bo Lind (left/right)",
    ],
)
def test_a_caption_that_only_looks_like_a_credit_is_whole(caption):
    assert paired(figure("a.jpg", caption)) == [("a.jpg", caption)]
    credited = figure("a.jpg", f"{caption} (REUTERS/Bo Lind/File Photo)")
    assert paired(credited) == [("a.jpg", caption)]


@pytest.mark.parametrize(
    "markup",
    [
        figure("a.jpg", f'<span class="caption-and-credit">{CAPTION}</span>'),
        figure("a.jpg", f"{CAPTION} <b>hide caption</b> <b>toggle caption</b>"),
        f'<div class="entry has-related">{figure("a.jpg")}</div>',
        figure('data:image/gif;base64,R0" data-actualsrc="a.jpg'),
        f"""<div><p><img data-src="a.jpg"><noscript><img src="a.jpg"></noscript></p>
        <div><b class="credit">Bo</b><p class="caption">{CAPTION}</p></div></div>""",
    ],
)
def test_a_sites_own_markup_does_not_hide_the_caption(markup):
    assert paired(markup) == [("a.jpg", CAPTION)]


def test_each_photo_gets_its_own_caption_or_none():
    images = [f'<img src="{n}.jpg">' for n in "ab"]
    captions = [f'<p class="caption">Pier {n}.</p>' for n in "ab"]
    below = f"<div>{images[0]}{captions[0]}{images[1]}{captions[1]}</div>"
    above = f"<div>{captions[0]}{images[0]}{captions[1]}{images[1]}</div>"
    video = "<figure><iframe></iframe><figcaption>Watch it.</figcaption></figure>"
    assert paired(below) == [("a.jpg", "Pier a."), ("b.jpg", "Pier b.")]
    assert paired(above) == [("", "Pier a."), ("", "Pier b.")]
    assert paired(f"<div><figure>{images[0]}</figure>{video}</div>") == [
        ("a.jpg", ""),
        ("", "Watch it."),
    ]


def test_no_caption_remains_in_the_story():
    repeats = f"<p>{CAPTION}</p><p>It was a day of rain for all. We met {CAPTION} Then we left.</p>"
    story = web_pages.read_page(page(figure("a.jpg") + repeats), "").story
    assert story.startswith("It was a day of rain for all. Then we left.") and "Ruiz" not in story


# ---- Visiting -------------------------------------------------------------------------------


@pytest.mark.slow
def test_collect_train_and_caption_run_in_a_row(capsys, site):
    publish(site, 6)
    listed = "".join(f"<url><loc>{site.url}/{n}</loc></url>" for n in range(6))
    site.files["/a.xml.gz"] = gzip.compress(f"<urlset>{listed}</urlset>".encode())
    site.files["/sitemap.xml"] = f"<sitemapindex><loc>{site.url}/a.xml.gz</loc></sitemapindex>"
    assert collect(capsys, site, "/sitemap.xml")["kept"] == 6
    first = records()[0]
    assert {*"caption article headline image source article_id url credit".split()} < set(first)
    assert Image.open(f"out/{first['image']}").size == (341, 256)
    run(goodnews, "train", "--data", "out", *TINY, *RESNET, "--epochs", 1)
    Path("page.html").write_text(site.files["/0"])
    flags = "--article", "page.html", "--image", f"out/{first['image']}"
    assert "caption" in run_json(capsys, goodnews, "caption", *flags)


def test_a_sitemap_or_a_feed_is_known_by_its_content(capsys, site):
    publish(site, 4)
    site.files["/story.xml"] = site.files["/3"]
    site.files["/index"] = (
        f'<?xml version="1.0"?><urlset><url><loc>{site.url}/0</loc></url></urlset>'
    )
    site.files["/rss"] = (
        "<rss><channel><link>/home</link><item><link>/1</link></item></channel></rss>"
    )
    site.files["/atom"] = (
        '<feed><entry><link rel="edit" href="/e"/><link href="/2"/></entry></feed>'
    )
    result = collect(capsys, site, "/index", "/rss", "/atom", "/story.xml")
    assert (result["pages"], result["kept"], result["skipped"]) == (4, 4, {})


@pytest.mark.parametrize(
    "robots, allowed",
    [
        ("User-agent: news\nDisallow: /", True),
        ("User-agent: *\nDisallow: /\n\nUser-agent: news\nAllow: /", False),
        ("User-agent: other\rUser-Agent: News-Captioning/1.0\rDisallow: /", False),
        ([(403, {})], True),
        ([(500, {"cf-mitigated": "challenge"})], False),
    ],
)
def test_robots_is_read_as_rfc_9309_says(capsys, site, robots, allowed):
    site.files |= {"/robots.txt": robots, "/0": "A page"}
    with contextlib.suppress(visiting.Skip):
        visiting.Visitor(0, [site.url]).get(f"{site.url}/0")
    assert ("/0" in asked(site)) == allowed


def test_robots_expires_and_the_user_can_give_a_contact(monkeypatch, site):
    monkeypatch.setenv("NEWS_CAPTIONING_CONTACT", "me@post.test")
    site.files |= {"/robots.txt": ["", "User-agent: *\nDisallow: /"], "/0": "A page"}
    visitor, now = visiting.Visitor(0, [site.url]), time.monotonic
    visitor.get(f"{site.url}/0"), visitor.get(f"{site.url}/0")
    monkeypatch.setattr(time, "monotonic", lambda: now() + 86_400)
    with pytest.raises(visiting.Skip, match="forbidden"):
        visitor.get(f"{site.url}/0")
    assert all("(me@post.test; " in agent for _, _, agent in site.log)


def test_a_second_run_loses_no_record_and_no_correction(capsys, site):
    publish(site, 3)
    site.files["/0"] = [page(figure("0.png") + figure("bad.png")), (404, {})]
    site.files |= {"/bad.png": [(500, {})], "/2": [(403, {}), (408, {}), site.files["/2"]]}
    assert collect(capsys, site, "/0", "/1", "/2")["kept"] == 2
    [gone] = [record for record in records() if record["url"].endswith("/0")]
    corrected = gone | {"caption": "Corrected."}
    Path("out/news.jsonl").write_text(json.dumps(corrected))  # and the other row is deleted
    for _ in range(2):
        collect(capsys, site, "/0", "/1", "/2")
    assert records()[0] == corrected and [r["url"][-1] for r in records()] == ["0", "2"]


def test_saved_pages_with_one_name_or_one_story_and_a_declared_charset(capsys):
    for n, (charset, more) in enumerate([("iso-8859-2", b""), ("utf-8", b"\xa9")]):
        Path(f"{n}/pages").mkdir(parents=True)
        Path(f"{n}/pages/a.png").write_bytes(picture(n))
        text = page(figure("a.png", "Jiří Dvořák in Plzeň."), n, f'<meta charset="{charset}">')
        for name in ("story", "print", "amp"):
            Path(f"{n}/pages/{name}.html").write_bytes(text.encode(charset) + more)
        run(data, "collect", f"{n}/pages", "--out", "out")
    assert [record["caption"] for record in records()] == ["Jiří Dvořák in Plzeň."] * 2


def test_it_obeys_robots_names_itself_and_waits(capsys, site):
    publish(site, 3)
    site.files["/robots.txt"] = "User-agent: *\nDisallow: /1\nDisallow: /2*.png$"
    site.files["/moved"] = [(302, {"Location": "/1"})]
    site.files["/0"] = [(429, {"Retry-After": "1"}), site.files["/0"]]
    result = collect(capsys, site, "/0", "/1", "/2", "/moved", delay=0.1)
    forbidden = {"page: forbidden by robots.txt": 2, "photo: forbidden by robots.txt": 1}
    assert (result["kept"], result["skipped"]) == (1, forbidden)
    assert asked(site) == ["/robots.txt", "/0", "/0", "/0.png", "/2", "/moved"]
    gaps = [b[1] - a[1] for a, b in zip(site.log, site.log[1:], strict=False)]
    assert min(gaps) >= 0.1 and gaps[1] >= 1
    assert all(agent.startswith("news-captioning/") for _, _, agent in site.log)


def test_what_is_left_out_is_counted_by_reason(capsys, monkeypatch, site):
    monkeypatch.setattr(visiting, "MAX_BYTES", 2**20)
    publish(site, 1)
    site.files |= {
        "/paid": page(figure("0.png"), head='<script>{"isAccessibleForFree": false}</script>'),
        "/check": "<html><head><title>Just a moment...</title></head><body>Wait</body></html>",
        "/login": [(403, {})],
        "/huge": b"a" * 2**21,
        "/loop": [(301, {"Location": "/loop"})],
        "/again": page(
            "".join(map(figure, ["0.png", "dot.png", "logo.png", "file:a.png", "cut.png"]))
            + figure("0.png", "Photo: Bo Lind")
        ),
        "/cut.png": picture(1)[:-100],
        "/dot.png": picture(1, (32, 32)),
    }
    result = collect(capsys, site, "/0", "/paid", "/check", "/login", "/huge", "/loop", "/again")
    assert result["kept"] == 1 and set(result["skipped"]) == {
        "page: paywall",
        "page: challenge page",
        "page: refused: a paywall, a login or a challenge",
        "page: over 1 MB",
        "page: too many redirects",
        "photo: repeated",
        "photo: no caption, or only a credit",
        "photo: truncated or unreadable image",
        "photo: icon or banner",
        "photo: logo or icon",
        "photo: not an http or https address",
    }
    assert asked(site).count("/login") == 1


def test_it_goes_on_after_an_interruption_and_a_passing_failure(capsys, monkeypatch, site):
    publish(site, 3)
    site.files["/1.png"] = [(500, {}), site.files["/1.png"]]
    visit = pages._visit

    def interrupted(url, *more):
        if url.endswith("/2"):
            raise KeyboardInterrupt
        return visit(url, *more)

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(pages, "_visit", interrupted)
        collect(capsys, site, "/0", "/1", "/2")
    assert len(records()) == 1
    result = collect(capsys, site, "/0", "/1", "/2")
    assert (result["kept"], result["skipped"]) == (3, {}) and asked(site).count("/0") == 1


def test_a_private_address_is_refused_unless_its_host_was_listed(site):
    site.files["/0"] = "A page"
    with pytest.raises(visiting.Skip, match="private address"):
        visiting.Visitor(0).get(f"{site.url}/0")
    assert not site.log
    assert visiting.Visitor(0, [site.url]).get(f"{site.url}/0")[1] == b"A page"


def test_which_addresses_count_as_public():
    private = "10.1.2.3 127.0.0.2 100.64.0.1 0.0.0.0 ::1 ::ffff:10.1.2.3 fd00::1".split()
    assert not any(map(visiting.is_public, private)) and visiting.is_public("8.8.8.8")


def test_saved_pages_need_no_network_and_stay_in_their_folder(capsys, monkeypatch):
    monkeypatch.setattr(socket, "getaddrinfo", None)
    Path("saved/2020/my story_files").mkdir(parents=True)
    Path("secret.png").write_bytes(picture(1))
    Path("saved/2020/my story_files/a.png").write_bytes(picture(2))
    Path("saved/b.png").write_bytes(picture(3))
    outside = Path("secret.png").resolve()
    places = ["my%20story_files/a.png", "https://post.test/b.png"]
    places += ["../../secret.png", "%2e%2e/%2e%2e/secret.png", str(outside), outside.as_uri()]
    text = page("".join(figure(place, "José at the café in Oslo.") for place in places))
    Path("saved/2020/my story.html").write_text(text, "cp1252")
    result = run_json(capsys, data, "collect", "saved", "--out", "out")
    assert (result["kept"], result["skipped"]) == (2, {"photo: not in the folder": 4})
    assert records()[0]["caption"] == "José at the café in Oslo."
    assert "holds something else" in refusal(capsys, data, "collect", "saved", "--out", "saved")


NYT = "collect", "--nyt", "2010-12:2011-01", "--out", "out", "--delay", 0


@pytest.fixture
def archive(monkeypatch, site):
    """The test's own server in the place of the Times's, with a story for each of two months."""
    monkeypatch.setattr(addresses, "NYT_ARCHIVE", site.url + "/{year}/{month}.json")
    monkeypatch.setattr(addresses, "NYT_DELAY", 0)
    monkeypatch.setattr(visiting, "is_public", lambda address: address == "127.0.0.1")
    monkeypatch.setenv("NYT_API_KEY", "sesame")
    publish(site, 3)

    def month(n):
        doc = {
            "_id": f"nyt://article/u{n}",
            "web_url": f"{site.url}/{n}",
            "headline": {"main": "Hi"},
        }
        return json.dumps({"response": {"docs": [doc]}})

    site.files |= {"/2010/12.json": month(0), "/2011/1.json": month(1)}
    return month


def test_the_times_archive_is_asked_once_a_month_and_its_key_is_never_shown(capsys, site, archive):
    site.files["/2011/1.json"] = [(429, {})] * 3 + [archive(1)]
    message = refusal(capsys, data, *NYT)
    assert "2011-01" in message and "later" in message and "sesame" not in message
    run(data, *NYT)
    found = sorted((record["article_id"], record["headline"]) for record in records())
    assert found == [("u0", "Hi"), ("u1", "Hi")]
    assert asked(site).count("/2010/12.json?api-key=sesame") == 1
    stored = b"".join(path.read_bytes() for path in Path("out").rglob("*") if path.is_file())
    assert b"sesame" not in stored and "sesame" not in "".join(capsys.readouterr())


def test_a_month_that_was_not_over_is_asked_for_again(site, archive):
    run(data, *NYT)
    during = time.mktime((2011, 1, 20, 0, 0, 0, 0, 0, 0))
    for path in Path("out/.collected/months").iterdir():
        os.utime(path, (during, during))
    site.files["/2011/1.json"] = archive(2)
    run(data, *NYT)
    assert [record["article_id"] for record in records()][2:] == ["u2"]
    assert asked(site).count("/2010/12.json?api-key=sesame") == 1


def test_a_bad_or_missing_key_is_named_as_the_cause(capsys, monkeypatch, site, archive):
    site.files["/2010/12.json"] = [(401, {})]
    assert "Check NYT_API_KEY" in refusal(capsys, data, *NYT)
    monkeypatch.delenv("NYT_API_KEY")
    assert "Put it in NYT_API_KEY" in refusal(capsys, data, *NYT)


@pytest.mark.parametrize("place", ["/café".encode().decode("latin-1"), "/caf%C3%A9"])
def test_a_redirect_is_encoded_once(site, place):
    site.files |= {"/old": [(301, {"Location": place})], "/caf%C3%A9": "Here"}
    assert visiting.Visitor(0, [site.url]).get(f"{site.url}/old")[1] == b"Here"


def test_every_photo_of_a_figure_is_kept_or_listed_and_its_caption_leaves_the_story(capsys):
    shown = "Bo Lind paints the last rail of the pier"
    inside = f"""<figure><img src="0.png"><img src="1.png">
    <figcaption>{CAPTION}</figcaption></figure>
    <figure><img src="2.png" alt="{shown}"></figure><ul><li><p>{shown}</p></li></ul>
    <figure><img src="3.png" alt="A grey sea"></figure>"""
    Path("pages").mkdir()
    Path("pages/a.html").write_text(page(inside))
    for n in range(4):
        Path(f"pages/{n}.png").write_bytes(picture(n))
    result = run_json(capsys, data, "collect", "pages", "--out", "out")
    assert result["skipped"] == {"photo: no caption, or only a credit": 2}
    assert [record["caption"] for record in records()] == [CAPTION, shown]
    assert "Bo Lind" not in records()[0]["article"]

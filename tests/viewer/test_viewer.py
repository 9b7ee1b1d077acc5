"""The viewer's pages, in Flask's test client and in headless Chromium."""

import io
import os
import re
import shutil
import signal
import subprocess
import sys
import time

import pytest
from helpers import TSV_SAMPLE, write_lines
from PIL import Image

from sgg_d2 import open_dataset
from sgg_d2.cli import main
from sgg_d2.datasets.runs import open_runs
from sgg_d2.metrics.comparison import MetricSet
from sgg_d2.viewer.app import create_app
from sgg_d2.viewer.pages import ViewerData

SCRIPT = '<script>document.title="ran"</script>'


def record(image_id, name, predicates, **more):
    objects = [
        {"box": [0, 0, 20, 20], "label": "man", "attributes": ["tall"] * (image_id == "7")},
        {"box": [25, 0, 45, 20], "label": name},
        {"box": [0, 22, 20, 39], "label": "hat"},
    ]
    relations = [
        {
            "subject": 0,
            "predicate": predicate,
            "object": end,
            **({"score": 0.9 / end} if more else {}),
        }
        for end, predicate in enumerate(predicates, start=1)
    ]
    return {"id": image_id, "width": 60, "height": 40, "objects": objects, "triplets": relations}


@pytest.fixture
def files(tmp_path):
    names = [SCRIPT, *["horse"] * 29]
    true = [record(str(i), name, ["ride", "wear"]) for i, name in enumerate(names)]
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (60, 40), "teal").save(tmp_path / "a.jpg", exif=exif)
    (tmp_path / "secret.txt").write_text("secret")
    true[0]["image"], true[1]["image"], true[2]["image"] = "a.jpg", "gone.jpg", "secret.txt"
    predicates_of = {3: ["wear", "ride"], 4: ["wear", "wear"]}
    predicted = [
        record(str(i), x, predicates_of.get(i, ["ride", "wear"]), scored=True)
        for i, x in enumerate(names)
    ]
    return write_lines(tmp_path / "truth.jsonl", *true), write_lines(
        tmp_path / "mine.jsonl", *predicted
    )


def client_for(truth, *models):
    truth = open_dataset(truth)
    return create_app(
        ViewerData("set", MetricSet(truth), open_runs(truth, models)), ["lab"]
    ).test_client()


def page(client, url):
    while (response := client.get(url)).status_code == 202:
        pass
    assert response.status_code == 200
    return response.text


def shown(client, url):
    return [int(row) for row in re.findall(r'class="card" href="/image/(\d+)', page(client, url))]


def test_pages_search_and_order(files):
    client = client_for(*files)
    assert shown(client, "/") == list(range(24)) and shown(client, "/?page=99")[0] == 24
    assert shown(client, "/?object=script&predicate=ride") == [0]
    assert shown(client, "/?object=script&predicate=wear") == []  # both in one triplet
    assert shown(client, "/?attribute=Tall") == [7] and shown(client, "/?id=29") == [29]
    assert shown(client, "/?sort=worst1")[:3] == [3, 4, 0]
    assert shown(client, "/?k=nan&page=x&sort=nope") == list(range(24))
    assert 'href="/image/4?sort=worst1"' in page(client, "/image/3?sort=worst1")


def test_hits_and_causes_follow_k_and_the_score(files):
    client = client_for(*files)
    assert "2 of 2 true triplets" in page(client, "/image/5")
    for url in ("/image/5?k=1", "/image/5?score=0.5"):
        assert "1 of 2 true" in page(client, url) and "ranked too low: rank 2" in page(client, url)
    assert "wrong predicate: predicted “wear”" in page(client, "/image/4")


def test_names_stay_text(files, tmp_path):
    client = client_for(*files)
    for url in ("/", "/image/0", "/statistics", f"/?subject={SCRIPT}"):
        assert "<script>" not in page(client, url) and "&lt;script&gt;" in page(client, url)
    assert "Error sources" in page(client, "/analysis")
    command = ["view", *map(str, files), "--out", str(tmp_path / "a.html"), "--example", "0"]
    assert main(command) == 0 and main(command) == 1
    report = (tmp_path / "a.html").read_text()
    assert report.count("<script>") == 1 and "&lt;script&gt;" in report and "Scores under" in report
    links = re.findall(r'(?:src|href)="([^"]*)"', report)
    assert all(x.startswith(("data:", "#")) for x in links)
    assert any(x.startswith("data:image/jpeg") for x in links)


def test_it_serves_the_dataset_alone_and_to_its_own_names(files):
    client = client_for(*files)
    picture = Image.open(io.BytesIO(client.get("/picture/0").data))
    assert picture.size == (60, 40) and not picture.getexif()
    assert "<image" in page(client, "/image/0") and "<image" not in page(client, "/image/1")
    assert client.get("/picture/2").status_code == 422
    for url in (
        "/image/30",
        "/picture/-1",
        "/secret.txt",
        "/static/../app.py",
        "/static/%2e%2e/app.py",
    ):
        assert client.get(url).status_code == 404
    hosts = {"localhost:1": 200, "127.0.0.1": 200, "[::1]:80": 200, "LAB": 200}
    for host, status in (hosts | {"example.test": 403, "localhost.example.test": 403}).items():
        assert client.get("/", headers={"Host": host}).status_code == status


def test_a_bad_row_spoils_only_itself(tmp_path):
    folder = shutil.copytree(TSV_SAMPLE, tmp_path / "tsv")
    assert shown(client_for(folder / "train.yaml", folder / "predictions.tsv"), "/")
    (labels,) = folder.glob("*label.tsv")
    labels.write_bytes(labels.read_bytes().replace(b'"rect"', b'"rest"', 1))
    text = page(client_for(folder / "train.yaml"), "/")
    assert f'card problem">{labels}, line 1' in text and 'class="card"' in text


@pytest.mark.parametrize("port", ["-1", "65536", "http"])
def test_a_bad_port_is_refused(files, port, capsys):
    with pytest.raises(SystemExit):
        main(["view", str(files[0]), "--port", port])
    assert f"{port!r} is not a port number from 0 to 65535" in capsys.readouterr().err


def test_in_a_browser(files):
    driver_path = shutil.which("chromedriver")
    if not driver_path:
        pytest.skip("needs chromedriver on PATH")
    from selenium import webdriver

    command = [sys.executable, "-m", "sgg_d2", "view", *files, "--port", "0", "--no-browser"]
    options = webdriver.ChromeOptions()
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking "
    flags += "disable-component-update disable-sync" + " no-sandbox" * (os.geteuid() == 0)
    for flag in flags.split():
        options.add_argument(f"--{flag}")

    def until(condition):
        for _ in range(200):
            if condition():
                return
            time.sleep(0.05)
        raise AssertionError(browser.page_source)

    def keys(text):
        webdriver.ActionChains(browser).send_keys(text).perform()

    def find(selector):
        return browser.find_elements("css selector", selector)

    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            url = re.search(r"http://127\.0\.0\.1:\d+/", server.stdout.readline())[0]
            with webdriver.Chrome(options, webdriver.ChromeService(driver_path)) as browser:
                browser.get(url)
                keys("j" + webdriver.Keys.ENTER)
                until(lambda: browser.current_url == f"{url}image/0" and find(".panel"))
                webdriver.ActionChains(browser).move_to_element(find(".triplets li")[1]).perform()
                until(lambda: len(find(".box.lit")) == 2)
                assert {x.get_attribute("data-objects") for x in find(".box.lit")} == {"0", "2"}
                assert SCRIPT in find(".triplets li")[0].text and browser.title != "ran"
                find("input[name=k]")[0].send_keys(webdriver.Keys.HOME)
                until(lambda: "1 of 2 true" in browser.page_source)
                keys(webdriver.Keys.ESCAPE + webdriver.Keys.ARROW_RIGHT)
                until(lambda: browser.current_url == f"{url}image/1?k=1")
                assert not [
                    x for x in browser.get_log("browser") if "picture/2" not in x["message"]
                ]
        finally:
            server.send_signal(signal.SIGTERM)

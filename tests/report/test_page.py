"""The report, in a real browser."""

import shutil

import pytest
from small import demo_rows, write_jsonl

NASTY = "<script>document.title='run'</script> <img src=x onerror=alert(1)> {{7*7}} &amp;"


@pytest.fixture(scope="module")
def open_page():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not on PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium)

        def open_(path, **options):
            page, requests = browser.new_page(offline=True, **options), []
            page.on("request", lambda request: requests.append(request.url))
            page.goto(path.as_uri())
            assert all(url.startswith(("file:", "data:")) for url in requests)
            return page

        yield open_
        browser.close()


def test_a_runs_page_shows_its_score_curves_losses_and_audio_in_light_and_dark(train, open_page, tmp_path):
    write_jsonl(tmp_path / "train.jsonl", [*demo_rows(24), {"audio_filepath": "gone.wav", "text": "x"}])
    wer = train().out.split("Test WER ")[1].split()[0]
    light, dark = (
        open_page(tmp_path / "run/report.html", color_scheme=scheme) for scheme in ("light", "dark")
    )
    assert light.locator(".big").first.inner_text() == wer
    assert light.locator("svg polyline").count() == 6
    assert "gone.wav" in light.locator("details").first.text_content()
    assert "max_steps: 4" in light.locator("pre").text_content()
    assert (
        light.evaluate(
            "async () => { const a = document.querySelector('audio'); await a.play(); return a.duration }"
        )
        > 0.5
    )
    assert (
        len({page.evaluate("getComputedStyle(document.body).backgroundColor") for page in (light, dark)}) == 2
    )


def test_transcripts_ids_and_speakers_stay_text(harken_cli, trained, open_page, tmp_path):
    rows = [row | {"text": NASTY, "id": NASTY, "speaker": NASTY} for row in demo_rows(1, "test")]
    harken_cli(
        "evaluate",
        trained,
        write_jsonl(tmp_path / "a.jsonl", rows),
        "--out",
        tmp_path,
        "--normalizer",
        "none",
    )
    page = open_page(tmp_path / "report.html")
    assert page.locator("script, img").count() == 0
    assert NASTY in page.locator(".clip").inner_text()
    assert [word for word in page.locator(".clip del").all_inner_texts() if word != "∅"] == NASTY.split()

"""The report in a real browser."""

import pytest
from selenium.webdriver.common.by import By
from selenium.webdriver.support.select import Select

from olmo_rl.cli.main import main
from olmo_rl.nn.hub import load_tokenizer
from tests.report.browser import chromium
from tests.report.records import episode, group, write_evaluation, write_run

HOSTILE = "</script><!--<script>window.ran = 1</script><img src=x onerror='window.ran = 1'> &amp; {{ 7 * 7 }} $& é"
MIXED = "héllo wörld"


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    with chromium(tmp_path_factory.mktemp("profile")) as session:
        yield session


@pytest.fixture(scope="module")
def two_runs(tmp_path_factory):
    root, tokens = tmp_path_factory.mktemp("runs"), load_tokenizer("tiny").encode(MIXED, add_special_tokens=False)

    def batch(step):
        old = (step - 1,) * 3
        yield group(2 * step - 2, [episode(f"low {step}", 0, old), episode(f"high {step}", step, old)])
        last = episode(MIXED, 0.5, [2] * 7 + [3] * (len(tokens) - 7), tokens) if step == 4 else episode("", 0.5, old)
        yield group(2 * step - 1, [episode(HOSTILE, 0, old), last], question=HOSTILE, source=HOSTILE)

    first = write_run(root / "first", 6, batch, lr=1e-6, same=1, **{HOSTILE: HOSTILE})
    second = write_run(root / "<i>second", 3, batch, lr=3e-6, same=1)
    for step, accuracy in [(0, 0.1), (6, 0.5)]:
        write_evaluation(first, step, "aime", accuracy)
    second.witness(2).write_text('{"format": 1, "epochs": 1, "visits": []}')
    assert main(["report", str(first.path), str(second.path)]) == 0
    return first.path / "report.html"


@pytest.fixture
def page(browser, two_runs):
    browser.get(two_runs.as_uri())
    yield browser
    assert browser.get_log("browser") == []


def texts(page, selector):
    return page.execute_script("return [...document.querySelectorAll(arguments[0])].map(e => e.textContent)", selector)


def legends(page):
    return dict(zip(texts(page, ".chart .title"), texts(page, ".chart .legend"), strict=True))


def fill(page, **values):
    for name, value in values.items():
        page.find_element(By.NAME, name).send_keys(str(value))


def test_charts_overlay_the_runs_and_are_drawn(page):
    shown = legends(page)
    assert shown["Reward"] == "first 1.63<i>second 0.875"  # (step + 0.5) / 4
    assert shown["Accuracy on aime, with 95% interval"] == "first 0.5 (0.45 to 0.57)"
    for topic in ("length", "Entropy", "clipped", "Staleness", "Seconds a step"):
        assert any(topic in title for title in shown), topic
    has_blue = """return [...document.querySelectorAll("canvas")].map((c) => {
        const pixels = new Uint32Array(c.getContext("2d").getImageData(0, 0, c.width, c.height).data.buffer);
        return pixels.includes(0xffeb6325); })"""
    assert page.execute_script(has_blue)[:4] == [True] * 4
    assert texts(page, ".parts span")[:3] == ["waiting for a batch 25%", "training 50%", "sending weights 12%"]


def test_smoothing_and_a_chart_of_any_metric(page):
    Select(page.find_element(By.ID, "metric")).select_by_value("batch/episodes")
    assert legends(page)["batch/episodes"] == "first 4<i>second 4"
    page.execute_script("smoothing.value = 3; smoothing.dispatchEvent(new Event('input'))")
    assert legends(page)["Reward"] == "first 1.5<i>second 0.75"


def test_differences_and_verdicts(page):
    rows = texts(page, "#differences td")
    assert rows[:6] == ["trainer.max_duration.value", "6", "3", "lr", "1e-06", "3e-06"]
    assert "same" not in rows and "same" in texts(page, "#all-keys td")
    assert texts(page, ".audit .tag") == ["Clean", "FAILED with 4 problems"]
    assert texts(page, ".audit li")[0].startswith("step 2: sample 2.0 had 0 backward passes")


def test_text_stays_text_and_nothing_is_fetched(page):
    assert texts(page, "#group .episode pre")[0] == texts(page, "#group .prompt pre")[0] == HOSTILE
    assert HOSTILE in texts(page, "#differences td") and HOSTILE in texts(page, "[name=dataset] option")
    assert page.execute_script("return [window.ran, document.images.length, document.scripts.length]") == [None, 0, 2]
    assert page.execute_script("return performance.getEntriesByType('resource')") == []


def test_filters(page):
    assert texts(page, "#sampling") == ["All 24 episodes."]
    assert len(texts(page, "#groups .group")) == 12
    fill(page, firstStep=2, lastStep=5)
    assert texts(page, "#groups b") == [f"step {step}" for step in (5, 5, 4, 4, 3, 3, 2, 2)]
    Select(page.find_element(By.NAME, "dataset")).select_by_value("sums")
    assert texts(page, "#groups .excerpt") == ["Why?"] * 4
    fill(page, lowReward=3, highReward=4)
    assert texts(page, "#groups b") == ["step 4", "step 3"]
    page.find_elements(By.CSS_SELECTOR, "#groups .group")[1].click()
    assert texts(page, ".episode pre") == ["low 3", "high 3"] and texts(page, ".faded pre") == ["low 3"]
    left, right = (card.rect for card in page.find_elements(By.CLASS_NAME, "episode"))
    assert left["y"] == right["y"] and left["x"] + left["width"] <= right["x"]
    Select(page.find_element(By.NAME, "run")).select_by_index(1)
    assert texts(page, "#groups b") == ["step 3"] and texts(page, "#sampling") == ["All 12 episodes."]


def test_marks_where_weights_changed(page):
    page.find_element(By.NAME, "changed").click()
    assert texts(page, "#groups b") == ["step 4"]
    # Seven byte tokens are six characters.
    assert texts(page, ".episode:not(.faded) pre span") == ["héllo ", "v3", "wörld"]


def test_a_sample_says_so(browser, tmp_path, monkeypatch):
    monkeypatch.setattr("olmo_rl.report.html.BUDGET", 5000)
    run = write_run(tmp_path, 30, lambda step: [group(step - 1, [episode("x" * 100, r, [step - 1]) for r in (0, 1)])])
    assert main(["report", str(run.path)]) == 0
    browser.get((run.path / "report.html").as_uri())
    assert "A sample of 10 of the 60 episodes" in texts(browser, "#sampling")[0]
    fill(browser, firstStep=2, lastStep=2)
    assert texts(browser, "#matches") == ["The sample holds none of these steps. The nearest that it holds is 1."]


@pytest.mark.parametrize(
    ("metrics", "charts"),
    [
        ("", []),
        ('{"step": 1, "loss/pairwise": null}\n{"step": 2, "loss/pairwise": 0.5, "lr": 0.', ["loss/pairwise"]),
    ],
    ids=["before the first step", "no rollouts, in the middle of a row"],
)
def test_a_run_in_progress_with_metrics_only(browser, tmp_path, metrics, charts):
    (tmp_path / "metrics.jsonl").write_text(metrics)
    assert main(["report", str(tmp_path)]) == 0
    browser.get((tmp_path / "report.html").as_uri())
    assert list(legends(browser)) == charts
    assert texts(browser, "#sampling") == ["This run has no rollouts."]
    assert browser.get_log("browser") == []

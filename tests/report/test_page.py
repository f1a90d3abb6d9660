"""The report in a real browser."""

import base64
import json
import logging
import re
import zlib
from dataclasses import replace

import pytest
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.common.by import By
from selenium.webdriver.support.select import Select
from selenium.webdriver.support.wait import WebDriverWait

from olmo_rl import load_recipe, start_run
from olmo_rl.cli.main import main
from olmo_rl.nn.hub import load_tokenizer
from olmo_rl.run.logs import logging_to
from olmo_rl.run.overrides import override
from olmo_rl.store.ending import Ending, Outcome, write_ending
from olmo_rl.store.rollouts import StepRollouts, write_groups
from olmo_rl.store.run_record import RunRecord, Stage, write_run_record
from olmo_rl.train.batch_metrics import batch_metrics
from olmo_rl.types import NO_VERDICT, Completion, Turn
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
        write_evaluation(first, step, "graded", 0.0, mean_reward=accuracy + 0.25)
        write_evaluation(first, step, "harder", 0.0, mean_reward=0.25)
    write_evaluation(second, 3, "harder", 0.5, mean_reward=0.75)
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
    assert shown["Reward"] == "first 1.63 at step 6<i>second 0.875 at step 3"  # (step + 0.5) / 4
    assert shown["Accuracy on aime, with 95% interval"] == "first 0.5 (0.45 to 0.57) at step 6"
    for topic in ("length", "Entropy", "clipped", "Staleness", "Seconds a step"):
        assert any(topic in title for title in shown), topic
    has_blue = """return [...document.querySelectorAll("canvas")].map((c) => {
        const pixels = new Uint32Array(c.getContext("2d").getImageData(0, 0, c.width, c.height).data.buffer);
        return pixels.includes(0xffeb6325); })"""
    assert page.execute_script(has_blue)[:4] == [True] * 4
    assert texts(page, ".parts span")[:3] == ["waiting for a batch 25%", "training 50%", "sending weights 12%"]


def test_a_set_with_no_correct_sample_is_charted_by_its_mean_reward(page):
    shown = legends(page)
    assert shown["Mean reward on graded"] == "first 0.75 at step 6"
    assert "Accuracy on graded, with 95% interval" not in shown and "Mean reward on aime" not in shown
    # Where only one of the runs has an accuracy, both charts hold both.
    assert shown["Mean reward on harder"] == "first 0.25 at step 6<i>second 0.75 at step 3"
    assert shown["Accuracy on harder, with 95% interval"].endswith("<i>second 0.5 (0.45 to 0.57) at step 3")


def test_the_page_follows_a_dark_theme(page):
    def brightness(part):
        colour = page.find_element(By.TAG_NAME, "body").value_of_css_property(part)
        return sum(map(int, re.findall(r"\d+", colour)[:3])) / 3

    assert brightness("color") < 100 < 200 < brightness("background-color")
    page.execute_cdp_cmd(
        "Emulation.setEmulatedMedia", {"features": [{"name": "prefers-color-scheme", "value": "dark"}]}
    )
    try:
        assert brightness("background-color") < 50 < 200 < brightness("color")
    finally:
        page.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": []})


def chart(page, title):
    return page.find_elements(By.CLASS_NAME, "chart")[texts(page, ".chart .title").index(title)]


def point_at(page, title, step, actions=None):
    """Adds a move of the real pointer, to that step of a chart."""
    area = chart(page, title).find_element(By.CLASS_NAME, "u-over")
    script = """arguments[0].scrollIntoView({block: "center"});
        return [...charts].find((chart) => chart.plot.over === arguments[0]).plot.valToPos(arguments[1], "x")"""
    offset = page.execute_script(script, area, step) - area.rect["width"] / 2
    return (actions or ActionChains(page, duration=0)).move_to_element_with_offset(area, round(offset), 0)


def steps_in_view(page):
    return set(page.execute_script("return [...charts].map(({plot}) => `${plot.scales.x.min} ${plot.scales.x.max}`)"))


def add_chart(page, name):
    Select(page.find_element(By.ID, "metric")).select_by_value(name)
    page.find_element(By.CSS_SELECTOR, "#add-chart button").click()


def test_a_step_that_a_run_lacks_shows_a_dash(page):
    point_at(page, "Reward", 5).perform()
    assert legends(page)["Reward"] == "first 1.38<i>second –" and texts(page, ".at")[0] == "step 5"
    assert legends(page)["Staleness, steps"] == "first, mean 0first, most 0<i>second, mean –<i>second, most –"
    point_at(page, "Reward", 3).perform()
    assert legends(page)["Accuracy on aime, with 95% interval"] == "first –"


def test_charts_are_added_once_removed_and_share_one_zoom(page):
    before = len(legends(page))
    page.find_element(By.ID, "metric").send_keys(Keys.DOWN, Keys.DOWN)
    assert len(legends(page)) == before
    point_at(page, "Reward", 3.8, point_at(page, "Reward", 2.2).click_and_hold()).release().perform()
    add_chart(page, "batch/episodes")
    add_chart(page, "batch/episodes")
    page.execute_script("smoothing.value = 3; smoothing.dispatchEvent(new Event('input'))")
    assert len(texts(page, ".chart")) == before + 1 and steps_in_view(page) == {"2 4"}
    assert legends(page)["batch/episodes"].startswith("first 4 at step 4<i>second 4 at step 3Bold lines are smoothed")

    chart(page, "batch/episodes").find_element(By.CLASS_NAME, "remove").click()
    point_at(page, "Reward", 3).double_click().perform()
    assert len(legends(page)) == before and steps_in_view(page) == {"0 6", "1 6"}


def test_controls_and_content_agree_after_back(page):
    Select(page.find_element(By.NAME, "run")).select_by_index(1)
    fill(page, firstStep=3)
    page.get("about:blank")
    page.back()

    def agree(page):
        is_second = page.find_element(By.NAME, "run").get_property("value") == "1"
        first_step = int(page.find_element(By.NAME, "firstStep").get_property("value") or 1)
        return len(texts(page, "#groups b")) == 2 * ((3 if is_second else 6) - first_step + 1)

    WebDriverWait(page, 30).until(agree)


def test_a_narrow_window_shows_the_headline_first(page):
    page.execute_cdp_cmd(
        "Emulation.setDeviceMetricsOverride", {"width": 400, "height": 800, "deviceScaleFactor": 1, "mobile": False}
    )
    try:
        for selector in (".outcome", ".reward", ".accuracy", ".audit"):
            place = page.find_element(By.CSS_SELECTOR, selector).rect
            assert place["x"] + place["width"] <= 400 and place["y"] + place["height"] <= 800
    finally:
        page.execute_cdp_cmd("Emulation.clearDeviceMetricsOverride", {})


def test_print_has_whole_charts_the_audit_and_the_time_bar(page):
    page.execute_cdp_cmd("Emulation.setEmulatedMedia", {"media": "print"})
    try:
        script = """document.body.style.width = "700px";
            const right = (node) => node.getBoundingClientRect().right;
            const nodes = [...document.querySelectorAll("canvas, .audit")];
            return nodes.every((n) => right(n) <= right(n.closest(".panel")))"""
        assert page.execute_script(script)
        assert page.find_element(By.CLASS_NAME, "part1").value_of_css_property("print-color-adjust") == "exact"
    finally:
        page.execute_cdp_cmd("Emulation.setEmulatedMedia", {"media": ""})

    page.refresh()
    pdf = base64.b64decode(page.print_page())
    assert pdf.startswith(b"%PDF-") and pdf.rstrip().endswith(b"%%EOF") and b"/Font" in pdf
    assert 1 <= len(re.findall(rb"/Type /Page\b", pdf)) <= 10
    drawing = b"".join(map(zlib.decompress, re.findall(rb"(?s)/FlateDecode[^>]*>> stream\n(.*?)\nendstream", pdf)))
    # Chromium prints a canvas as paths. These are stroked, and in the first run's blue.
    pens = re.split(rb"(?=\n[\d.]+ [\d.]+ [\d.]+ RG)", drawing)
    assert sum(pen.startswith(b"\n.1451 .3882 .9216 RG") and b" l\nS\n" in pen for pen in pens) >= 4


@pytest.fixture(scope="module")
def eventful(tmp_path_factory):
    """A long run with one spike, a resume, a warning, a failed verifier, turns, two datasets and a large group."""
    root = tmp_path_factory.mktemp("eventful")
    transcript = [("assistant", "<calc>2 * 3</calc>"), ("tool", "6\x1b[0m"), ("assistant", "It is 6.")]
    messages = tuple({"role": role, "content": content} for role, content in transcript)
    with_tool = replace(episode("It is 6.", 0.9996, [1, 1]), turns=(Turn(1, (5,)), Turn(1)), transcript=messages)
    with_tool = replace(with_tool, parts={"math": 1, "mine/brief": 0.5})
    unscored = replace(episode("?", 0, [1]), masked=NO_VERDICT, fault="error")
    cut_off = replace(episode("1", 1, [1]), completion=Completion((0,), (-1.0,), (1,), "length"))
    rollouts = StepRollouts(
        2,
        (group(1, [with_tool, unscored], source="tools"),),
        (group(2, [cut_off] * 20, question="Easy?"),),
        (),
        3,
        (),
        1.0,
        1,
    )
    run = write_run(root / "run", 2, lambda step: [group(step - 1, [episode("", r, [step - 1]) for r in (0, 1)])])
    write_groups(run.rollouts(2), rollouts)
    rows = [{"step": step, "optim/grad_norm": 1.0} | batch_metrics(rollouts) for step in range(1, 401)]
    rows[199]["optim/grad_norm"], rows[299]["optim/grad_norm"] = 5.0, None
    run.metrics.write_text("".join(json.dumps(row) + "\n" for row in rows))
    with logging_to(run.log, 0):
        logging.getLogger("olmo_rl.evals").warning("4 of the 4 problems are also in the training data.")
        logging.getLogger("torch").warning("not ours")
    write_ending(run.path, Ending(Outcome.SOLVED, 400, "The task is solved."))
    write_run_record(run, RunRecord(history=[Stage(0, {}), Stage(100, {}, {"train_module.optim.lr": [0.1, 0.2]})]))
    others = [str(write_run(root / name, 1, lambda step: [group(0, [episode("", 1, [0])])]).path) for name in "bc"]
    assert main(["report", str(run.path), *others]) == 0
    return run.path / "report.html"


def test_a_spike_and_a_value_that_was_not_finite_are_shown_as_they_were(browser, eventful):
    browser.get(eventful.as_uri())
    for window in (1, 51):
        browser.execute_script(f"smoothing.value = {window}; smoothing.dispatchEvent(new Event('input'))")
        point_at(browser, "Gradient norm", 200).perform()
        legend = legends(browser)["Gradient norm"]
        assert legend.startswith("run 5") and ("smoothed over 51 steps" in legend) == (window > 1)
    point_at(browser, "Gradient norm", 300).perform()
    assert legends(browser)["Gradient norm"].startswith("run not finite")
    assert browser.get_log("browser") == []


def test_the_page_answers_a_researchers_questions(browser, eventful):
    browser.get(eventful.as_uri())
    assert texts(browser, ".outcome") == ["solved", "finished", "finished"]
    assert texts(browser, ".warnings li") == ["warning: 4 of the 4 problems are also in the training data."]
    assert texts(browser, ".resumes li") == ["Resumed after step 100 with train_module.optim.lr: 0.1 → 0.2"]
    assert texts(browser, ".verifiers .tag") == ["verifier error: 400 samples"]
    assert {"Reward on tools", "Score of mine/brief", "Samples whose verifier failed"} <= legends(browser).keys()
    assert texts(browser, ".always td")[:5] == ["p2", "sums", "20", "1.000", "Easy?"]
    assert texts(browser, ".never td")[:4] == ["p1", "tools", "1", "0.9996"]

    assert "filtered: all rewards equal 1" in texts(browser, "#group h3")[0] and not texts(browser, "#group .bad")
    assert len(texts(browser, ".chosen .dots i")) == 20
    browser.find_element(By.NAME, "faulty").click()
    assert texts(browser, ".episode b") == ["reward 0.9996", "no reward"]
    assert texts(browser, ".turn") == ["assistant<calc>2 * 3</calc>", "tool6\\x1b[0m", "assistantIt is 6."]
    browser.find_element(By.NAME, "faulty").click()
    fill(browser, firstStep=2, highReward=1)
    Select(browser.find_element(By.NAME, "highBound")).select_by_visible_text("to below")
    assert texts(browser, "#groups .excerpt") == ["Why?"]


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


def test_a_reward_model_runs_page(browser, tmp_path):
    rows = [{"prompt": f"Q{n}? ", "chosen": "please", "rejected": "hurry!"} for n in range(8)]
    (tmp_path / "pairs.jsonl").write_text("\n".join(map(json.dumps, rows)))
    settings = {
        "model.name": "tiny",
        "dataset.sources": [str(tmp_path / "pairs.jsonl")],
        "dataset.held_out": 0.25,
        "data_loader.pairs_per_step": 3,
        "trainer.save_folder": str(tmp_path / "run"),
    }
    start_run(override(load_recipe("reward-model"), settings))
    assert main(["report", str(tmp_path / "run")]) == 0
    browser.get((tmp_path / "run/report.html").as_uri())
    shown = legends(browser)
    for topic in ("loss", "accuracy"):
        assert any(topic in title.lower() and "at step 2" in legend for title, legend in shown.items()), shown
    assert texts(browser, ".outcome") == ["finished"] and "FAILED" not in "".join(texts(browser, ".audit"))
    assert texts(browser, "#sampling") == ["This run has no rollouts."]
    assert browser.get_log("browser") == []

import shutil
from pathlib import Path

import pytest

from lightning_mi import History, analyze
from lightning_mi.figures import report
from lightning_mi.history import LayerReading, Value

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")


@pytest.fixture(scope="module")
def browser():
    if CHROMIUM is None:
        pytest.skip("no chromium on PATH")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM)


@pytest.fixture
def show(browser, tmp_path):
    """Open a report offline. Any error, and any request but the page's own, fails the test."""
    page, trouble = browser.new_page(offline=True), []
    page.on("pageerror", trouble.append)
    page.on("console", lambda message: message.type == "error" and trouble.append(message.text))
    page.on("request", lambda request: request.url.endswith("/page.html") or trouble.append(request.url))

    def show(runs):
        page.goto(Path(report(runs, tmp_path / "page.html")).as_uri())
        return page

    yield show
    page.close()
    assert trouble == []


def paths(page):
    return page.evaluate("plane.data.filter(t => t.name == 'path').map(t => t.x)")


def column(run, estimator):
    rows = History.load(run).to_frame().query("split == 'val' and layer == 'net.4' and quantity == 'i_xt'")
    return rows[rows.estimator == estimator].value.to_numpy()


def test_the_switches_slider_and_hover_show_the_historys_values(show, logs):
    page, kernel = show(logs), column(logs / "version_0", "kernel")
    assert len(paths(page)) == 2
    assert "binning I(X;T) is saturated on net.1" in page.inner_text("#findings")
    page.get_by_label("net.1").uncheck()
    assert paths(page) == [pytest.approx(kernel, rel=1e-5)]
    page.focus("#epoch")
    page.keyboard.press("ArrowLeft")
    assert page.inner_text("#now") == "Epoch 5"
    assert paths(page) == [pytest.approx(kernel[:-1], rel=1e-5)]
    page.locator("#plane .point").last.hover(force=True)
    assert f"net.4, epoch 5I(X;T) = {kernel[-2]:.3f} bits" in page.text_content("#plane .hovertext")
    page.select_option("#estimator", label="binning I(X;T) and I(T;Y)")
    page.select_option("#run", label="version_1 (val)")
    first, second = (column(logs / name, "binning")[:-1] for name in ("version_0", "version_1"))
    assert paths(page) == [pytest.approx(second, rel=1e-5)]
    page.select_option("#run", label="Mean of version_0, version_1 (val)")
    assert paths(page) == [pytest.approx((first + second) / 2, rel=1e-5)]


def test_the_radius_switch_shows_other_rungs(show, logs):
    page = show(logs / "version_0")
    page.get_by_label("net.1").uncheck()
    page.select_option("#estimator", label="dbscan I(X;T) and I(T;Y)")
    assert paths(page) == [pytest.approx(column(logs / "version_0", "dbscan"), rel=1e-5)]
    page.select_option("#radius", "2 × default")
    eps = 2 * History.load(logs / "version_0").calibrations("val", "net.4")["dbscan"]["eps"]
    again = analyze(logs / "version_0", estimators=[], eps=eps, layers="net.4", splits="val").to_frame()
    assert paths(page) == [pytest.approx(again.query("quantity == 'i_xt'").value.tolist(), rel=1e-5)]
    assert f"net.4 {eps:.3g}" in page.inner_text("#key")


def test_play_runs_from_the_start_to_the_end(show, written):
    page = show(written({"a": {"kernel/i_xt": [1, (8,), 3], "decoder/i_ty": [0, 1, 1]}}))
    assert page.evaluate("document.getElementById('play').click(), now.textContent") == "Epoch 0"
    page.wait_for_selector("#play:text-is('Play')")
    assert (page.inner_text("#now"), paths(page)) == ("Epoch 2", [[1, 8, 3]])
    assert page.evaluate("plane.data[1].marker.color.map(face => face == 'white')") == [False, True, False]


def test_names_stay_text(show, written, tmp_path):
    names = ["</script><b>x</b>", "<!--<script>", "a<br>&amp;%{x}$y$"]
    history = written({name: {"<i>k/i_xt": [3, 2, 1], "<i>k/i_ty": [0, 1, 1]} for name in names})
    history.save(tmp_path / "<b>run$data")
    page = show(tmp_path / "<b>run$data")
    assert page.locator("#plane .annotation-text").all_text_contents() == names
    assert [text.strip() for text in page.locator("#layers label").all_text_contents()] == names
    assert page.text_content("#plane .xtitle") == "I(X;T), <i>k (bits)"
    assert (page.text_content("#run"), page.title()) == ("<b>run$data", "Information plane: <b>run$data")
    assert f"{names[0]} compressed by 2.00 bits" in page.inner_text("#findings")


def test_runs_without_labels_and_of_another_size(show, written):
    plain = written({"a": {"kernel/i_xt": [1, None, 3]}}, label_entropy=None)
    single = written({"a": {"kernel/i_xt": [2], "decoder/i_ty": [1]}}, [0], num_samples=64)
    page = show([plain, single])
    assert page.inner_text("#notes") == "run 2 cannot be compared with run 1: n = 64 against 256."
    assert page.locator("#run option").all_text_contents() == ["run 1", "run 2"]
    assert page.text_content("#plane .xtitle") == "Epoch"
    page.select_option("#run", "run 2")
    assert (paths(page), page.is_hidden("#play")) == ([[2]], True)


def test_sizes_are_compared_across_split_names(written, tmp_path):
    first, second = written({"a": {"kernel/i_xt": [1, 2, 3]}}), written({}, [])
    second.meta["splits"].clear()
    second.describe("train", 64, 1.0)
    second.record(0, 0, {"train": {"a": LayerReading({("kernel", "i_xt"): Value(1)}, 3)}})
    page = Path(report([first, second], tmp_path / "page.html")).read_text("utf-8")
    assert "cannot be compared (run 1 (val): n = 256; run 2 (train): n = 64)" in page


def test_only_an_earlier_report_is_replaced(written, tmp_path):
    history = written({"first": {"kernel/i_xt": [1, 2, 3]}})
    history.save(tmp_path)
    page = Path(report(tmp_path))
    report(written({"later layer": {"kernel/i_xt": [1, 2, 3]}}), page)
    assert "later layer" in page.read_text("utf-8")
    with pytest.raises(FileExistsError, match="not a report"):
        report(history, tmp_path / "history.csv")
    assert len(History.load(tmp_path)) == 3


def by_depth(page, chart):
    return page.evaluate(f"{chart}.data.find(t => t.name == 'depth').y")


def test_the_charts_against_depth_follow_the_slider_and_count_steps(show, written):
    layers = {"b": {"kernel/i_xt": [1, (8,), 3]}, "a": {"kernel/i_xt": [4, 5, 6]}}
    history = written({name: series | {"decoder/i_ty": [0, 1, 1]} for name, series in layers.items()}, [0, 10, 20])
    history.clock = "step"
    page = show(history)
    assert by_depth(page, "depthAcross") == [3, 6]
    page.focus("#epoch")
    page.keyboard.press("ArrowLeft")
    assert (by_depth(page, "depthAcross"), page.inner_text("#depth h2")) == ([8, 5], "By depth, at step 10")
    assert page.locator("#depthAcross .xtick text").all_text_contents() == ["b", "a"]
    page.locator("#depthAcross").scroll_into_view_if_needed()
    page.locator("#depthAcross .point").first.hover(force=True)
    assert page.text_content("#depthAcross .hovertext") == "b, step 10I(X;T) = 8.000 bits (saturated)"
    assert "epoch" not in page.inner_text("main").lower()


@pytest.mark.parametrize("labelled", [True, False])
def test_one_measurement_is_shown_against_depth_first(show, written, labelled):
    more = {"decoder/i_ty": [0.5]} if labelled else {}
    names = [f"model.encoder.layers.{k}.<b>feed_forward" for k in range(30)]
    page = show(written({n: {"kernel/i_xt": [k / 4], "layer/scale": [k], **more} for k, n in enumerate(names)}, [0]))
    assert by_depth(page, "depthAcross") == [k / 4 for k in range(30)]
    assert page.locator("#depthAcross .xtick text").last.text_content() == "…layers.29.<b>feed_forward"
    assert (page.is_visible("#plane"), page.is_visible("#depthUp")) == (labelled, labelled)
    assert page.locator("#depth").bounding_box()["y"] < page.locator(".stage").bounding_box()["y"]
    assert "epoch" not in page.inner_text("main").lower()
    page.select_option("#extra", "Layer scale")
    assert by_depth(page, "depthThird") == list(range(30))

import tracemalloc

from support.agents import table_recipe
from support.in_process import command
from support.recipes import grpo_recipe, read_lines, write_rows

import sealrun
from sealrun.reports.samples import samples


def test_a_run_with_rewards_leads_with_them_and_shows_its_best_and_worst_completions(tmp_path, open_page):
    sealrun.train(grpo_recipe(tmp_path, training={"max_steps": 3}, runtime={"compile": False}))
    run = tmp_path / "run"
    reward, output = read_lines(run / "metrics.jsonl")[-1]["reward"], command("status", run).stdout
    assert f"metrics     reward {reward:.4g}\n" in output
    command("report", run)
    page = open_page(run / "report.html")
    first, second = (chart.get_attribute("aria-label") for chart in page.get_by_role("img").all()[:2])
    assert (first, second.partition("/")[0]) == ("reward", "rewards")
    assert "Last reward" in (tiles := page.locator(".tiles").inner_text()) and "loss" not in tiles
    rollouts = read_lines(run / "rollouts.jsonl")
    picked = [
        pick((line for line in rollouts if line["step"] == step), key=lambda line: line["reward"])
        for step in (1, 3)
        for pick in (max, min)
    ]
    for card, line in zip(page.locator(".card").all(), picked, strict=True):
        assert card.locator("figcaption").inner_text().endswith(f"reward {line['reward']:.5g}")
        assert card.locator("dd").first.inner_text() == f"say {line['row']}"

    write_rows(tmp_path / "train.jsonl", [{"prompt": f"other {n}", "number": n} for n in range(6)])
    command("report", run)
    html = (run / "report.html").read_text()
    assert "prompts are not shown" in html and "other " not in html.partition("<body>")[2] and "Completion" in html


def test_samples_come_from_the_ends_of_a_long_log_and_stay_text(tmp_path):
    def update(step, count):
        return [{"step": step, "reward": n, "completion": f"<b>{step}:{n}" + "x" * 5000} for n in range(count)]

    unscored = {"step": 1, "reward": None, "completion": ""}
    lines = [unscored, *(line for step in range(1, 1000) for line in update(step, 4)), *update(1000, 300)]
    with write_rows(tmp_path / "rollouts.jsonl", lines).open("a") as file:
        file.write('[]\n{"step": 1001, "rew')
    tracemalloc.start()
    html = "".join(samples(tmp_path, {}))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < (tmp_path / "rollouts.jsonl").stat().st_size / 5 and len(html) < 10_000
    assert all(f"&lt;b&gt;{sample}x" in html for sample in ("1:3", "1:0", "1000:299", "1000:0"))
    assert "Update 1,000: 300 completions" in html and "<b>" not in html


def test_an_agents_page_shows_each_turn_and_result_of_its_sample_episodes(tmp_path, open_page):
    sealrun.train(table_recipe(tmp_path, training={"max_steps": 1, "global_batch_size": 16}))
    command("report", tmp_path / "run")
    page = open_page(tmp_path / "run/report.html")
    best = max(read_lines(tmp_path / "run/rollouts.jsonl"), key=lambda line: line["reward"])["episode"]
    expected = [best["observation"]]
    for turn in best["turns"]:
        expected += [turn["text"] or "(empty)", *(call["result"] for call in turn["calls"] if call["result"])]
    assert len(best["turns"]) > 1 and page.locator(".card").first.locator("dd").all_text_contents()[1:] == expected
    assert "Sample episodes" in page.inner_text("body") and "Table " in page.locator(".card p").first.inner_text()

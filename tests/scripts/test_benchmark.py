from pathlib import Path

from scripts import gpu_check
from scripts.benchmarks import OURS, results
from scripts.benchmarks.cases import Case, Target, gpu_cases


def test_the_benchmark_reports_a_missed_target_and_an_unlike_loss(tmp_path):
    case = Case("Work", "ms", targets=(Target("slow", 3), Target("lazy", 1)))
    figures = {OURS: [(1, 0.5), (2, 0.5), (9, 0.5)], "slow": [(8, 0.52)], "lazy": [(1, 2.3)]}
    table = results.Measured(case, figures).table()
    assert f"| {OURS} | 2 | 1 to 9 |" in table and "4.00, target 3.00: met" in table
    assert "0.50, target 1.00: MISSED" in table and table.count("like loss") == 1
    results.chart([results.Measured(case, figures)], tmp_path / "chart.png")
    assert (tmp_path / "chart.png").stat().st_size


def test_the_gpu_check_holds_every_gpu_case():
    commands = [c for part in gpu_check.parts(Path(), None, None).values() for c in part]
    cases = [word for command in commands for word in command if word.startswith("gpu-")]
    assert sorted(cases) == sorted(gpu_cases())

"""Each quick benchmark runs at a tiny size, and its contenders agree. Nothing here depends on a time."""

import pytest
import torch

from benchmarks.__main__ import JOBS, main
from benchmarks.race import Contender, Race


@pytest.mark.parametrize("job", [job for job in JOBS if job not in ("prm-vllm", "grpo-release", "faults", "scale")])
def test_a_benchmark_prints_its_table(job, capsys):
    main([job, "--model=tiny", "--size=1", "--rounds=1", "--dtype=float32", "--minutes=0.03"])
    assert capsys.readouterr().out.count("\n|") >= 3


@pytest.mark.parametrize("other", [1.1, float("nan")])
def test_contenders_that_disagree_fail(other):
    contenders = [Contender("ours", lambda: [0, 1], 1), Contender("peer", lambda: [0, other], 1)]
    with pytest.raises(SystemExit, match="differ"):
        Race(torch.device("cpu"), torch.float32, rounds=1).run("", "", contenders, tolerance=0.01)


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a CUDA device")
def test_large_models_are_skipped_with_a_reason(capsys):
    main([])
    assert "needs a CUDA device" in capsys.readouterr().out

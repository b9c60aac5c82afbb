"""What test_released.py runs on two processes: it resumes the release's runs under ZeRO 2 and then ZeRO 3.

Both are in one launch, since each launch is slow. Run it in a copy of v1/.
"""

import os
from unittest.mock import patch

from accelerate.state import AcceleratorState

from rewardhub.cli import app


def resume(stage):
    # accelerate reads the stage from the environment, and keeps it for the life of the process unless it is reset.
    os.environ["ACCELERATE_DEEPSPEED_ZERO_STAGE"] = str(stage)
    AcceleratorState._reset_state()
    app(["train", "recipes/bfloat16.toml", "--out", f"unfinished/zero{stage}", "--resume"], standalone_mode=False)


if __name__ == "__main__":
    # DeepSpeed would spend minutes compiling a faster all-reduce for CPUs. Without it, it uses torch's, as on GPUs.
    with patch("deepspeed.comm.torch.build_shm_op", return_value=None):
        resume(2)
        resume(3)

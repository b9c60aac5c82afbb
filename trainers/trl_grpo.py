"""GRPO in TRL, with rewards from a rewardhub server. It also takes every option of TRL's GRPOConfig as a flag.

python trainers/trl_grpo.py --model MODEL --data openai/gsm8k:main --scorer judge --rule cliff --output_dir runs/trl
"""

import json
from dataclasses import asdict, dataclass

from datasets import Dataset
from transformers import AutoTokenizer, HfArgumentParser
from trl import GRPOConfig, GRPOTrainer

from rewardhub import Client, RewardSource
from rewardhub.data.problems import read_problems
from rewardhub.integrations.trl import PerTokenGRPOTrainer, reward_function


@dataclass
class Options:
    model: str
    data: str  # a file or a Hub data set of problems
    server: str = "127.0.0.1:50051"
    scorer: str = "math"
    rule: str | None = None  # without one, the scorer is a reward function, and TRL works out the advantages
    verifier: str = "math"  # for the rule; "none" for data without answers


options, config = HfArgumentParser([Options, GRPOConfig]).parse_args_into_dataclasses()
tokenizer = AutoTokenizer.from_pretrained(options.model)
rows = [
    {
        "prompt": [{"role": "user", "content": problem.problem}] if tokenizer.chat_template else problem.problem,
        "answer": problem.answer,
        "reference": problem.reference,
        "tests": json.dumps(asdict(problem)["tests"]),
    }
    for problem in read_problems(options.data)
]
common = {"args": config, "train_dataset": Dataset.from_list(rows), "processing_class": tokenizer}

with Client(options.server) as client:
    if options.rule:
        verifier = None if options.verifier == "none" else options.verifier
        source = RewardSource(client, tokenizer, options.scorer, options.rule, verifier=verifier)
        trainer = PerTokenGRPOTrainer(options.model, source, **common)
    else:
        trainer = GRPOTrainer(options.model, reward_function(client, options.scorer), **common)
    trainer.train()
trainer.save_model()

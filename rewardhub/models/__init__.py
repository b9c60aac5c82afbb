"""Running Hugging Face models: loading, packing, attention, log-probabilities, LoRA and PRM formats."""

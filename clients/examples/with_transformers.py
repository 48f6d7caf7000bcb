"""A tiny language model that keeps the Trainer's scheduler: python with_transformers.py [STEPS]

Start `lrd` first. While this runs, try `lrctl status`, `lrctl set 1e-4` and `lrctl clear`.
"""

import argparse
import inspect
import sys
import tempfile

import torch
from transformers import AutoConfig, AutoModelForCausalLM, Trainer, TrainingArguments

from lrd_client.transformers import LrdCallback

text = torch.tensor(list(inspect.getsource(argparse).encode()))  # one token a byte, and nothing to download
examples = [{"input_ids": window, "labels": window} for window in text.unfold(0, 64, 16)]
config = AutoConfig.for_model(
    "llama", vocab_size=256, hidden_size=64, intermediate_size=128, num_hidden_layers=2, num_attention_heads=2
)
model = AutoModelForCausalLM.from_config(config)  # type: ignore[no-untyped-call]

with tempfile.TemporaryDirectory() as folder:
    arguments = TrainingArguments(
        folder,
        max_steps=int(sys.argv[1]) if len(sys.argv) > 1 else 20_000,
        learning_rate=3e-3,
        lr_scheduler_type="cosine",
        warmup_steps=100,
        logging_steps=20,  # lrd's loss curve has a point for each log line
        save_strategy="no",
        report_to="none",
    )
    Trainer(model, arguments, train_dataset=examples, callbacks=[LrdCallback()]).train()

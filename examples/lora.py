"""Fine-tune distilgpt2 with LoRA and Hugging Face's Trainer, each site on its own text.

    pip install ".[examples]"
    ef21 run --set workers=2 -- python examples/lora.py first.txt second.txt

Every site downloads the same frozen weights, so only the adapters travel.
"""

import argparse
import os
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    Trainer,
    TrainingArguments,
    set_seed,
)

import ef21

MODEL = "distilbert/distilgpt2"

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("texts", nargs="+", type=Path, help="one UTF-8 file for each site")
parser.add_argument("--steps", type=int, default=200)
parser.add_argument("--length", type=int, default=128, help="tokens in a sequence")
parser.add_argument("--out", type=Path, default=Path("adapters"))
options = parser.parse_args()
site = int(os.getenv("EF21_INDEX", "0"))

text = options.texts[site % len(options.texts)].read_text(encoding="utf-8")
tokens = AutoTokenizer.from_pretrained(MODEL)(text, return_tensors="pt", verbose=False).input_ids[0]
rows = tokens.unfold(0, options.length, options.length)
sequences = [{"input_ids": row, "labels": row} for row in rows]
held_out = max(1, len(sequences) // 20)

set_seed(0)
lora = LoraConfig(r=8, lora_alpha=32, fan_in_fan_out=True, task_type="CAUSAL_LM")
model = get_peft_model(AutoModelForCausalLM.from_pretrained(MODEL), lora)
arguments = TrainingArguments(
    output_dir=options.out / f"site-{site}",
    max_steps=options.steps,  # Not epochs: every site must end on the same round.
    per_device_train_batch_size=4,
    save_strategy="no",
    report_to="none",
    disable_tqdm=True,
)
model.to(arguments.device)

with ef21.wrap(model, torch.optim.AdamW(model.parameters(), lr=2e-3)) as optimizer:
    trainer = Trainer(
        model,
        arguments,
        train_dataset=sequences[held_out:],
        eval_dataset=sequences[:held_out],
        optimizers=(optimizer, None),
    )
    optimizer.log(loss=trainer.evaluate()["eval_loss"], count=held_out)
    trainer.train()
    optimizer.log(loss=trainer.evaluate()["eval_loss"], count=held_out)
model.save_pretrained(arguments.output_dir)

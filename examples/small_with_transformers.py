"""Train the part of a Llama that suits a short budget in Hugging Face's Trainer.

So that nothing is downloaded, it is built from a config, and reads a digit's picture as 16 tokens.
"""

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch.utils.data import DataLoader
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

import esper

pixels = torch.tensor(load_digits().data)
patches = F.unfold((pixels > 7).float().view(-1, 1, 8, 8), 2, stride=2)  # (digits, 4, 16)
tokens = (torch.tensor([1.0, 2, 4, 8]) @ patches).long()
rows = [{"input_ids": ids, "labels": ids} for ids in tokens]
UPDATES, BATCH_SIZE = 30, 32  # of the whole model


def train(model, updates):
    arguments = TrainingArguments(
        max_steps=round(updates),
        learning_rate=3e-3,
        per_device_train_batch_size=BATCH_SIZE,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    Trainer(model, arguments, train_dataset=rows[:1300]).train()
    model.cpu()


torch.manual_seed(0)
sizes = {"hidden_size": 64, "intermediate_size": 192, "num_hidden_layers": 6}
whole = LlamaForCausalLM(LlamaConfig(vocab_size=16, num_attention_heads=4, **sizes))
example = {"input_ids": tokens[:BATCH_SIZE]}
chosen = esper.subnetwork(whole, example, train_examples=BATCH_SIZE * UPDATES, dataset_size=1300)
train(chosen.model, UPDATES / chosen.flops_ratio)  # the same compute
train(whole, UPDATES)

chosen.to_full().save_pretrained("llama")  # which opens wherever transformers is installed
assert LlamaForCausalLM.from_pretrained("llama").config.num_hidden_layers == 6
print(esper.compare(chosen.model, whole, DataLoader(rows[1300:], 500)))

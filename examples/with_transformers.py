"""Grow a small BERT under Hugging Face's Trainer, and see whether that was worth its compute.

So that nothing is downloaded, it is built from a config, and reads a digit's picture as 16 tokens.
"""

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch.utils.data import DataLoader
from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainingArguments

import esper
from esper.integrations.transformers import GrowthCallback

pixels, labels = map(torch.tensor, load_digits(return_X_y=True))
patches = F.unfold((pixels > 7).float().view(-1, 1, 8, 8), 2, stride=2)  # (digits, 4, 16)
tokens = (torch.tensor([1.0, 2, 4, 8]) @ patches).long() + 1  # 0 is padding
rows = [{"input_ids": ids, "labels": label} for ids, label in zip(tokens, labels, strict=True)]
train, held_out = rows[:1300], rows[1300:]

sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
sizes |= {"vocab_size": 17, "max_position_embeddings": 16, "num_hidden_layers": 1}
config = BertConfig(num_labels=10, **sizes)


def trained(updates, *callbacks):
    torch.manual_seed(0)
    model = BertForSequenceClassification(config)
    arguments = TrainingArguments(
        max_steps=updates,
        learning_rate=5e-3,
        per_device_train_batch_size=32,
        per_device_eval_batch_size=500,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    data = {"train_dataset": train, "eval_dataset": held_out}
    Trainer(model, arguments, callbacks=list(callbacks), **data).train()
    return model


growth = GrowthCallback(policy="heuristic", episode_length=10)
trained(200, growth).save_pretrained("grown-bert")
grown = BertForSequenceClassification.from_pretrained("grown-bert")  # with its seeds

# The ungrown model gets as many more updates as the seeds have cost.
last = growth.result().history[-1]
updates = round(200 * last.train_flops / last.twin_flops)
flops = last.train_flops, last.twin_flops * updates / 200
print(esper.compare(grown, trained(updates).cpu(), DataLoader(held_out, 500), train_flops=flops))

"""Make up support tickets, and train a tiny BERT to send each to a team.

Writes model.pt with its tokenizer, and four CSV files, into demo/tickets.
"""

import csv
import random
import string

import torch
from tokenizers.pre_tokenizers import BertPreTokenizer
from training import empty_folder, train
from transformers import BertConfig, BertForSequenceClassification, BertTokenizer

# For each team: what a ticket may be about, and what may be wrong with that.
MATTERS = {
    "account": (
        ["my password", "my login", "the reset link", "my profile", "the security code"],
        ["is locked", "has expired", "is not accepted", "was hacked", "stopped working"],
    ),
    "billing": (
        ["my invoice", "the refund", "my payment", "the fee", "my bill"],
        ["is too high", "was charged twice", "was declined", "is overdue", "shows the wrong sum"],
    ),
    "delivery": (
        ["my parcel", "the box", "my order", "the package", "the shipment"],
        ["is late", "never came", "was left outside", "arrived broken", "is stuck at the depot"],
    ),
}
OPENINGS = ["", "hello, ", "hi, ", "good morning, ", "dear team, ", "please help, ", "I think "]
TIMES = ["", " again", " today", " this week", " now", " once more"]
ENDINGS = ["", ", thanks", ", what can I do?", ", please call me", ", it is urgent"]
NEW = [
    "my parcel is late again",
    "my login is locked",
    "my invoice is too high and my login has expired",
    "Senate bill is overdue",
]


def make_tickets(count, matters=MATTERS):
    """A fifth raise two teams' matters. Either may get those, so no model can be sure of them."""
    tickets = {}
    while len(tickets) < count:
        teams = random.sample(list(matters), 2 if len(tickets) % 5 == 0 else 1)
        raised = " and ".join(" ".join(map(random.choice, matters[team])) for team in teams)
        text = random.choice(OPENINGS) + raised + random.choice(TIMES) + random.choice(ENDINGS)
        tickets.setdefault(text, min(teams) if random.random() < 0.65 else max(teams))
    return list(tickets.items())


def make_tokenizer(texts):
    """It knows these texts' words, and spells any other word out."""
    split = BertPreTokenizer().pre_tokenize_str
    words = {word for text in texts for word, _ in split(text.lower())}
    letters = {mark + letter for letter in string.ascii_lowercase for mark in ("", "##")}
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *sorted(words | letters)]
    return BertTokenizer({token: at for at, token in enumerate(tokens)}, model_max_length=64)


def write(path, header, rows):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([header, *rows])


def save_trained(tickets, folder):
    texts, teams = zip(*tickets, strict=True)
    names = sorted(set(teams))
    tokenizer = make_tokenizer(texts)
    config = BertConfig(
        vocab_size=len(tokenizer),
        max_position_embeddings=64,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=1,
        num_attention_heads=2,
        id2label=dict(enumerate(names)),
    )
    model = BertForSequenceClassification(config)
    batch = tokenizer(list(texts), padding=True, return_tensors="pt")

    def logits(rows):
        return model(batch.input_ids[rows], batch.attention_mask[rows]).logits

    train(model, logits, torch.tensor([names.index(team) for team in teams]), epochs=8, rate=0.003)
    torch.save(model, folder / "model.pt")
    tokenizer.save_pretrained(folder)


def main():
    folder = empty_folder("tickets")
    random.seed(0)
    torch.manual_seed(0)
    tickets = make_tickets(3000)
    random.shuffle(tickets)
    parts = {"train": tickets[:1000], "validation": tickets[1000:2000], "test": tickets[2000:]}
    for name, rows in parts.items():
        write(folder / f"{name}.csv", ["text", "label"], rows)
    write(folder / "new.csv", ["text"], zip(NEW))

    save_trained(parts["train"], folder)
    print("Trained a tiny BERT on 1,000 made-up tickets. Wrote demo/tickets/model.pt")


if __name__ == "__main__":
    main()

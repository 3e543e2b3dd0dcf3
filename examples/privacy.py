"""A month later, customers also write about privacy, for which the first model has no team.

Writes that month's traffic, and a model that was trained again, into demo/tickets/later.
"""

import random

import torch
from tickets import MATTERS, make_tickets, save_trained, write
from training import empty_folder

PRIVACY = (
    ["my address", "my data", "my history", "my number", "my photo"],
    ["was leaked", "must be erased", "is public", "was sold", "was shared"],
)


def main():
    folder = empty_folder("tickets/later")
    random.seed(1)
    torch.manual_seed(1)
    tickets = make_tickets(7000, MATTERS | {"privacy": PRIVACY})
    random.shuffle(tickets)
    usual = make_tickets(500)
    random.shuffle(usual)
    parts = {"train": tickets[:1500], "test": tickets[1500:2500], "traffic": usual + tickets[2500:]}
    for name, rows in parts.items():
        write(folder / f"{name}.csv", ["text", "label"], rows)
    save_trained(parts["train"], folder)
    print("Wrote the traffic and a new model into demo/tickets/later")


if __name__ == "__main__":
    main()

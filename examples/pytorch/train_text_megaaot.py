"""train_text.py, with its three steps recorded. It takes the same flags."""

import megaaot.torch

# isort: split
from train_text import Trainer, parse_flags, train

trainer = Trainer(parse_flags())
train(
    trainer,
    megaaot.torch.step(trainer.accumulate, name="accumulate", state=trainer.state()),
    megaaot.torch.step(trainer.update, name="update", state=trainer.state()),
    megaaot.torch.step(trainer.evaluate, name="evaluate", state=trainer.state()),
)

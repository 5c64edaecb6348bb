"""Hugging Face's Trainer. A `run` replaces its `training_step`, and accelerate's clipping and
optimizer. `evaluation` replaces the model's call inside its `prediction_step`."""

"""A worker's side of a job: building the model, the step, the loop, evaluation and checkpoints."""

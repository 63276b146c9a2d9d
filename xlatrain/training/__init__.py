"""A worker's side of a job: the setup, the step, the loop and its hooks."""

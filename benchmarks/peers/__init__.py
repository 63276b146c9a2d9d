"""One module for each way to train.

Each has `train(workload, steps, lap)`. It compiles and warms up, and calls `lap()`. From then on
it calls `lap()` whenever the device has finished `steps` more steps, until that returns False.
"""

# A lazy loop compiles twice: its first step makes the optimizer's state, and its second uses it.
WARM_UP_STEPS = 3

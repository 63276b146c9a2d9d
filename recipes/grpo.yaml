# Reinforcement learning from reward functions, by GRPO, with LoRA. Needs the `hf` extra.
# As it is, it learns to name the animal among three words. For your own task, give data whose rows
# have a "prompt", as text or messages, and rewards like those in animals.py.
model:
  name: hf_causal_lm
  pretrained: HuggingFaceTB/SmolLM2-135M-Instruct
  lora: {r: 8, targets: [q_proj, v_proj, down_proj]}
data: animals:prompts
grpo:
  reward_funcs: [animals:correct, animals:among_the_words]
  reward_weights: [1, 0.2]
  num_generations: 8
  max_completion_length: 3
  temperature: 0.7
optimizer: {name: adamw, lr: 5e-4, weight_decay: 0, clip_norm: 1}
max_steps: 30
global_batch_size: 32   # Completions, so a step has 4 prompts.
log_every: 5
eval: {every_steps: 10}

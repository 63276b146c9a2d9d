# Direct preference optimization of a chat model, with LoRA. Needs the `hf` extra.
# As it is, it learns to prefer the shorter answer. For your own pairs, set data.root to a file of
# lines like {"prompt": "...", "chosen": "...", "rejected": "..."}, with text or messages in each.
model:
  name: hf_causal_lm
  pretrained: HuggingFaceTB/SmolLM2-135M-Instruct
  lora: {r: 16}
  keep_eval: "*"   # Dropout would make the model differ from its reference.
data:
  name: text
  root: sample://preferences
  preferences: true
  chat: true   # Set it to false if the text is already in the model's format.
  max_length: [64, 256, 1024]
  val_fraction: 0.05   # Set it to null if data.root has a val.jsonl.
objective: {name: "dpo:objective", args: {beta: 0.1}}
optimizer: {name: adamw, lr: 5e-5, weight_decay: 0, clip_norm: 1}
schedule: {name: cosine, warmup_steps: 3, final_factor: 0.1}
epochs: 1
global_batch_size: 16
precision: bf16
log_every: 5
eval:
  prompts:
    - What is the capital of France?

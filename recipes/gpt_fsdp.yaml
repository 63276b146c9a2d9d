# A GPT of 1.6 billion parameters, whose weights and optimizer state are sharded over the cores.
# The sizes are written out, so that planning it needs neither the network nor the data.
# data.root holds train.txt and val.txt.
model:
  name: hf_causal_lm
  args:
    model_type: gpt2
    vocab_size: 50257
    n_positions: 1024
    n_embd: 3840
    n_head: 30
    n_layer: 8
    attn_pdrop: 0.0
    embd_pdrop: 0.0
    resid_pdrop: 0.0
data:
  name: text
  root: data/corpus
  tokenizer: openai-community/gpt2
  max_length: 1024
  pack: true
optimizer: {name: adamw, lr: 2e-4, weight_decay: 0.1, clip_norm: 1.0}
schedule: {name: cosine, warmup_steps: 2000}
precision: bf16
parallel: fsdp
remat: transformer.h
batch_size: 4
max_steps: 100_000
eval: {every_steps: 5000, max_examples: 2000}
checkpoint: {every_steps: 2000}

# Chats that were packed end to end, with a marked turn and thoughts that the template drops.
model:
  name: hf_causal_lm
  args: {model_type: llama, vocab_size: 115, hidden_size: 4, intermediate_size: 4, num_hidden_layers: 1,
         num_attention_heads: 1, eos_token_id: 1, tie_word_embeddings: true}
data: {name: text, root: chats, tokenizer: tokenizer, max_length: 16, pack: true}
optimizer: {name: sgd, lr: 0.1}
global_batch_size: 1
epochs: 1
log_every: 1
cores: 1
checkpoint: {keep: 1}

"""Fine-tuning's data: tokenized examples, their splits, and packs of them."""

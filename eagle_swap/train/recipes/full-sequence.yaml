# Table 6, row 3: full fine-tuning, with the pooled sequence supervised.
extends: paper
rank: 0

# Table 6, row 2: full fine-tuning, with the class token supervised.
extends: paper
rank: 0
supervise: class

# Table 6, row 4: GaLore, with both the class token and the pooled sequence supervised.
extends: paper
supervise: both
